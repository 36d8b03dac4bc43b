"""What a hypothesis may know, what it answers, and when it counts as proven."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from torch import Tensor

from parcheck.judge.case import Case
from parcheck.layouts import Grid
from parcheck.layouts.pieces import widened

_GLANCE = 4096  # elements
_WIDEST = 4.0  # undoing a large fault leaves its own rounding behind: at most this many limits


@dataclass(frozen=True)
class Finding:
    """One that is not `firm` describes the error rather than undoes it: look further."""

    cause: str
    words: str
    firm: bool = True


UNEXPLAINED = Finding("unexplained", "no known fault fits the numbers.", firm=False)


@dataclass(frozen=True)
class Clues:
    """What the check knows beyond one tensor."""

    # The relative error that the forward pass would have shown, if it matched.
    forward_detects: float | None = None
    averaged: tuple[str, ...] | None = None  # grad_average's axes, if it applies to this tensor
    microbatches: int = 1
    known: Mapping[str, Tensor] = field(default_factory=dict)  # full inputs and weights, by name


def actual(case: Case) -> Tensor:
    assert case.actual is not None
    return widened(case.actual)


def truth(case: Case) -> Tensor:
    return widened(case.baseline.truth)


def fits(case: Case, repaired: Tensor) -> bool:
    """Whether the result, with a supposed fault undone, is within the noise."""
    return _used(case, repaired) <= _allowance(case)


def explains(case: Case, repaired: Tensor) -> bool:
    """It fits, and not merely because a fitted number nudged a near miss under the limit."""
    return _used(case, repaired) <= min(_allowance(case), case.measure.used / 2)


def as_predicted(case: Case, prediction: Tensor) -> Tensor:
    """The repair for "the ranks computed `prediction` in place of the truth"."""
    if prediction.shape != case.baseline.truth.shape:
        return prediction
    return actual(case) - prediction.to(case.baseline.truth.device) + truth(case)


def _used(case: Case, repaired: Tensor) -> float:
    if repaired.shape != case.baseline.truth.shape:
        return float("nan")
    baseline = case.baseline
    if repaired.numel() > _GLANCE and baseline.slack is None and repaired.is_contiguous():
        step = repaired.numel() // _GLANCE | 1  # most repairs fail, which a few elements show
        error = repaired.view(-1)[::step] - baseline.truth.reshape(-1)[::step]
        if error.abs().median() > 4 * _WIDEST * baseline.limit:
            return float("inf")
    return baseline.measure(repaired).used


def _allowance(case: Case) -> float:
    return min(_WIDEST, max(1.0, case.measure.used / 16))


def axis_sets(grid: Grid) -> Iterator[tuple[str, ...]]:
    """Every set of the axes that have several ranks, the smallest first."""
    names = [name for name in grid.names if grid.size([name]) > 1]
    for count in range(1, len(names) + 1):
        yield from combinations(names, count)


def name_axes(grid: Grid, axes: Sequence[str]) -> str:
    if tuple(axes) == grid.names and axes[0] in ("", "world"):
        return "the world"
    return " and ".join(f'"{axis}"' for axis in axes)


def axis_argument(grid: Grid, axes: Sequence[str]) -> str:
    """As it is written after `axis=`; empty where the mesh needs none."""
    if len(grid.names) == 1:
        return ""
    return f'"{axes[0]}"' if len(axes) == 1 else repr(tuple(axes)).replace("'", '"')


def name_ranks(grid: Grid, members: Iterable[int]) -> str:
    ranks = sorted(grid.ranks[member] for member in members)
    return f"rank{'s' * (len(ranks) > 1)} {name_numbers(ranks)}"


def runs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """The first and last of each stretch of consecutive numbers."""
    found: list[tuple[int, int]] = []
    for number in numbers:
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return found


def name_numbers(numbers: Sequence[int], most: int = 6) -> str:
    words = [str(a) if a == b else f"{a}{', ' if b == a + 1 else '-'}{b}" for a, b in runs(numbers)]
    return ", ".join(words[:most] + ["..."] * (len(words) > most))
