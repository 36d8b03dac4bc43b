"""Causes proven by changing one thing and seeing the failure go."""

from __future__ import annotations

from dataclasses import replace

import torch

from parcheck.diagnose.diagnosis import Diagnosis, Failure, best_effort
from parcheck.diagnose.reruns import Change, Rerun, Reruns
from parcheck.diagnose.values import diagnose
from parcheck.diagnose.values.finding import axis_sets, name_axes
from parcheck.judge import Baseline
from parcheck.judge.case import Case, dtype_name

_GONE = 0.05  # of a 16-bit limit: what float32 may leave of an error that was only rounding
_FLOAT32 = 1e-5  # a generous relative noise, as no float32 oracle has been run
_MOST_SUMS = 6  # reruns


def used(rerun: Rerun, failure: Failure) -> float:
    """The share of its allowance that a failed tensor took this time."""
    if failure.case is None or (again := rerun.results.get(failure.case.sharded.subject)) is None:
        return float("nan")
    return Case.judged(again, failure.case.baseline).measure.used


def try_float32(diagnosis: Diagnosis, wide: Rerun | None, control: Rerun) -> None:
    """`control` is a rerun with nothing changed, in which the failure came back."""
    if wide is not None:
        members = zip(control.choices, wide.choices, strict=True)
        flipped = any(a != b for both in members for a, b in zip(*both, strict=False))
        with best_effort():
            _blame_precision(diagnosis, wide, flipped)


def _blame_precision(diagnosis: Diagnosis, wide: Rerun, flipped: bool) -> None:
    case = diagnosis.leading.case
    assert case is not None
    dtype = case.baseline.dtype or case.sharded.dtype
    narrow = dtype is not None and dtype.is_floating_point and dtype.itemsize < 4
    if not all(
        used(wide, each) <= (_GONE if narrow else 1) for each in diagnosis.failures if each.case
    ):
        return _look_closer(diagnosis, wide) if narrow else None
    if flipped or (diagnosis.leading.record.cause == "some-rows" and _is_gross(case)):
        cause = "discrete-flip"
        words = (
            "in float32 the same code is right. In 16 bits a rounding tips a discrete choice "
            "(top-k, argmax, a threshold) the other way, so this need not be a bug: make the "
            "choice in float32, or test with inputs that are far from a tie."
        )
    elif narrow:
        cause = "precision"
        words = (
            f"in float32 the same code is right, but in {dtype_name(dtype)} it loses far more "
            "than the oracle does. Accumulate and merge in float32, and round once at the end."
        )
    else:
        cause = "precision"
        words = (
            "with its casts to 16 bits taken out, the same code is right. Keep that step in "
            "float32, or say compute_dtype= if 16 bits are meant."
        )
    for failure in diagnosis.failures:
        if not failure.firm:
            failure.blame(cause, words)


def _look_closer(diagnosis: Diagnosis, wide: Rerun) -> None:
    """It is wrong in float32 too, where the noise hides less of the pattern."""
    lead = diagnosis.leading
    assert lead.case is not None
    blunt = Case.judged(wide.results[lead.case.sharded.subject], lead.case.baseline)
    if lead.record.cause != "unexplained" or blunt.measure.passes:
        return
    baseline = Baseline(blunt.baseline.truth, torch.float32, blunt.baseline.terms, least=_FLOAT32)
    found = diagnose(Case.judged(blunt.sharded, baseline), diagnosis.clues(blunt.sharded.subject))
    if found.cause != "precision":
        lead.adopt(replace(found, words=f"{found.words} It is wrong in float32 too."))


def _is_gross(case: Case) -> bool:
    """Whether the worst error is as large as the values: no rounding, but another branch."""
    assert case.actual is not None
    return float((case.actual - case.baseline.truth).abs().max()) > case.baseline.size / 2


def try_sums_in_backward(
    diagnosis: Diagnosis, reruns: Reruns, same: Change, control: Rerun
) -> None:
    """Add the all-reduce that a hand-written gather or copy may have left out of its backward."""
    grid = next(iter(control.results.values())).grid
    everywhere = sorted(set.intersection(*map(set, control.functions)))
    attempts = [(name, axes) for axes in axis_sets(grid) for name in everywhere]
    for name, axes in attempts[:_MOST_SUMS]:
        rerun = reruns(replace(same, sum_before=name, sum_over=axes))
        if rerun is not None and all(used(rerun, failure) <= 1 for failure in diagnosis.failures):
            words = (
                f"the backward of {name} uses only this rank's gradient: with the ranks' gradients "
                f"summed over {name_axes(grid, axes)} there, all match the oracle. When "
                "the loss differs by rank, a gather's backward is a reduce-scatter, and a copy's "
                "an all-reduce."
            )
            for failure in diagnosis.failures:
                failure.blame("missing-reduction", words)
            return
