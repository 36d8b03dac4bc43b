"""Reads gathered shards by other layouts, and finds the one that fits a tensor of the oracle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from parcheck.errors import UsageError
from parcheck.judge.case import Sharded
from parcheck.layouts import Layout, as_layout
from parcheck.layouts.fit import Candidate, candidate, candidates, fit, shapes_of

_MATCH = 0.1  # a relative distance: far above rounding, and far below that of a wrong layout
_MOST_READINGS = 96


class Reading(NamedTuple):
    sharded: Sharded
    layout: Layout


def placed(sharded: Sharded, layout: Layout, shape: Sequence[int]) -> Sharded:
    """The same shards, read by this layout. A member that has none is left out."""
    placements = [
        replace(layout.placement(shape, sharded.grid, member), held=shard is not None)
        for member, shard in enumerate(sharded.shards)
    ]
    return replace(sharded, layout=repr(layout), placements=placements)


def readings(sharded: Sharded, partials: bool = False) -> Iterator[Reading]:
    """Every way to read the shards that their shapes allow, the simplest first."""
    first = sharded.placements[0]
    options = candidates(sharded.grid, first.full_shape, shapes_of(sharded.shards), partials)
    for layout, placements in options[:_MOST_READINGS]:
        scaled = [each.scaled(1.0 if partials else first.weight) for each in placements]
        yield Reading(replace(sharded, layout=repr(layout), placements=scaled), layout)


def best_fit(
    sharded: Sharded,
    full: Tensor,
    known: Iterable[Layout | None] = (),
    earlier: tuple[Sharded, Tensor] | None = None,
) -> Reading | None:
    """Read shards by the first `known` layout that gives their shapes, or else by the nearest.

    `earlier` are the same tensor's shards and full value before the pass. A layout that was exact
    then is kept, so that values written to the wrong place do not pass for another layout.
    """
    if declared := _allowed(sharded, full, filter(None, known)):
        return Reading(placed(sharded, declared[0].layout, full.shape), declared[0].layout)
    exact = (
        [each.layout for distance, each in _ranked(*earlier) if distance == 0] if earlier else []
    )
    ranked = fit(_allowed(sharded, full, exact), sharded.shards, full) or _ranked(sharded, full)
    is_cut = any(shard is not None and shard.shape != full.shape for shard in sharded.shards)
    if is_cut and earlier and earlier[1].numel() and not exact:
        # Neither a known layout nor the start tells where the shards belong: only a match does.
        ranked = [each for each in ranked if each[0] < _MATCH and full.any()]
    elif not ranked and (exact or earlier is None):  # its shape is wrong, by any layout
        layout = exact[0] if exact else as_layout(None)
        with suppress(UsageError):
            return Reading(placed(sharded, layout, full.shape), layout)
    if not ranked:
        return None
    layout = ranked[0][1].layout
    best = placed(sharded, layout, full.shape)
    if layout.steps:
        best.layout += ", inferred"
    return Reading(best, layout)


def _allowed(sharded: Sharded, full: Tensor, layouts: Iterable[Layout]) -> list[Candidate]:
    if all(shard is None for shard in sharded.shards):
        return []
    shapes = shapes_of(sharded.shards)
    options = (candidate(layout, sharded.grid, tuple(full.shape), shapes) for layout in layouts)
    return [option for option in options if option is not None]


def _ranked(sharded: Sharded, full: Tensor) -> list[tuple[float, Candidate]]:
    options = candidates(sharded.grid, tuple(full.shape), shapes_of(sharded.shards))
    return fit(options, sharded.shards, full)
