"""Keep a whole computation in one precision, whatever casts its author wrote."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parcheck.hooks import torch_private
from parcheck.hooks.interception import without_autocast

HALVES = torch.float16, torch.bfloat16

_CASTS = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
_IN_PLACE = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_TF32_BITS = -(1 << 13)  # of a float32: the sign, the exponent and ten bits of the mantissa


class Widening(TorchFunctionMode):
    """Lifts casts and operands to `dtype`, so that a norm written in float32 has a wider truth.

    An operation that refuses `dtype` runs in the first of `lower` that it takes, and is listed in
    `narrowed` with that dtype.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        lower: Sequence[torch.dtype] = (),
        lifted: Collection[torch.dtype] = (torch.float32, *HALVES),
    ):
        super().__init__()
        self.dtype, self._lower = dtype, lower
        self.narrower = {kind for kind in lifted if kind.itemsize < dtype.itemsize}
        self.narrowed: dict[str, torch.dtype] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("view", "__get__"):  # view(dtype) is about bits, not values
            return func(*args, **kwargs)
        if _CASTS.get(func) in self.narrower:
            return args[0].to(self.dtype)
        # A constant that the oracle closes over is widened only where it meets a wide tensor.
        mixed = self._any_wide([*args, *kwargs.values()])
        kept = int(name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        wide = (*args[:kept], *(self._widen(value, mixed) for value in args[kept:]))
        named = {k: v if k == "out" else self._widen(v, mixed) for k, v in kwargs.items()}
        try:
            if self.dtype == torch.float64:  # which autocast leaves alone
                return func(*wide, **named)
            with without_autocast():
                return func(*wide, **named)
        except Exception as error:
            if not mixed or is_out_of_memory(error) or torch_private.ends_recomputation(error):
                raise
            for dtype in self._lower:
                if (result := self._narrowly(dtype, func, args, kwargs)) is not None:
                    self.narrowed[name.removesuffix(".default")] = dtype
                    return result
            raise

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

    def _narrowly(self, dtype: torch.dtype, func: Any, args: Any, kwargs: Any) -> Any:
        """Retry a call in `dtype`. None if that fails too, or writes to its copied arguments."""
        versions: list[tuple[Tensor, int | None]] = []

        def narrow(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype == self.dtype:
                value = value.to(dtype)
                versions.append((value, torch_private.version(value)))
            return dtype if value is self.dtype else value

        args, kwargs = torch_private.tree_map(narrow, (args, kwargs))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if torch_private.ends_recomputation(error):
                raise
            return None
        if any(torch_private.version(copy) != before for copy, before in versions):
            return None
        return torch_private.tree_map(lambda value: self._widen(value, True), result)


@contextmanager
def at_least(dtype: torch.dtype, lower: Sequence[torch.dtype] = ()) -> Iterator[Widening]:
    """Casts to narrower floats, and tensors made without a dtype, give `dtype` instead."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with Widening(dtype, lower) as widening:
            yield widening
    finally:
        torch.set_default_dtype(before)


class TensorFloat32(torch_private.DispatchMode):
    """Matrix products drop the last 13 bits of float32 operands, as tensor cores do, on any device.

    It works below autograd so that the products of the backward pass do so too.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        factors = _FACTORS.get(func.overloadpacket.__name__, ())
        args = [_as_tf32(value) if at in factors else value for at, value in enumerate(args)]
        return func(*args, **(kwargs or {}))


_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
    "convolution_backward": (0, 1, 2),
}


def _as_tf32(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return tensor
    return (tensor.view(torch.int32) & _TF32_BITS).view(torch.float32)


def is_out_of_memory(error: BaseException) -> bool:
    on_host = "can't allocate memory" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


def is_fp8(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A detached copy, in `dtype` if it holds floats. Always a copy: gradients must not add up.

    fp8 values stay as they are. Like integers they are exact, and what takes them takes no other.
    """
    inexact = (tensor.is_floating_point() and not is_fp8(tensor.dtype)) or tensor.is_complex()
    if dtype is None or not inexact:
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
    draws = torch.rand(tensor.shape, generator=generator, device=generator.device).to(tensor.device)
    towards = torch.where(draws < chance / 2, -torch.inf, torch.inf).to(tensor.dtype)
    moved = tensor.nextafter(towards)
    return torch.where(
        (draws < chance) & (tensor != 0) & tensor.isfinite() & moved.isfinite(), moved, tensor
    )
