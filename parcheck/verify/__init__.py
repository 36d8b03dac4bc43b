"""The one place where a step is judged, for tests and scripts alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from parcheck.core.observation import AFTER_THE_PASS
from parcheck.core.outcome import Outcome, failures
from parcheck.core.sides import Reference, Step
from parcheck.diagnose.explain import Diagnosis, explain
from parcheck.diagnose.search import FailedStep
from parcheck.verify.compare import compare
from parcheck.verify.overrides import Overrides


class Verification(NamedTuple):
    outcomes: Sequence[Outcome]
    diagnosis: Diagnosis | None  # if any failed. Its `search` looks further for the cause


def verify(step: Step, reference: Reference, overrides: Overrides) -> Verification:
    """Hold one pass or training step of the parallel code to its reference."""
    __tracebackhide__ = True
    observation = step.observe()
    expectation = reference.expect(observation)
    outcomes = compare(observation, expectation, overrides)
    if failures(outcomes) and (lenient := reference.reconsider(outcomes)):
        outcomes = _excused(outcomes, compare(observation, lenient, overrides), lenient.doubt)
    outcomes = reference.review(outcomes)
    for outcome in outcomes:
        outcome.record.step = observation.step
    return Verification(outcomes, explain(outcomes, FailedStep(reference, expectation)))


def _excused(strict: list[Outcome], lenient: list[Outcome], doubt: str) -> list[Outcome]:
    """Take the lenient outcomes if they clear every failure of the pass, as weak if in doubt."""
    failed = {
        each.record.name for each in failures(strict) if each.record.kind not in AFTER_THE_PASS
    }
    if any(each.record.name in failed for each in failures(lenient)):
        return strict
    return [
        each.with_verdict("weak", doubt)
        if doubt and each.record.name in failed and each.record.verdict == "pass"
        else each
        for each in lenient
    ]
