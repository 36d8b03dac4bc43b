"""The bytes that a tensor covers, and whether two tensors share any."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# Whether two views with gaps meet is a hard problem in general. Real views take a few steps.
_STEPS_TO_SOLVE = 10_000


class AddressRange(NamedTuple):
    """The addresses from a tensor's first byte to its last."""

    start: int
    end: int
    # Only of a view with gaps: its shape and strides in bytes, with an element as the last dim.
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @staticmethod
    def of(tensor: Tensor) -> AddressRange:
        """The tensor must be strided."""
        start, size = tensor.data_ptr(), tensor.itemsize
        if tensor.is_contiguous() or not tensor.numel():
            return AddressRange(start, start + tensor.nbytes)
        dims = [(1, size)]
        for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride * size == dims[-1][0] * dims[-1][1]:
                dims[-1] = (dims[-1][0], dims[-1][1] * length)
            elif stride and length > 1:
                dims.append((stride * size, length))
        end = start + sum(stride * (length - 1) for stride, length in dims) + 1
        strides, shape = zip(*reversed(dims), strict=True)
        return (
            AddressRange(start, end, shape, strides) if len(dims) > 1 else AddressRange(start, end)
        )

    def within(self, other: AddressRange) -> bool:
        return not other.shape and other.start <= self.start < self.end <= other.end

    def overlaps(self, other: AddressRange) -> bool:
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if not self.shape and not other.shape:
            return True
        try:
            return np.shares_memory(self._outline(), other._outline(), _STEPS_TO_SOLVE)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return False

    def _outline(self) -> Any:
        """An array at these addresses, which may be a GPU's. It must never be read."""
        interface = {
            "version": 3,
            "typestr": "|u1",
            "data": (self.start, True),
            "shape": self.shape or (self.end - self.start,),
            "strides": self.strides or None,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))
