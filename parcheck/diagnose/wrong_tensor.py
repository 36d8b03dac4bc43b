"""What a hypothesis is given, and when a supposed fault counts as proven."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor

from parcheck.diagnose.evidence import excess_of
from parcheck.engines.optimizers import GroupSettings
from parcheck.judge import Baseline
from parcheck.judge.case import Case
from parcheck.layouts import Grid
from parcheck.layouts.shards import is_inexact, widened
from parcheck.results import Kind

T = TypeVar("T")

PASS = (Kind.OUTPUT, Kind.LOSS, Kind.GRADIENT)  # the kinds of result that a rerun brings back
_GLANCE = 4096  # elements: most repairs fail, which this few show
# Undoing a fault leaves its own rounding behind: a sixteenth of it, and at most four limits.
_LEFT_BEHIND, _WIDEST = 1 / 16, 4.0


@dataclass(frozen=True)
class Clues:
    """What the check knows beyond one tensor."""

    # The relative error that the forward pass would have shown, if it matched.
    forward_detects: float | None = None
    only_loss: bool = False  # one number is all that was compared of it
    averaged: tuple[str, ...] | None = None  # grad_average's axes, if it applies to this tensor
    microbatches: int = 1
    known: Mapping[str, Tensor] = field(default_factory=dict)  # full inputs and weights, by name
    cut_lengths: Collection[int] | None = None  # of the dims along which inputs are cut, if known
    can_declare: bool = True  # the user has options for layouts, as a check does
    resumed: bool = False  # the step is the first after resume=
    start: Tensor | None = None  # a buffer or a cache, as it was before the pass
    # Of the parameter that a gradient belongs to.
    frozen_in_oracle: bool = False
    frozen_on: Sequence[int] = ()  # members
    tied: Sequence[str] = ()  # its names, if the ranks tie it to one that the oracle keeps apart
    # Of an update: the settings of the ranks' optimizer, and those of the oracle's.
    settings: tuple[GroupSettings, GroupSettings] = field(default_factory=lambda: ({}, {}))


class WrongTensor:
    """A failed comparison. `given` is as it was judged, and `case` is the same made repairable."""

    def __init__(self, given: Case, clues: Clues | None = None):
        self.given, self.clues = given, clues or Clues()
        self.case = case = given if given.actual is None else _repairable(given)
        self.sharded, self.baseline, self.grid = case.sharded, case.baseline, case.sharded.grid
        self.subject, self.kind = case.sharded.subject, case.sharded.subject.kind
        self._answers: dict[object, Any] = {}

    def recall(self, question: Callable[[WrongTensor], T]) -> T:
        """Ask each question once."""
        if question not in self._answers:
            self._answers[question] = question(self)
        return self._answers[question]

    @cached_property
    def actual(self) -> Tensor:
        assert self.case.actual is not None
        return widened(self.case.actual)

    @cached_property
    def truth(self) -> Tensor:
        return widened(self.baseline.truth)

    @cached_property
    def error(self) -> Tensor:
        return self.actual - self.truth

    @cached_property
    def excess(self) -> Tensor:
        return excess_of(self.case)

    @property
    def relative_error(self) -> float:
        return self.case.measure.error / max(self.baseline.size, torch.finfo(torch.float64).tiny)

    @property
    def is_sum(self) -> bool:
        return any(placement.partials > 1 for placement in self.sharded.placements)

    @property
    def is_right_somewhere(self) -> bool:
        """Whether some of its replicas pass."""
        return any(version.passes for version in self.case.versions)

    @cached_property
    def are_replicas_apart(self) -> bool:
        versions = (each for each in self.sharded.versions() if each != self.case.members)
        others = map(self.sharded.full, versions)
        return any(not self.baseline.accepts(self.minus(other)) for other in others)

    def minus(self, prediction: Tensor) -> Tensor:
        """The repair for "the ranks computed `prediction` in place of the truth"."""
        if prediction.shape != self.truth.shape:
            return prediction
        repaired = (self.actual - prediction.to(self.truth.device)).add_(self.truth)
        fills = None if self.case is self.given else self.given.baseline.fills
        return repaired if fills is None else repaired.masked_fill_(fills, 0)

    def fits(self, repaired: Tensor) -> bool:
        """Whether the result, with a supposed fault undone, is within the noise."""
        return self._used(repaired) <= self._allowance

    def explains(self, repaired: Tensor) -> bool:
        """It fits, and not merely because a fitted number nudged a near miss under the limit."""
        return self._used(repaired) <= min(self._allowance, self.case.measure.used / 2)

    def odds(self, count: float) -> float:
        """The log of the odds against this many values all coming within the limit by chance."""
        return count * math.log(max(self.case.measure.used, 1.0))

    def _used(self, repaired: Tensor) -> float:
        if repaired.shape != self.truth.shape:
            return torch.nan
        if repaired.numel() > _GLANCE and self.baseline.slack is None and repaired.is_contiguous():
            step = repaired.numel() // _GLANCE | 1
            error = repaired.view(-1)[::step] - self.truth.reshape(-1)[::step]
            if error.abs().median() > _WIDEST**2 * self.baseline.limit:
                return torch.inf
        return self.baseline.measure(repaired).used

    @property
    def _allowance(self) -> float:
        return min(_WIDEST, max(1.0, self.case.measure.used * _LEFT_BEHIND))


def _repairable(case: Case) -> Case:
    """In floats with some noise to allow, since undoing a fault rounds, and with no mask fills."""
    assert case.actual is not None
    if not case.baseline.exact and is_inexact(case.actual):
        return case.without_fills()
    full, shards = case.baseline.truth, case.sharded.shards
    full = full if is_inexact(full) else full.double()
    floats = {id(p): p if is_inexact(p) else p.double() for p in shards if p is not None}
    sharded = replace(case.sharded, shards=[floats.get(id(shard)) for shard in shards])
    return Case.judged(sharded, Baseline(full, full.dtype)).without_fills()


def axis_sets(grid: Grid) -> Iterator[tuple[str, ...]]:
    """Every set of the axes that have several ranks, the smallest first."""
    for count in range(1, len(grid.wide_axes) + 1):
        yield from combinations(grid.wide_axes, count)
