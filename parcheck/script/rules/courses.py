"""Whether the two schedules still agree after the steps that were taken."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from typing import NamedTuple

from parcheck.core.claims import Claim, Fact
from parcheck.script.recording import Course

LATER = 0.05  # of the highest rate: by so much may two schedules be apart
_SAME = 1e-9


class _Gap(NamedTuple):
    size: float
    ahead: int
    rate: float
    nearest: float  # of the oracle's rates


def parts_later(
    theirs: Course, own: Course, taken: int, ratio: float, growths: Collection[float]
) -> Fact | None:
    """Find where the ranks' rate is furthest from one rank's, if it is too far.

    `ratio` is that of the rates so far. `growths` are the factors by which the script may take its
    batch to have grown. Any part of a schedule may count samples, and so be shorter by one of them.
    """
    if _is_erratic(theirs, own):
        return None
    paces = min(1, *growths), max(1, *growths)
    bands = list(_bands(theirs, own, taken, *paces))

    def widest_gap(factor: float) -> _Gap:
        gaps = []
        for ahead, rate, low, high in bands:
            nearest = min(max(rate, factor * low), factor * high)
            gaps.append(_Gap(abs(rate - nearest), ahead, rate, nearest))
        return max(gaps, key=lambda gap: gap.size)

    if not bands:
        return None
    # A warm-up from 0 that is shorter looks like a higher rate until it ends.
    factors = [ratio * growth**power for growth in growths for power in (0, -1, 1)]
    gaps = [*map(widest_gap, factors)]
    if min(gaps).size <= LATER * max(theirs.rates.values()):
        return None
    return Claim.LATER_RATES(ahead=gaps[0].ahead + 1, rate=gaps[0].rate, own=gaps[0].nearest)


def _bands(
    theirs: Course, own: Course, taken: int, slowest: float, fastest: float
) -> Iterator[tuple[int, float, float, float]]:
    """Give each of the ranks' rates with the least and the most that one rank has about then."""
    # Lengths are rounded, so go half of the way to a schedule that is divided twice.
    slack = math.sqrt(fastest / slowest)
    steps, rates = list(own.rates), list(own.rates.values())
    for ahead, rate in theirs.rates.items() if steps else ():
        first = (taken + ahead) * slowest / slack - taken
        last = (taken + ahead) * fastest * slack - taken
        if last <= steps[-1] or own.has_ended:
            near = rates[max(0, bisect_left(steps, first) - 1) : bisect_right(steps, last) + 1]
            yield ahead, rate, min(near), max(near)


def _is_erratic(one: Course, other: Course) -> bool:
    """Whether a counter rises by chance, as seconds and tokens do, and so foretells nothing."""
    ratios = (max(pair) / min(pair) for pair in zip(one.strides, other.strides, strict=False))
    is_regular = all(math.isclose(ratio, round(ratio), rel_tol=_SAME) for ratio in ratios)
    return len(one.strides) != len(other.strides) or not is_regular
