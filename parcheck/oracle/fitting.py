"""On the root: the layout under which the ranks' pieces come nearest to a known tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from parcheck.errors import UsageError
from parcheck.judge.case import Sharded
from parcheck.layouts import Layout, Zigzag, infer
from parcheck.layouts.pieces import widened


def placed(sharded: Sharded, layout: Layout, shape: Sequence[int]) -> Sharded:
    """The same pieces, read by this layout. A member that has none is left out."""
    placements = [
        replace(layout.placement(shape, sharded.grid, member), held=piece is not None)
        for member, piece in enumerate(sharded.pieces)
    ]
    return replace(sharded, layout=repr(layout), placements=placements)


def best_fit(
    sharded: Sharded,
    full: Tensor,
    known: Iterable[Layout | None] = (),
    earlier: tuple[Sharded, Tensor] | None = None,
) -> tuple[Sharded, Layout] | None:
    """The first `known` layout that gives the pieces their shapes, or else the nearest in value.

    `earlier` are the same tensor's pieces and full value before the pass. A layout that was exact
    then is kept, so that values written to the wrong place do not pass for another layout.
    """
    for layout in filter(None, known):
        if found := _fitting(sharded, full, [layout]):
            return found[0]
    was = _fitting(*earlier, _candidates(*earlier)) if earlier else []
    exact = [layout for each, layout in was if earlier and _distance(each, earlier[1]) == 0]
    found = _fitting(sharded, full, exact) or _fitting(sharded, full, _candidates(sharded, full))
    is_cut = any(piece is not None and piece.shape != full.shape for piece in sharded.pieces)
    if is_cut and earlier and earlier[1].numel() and not exact:
        # Neither a known layout nor the start tells where the pieces belong: only a match does.
        found = [each for each in found if _distance(each[0], full) < _MATCH * _size(full)]
    elif not found and (exact or earlier is None):  # its shape is wrong, by any layout
        layout = exact[0] if exact else infer.presence(sharded.grid, [True] * len(sharded.grid))
        with suppress(UsageError):
            return placed(sharded, layout, full.shape), layout
    if not found:
        return None
    best, layout = min(found, key=lambda each: _distance(each[0], full))
    return replace(best, layout=best.layout + ", inferred" * bool(layout.steps)), layout


_MATCH = 0.1  # a relative distance: far above rounding, and far below that of a wrong layout


def _candidates(sharded: Sharded, full: Tensor) -> list[Layout]:
    grid = sharded.grid
    shapes = tuple(None if piece is None else tuple(piece.shape) for piece in sharded.pieces)
    if not any(shape is not None for shape in shapes):
        return []
    zigzags = [Zigzag(dim, axis=axis) for dim in range(full.dim()) for axis in grid.names]
    whole = infer.presence(grid, [True] * len(grid))
    return [whole, *infer.candidates(grid, tuple(full.shape), shapes), *zigzags]


def _fitting(
    sharded: Sharded, full: Tensor, layouts: Iterable[Layout]
) -> list[tuple[Sharded, Layout]]:
    found = []
    for layout in layouts:
        with suppress(UsageError):
            if not (each := placed(sharded, layout, full.shape)).misfit():
                found.append((each, layout))
    return found


def _distance(sharded: Sharded, full: Tensor) -> float:
    ours, theirs = widened(sharded.to(full.device).full()), widened(full.detach())
    if not theirs.is_complex():
        ours, theirs = ours.double(), theirs.double()
    return float((ours - theirs).abs().nan_to_num(0, 0, 0).norm())


def _size(full: Tensor) -> float:
    return math.sqrt(float(widened(full).abs().double().nan_to_num(0, 0, 0).square().sum()))
