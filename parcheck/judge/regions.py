"""Find the regions of a tensor that louder elements would hide, from its true values alone.

A small element is not always a quiet one. A sum that cancels by chance is small, and yet has the
rounding error of its large terms. So has a row of attention's gradient whose softmax is saturated.
A region is split off only where neither chance nor saturation can explain it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parcheck.judge.profile import Profile, Vector, profile

# The least value that is taken for a mask's fill. Shifted-window attention fills with -100.
_LEAST_FILL = 50.0
# A smaller positive constant is a result, such as the diagonal of n times the identity. What lies
# beside it may be sums that cancel.
_LEAST_POSITIVE_FILL = 5e3
# A fill is one value, give or take the score that an additive mask leaves in it.
_FILL_SPREAD = 1 / 16
# Two or three large values are alike by chance too often.
_FEWEST_FILLS = 4

# Two groups are apart if nothing lies within this factor between them. Closer groups hide little.
GAP = 8.0
# The odds against a gap being chance. An element cancels far more easily than a whole row does.
_LINE_ODDS, _ELEMENT_ODDS = 32.0, 1e5
# Those for rows where there is no oracle, whose second opinion would show a row that cancels. The
# second row of causal attention's gradient is one difference times a vector, so it often does.
_ROW_ODDS = 512.0
# The logarithms of saturated rows lie this many of their standard deviations apart, at the low end.
_STREWN = 3.0
# Neighbouring rows are alike if their logarithms are this close.
_SMOOTH = 0.5
# How many nonzero elements a row needs in order to count as a row in that sense.
_ROW_LENGTH = 8
# With no gap, outliers are split off once they lift the RMS this far above the median. It is 1.5
# for normal values and about 5 for a product of three, which are of one scale.
_DOMINANCE = 16.0
# Fewer small rows than this share of all are taken to have cancelled or saturated by chance.
_STREWN_SHARE = 1 / 8
# At most this share of a quiet region is put down to chance, or it would excuse a wrong block.
_MOST_STRAYS = 1 / 32
# A median of fewer values than this is itself chance.
_FEWEST = 16
# A vector has no rows, so runs of this many elements stand in for them.
_RUN = 8
# Elements are first looked at through a sample of this size, so that a plain tensor costs no pass.
_GLANCE = 2048
# The terms of a sum that cancels are taken to be as large as the values around it, but no larger
# than activations usually are: beside an outlier of 1e9, a value of 1 is no residue.
LARGEST_TERM = 64.0
# Each split costs a pass over the tensor. Four are enough for a mask, rows, columns and outliers.
_DEEPEST = 4


@dataclass(frozen=True, eq=False)
class RegionCut:
    """Some rows or columns of a matrix, or some of its elements with zeros for the others."""

    axis: str  # rows, columns or elements
    keep: Tensor

    def of(self, matrix: Tensor) -> Tensor:
        if self.axis == "elements":
            return torch.where(self.keep, matrix, 0)
        return matrix[self.keep] if self.axis == "rows" else matrix[:, self.keep]

    def __invert__(self) -> RegionCut:
        return RegionCut(self.axis, ~self.keep)


@dataclass(eq=False)
class Region:
    """What is left of a tensor's matrix after some selections."""

    truth: Tensor
    profile: Profile
    count: int  # of its elements
    path: tuple[RegionCut, ...] = ()
    strays: int = 0  # how many of its worst elements are left to the whole tensor's limits

    def of(self, matrix: Tensor) -> Tensor:
        for selection in self.path:
            matrix = selection.of(matrix if matrix.element_size() > 1 else matrix.float())
        return matrix

    def narrowed(self, selection: RegionCut) -> Region:
        truth = selection.of(self.truth)
        path = (*self.path, selection)
        return Region(truth, profile(truth), int(truth.count_nonzero()), path, self.strays)


def fill_of(region: Region) -> RegionCut | None:
    """The elements that hold a mask's fill: the largest value, many times, far above the rest."""
    peak = float(region.profile.peaks.max())
    if not _LEAST_FILL <= peak < math.inf:
        return None
    near = region.profile.peaks[region.profile.peaks > peak / GAP]
    if not _are_fills(torch.from_numpy(near), peak):  # what the rows' peaks show costs no pass
        return None
    magnitudes = region.truth.abs()
    loud = magnitudes > peak / GAP
    found = magnitudes[loud]
    if len(found) < _FEWEST_FILLS or len(found) == region.count or not _are_fills(found, peak):
        return None
    if peak < _LEAST_POSITIVE_FILL and region.truth[loud].max() > 0:
        return None
    return RegionCut("elements", loud)


