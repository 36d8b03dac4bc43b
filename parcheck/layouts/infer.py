"""Work out the layout of a parameter from its values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations, product

import torch
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.layouts.cuts import Shape, Slices, Spans
from parcheck.layouts.grid import Grid
from parcheck.layouts.kinds import AxisLayout, Chain, Flat, Layout, OnRank, Packed, Shard, Striped
from parcheck.layouts.placement import Placement

_PARTS = (2, 3, 4)  # gate and up; q, k and v; an LSTM's gates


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


@lru_cache(maxsize=256)
def candidates(grid: Grid, full: Shape, shapes: tuple[Shape | None, ...]) -> list[Layout]:
    """The layouts, along one mesh axis or two, that give every holder the shape that it has."""
    axes = [name for name in grid.names if grid.size([name]) > 1]
    found: list[Layout] = []
    for names in [*permutations(axes, 1), *permutations(axes, 2)]:
        for steps in product(*(_steps(grid, name, full, shapes) for name in names)):
            if _gives(Chain(steps), grid, full, shapes):
                found.append(Chain(steps))
    return found


def _steps(
    grid: Grid, name: str, full: Shape, shapes: Sequence[Shape | None]
) -> Iterator[AxisLayout]:
    axis = name if len(grid.names) > 1 else None
    holder = next(member for member, shape in enumerate(shapes) if shape is not None)
    line = [shapes[member] or () for member in grid.peers(holder, [name])]
    for dim in range(len(full)):
        yield Shard(dim, axis=axis)
        yield from (Packed(dim, parts, axis=axis) for parts in _PARTS)
        yield Striped(dim, axis=axis)
        if all(len(shape) == len(full) for shape in line):
            yield Shard(dim, sizes=tuple(shape[dim] for shape in line), axis=axis)
    yield Flat(axis=axis)


def _gives(layout: Layout, grid: Grid, full: Shape, shapes: Sequence[Shape | None]) -> bool:
    try:
        return all(
            shape is None or layout.placement(full, grid, member).shape == shape
            for member, shape in enumerate(shapes)
        )
    except UsageError:
        return False


def find_spans(full: Tensor, piece: Tensor) -> tuple[int, Spans] | None:
    """The piece as the fewest spans of one dimension of `full`, if only one such reading exists."""
    if piece.dim() != full.dim():
        return None
    differing = [dim for dim in range(full.dim()) if piece.size(dim) != full.size(dim)]
    if len(differing) != 1:
        return None
    dim = differing[0]
    both = torch.cat([full, piece.to(full)], dim).movedim(dim, 0)
    labels = (
        both.reshape(len(both), -1).float().cpu().unique(dim=0, return_inverse=True)[1].tolist()
    )
    whole, own = labels[: full.size(dim)], labels[full.size(dim) :]
    places = defaultdict(list)
    for at, label in enumerate(whole):
        places[label].append(at)
    spans: list[tuple[int, int]] = []
    while own:
        runs = sorted((_run(whole[at:], own), at) for at in places[own[0]])
        if not runs or (len(runs) > 1 and runs[-1][0] == runs[-2][0]):
            return None
        length, start = runs[-1]
        spans.append((start, length))
        own = own[length:]
    return dim, tuple(spans)


def _run(a: list[int], b: list[int]) -> int:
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
        packed = Packed(dim, sizes, axis=name if len(grid.names) > 1 else None)
        if sum(sizes) == full[dim] and all(
            packed.placement(full, grid, member).cuts == (Slices(dim, own),)
            for member, own in enumerate(spans)
        ):
            return packed
    return Listed(dim, tuple(spans))


def presence(grid: Grid, holds: Sequence[bool]) -> Layout:
    """The OnRank steps that the holders have in common, or no steps."""
    steps = []
    for name in grid.names:
        positions = {grid.position(member, [name]) for member, held in enumerate(holds) if held}
        if len(positions) == 1 and grid.size([name]) > 1:
            steps.append(OnRank(positions.pop(), axis=name if len(grid.names) > 1 else None))
    return Chain(tuple(steps))
