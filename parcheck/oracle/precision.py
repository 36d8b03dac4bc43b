"""Keep a whole computation in one precision, whatever casts its author wrote."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CASTS = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
_IN_PLACE = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class _AtLeast(TorchFunctionMode):
    """Without this, a model that computes its norms in float32 has no float32 noise to measure."""

    def __init__(self, dtype: torch.dtype):
        super().__init__()
        self.dtype = dtype
        self.narrower = {kind for kind in _CASTS.values() if kind.itemsize < dtype.itemsize}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if _CASTS.get(func) in self.narrower:
            return args[0].to(self.dtype)
        if name in ("view", "__get__"):  # view(dtype) is about bits, not values
            return func(*args, **kwargs)
        # A constant that the oracle closes over is widened only where it meets a wide tensor.
        mixed = self._any_wide([*args, *kwargs.values()])
        kept = int(name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        args = (*args[:kept], *(self._widen(value, mixed) for value in args[kept:]))
        kwargs = {k: v if k == "out" else self._widen(v, mixed) for k, v in kwargs.items()}
        return func(*args, **kwargs)

    def _any_wide(self, value: Any) -> bool:
        if type(value) in (list, tuple):
            return any(map(self._any_wide, value))
        return isinstance(value, Tensor) and value.dtype == self.dtype

    def _widen(self, value: Any, tensors_too: bool) -> Any:
        if isinstance(value, torch.dtype) and value in self.narrower:
            return self.dtype
        if tensors_too and type(value) in (list, tuple):
            return type(value)(self._widen(item, True) for item in value)
        if tensors_too and isinstance(value, Tensor) and value.dtype in self.narrower:
            return value.to(self.dtype)
        return value


@contextmanager
def at_least(dtype: torch.dtype) -> Iterator[None]:
    """Casts to narrower floats, and tensors made without a dtype, give `dtype` instead."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with _AtLeast(dtype):
            yield
    finally:
        torch.set_default_dtype(before)


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A detached copy, in `dtype` if it holds floats. Always a copy: gradients must not add up."""
    if dtype is None or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.detach().clone()
    if tensor.is_complex():
        dtype = torch.complex128 if dtype == torch.float64 else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


def jitter(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Move some elements to a neighbouring float, as if they had been rounded another way."""
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        return tensor
    whole = tensor == tensor.round()  # zeros, infinities and mask values among them
    if whole.all():  # positions or a mask: these are exact
        return tensor
    # A step with a chance of 1/12 has the variance of one rounding. Few elements need a higher one.
    chance = max(1 / 12, min(2 / 3, 4 / tensor.numel()))
    draws = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device)
    towards = torch.where(draws < chance / 2, -torch.inf, torch.inf).to(tensor.dtype)
    moved = tensor.nextafter(towards)
    return torch.where(
        (draws < chance) & (tensor != 0) & tensor.isfinite() & moved.isfinite(), moved, tensor
    )
