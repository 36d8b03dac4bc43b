"""Run the parallel side again and leave no mark on it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parcheck.engines import every_engine
from parcheck.layouts import dtensor


def bare(parallel: Any) -> Any:
    """Unwrap DDP, whose reducer belongs to the real parameters."""
    while isinstance(parallel, nn.parallel.DistributedDataParallel):
        parallel = parallel.module
    return parallel


def can_rerun(parallel: Any, in_place: bool = False) -> bool:
    """Whether this function, module or Trainer is as before after another pass."""
    modules = [each for root in _roots(parallel) for each in bare(root).modules()]
    kinds = {kind for module in modules for kind in type(module).__mro__}
    return all(engine.allows_rerun(kind, in_place) for engine in every_engine() for kind in kinds)


def _roots(parallel: Any) -> list[nn.Module]:
    held = [parallel] if callable(parallel) else getattr(parallel, "__dict__", {}).values()
    return [each for each in held if isinstance(each, nn.Module)]


def widen(tensor: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to(torch.float32 if narrow else tensor.dtype, copy=True)


def isolated(
    parallel: Any, work: Callable[[], Any], wide: bool, values: Mapping[int, Tensor]
) -> Any:
    """Call `work` while a module has stand-ins for its tensors.

    `values` replace the contents of parameters, by their id.
    """
    with _undisturbed(parallel):
        if not isinstance(parallel, nn.Module):
            return work()
        holder = _Holder(parallel)
        tensors = [*holder.named_parameters(), *holder.named_buffers()]
        twins = {name: _stand_in(own, wide, values.get(id(own))) for name, own in tensors}
        return torch.func.functional_call(holder, twins, (work,))


def in_place(
    parallel: Any, work: Callable[[], Any], own: Collection[Tensor], values: Mapping[int, Tensor]
) -> Any:
    """Call `work` on the real tensors, so with their hooks. `own` get their contents back after."""
    held = [*own, *(each.grad for each in own if each.is_leaf and each.grad is not None)]
    saved = [(data, data.clone()) for each in held for data in _memory(each)]
    # A Trainer has cleared the gradients in its own way, and may need them to stay its views.
    with _undisturbed(parallel, clears=isinstance(parallel, nn.Module)):
        try:
            for each in (each for each in own if id(each) in values):
                for data in _memory(each):
                    data.copy_(values[id(each)])
            return work()
        finally:
            for data, before in saved:
                for still in _memory(data):
                    still.copy_(before)


def _memory(tensor: Tensor) -> list[Tensor]:
    """This rank's data, unless an engine has freed it: touching that would crash the rank."""
    data = dtensor.local(tensor.detach()).data
    return [data] if data.untyped_storage().nbytes() else []


@contextmanager
def _undisturbed(parallel: Any, clears: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_same_random_state())
        if "torch._dynamo" in sys.modules:  # hooks and other dtypes would compile it anew
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_same_attributes(parallel, clears))
        yield


class _Holder(nn.Module):
    """Lets functional_call span a backward pass too, which may recompute the forward."""

    def __init__(self, module: nn.Module):
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _stand_in(own: Tensor, wide: bool, value: Tensor | None) -> Tensor:
    twin = widen(own) if wide else own.detach().clone()
    if value is not None:
        with torch.no_grad():
            dtensor.local(twin).copy_(value)
    if isinstance(own, nn.Parameter):
        twin = nn.Parameter(twin, own.requires_grad)
    for name, extra in vars(own).items():  # flags such as sequence_parallel, and main_grad
        if not hasattr(twin, name):
            setattr(twin, name, extra.clone() if isinstance(extra, Tensor) else extra)
    return twin


@contextmanager
def _same_attributes(parallel: Any, clears: bool) -> Iterator[None]:
    """Counters, caches and generators go back to what they were, and real gradients stay out."""
    roots = _roots(parallel)
    owners = [module for root in roots for module in root.modules()]
    if not callable(parallel) and hasattr(parallel, "__dict__"):  # a Trainer
        owners.append(parallel)
    attributes = [(vars(owner), dict(vars(owner))) for owner in owners]
    held = [value for _, saved in attributes for value in saved.values()]
    lists = [(value, list(value)) for value in held if type(value) is list]
    dicts = [(value, dict(value)) for value in held if type(value) is dict]
    generators = [(each, each.get_state()) for each in held if isinstance(each, torch.Generator)]
    gradients = [(weight, weight.grad) for root in roots for weight in root.parameters()]
    if clears:
        for weight, _ in gradients:
            weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient
        for generator, state in generators:
            generator.set_state(state)
        for own, items in lists:
            own[:] = items
        for mapping, saved in [*dicts, *attributes]:
            mapping.clear()
            mapping.update(saved)


@contextmanager
def _same_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
