"""Following the modules, loaders and optimizers of a training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parcheck.hooks.patches import wrap

_MODULE_CALL = torch.nn.Module._call_impl


def registered(module: torch.nn.Module) -> tuple[list[str], list[str]]:
    """The keys of a module's own buffers and parameters, those that are None included."""
    return list(module._buffers), list(module._parameters)


def has_stepped(optimizer: Any) -> bool:
    """Since a scheduler was built on it."""
    return bool(getattr(optimizer, "_opt_called", False))


def wrap_module_calls(around: Callable[..., Any]) -> None:
    """Unlike a global hook, `around(call, module, *args, **kwargs)` can change the keywords."""
    wrap(torch.nn.Module, "_call_impl", around)


@contextmanager
def as_dynamo_expects(kept_mode: type) -> Iterator[None]:
    """Lift the patch of module calls, and all function modes but one: dynamo would trace them."""
    patched, modes = torch.nn.Module._call_impl, torch.overrides._get_current_function_mode_stack()
    kept = [mode for mode in modes if isinstance(mode, kept_mode)]
    torch.nn.Module._call_impl = _MODULE_CALL  # type: ignore[method-assign]
    _exchange_modes(modes, kept)
    try:
        yield
    finally:
        torch.nn.Module._call_impl = patched  # type: ignore[method-assign]
        _exchange_modes(kept, modes)


def _exchange_modes(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        torch.overrides._pop_mode()
    for mode in new:
        torch.overrides._push_mode(mode)


def unpatched_call(function: Any) -> Any:
    """`Module.compile` compiles the very method that `wrap_module_calls` replaces."""
    is_call = getattr(function, "__func__", None) is torch.nn.Module._call_impl
    return _MODULE_CALL.__get__(function.__self__) if is_call else function


def wrap_loader_iterators(*arounds: Callable[..., Any]) -> None:
    """Wrap an iterator's making, its reuse for an epoch, its next batch, and its next indices."""
    for name, around in zip(
        ("__init__", "_reset", "__next__", "_next_index"), arounds, strict=True
    ):
        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, name, around)


def set_collator(iterator: Any, collate: Callable[[Any], Any]) -> None:
    """Call this before the iterator starts its workers."""
    iterator._collate_fn = collate


def next_indices(iterator: Any) -> Any:
    return iterator._next_index()


def wrap_builtin_comm_hooks(around: Callable[..., Any]) -> None:
    wrap(torch.nn.parallel.DistributedDataParallel, "_register_builtin_comm_hook", around)


def allow_sync_batch_norm_on_cpu() -> None:
    wrap(
        torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None
    )


def has_ring_attention(dtensor: Any) -> bool:
    """Whether torch's context parallelism has taken over attention, whatever the placements say."""
    return any("scaled_dot_product" in str(op) for op in dtensor._op_dispatcher._custom_op_handlers)
