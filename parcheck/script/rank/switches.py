"""What would make two runs of one script differ, switched off; and BatchNorm across ranks."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce
from torch.overrides import TorchFunctionMode

from parcheck.hooks import torch_private
from parcheck.launch import state
from parcheck.script.rank.patching import named_arguments, wrap

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
# DDP's own hooks that give up precision on purpose.
_COMPRESSIONS = {
    "fp16_compress_hook", "bf16_compress_hook", "powerSGD_hook", "batched_powerSGD_hook",
    "quantization_pertensor_hook", "quantization_perchannel_hook",
}  # fmt: skip
# A scaler starts high and skips steps until nothing overflows, at another time on one rank.
LOSS_SCALE = 256.0

_KERNELS = torch.library.Library("aten", "IMPL")

Note = Callable[[str], None]


def install(note: Note, on_cpu: bool) -> None:
    def no_dropout(_: Any, input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Tensor:
        if p:
            note("Dropout was switched off.")
        return input

    def attention(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.pop("dropout_p", 0) or any(args[4:5]):
            note("Dropout was switched off.")
        return original(*args[:4], *[0.0][: len(args[4:])], *args[5:], **kwargs)

    def compile(original: Any, *args: Any, **kwargs: Any) -> Any:
        note("torch.compile was switched off.")
        return original(*args, backend="eager")  # the default one takes seconds to import

    def scaler(original: Any, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, args, kwargs)
        if given.get("enabled", True) and not on_cpu:
            note(f"The loss scale started at {LOSS_SCALE:g}, so that no step is skipped.")
        original(**given | {"init_scale": min(given.get("init_scale", LOSS_SCALE), LOSS_SCALE)})

    def comm_hook(original: Any, model: nn.Module, state: Any, hook: Any) -> None:
        if getattr(hook, "__name__", "") in _COMPRESSIONS and hook.__module__.startswith("torch."):
            return note(f"DDP's {hook.__name__} was switched off.")
        original(model, state, hook)

    wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", comm_hook)
    for name in _DROPOUTS:
        wrap(F, name, no_dropout)
    wrap(torch, "dropout", no_dropout)
    wrap(F, "scaled_dot_product_attention", attention)
    torch.compiler.set_stance("force_eager")
    wrap(torch, "compile", compile)
    wrap(torch.amp.GradScaler, "__init__", scaler)
    if on_cpu:
        wrap(nn.SyncBatchNorm, "forward", _sync_batch_norm)
        torch_private.allow_sync_batch_norm_on_cpu()
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            _KERNELS.impl("linalg_vector_norm", _vector_norm, "CPU")


def full_precision(note: Note, on_cpu: bool) -> None:
    """Again at each step, as the script may have made its own choice."""
    state.full_precision()
    torch.backends.cudnn.benchmark = False  # each process would pick kernels of its own
    if not on_cpu:
        note("TF32 and 16-bit sums inside matmuls were switched off.")


def reseed(seed: int) -> None:
    """Draw from this seed, whatever seeds the script sets."""

    def seeded(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(seed)

    wrap([torch, torch.random], "manual_seed", seeded)
    for name in ("manual_seed", "manual_seed_all"):
        wrap(torch.cuda, name, seeded)
    for module in (random, np.random):
        wrap(module, "seed", seeded)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    _DefaultGenerator().__enter__()


class _DefaultGenerator(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(
            *args, **{k: None if k == "generator" else v for k, v in (kwargs or {}).items()}
        )


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The CPU's float32 norm of a large embedding is 0.3% too small, and that of its shards less.

    Gradients would be clipped by other factors. A GPU adds in a tree, and has no such error.
    """
    with torch_private.no_torch_function():
        real = (dtype or x.dtype).to_real()
        wide = torch.float64 if (dtype or x.dtype) == torch.float32 else dtype
        out = x.new_empty(0, dtype=wide.to_real() if wide else real)
        return torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=wide, out=out).to(real)


def _sync_batch_norm(_: Any, module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """SyncBatchNorm for the CPU, which torch lacks. At one rank too, so that both round alike."""
    if not module.training:
        return super(nn.SyncBatchNorm, module).forward(input)
    others, group = [0, *range(2, input.dim())], module.process_group or dist.group.WORLD

    def total(values: Tensor) -> Tensor:
        own = values.sum(others, keepdim=True)
        return all_reduce(own, group=group) if group else own

    wide = input.double()
    count = total(torch.ones_like(wide))
    mean = total(wide) / count
    variance = total((wide - mean).square()) / count
    if module.running_mean is not None and module.running_var is not None:
        seen = module.num_batches_tracked.add_(1)  # type: ignore[union-attr]
        share = 1 / float(seen) if module.momentum is None else module.momentum
        unbiased = variance * count / (count - 1)
        for running, now in ((module.running_mean, mean), (module.running_var, unbiased)):
            running.lerp_(now.detach().flatten().to(running.dtype), share)
    output = (wide - mean) / (variance + module.eps).sqrt()
    if module.affine:
        output = output * module.weight.view(mean.shape) + module.bias.view(mean.shape)
    return output.to(input.dtype)


def batch_norm_by_rank(shares: Callable[[], list[int]]) -> None:
    """At one rank: normalise each rank's rows on their own, as BatchNorm does on several."""

    is_synchronised = False

    def around(original: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows = shares()
        if is_synchronised or len(rows) < 2 or len(input) % sum(rows):
            return original(input, *args, **kwargs)
        parts = input.split([count * len(input) // sum(rows) for count in rows])
        return torch.cat([original(part, *args, **kwargs) for part in parts])

    def together(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal is_synchronised
        is_synchronised = True
        try:
            return original(*args, **kwargs)
        finally:
            is_synchronised = False

    wrap(torch, "batch_norm", around)
    wrap(nn.SyncBatchNorm, "forward", together)
