"""Lay a shard out in memory as its full tensor is, so that a kernel meets the same strides."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from parcheck.hashing import bytes_of

_FAR = 4096  # elements: a larger offset is cut down to one with the same alignment
POISON = 0xFF  # a byte: NaN in floats, and -1 in signed integers


def strided_like(values: Tensor, model: Tensor) -> Tensor:
    """Copy the values into new memory, with the model's order of dimensions, gaps and offset.

    Elements share memory as the model's do, after `expand` or `unfold`, if their values allow it.
    """
    values = values.detach()
    if type(values) is not Tensor:  # a subclass may have no memory of its own
        return values.clone()
    is_plain = model.is_contiguous() and not model.storage_offset()
    if is_plain or values.dim() != model.dim() or not values.numel():
        return values.clone(memory_format=torch.contiguous_format)
    offset = int(model.storage_offset())
    offset = min(offset, _FAR + offset % _FAR)
    strides = _strides(values.shape, model, may_overlap=True)
    apart = _strides(values.shape, model, may_overlap=False)
    copy = with_strides(values, strides, offset)
    if strides == apart or bytes_of(copy).equal(bytes_of(values)):
        return copy
    return with_strides(values, apart, offset)


def with_strides(values: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    """Copy the values into new memory with these strides. What lies between them is NaN."""
    last = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    # A kernel that takes an expanded tensor for a dense one must not read past the end.
    length = offset + max(last + 1, values.numel())
    memory = values.new_full([length * values.itemsize], POISON, dtype=torch.uint8)
    copy = values.new_empty(0).set_(memory.untyped_storage(), offset, values.shape, strides)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = values[distinct]
    return copy


def _strides(shape: Sequence[int], model: Tensor, may_overlap: bool) -> list[int]:
    """Leave, after each dimension of this shape, the gap that the model has there."""
    strides, own_span, models_span = list(model.stride()), 1, 1
    for dim in sorted(range(model.dim()), key=lambda dim: (model.stride(dim), -dim)):
        if model.size(dim) == shape[dim] == 1 or (may_overlap and not model.stride(dim)):
            continue
        gap = model.stride(dim) - models_span
        strides[dim] = max(1, own_span + (gap if may_overlap else max(gap, 0)))
        own_span = strides[dim] * shape[dim]
        models_span = max(1, model.stride(dim) * model.size(dim))
    return strides
