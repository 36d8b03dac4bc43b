"""The result of one comparison."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from parcheck.core.findings import Finding
from parcheck.judge.case import Case, Subject
from parcheck.results import Comparison, Verdict


@dataclass(frozen=True)
class Outcome:
    """The verdict on one tensor, with what the diagnosis needs if it is a failure."""

    record: Comparison
    case: Case | None = None  # the tensors of a failure
    is_evidence: bool = True  # a tensor that is empty, all zero or nowhere finite is none
    dtype: torch.dtype | None = None  # the precision that was expected
    finding: Finding | None = None  # the cause of a failure, if comparing has shown it already

    @classmethod
    def of(cls, case: Case) -> Outcome:
        truth = case.baseline.truth
        is_evidence = case.baseline.size > 0 or bool(truth.bool().any() and truth.isfinite().any())
        return cls(
            case.record(), None if case.measure.passes else case, is_evidence, case.baseline.dtype
        )

    @classmethod
    def noted(cls, subject: Subject, verdict: Verdict, note: str = "") -> Outcome:
        """Give a verdict that is not a distance between two tensors."""
        used = math.inf if verdict == "fail" else 0.0
        record = Comparison(subject.name, subject.kind, verdict, used=used, note=note)
        return cls(record, is_evidence=verdict == "pass")

    @classmethod
    def failure(cls, subject: Subject, finding: Finding) -> Outcome:
        return cls.noted(subject, "fail").because(finding)

    @property
    def failed(self) -> bool:
        return self.record.verdict == "fail"

    def with_verdict(self, verdict: Verdict, note: str) -> Outcome:
        return replace(self, record=replace(self.record, verdict=verdict, note=note))

    def because(self, finding: Finding) -> Outcome:
        """Give a failure its cause. A pass stays as it is."""
        return replace(self, finding=finding) if self.failed else self


def failures(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.failed]