def _are_fills(magnitudes: Tensor, peak: float) -> bool:
    """Where two masks are added, some elements have both fills and some have one."""
    off = torch.minimum((magnitudes / peak - 1).abs(), (2 * magnitudes / peak - 1).abs())
    return bool((off <= _FILL_SPREAD).all())


def quiet_regions(
    region: Region, residue: float, has_oracle: bool, depth: int = 0
) -> Iterator[Region]:
    """The regions to judge on their own scale. Some lie within others.

    Values below `residue` times those around them may be zero in exact arithmetic. Correct code
    has any rounding error there, so they stay with the loud side.
    """
    if depth == _DEEPEST or not 0 < region.profile.rms < math.inf:
        return
    zero = residue * min(region.profile.rms, LARGEST_TERM)
    for selection in _splits(region, zero, _LINE_ODDS if has_oracle else _ROW_ODDS):
        quiet = region.narrowed(selection)
        if selection.axis != "elements" and quiet.count < _ROW_LENGTH:
            continue
        if selection.axis == "elements" or not has_oracle:  # a second opinion shows a row's
            quiet.strays += _strays(region, quiet)
        yield quiet
        yield from quiet_regions(quiet, residue, has_oracle, depth + 1)
        if selection.axis != "elements":  # loud rows may have quiet columns, or hold outliers
            yield from quiet_regions(region.narrowed(~selection), residue, has_oracle, depth + 1)
        return


def strewn_rows(region: Region, residue: float) -> Iterator[Region]:
    """Bands of rows of one scale, where many rows lie far below the RMS with no gap or order.

    Their values cannot tell them from saturated rows, so only a second opinion can hold them.
    """
    height, width = region.truth.shape
    if width < _ROW_LENGTH or not 0 < region.profile.rms < math.inf:
        return
    levels, top = region.profile.rows, region.profile.rms / _DOMINANCE
    zero = residue * min(region.profile.rms, LARGEST_TERM)
    if np.count_nonzero((levels > zero) & (levels < top)) < max(2, _STREWN_SHARE * height):
        return
    for _ in range(_DEEPEST):
        band = (levels > max(zero, top / _DOMINANCE)) & (levels <= top)
        if band.any():
            yield region.narrowed(RegionCut("rows", torch.from_numpy(band).to(region.truth.device)))
        top /= _DOMINANCE


def _splits(region: Region, zero: float, row_odds: float) -> Iterator[RegionCut]:
    """Ways to split off a quiet side, the surest first."""
    truth, lines = region.truth, _lines(region)

    def below(axis: str, threshold: float) -> RegionCut:
        if axis == "elements":
            return RegionCut(axis, (truth.abs() > zero) & (truth.abs() < threshold))
        levels, repeats = lines[axis]
        keep = np.repeat((levels > zero) & (levels < threshold), repeats)
        length = truth.size(0 if axis == "rows" else 1)
        return RegionCut(axis, torch.from_numpy(keep[:length]).to(truth.device))

    ranked = {axis: np.sort(levels[levels > zero]) for axis, (levels, _) in lines.items()}
    for axis, levels in ranked.items():
        if threshold := _gap(levels, row_odds if axis == "rows" else _LINE_ODDS):
            yield below(axis, threshold)
    seen, rms = _glance(region, zero)
    # The sample may have missed a few outliers, but the rows' peaks have not.
    outliers = region.profile.peaks[region.profile.peaks > GAP * seen.max(initial=zero)]
    if threshold := _gap(np.append(seen, np.sort(outliers)), _ELEMENT_ODDS):
        magnitudes = truth.abs()
        quiet = magnitudes < threshold
        if magnitudes[~quiet].min() >= GAP * magnitudes[quiet].max():
            yield below("elements", threshold)
    for axis, levels in ranked.items():
        line_rms = math.sqrt(np.square(levels).sum() / (len(levels) or 1))
        is_by_design = axis == "columns" or _is_smooth(lines[axis][0], zero)
        if threshold := (_fading if is_by_design else _outliers)(levels, line_rms):
            yield below(axis, threshold)
    if threshold := _outliers(seen, rms):
        yield below("elements", threshold)


