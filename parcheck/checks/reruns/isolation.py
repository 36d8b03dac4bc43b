"""Run the parallel side again and leave no mark on it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parcheck.layouts import dtensor

# These keep the real weights elsewhere, and gather them in hooks of their own.
_ENGINES = ("torch.distributed.fsdp", "deepspeed", "fairscale.nn.data_parallel", "torch.jit")


def bare(parallel: Any) -> Any:
    """Without DDP, whose reducer belongs to the real parameters."""
    while isinstance(parallel, nn.parallel.DistributedDataParallel):
        parallel = parallel.module
    return parallel


def can_rerun(parallel: Any) -> bool:
    if not isinstance(parallel, nn.Module):
        return True
    kinds = {kind for module in bare(parallel).modules() for kind in type(module).__mro__}
    return not any(
        kind.__module__.startswith(_ENGINES) or "DistributedDataParallel" in kind.__name__
        for kind in kinds
    )


def widen(tensor: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to(torch.float32 if narrow else tensor.dtype, copy=True)


def isolated(
    parallel: Any, work: Callable[[], Any], wide: bool, values: Mapping[int, Tensor]
) -> Any:
    """Call `work` while a module has stand-ins for its tensors.

    `values` replace the contents of parameters, by their id.
    """
    with ExitStack() as stack:
        stack.enter_context(_same_random_state())
        if "torch._dynamo" in sys.modules:  # hooks and other dtypes would compile it anew
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not isinstance(parallel, nn.Module):
            return work()
        stack.enter_context(_same_attributes(parallel))
        holder = _Holder(parallel)
        tensors = [*holder.named_parameters(), *holder.named_buffers()]
        twins = {name: _stand_in(own, wide, values.get(id(own))) for name, own in tensors}
        return torch.func.functional_call(holder, twins, (work,))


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
def _same_attributes(root: nn.Module) -> Iterator[None]:
    """Counters, caches and generators go back to what they were, and real gradients stay out."""
    attributes = [(vars(module), dict(vars(module))) for module in root.modules()]
    held = [value for _, saved in attributes for value in saved.values()]
    lists = [(value, list(value)) for value in held if type(value) is list]
    dicts = [(value, dict(value)) for value in held if type(value) is dict]
    generators = [(each, each.get_state()) for each in held if isinstance(each, torch.Generator)]
    gradients = [(weight, weight.grad) for weight in root.parameters()]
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
