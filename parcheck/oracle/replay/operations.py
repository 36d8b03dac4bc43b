"""What every draw and choice has in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.hooks import torch_private
from parcheck.layouts import dtensor


class Operation:
    """One call. Its outcome is laid out in rows, like the values by which it is recognised."""

    kind: str  # in words, for messages; only calls of one kind match each other
    by_row = False  # whether an outcome belongs to a whole row of values, or to each element

    def __init__(self, tensor: Tensor):
        self.tensor = tensor

    @cached_property
    def values(self) -> Tensor:
        return local(self.tensor)


Reader = Callable[..., Operation | None]
"""From a function and its arguments to the operation, if this call is one that is replayed."""


def is_readable(value: Any, any_dtype: bool = False) -> bool:
    """Whether this is a tensor of floats, and this rank holds values of it and not a partial."""
    if not isinstance(value, Tensor):
        return False
    if not (any_dtype or (value.is_floating_point() and value.element_size() > 1)):
        return False
    if dtensor.is_dtensor(value):
        if any(placement.is_partial() for placement in value.placements):  # type: ignore[attr-defined]
            return False
        value = torch_private.local_tensor(value)
    plain = type(value) in (Tensor, nn.Parameter) or type(value).__name__ == "AsyncCollectiveTensor"
    return plain and value.numel() > 0 and torch_private.is_ordinary(value)


def local(value: Any) -> Any:
    return dtensor.local(value).detach() if isinstance(value, Tensor) else value


def spellings(*names: str) -> list[Any]:
    """Each name as a function of torch and as a method, where it is one."""
    return [getattr(owner, n) for n in names for owner in (torch, Tensor) if hasattr(owner, n)]


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