def _strays(region: Region, quiet: Region) -> int:
    """How many elements of a quiet region may be loud by nature, and small by chance."""
    magnitudes, top = region.truth.abs(), float(quiet.profile.peaks.max())
    loud, selection = magnitudes[magnitudes > top], quiet.path[-1]
    if selection.axis != "elements" and len(loud) >= _ROW_LENGTH * int((~selection.keep).sum()):
        return int(bool(region.path))  # a whole row does not cancel, but a mask may leave it one
    if not len(loud):
        return 0
    expected = len(loud) * top / float(loud.median())  # if loud values thin out evenly
    likely = math.ceil(2 * expected) + 1 if expected > 1 / _ELEMENT_ODDS else 0
    return min(likely, math.ceil(_MOST_STRAYS * quiet.count))


def _lines(region: Region) -> dict[str, tuple[Vector, int]]:
    """By axis, the RMS of each row or column, and how many of them each figure stands for."""
    height, width = region.truth.shape
    if height > 1 and width > 1:
        return {"rows": (region.profile.rows, 1), "columns": (region.profile.columns, 1)}
    if height * width < 2 * _RUN:
        return {}
    squares = np.square(region.profile.rows)  # a vector's rows are its elements, or folds of them
    folded = 1 if len(squares) == height * width else len(region.profile.columns)
    starts = np.arange(0, len(squares), _RUN)
    runs = np.sqrt(np.add.reduceat(squares, starts) / np.diff(starts, append=len(squares)))
    return {"rows" if width == 1 else "columns": (runs, _RUN * folded)}


def _glance(region: Region, zero: float) -> tuple[Vector, float]:
    """The sorted magnitudes of evenly spread nonzero elements, and the RMS of all nonzero ones."""
    step = max(1, region.truth.numel() // _GLANCE)
    while math.gcd(step, region.truth.size(1)) > 1:  # or it would see a few columns only
        step += 1
    seen = np.abs(region.truth.flatten()[::step].double().cpu().numpy())
    nonzero = np.sort(seen[seen > zero])
    return nonzero, region.profile.rms * math.sqrt(len(seen) / max(1, len(nonzero)))


def _gap(levels: Vector, odds: float) -> float | None:
    """The middle of the highest gap in these sorted levels that is too wide to be chance.

    Values thin out towards zero, so the loud side's own reach below its median is taken off the
    gap. The chance that k values all lie a further factor f down is then about 1 / f^k. It is far
    higher where the two sides are themselves strewn over many powers of ten.
    """
    logs = np.log(levels)
    for at in np.flatnonzero(np.diff(logs) >= math.log(GAP))[::-1]:
        quiet, loud = logs[: at + 1], logs[at + 1 :]
        clear = loud[0] - quiet[-1] - (loud[len(loud) // 2] - loud[0])
        strewn = max(1.0, _STREWN * quiet.std(), _STREWN * loud.std())
        if len(quiet) * clear >= strewn * math.log(odds):
            return math.exp((quiet[-1] + loud[0]) / 2)
    return None


def _outliers(levels: Vector, rms: float) -> float | None:
    """A level between a bulk of one scale and its outliers, if these make up the RMS."""
    if len(levels) < _FEWEST:
        return None
    low, median, high = (float(levels[len(levels) * quarter // 4]) for quarter in (1, 2, 3))
    if high > _DOMINANCE * low or rms < _DOMINANCE * median:
        return None
    return min(math.sqrt(rms * median), GAP * high)


def _fading(levels: Vector, rms: float) -> float | None:
    """A level that halves a wide range of levels, of which the lowest eighth would be hidden."""
    if len(levels) < _FEWEST:
        return None
    low = float(levels[len(levels) // 8])
    return math.sqrt(rms * low) if rms >= _DOMINANCE * low else None


def _is_smooth(levels: Vector, zero: float) -> bool:
    """Whether most rows are as large as the next, as in a decay and unlike saturated rows."""
    steps = np.abs(np.diff(np.log(levels[levels > zero])))
    return bool(2 * np.count_nonzero(steps < _SMOOTH) > len(steps))
