"""The right values in the wrong order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import torch
from torch import Tensor

from parcheck.diagnose.values.finding import (
    Clues,
    Finding,
    actual,
    axis_sets,
    explains,
    name_axes,
    runs,
    truth,
)
from parcheck.diagnose.values.readings import readings
from parcheck.judge.case import Case, Sharded
from parcheck.layouts import Placement

_MOST_ROWS, _MOST_WORK = 4096, 1 << 28  # rows are matched all against all, on some columns
_MOST_SORTED = 1 << 24


def permuted(case: Case, clues: Clues) -> Finding | None:
    values, full = actual(case), truth(case)
    if full.numel() < 2 or full.is_complex():
        return None
    # No order changes the sum of squares, which spares the search in most failures.
    size = float(values.square().mean().sqrt())
    if abs(size - case.baseline.size) > 4 * case.baseline.limit:
        return None
    searches = [_other_layout, _rows_moved, _dims_swapped, _any_order]
    if case.measure.error < size / 8:  # few values are out of place, if any
        searches = [_rows_moved, _any_order]
    for search in searches:
        if words := search(case):
            return Finding("permuted", f"it has the right values in the wrong order: {words}")
    return None


def _other_layout(case: Case) -> str | None:
    sharded, grid = case.sharded, case.sharded.grid
    if any(placement.terms > 1 for placement in sharded.placements):
        return None
    declared = sharded.layout.removesuffix(", inferred")
    for other in readings(sharded):
        if other.placements != sharded.placements and explains(case, other.full()):
            advice = " Cut a fused weight part by part." * ("Packed" in declared + other.layout)
            return f"the pieces match the oracle as {other.layout}, not as {declared}.{advice}"
    if any(placement.cuts for placement in sharded.placements):
        return None
    for cut, joined in _regathered(sharded, actual(case)):
        if explains(case, joined):
            return cut
    for axes in axis_sets(grid):  # of a gather
        count = grid.size(axes)
        for dim, length in enumerate(case.baseline.truth.shape):
            blocks = actual(case).chunk(count, dim)
            if not length % count and explains(case, torch.cat(blocks[::-1], dim)):
                return (
                    f"its {count} blocks of dim {dim} are in reverse, over {name_axes(grid, axes)}."
                )
    return None


def _regathered(sharded: Sharded, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A whole tensor, as if its pieces were cut by one layout and joined by another."""
    grid, shape = sharded.grid, tuple(whole.shape)
    for axes in axis_sets(grid):
        count = grid.size(axes)
        for dim in (dim for dim, length in enumerate(shape) if not length % count):
            blocks = whole.chunk(count, dim)
            places = [grid.position(member, axes) for member in range(len(grid))]
            cut = replace(
                sharded,
                placements=[Placement(shape)] * len(grid),
                pieces=[blocks[p] for p in places],
            )
            for other in readings(cut):
                words = f"it was cut as {other.layout}, and the pieces were joined end to end."
                yield words, other.full()
                taken = {
                    p: placement.take(whole)
                    for p, placement in zip(places, other.placements, strict=True)
                }
                words = f"it was cut into plain chunks, and they were joined as {other.layout}."
                yield words, torch.cat([taken[place] for place in range(count)], dim)


def _rows_moved(case: Case) -> str | None:
    values, full = actual(case), truth(case)
    for dim, length in enumerate(full.shape):
        if not 1 < length <= _MOST_ROWS or (full.numel() < 4 * length and not _is_sharp(case)):
            continue
        ours, theirs = (t.movedim(dim, 0).reshape(length, -1) for t in (values, full))
        step = math.ceil(ours.size(1) * length**2 / _MOST_WORK)
        mode = "donot_use_mm_for_euclid_dist"  # the other loses half the digits
        distances = torch.cdist(ours[:, ::step], theirs[:, ::step], compute_mode=mode)
        sources = _paired(distances)
        back = torch.tensor(sources, device=full.device).argsort()
        if explains(case, values.index_select(dim, back)):
            return _word_order(case, sources, dim)
    return None


def _paired(distances: Tensor) -> list[int]:
    """A different column for each row: its nearest, where rows repeat the nearest that is free."""
    nearest: list[int] = distances.argmin(1).tolist()
    if len(set(nearest)) == len(nearest):
        return nearest
    distances = distances.cpu().clone()
    for row in distances.amin(1).argsort().tolist():
        nearest[row] = int(distances[row].argmin())
        distances[:, nearest[row]] = math.inf
    return nearest


def _word_order(case: Case, sources: list[int], dim: int) -> str:
    length, stretches = len(sources), runs(sources)
    if sources == list(range(length))[::-1] and length > 2:
        return f"dim {dim} is reversed."
    listed = [f"{a}:{b + 1}" if b > a else str(a) for a, b in stretches]
    order = ", ".join(listed[:8] + ["..."] * (len(listed) > 8))
    words = f"along dim {dim} it holds the oracle's rows {order}."
    for count in {case.sharded.grid.size(axes) for axes in axis_sets(case.sharded.grid)}:
        if not length % count and all(first % (length // count) == 0 for first, _ in stretches):
            return f"{words} Whole shards have changed places: check the order of the ranks."
    return words


def _dims_swapped(case: Case) -> str | None:
    """A reshape where a transpose was needed, or the other way about."""
    values, shape = actual(case), case.baseline.truth.shape
    for order in list(permutations(range(len(shape))))[1:] if len(shape) <= 4 else ():
        back = sorted(range(len(order)), key=order.__getitem__)
        if explains(case, values.reshape([shape[dim] for dim in order]).permute(back)):
            return f"it is the oracle's permute{order}, in the shape that it had before."
    return None


def _any_order(case: Case) -> str | None:
    values, full = actual(case).flatten(), truth(case).flatten()
    if len(full) > _MOST_SORTED:
        return None
    ordered, (wanted, places) = values.sort().values, full.sort()
    # Any two large samples of one distribution are close once sorted, so 16 bits must be exact.
    exact = len(full) >= 16 and ordered.equal(wanted.to(case.sharded.dtype).to(ordered.dtype))
    repaired = torch.empty_like(values).scatter_(0, places, ordered)
    if exact or (_is_sharp(case) and explains(case, repaired.view(case.baseline.truth.shape))):
        return "sorted, they match the oracle's. Look for a reshape that should be a transpose."
    return None


def _is_sharp(case: Case) -> bool:
    """Whether the noise is far below the gaps between neighbouring values, and the error above."""
    baseline = case.baseline
    gap = baseline.size / min(baseline.truth.numel(), 1000)
    return 30 * baseline.limit < gap < case.measure.error
