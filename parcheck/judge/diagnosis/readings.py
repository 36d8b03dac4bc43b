"""Other ways to read the same pieces: the layouts that their shapes allow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import permutations, product

from parcheck.errors import UsageError
from parcheck.judge.case import Spread
from parcheck.layouts import Flat, Grid, Layout, Packed, Partial, Seat, Shard, Striped, Zigzag
from parcheck.layouts.cuts import Shape
from parcheck.layouts.kinds import Chain, Step

_MOST = 96  # readings of one tensor


def readings(spread: Spread, sums: bool = False) -> Iterator[Spread]:
    """The simplest first. With `sums`, ranks may also hold terms."""
    shapes = tuple(None if piece is None else tuple(piece.shape) for piece in spread.pieces)
    weight = 1.0 if sums else spread.seats[0].weight
    for layout, seats in _layouts(spread.grid, spread.seats[0].full_shape, shapes, sums):
        yield replace(spread, layout=repr(layout), seats=[seat.scaled(weight) for seat in seats])


@lru_cache(maxsize=256)
def _layouts(
    grid: Grid, full: Shape, shapes: tuple[Shape | None, ...], sums: bool
) -> list[tuple[Layout, list[Seat]]]:
    axes = [name for name in grid.names if grid.size([name]) > 1]
    found: dict[tuple[Seat, ...], Layout] = {}
    for count in range(min(len(axes), 3) + 1):
        for names in permutations(axes, count):
            for steps in product(*(_steps(grid, name, full, sums, count > 2) for name in names)):
                if len(found) < _MOST and (seats := _seats(Chain(steps), grid, full, shapes)):
                    found.setdefault(seats, Chain(steps))
    return [(layout, list(seats)) for seats, layout in found.items()]


def _steps(grid: Grid, name: str, full: Shape, sums: bool, few: bool) -> Iterator[Step]:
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


def _seats(
    layout: Layout, grid: Grid, full: Shape, shapes: tuple[Shape | None, ...]
) -> tuple[Seat, ...]:
    seats = []
    for member, shape in enumerate(shapes):
        try:
            seat = layout.seat(full, grid, member)
        except UsageError:
            return ()
        if shape not in (None, seat.shape):
            return ()
        seats.append(replace(seat, held=shape is not None))
    return tuple(seats)
