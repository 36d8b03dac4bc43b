"""Find a parameter's shards among the oracle's values, where no named layout gives them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parcheck.layouts.cuts import Shape, Slices, Spans
from parcheck.layouts.grid import Grid
from parcheck.layouts.kinds import AxisLayout, Layout, Packed
from parcheck.layouts.placement import Placement


@dataclass(frozen=True, repr=False)
class Listed(AxisLayout):
    """Each member's own spans of one dimension, such as key heads repeated over several ranks."""

    dim: int
    spans: tuple[Spans, ...]

    def axes(self, grid: Grid) -> tuple[str, ...]:
        return grid.names

    def apply(self, placement: Placement, position: int, count: int) -> Placement:
        spans = self.spans[position]
        if not spans:
            return replace(placement, held=False)
        return replace(placement.cut(Slices(self.dim, spans)), irregular=True)

    def __repr__(self) -> str:
        each = ["+".join(f"{at}:{at + n}" for at, n in spans) or "-" for spans in self.spans]
        return f"dim {self.dim} by rank: {', '.join(each)}"


def find_spans(full: Tensor, shard: Tensor) -> tuple[int, Spans] | None:
    """Express a shard as the fewest spans of one dimension of `full`, if only one way does."""
    if shard.dim() != full.dim():
        return None
    differing = [dim for dim in range(full.dim()) if shard.size(dim) != full.size(dim)]
    if len(differing) != 1:
        return None
    dim = differing[0]
    both = torch.cat([full, shard.to(full)], dim).movedim(dim, 0)
    labels = (
        both.reshape(len(both), -1).float().cpu().unique(dim=0, return_inverse=True)[1].tolist()
    )
    whole, own = labels[: full.size(dim)], labels[full.size(dim) :]
    places = defaultdict(list)
    for at, label in enumerate(whole):
        places[label].append(at)
    spans: list[tuple[int, int]] = []
    while own:
        runs = sorted((_common_length(whole[at:], own), at) for at in places[own[0]])
        if not runs or (len(runs) > 1 and runs[-1][0] == runs[-2][0]):
            return None
        length, start = runs[-1]
        spans.append((start, length))
        own = own[length:]
    return dim, tuple(spans)


def _common_length(a: list[int], b: list[int]) -> int:
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def from_spans(grid: Grid, full: Shape, dim: int, spans: Sequence[Spans]) -> Layout | None:
    """The members' spans as a layout, by a known name if it has one. None if they leave gaps."""
    covered = {at for own in spans for start, n in own for at in range(start, start + n)}
    if len(covered) < full[dim]:
        return None
    for name in grid.names:
        sizes = tuple(length * grid.size([name]) for _, length in spans[0])
        packed = Packed(dim, sizes, axis=grid.argument(name))
        if sum(sizes) == full[dim] and all(
            packed.placement(full, grid, member).cuts == (Slices(dim, own),)
            for member, own in enumerate(spans)
        ):
            return packed
    return Listed(dim, tuple(spans))
