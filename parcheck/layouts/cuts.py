"""The few ways of cutting a tensor that every layout comes down to, for one rank."""

from __future__ import annotations

import math

import torch
from msgspec import Struct
from torch import Tensor

Shape = tuple[int, ...]
Spans = tuple[tuple[int, int], ...]  # (start, length)


class Slices(Struct, frozen=True, tag=True, array_like=True):
    """Spans of one dimension, joined."""

    dim: int
    spans: Spans

    def shape(self, full: Shape) -> Shape:
        length = sum(length for _, length in self.spans)
        return (*full[: self.dim], length, *full[self.dim + 1 :])

    def take(self, full: Tensor) -> Tensor:
        parts = [full.narrow(self.dim, *span) for span in self.spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def put(self, full: Tensor, shard: Tensor) -> None:
        parts = shard.split([length for _, length in self.spans], self.dim)
        for span, part in zip(self.spans, parts, strict=True):
            full.narrow(self.dim, *span).copy_(part)


class Stripe(Struct, frozen=True, tag=True, array_like=True):
    """Every `step`-th element of one dimension."""

    dim: int
    start: int
    step: int

    def shape(self, full: Shape) -> Shape:
        length = len(range(self.start, full[self.dim], self.step))
        return (*full[: self.dim], length, *full[self.dim + 1 :])

    def take(self, full: Tensor) -> Tensor:
        return full[(*[slice(None)] * self.dim, slice(self.start, None, self.step))]

    def put(self, full: Tensor, shard: Tensor) -> None:
        self.take(full).copy_(shard)


class Elements(Struct, frozen=True, tag=True, array_like=True):
    """Spans of the flattened tensor, in a shape of their own. A span from -1 is zero padding."""

    spans: Spans
    shard_shape: Shape

    @classmethod
    def at(cls, index: Tensor) -> Elements:
        """Make the cut that takes the elements at these flat positions, where -1 is padding."""
        flat = index.flatten().cpu()
        before, after = flat[:-1], flat[1:]
        continues = torch.where(before < 0, after < 0, after == before + 1)
        firsts = [0, *((~continues).nonzero().flatten() + 1).tolist()] if len(flat) else []
        lengths = [
            end - first for first, end in zip(firsts, [*firsts[1:], len(flat)], strict=False)
        ]
        return cls(tuple(zip(flat[firsts].tolist(), lengths, strict=True)), tuple(index.shape))

    def shape(self, full: Shape) -> Shape:
        return self.shard_shape

    def take(self, full: Tensor) -> Tensor:
        flat = full.reshape(-1)
        parts = [flat[at : at + n] if at >= 0 else flat.new_zeros(n) for at, n in self.spans]
        return torch.cat([flat[:0], *parts]).reshape(self.shard_shape)

    def put(self, full: Tensor, shard: Tensor) -> None:
        flat = full.reshape(-1)  # a copy if `full` is a strided view
        parts = shard.reshape(-1).split([length for _, length in self.spans]) if self.spans else ()
        for (start, length), part in zip(self.spans, parts, strict=True):
            if start >= 0:
                flat[start : start + length] = part
        if flat.data_ptr() != full.data_ptr():
            full.copy_(flat.view(full.shape))


Cut = Slices | Stripe | Elements


def chunk(length: int, position: int, count: int) -> tuple[int, int]:
    """The span that torch.chunk gives a position; empty where it gives none."""
    size = math.ceil(length / count)
    start = min(position * size, length)
    return start, min(size, length - start)
