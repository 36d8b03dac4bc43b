"""The right values in the wrong order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, permutations

import torch
from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.diagnose.evidence import rms
from parcheck.diagnose.from_values.factors import LEAST_FOR_FIT
from parcheck.diagnose.wording import stretches
from parcheck.diagnose.wrong_tensor import WrongTensor, axis_sets
from parcheck.layouts import Packed, Placement
from parcheck.oracle.fitting import readings
from parcheck.results import Cause, Kind

_MOST_ROWS, _MOST_WORK = 4096, 1 << 28  # rows are matched all against all, on some columns
_MOST_SORTED, _MOST_DIMS = 1 << 24, 4  # more would take seconds
_SAME_SIZE = 4  # limits: no order changes the RMS, which spares the search in most failures
_FEW_MOVED = 1 / 8  # a relative error too small for whole shards to be out of place
_LEAST_SORTED = 16  # values: fewer could be equal by chance
# Sorted values stand about size / count apart. That gap must be 30 limits wide to tell them apart,
# and among more than 1000 values enough of them stand further apart than that.
_CLEAR_GAP, _MOST_GAPS = 30, 1000

Reorderings = Iterator[tuple[Tensor, Fact, list[Fact]]]  # the repair, how it was made, and advice


def permuted(wrong: WrongTensor) -> Finding | None:
    if wrong.truth.numel() < 2 or wrong.truth.is_complex():
        return None
    if abs(rms(wrong.actual) - wrong.baseline.size) > _SAME_SIZE * wrong.baseline.limit:
        return None
    measure = wrong.case.measure
    if measure.statistic == "factor" and measure.error <= measure.limit:  # any order is as near
        return None
    searches = [_other_layouts, _regathered, _rows_moved, _dims_swapped, _sorted]
    if wrong.relative_error < _FEW_MOVED:
        searches = [_rows_moved, _sorted]
    for repaired, how, advice in chain.from_iterable(search(wrong) for search in searches):
        if wrong.explains(repaired):
            return Finding(Cause.PERMUTED, [Claim.PERMUTED(how=how), *advice])
    return None


def _other_layouts(wrong: WrongTensor) -> Reorderings:
    if wrong.is_sum:
        return
    declared, own = wrong.sharded.layout.removesuffix(", inferred"), wrong.sharded.placements
    others = list(readings(wrong.sharded))
    is_fused = any(layout.has(Packed) for other, layout in others if other.placements == own)
    for other, layout in others:
        if other.placements != own:
            advice = [Claim.CUT_FUSED()] if is_fused or layout.has(Packed) else []
            yield other.full(), Claim.OTHER_LAYOUT(other=other.layout, declared=declared), advice


def _regathered(wrong: WrongTensor) -> Reorderings:
    """A whole tensor, as if its shards were cut by one layout and joined by another."""
    grid, whole, shape = wrong.grid, wrong.actual, tuple(wrong.truth.shape)
    is_whole = not wrong.is_sum and not any(each.cuts for each in wrong.sharded.placements)
    if not is_whole:
        return
    for axes in axis_sets(grid):
        count, places = grid.size(axes), [grid.position(m, axes) for m in range(len(grid))]
        for dim in (dim for dim, length in enumerate(shape) if not length % count):
            blocks = whole.chunk(count, dim)
            placements, shards = [Placement(shape)] * len(grid), [blocks[p] for p in places]
            chunked = replace(wrong.sharded, placements=placements, shards=[*shards])
            for other, _ in readings(chunked):
                yield other.full(), Claim.JOINED_PLAINLY(layout=other.layout), []
                by_place = dict(zip(places, other.placements, strict=True))
                joined = torch.cat([by_place[place].take(whole) for place in range(count)], dim)
                yield joined, Claim.CUT_PLAINLY(layout=other.layout), []
            reverse = Claim.BLOCKS_REVERSED(count=count, dim=dim, axes=axes)
            yield torch.cat(blocks[::-1], dim), reverse, []


def mistaken_rows(wrong: WrongTensor) -> Finding | None:
    """Weights cut at the wrong offsets. No line can be traced for them, so this must say more."""
    if wrong.kind not in (Kind.WEIGHT, Kind.RESUMED):
        return None
    for dim, distances in _row_distances(wrong):
        sources = distances.argmin(1)
        if wrong.explains(wrong.minus(wrong.truth.index_select(dim, sources))):
            return Finding(Cause.PERMUTED, [Claim.ROWS_MISTAKEN(dim=dim, rows=sources.tolist())])
    return None


def _row_distances(wrong: WrongTensor) -> Iterator[tuple[int, Tensor]]:
    """The distances from each row to each of the oracle's, along each dimension in turn."""
    values, full = wrong.actual, wrong.truth
    for dim, length in enumerate(full.shape):
        are_telling = full.numel() >= LEAST_FOR_FIT * length or _is_sharp(wrong)
        if 1 < length <= _MOST_ROWS and are_telling:
            ours, theirs = (t.movedim(dim, 0).reshape(length, -1) for t in (values, full))
            step = math.ceil(ours.size(1) * length**2 / _MOST_WORK)
            mode = "donot_use_mm_for_euclid_dist"  # the other loses half the digits
            yield dim, torch.cdist(ours[:, ::step], theirs[:, ::step], compute_mode=mode)


def _rows_moved(wrong: WrongTensor) -> Reorderings:
    values, full = wrong.actual, wrong.truth
    for dim, distances in _row_distances(wrong):
        sources, length = _paired(distances), len(distances)
        repaired = values.index_select(dim, torch.tensor(sources, device=full.device).argsort())
        if sources == list(range(length))[::-1] and length > 2:
            yield repaired, Claim.REVERSED(dim=dim), []
        by_shards = any(
            not length % count and not any(a % (length // count) for a, _ in stretches(sources))
            for count in map(wrong.grid.size, axis_sets(wrong.grid))
        )
        advice = [Claim.SHARDS_MOVED()] if by_shards else []
        yield repaired, Claim.ROWS_MOVED(dim=dim, rows=sources), advice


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


def _dims_swapped(wrong: WrongTensor) -> Reorderings:
    """A reshape where a transpose was needed, or the other way about."""
    shape = wrong.truth.shape
    if len(shape) > _MOST_DIMS:
        return
    for order in list(permutations(range(len(shape))))[1:]:
        back = sorted(range(len(order)), key=order.__getitem__)
        repaired = wrong.actual.reshape([shape[dim] for dim in order]).permute(back)
        yield repaired, Claim.DIMS_SWAPPED(order=order), []


def _sorted(wrong: WrongTensor) -> Reorderings:
    values, full = wrong.actual.flatten(), wrong.truth.flatten()
    if len(full) > _MOST_SORTED:
        return
    ordered, (wanted, places) = values.sort().values, full.sort()
    # Any two large samples of one distribution are close once sorted, so 16 bits must be exact.
    exact = len(full) >= _LEAST_SORTED and ordered.equal(wanted.to(wrong.sharded.dtype).to(ordered))
    if exact or _is_sharp(wrong):
        repaired = torch.empty_like(values).scatter_(0, places, ordered)
        yield repaired.view(wrong.truth.shape), Claim.SORTED(), []


def _is_sharp(wrong: WrongTensor) -> bool:
    """Whether the noise is far below the gaps between neighbouring values, and the error above."""
    gap = wrong.baseline.size / min(wrong.truth.numel(), _MOST_GAPS)
    return _CLEAR_GAP * wrong.baseline.limit < gap < wrong.case.measure.error
