"""Guess a layout that nobody has declared: list those that the shapes allow, and try the values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import permutations, product
from typing import NamedTuple

from torch import Tensor

from parcheck.errors import UsageError
from parcheck.layouts.cuts import Shape
from parcheck.layouts.grid import Grid
from parcheck.layouts.kinds import (
    AxisLayout,
    Chain,
    Flat,
    Layout,
    OnRank,
    Packed,
    Partial,
    Shard,
    Striped,
    Zigzag,
)
from parcheck.layouts.placement import Placement
from parcheck.layouts.shards import assemble, versions, widened

Shapes = tuple[Shape | None, ...]  # each member's, and None where it holds nothing

_PARTS = (3, 2, 4)  # q, k and v; gate and up; an LSTM's gates
_MOST_AXES = 3  # of which only plain shards and sums are tried: the choices multiply


class Candidate(NamedTuple):
    layout: Layout
    placements: tuple[Placement, ...]


def shapes_of(shards: Sequence[Tensor | None]) -> Shapes:
    return tuple(None if shard is None else tuple(shard.shape) for shard in shards)


def candidate(layout: Layout, grid: Grid, full: Shape, shapes: Shapes) -> Candidate | None:
    """Place every member by this layout, if that gives each holder the shape that it has."""
    placements = []
    for member, shape in enumerate(shapes):
        try:
            placement = layout.placement(full, grid, member)
        except UsageError:
            return None
        if shape not in (None, placement.shape):
            return None
        placements.append(replace(placement, held=shape is not None))
    return Candidate(layout, tuple(placements))


@lru_cache(maxsize=256)
def candidates(grid: Grid, full: Shape, shapes: Shapes, partials: bool = False) -> list[Candidate]:
    """List the layouts that give the holders these shapes, the simplest first.

    With `partials`, the ranks may also hold partial sums.
    """
    if all(shape is None for shape in shapes):
        return []
    found: dict[tuple[Placement, ...], Candidate] = {}
    for count in range(_MOST_AXES + 1):
        for axes in permutations(grid.wide_axes, count):
            choices = [_plain_steps(grid, axis, full, partials) for axis in axes]
            if count < _MOST_AXES:
                for steps, axis in zip(choices, axes, strict=True):
                    steps += _rarer_steps(grid, axis, full, shapes)
            for chosen in product(*choices):
                if fitting := candidate(Chain(chosen), grid, full, shapes):
                    found.setdefault(fitting.placements, fitting)
    return list(found.values())


def _plain_steps(grid: Grid, name: str, full: Shape, partials: bool) -> list[AxisLayout]:
    axis = grid.argument(name)
    steps: list[AxisLayout] = [Shard(dim, axis=axis) for dim in range(len(full))]
    if partials:
        steps += [Partial("sum", axis=axis), Partial("avg", axis=axis)]
    return steps


def _rarer_steps(grid: Grid, name: str, full: Shape, shapes: Shapes) -> Iterator[AxisLayout]:
    axis = grid.argument(name)
    holder = next(member for member, shape in enumerate(shapes) if shape is not None)
    line = [shapes[member] or () for member in grid.peers(holder, [name])]
    for dim, length in enumerate(full):
        if length > 1:
            yield from (Packed(dim, parts, axis=axis) for parts in _PARTS)
            yield from (Zigzag(dim, axis=axis), Striped(dim, axis=axis))
        if all(len(shape) == len(full) for shape in line):
            yield Shard(dim, sizes=tuple(shape[dim] for shape in line), axis=axis)
    yield Flat(axis=axis)


def fit(
    options: Iterable[Candidate], shards: Sequence[Tensor | None], full: Tensor
) -> list[tuple[float, Candidate]]:
    """Rank candidates by how far from `full` each puts the shards, as a share of its norm."""
    moved = {id(shard): shard.to(full.device) for shard in shards if shard is not None}
    shards = [moved.get(id(shard)) for shard in shards]
    size, ranked = _norm(full) or 1.0, []
    for option in options:
        whole = assemble(option.placements, shards, next(versions(option.placements, shards)))
        ranked.append((_norm(_exact(whole) - _exact(full)) / size, option))
    return sorted(ranked, key=lambda each: each[0])


def _exact(tensor: Tensor) -> Tensor:
    return widened(tensor.detach()) if tensor.is_complex() else tensor.detach().double()


def _norm(tensor: Tensor) -> float:
    return float(_exact(tensor).abs().nan_to_num(0, 0, 0).norm())


def presence(grid: Grid, holds: Sequence[bool]) -> Layout:
    """The OnRank steps that the holders have in common, or no steps."""
    steps = []
    for name in grid.wide_axes:
        positions = {grid.position(member, [name]) for member, held in enumerate(holds) if held}
        if len(positions) == 1:
            steps.append(OnRank(positions.pop(), axis=grid.argument(name)))
    return Chain(tuple(steps))
