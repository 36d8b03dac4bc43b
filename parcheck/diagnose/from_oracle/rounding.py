"""Causes that the oracle's own draws, choices and roundings show."""

from __future__ import annotations

from dataclasses import replace

import torch

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.diagnose.search import Search
from parcheck.judge import Baseline
from parcheck.oracle.baselines import results_of, run
from parcheck.results import Cause

_LEAST_TF32 = 1 / 8  # of TF32's noise: rounding to nearest leaves under half of what cutting does
_SAME_ERROR = 1 / 4  # of the error: what may be left once that of TF32 is taken away


def deviation(search: Search) -> Finding | None:
    """A choice that replay would not take over, or a draw that the oracle has no use for."""
    causes = {"choice": Cause.WRONG_CHOICE, "extra": Cause.WRONG_DRAW}
    for found in search.oracle.replay.deviations:
        if found.kind in causes:
            covers = [each.subject for each in search.failures]
            facts = [Claim.QUOTED(text=found.words)]
            # An extra draw may have had no effect, as in a pipeline's trial run for the shapes.
            is_proven = found.kind == "choice"
            return Finding(causes[found.kind], facts, covers, is_proven, line=found.site.line)
    return None


def tf32(search: Search) -> Finding | None:
    """On a GPU an error of TF32's size is enough. Elsewhere it has to be that very error."""
    wrong, oracle = search.wrong, search.oracle
    if wrong.baseline.dtype != torch.float32 or oracle.tf32:
        return None
    cut = replace(oracle, tf32=True, follow=oracle.replay.following)
    samples = results_of(run(cut, search.seen, False, {}, search.weights), search.seen)
    for each in search.failures:
        baseline = Baseline(each.given.baseline.truth, torch.float32, len(each.grid))
        baseline.observe(samples[each.subject])
        if each.given.actual is None or not baseline.accepts(each.given.actual):
            return None
    actual, sample = wrong.given.actual, samples[wrong.subject]
    assert actual is not None
    error, noise = ((each - wrong.given.baseline.truth).norm() for each in (actual, sample))
    is_same = (actual - sample).norm() < _SAME_ERROR * error
    if not (is_same or (actual.is_cuda and error > _LEAST_TF32 * noise)):
        return None
    covers = [each.subject for each in search.failures]
    return Finding(Cause.PRECISION, [Claim.TF32(error=wrong.relative_error)], covers)
