"""Name the cause of a failure, after testing it on the numbers."""

from __future__ import annotations

from parcheck.judge.case import Case


def diagnose(case: Case) -> tuple[str, str]:
    """The cause's stable name, and the words for it."""
    if misfit := case.spread.misfit():
        return misfit
    assert case.actual is not None
    if case.standard.truth.isnan().any():
        return "non-finite", "the oracle itself gives NaN in float64, so nothing can match it."
    if (case.actual.isfinite() != case.standard.truth.isfinite()).any():
        return "non-finite", "it holds NaN or infinity where the oracle does not."
    if any(version.passes for version in case.versions):
        return "replicas-differ", "ranks that should hold the same values do not; some are right."
    return "unexplained", "no known fault fits the numbers."
