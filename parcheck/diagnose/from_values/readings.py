"""Other ways to read the same pieces: the layouts that their shapes allow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import permutations, product

from parcheck.errors import UsageError
from parcheck.judge.case import Sharded
from parcheck.layouts import Flat, Grid, Layout, Packed, Partial, Placement, Shard, Striped, Zigzag
from parcheck.layouts.cuts import Shape
from parcheck.layouts.kinds import AxisLayout, Chain

_MOST = 96  # readings of one tensor


def readings(sharded: Sharded, sums: bool = False) -> Iterator[Sharded]:
    """The simplest first. With `sums`, ranks may also hold terms."""
    shapes = tuple(None if piece is None else tuple(piece.shape) for piece in sharded.pieces)
    weight = 1.0 if sums else sharded.placements[0].weight
    for layout, placements in _layouts(
        sharded.grid, sharded.placements[0].full_shape, shapes, sums
    ):
        yield replace(
            sharded,
            layout=repr(layout),
            placements=[placement.scaled(weight) for placement in placements],
        )


@lru_cache(maxsize=256)
def _layouts(
    grid: Grid, full: Shape, shapes: tuple[Shape | None, ...], sums: bool
) -> list[tuple[Layout, list[Placement]]]:
    axes = [name for name in grid.names if grid.size([name]) > 1]
    found: dict[tuple[Placement, ...], Layout] = {}
    for count in range(min(len(axes), 3) + 1):
        for names in permutations(axes, count):
            for steps in product(*(_steps(grid, name, full, sums, count > 2) for name in names)):
                if len(found) < _MOST and (
                    placements := _placements(Chain(steps), grid, full, shapes)
                ):
                    found.setdefault(placements, Chain(steps))
    return [(layout, list(placements)) for placements, layout in found.items()]


def _steps(grid: Grid, name: str, full: Shape, sums: bool, few: bool) -> Iterator[AxisLayout]:
    axis = name if len(grid.names) > 1 else None
    dims = [dim for dim, length in enumerate(full) if length > 1]
    yield from (Shard(dim, axis=axis) for dim in dims)
    if sums:
        yield from (Partial(op, axis=axis) for op in ("sum", "avg"))
    for dim in [] if few else dims:
        yield from (Packed(dim, parts, axis=axis) for parts in (3, 2, 4))
        yield from (Zigzag(dim, axis=axis), Striped(dim, axis=axis))
    if not few and len(full) > 1:
        yield Flat(axis=axis)


def _placements(
    layout: Layout, grid: Grid, full: Shape, shapes: tuple[Shape | None, ...]
) -> tuple[Placement, ...]:
    placements = []
    for member, shape in enumerate(shapes):
        try:
            placement = layout.placement(full, grid, member)
        except UsageError:
            return ()
        if shape not in (None, placement.shape):
            return ()
        placements.append(replace(placement, held=shape is not None))
    return tuple(placements)
