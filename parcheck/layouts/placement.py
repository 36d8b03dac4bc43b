"""What one rank holds of one tensor: a layout, worked out for a shape and a place in the mesh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parcheck.layouts.cuts import Cut, Shape


@dataclass(frozen=True)
class Placement:
    """One rank's part of a tensor, which is `weight` times a sum of partials: a cut of one."""

    full_shape: Shape
    cuts: tuple[Cut, ...] = ()
    partial: int = 0  # which of them
    partials: int = 1  # how many there are
    weight: float = 1.0
    held: bool = True
    irregular: bool = False  # its cut may overlap another rank's

    @property
    def shape(self) -> Shape:
        shape = self.full_shape
        for cut in self.cuts:
            shape = cut.shape(shape)
        return shape

    def cut(self, cut: Cut) -> Placement:
        return replace(self, cuts=(*self.cuts, cut))

    def scaled(self, factor: float) -> Placement:
        return replace(self, weight=self.weight * factor)

    def take(self, full: Tensor) -> Tensor:
        """This rank's elements of a tensor of the full shape. It may be a view."""
        for cut in self.cuts:
            full = cut.take(full)
        return full

    def put(self, full: Tensor, shard: Tensor) -> None:
        _put(full, shard, self.cuts)

    def positions(self) -> Tensor:
        """The flat position in the full tensor of each element held; -1 for padding."""
        return self.take(numbered(self.full_shape)) - 1


def numbered(shape: Shape) -> Tensor:
    """Elements numbered from 1, so that zero padding stands out."""
    return torch.arange(1, math.prod(shape) + 1, device="cpu").view(shape)


def _put(full: Tensor, shard: Tensor, path: Sequence[Cut]) -> None:
    if not path:
        full.copy_(shard)
    elif len(path) == 1:
        path[0].put(full, shard)
    else:
        inner = path[0].take(full).clone()
        _put(inner, shard, path[1:])
        path[0].put(full, inner)
