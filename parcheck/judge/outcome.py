"""The result of one comparison."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from parcheck.judge.case import Case, Subject
from parcheck.results import Comparison, Evidence, Verdict


@dataclass(frozen=True)
class Outcome:
    """`case` has the tensors of a failure. The record has a cause if comparing has shown it."""

    record: Comparison
    case: Case | None = None
    is_evidence: bool = True  # a tensor that is empty, all zero or nowhere finite is none
    dtype: torch.dtype | None = None  # the precision that was expected

    @classmethod
    def of(cls, case: Case) -> Outcome:
        truth = case.baseline.truth
        is_evidence = case.baseline.size > 0 or bool(truth.bool().any() and truth.isfinite().any())
        return cls(
            case.record(), None if case.measure.passes else case, is_evidence, case.baseline.dtype
        )

    @classmethod
    def noted(cls, subject: Subject, verdict: Verdict, note: str = "") -> Outcome:
        """A verdict that is not a distance between two tensors."""
        used = math.inf if verdict == "fail" else 0.0
        record = Comparison(subject.name, subject.kind, verdict, used=used, note=note)
        return cls(record, is_evidence=verdict == "pass")

    @classmethod
    def failure(cls, subject: Subject, cause: str, explanation: str) -> Outcome:
        return cls.noted(subject, "fail").because(cause, explanation)

    @property
    def failed(self) -> bool:
        return self.record.verdict == "fail"

    def with_verdict(self, verdict: Verdict, note: str) -> Outcome:
        return replace(self, record=replace(self.record, verdict=verdict, note=note))

    def because(self, cause: str, explanation: str) -> Outcome:
        """With this cause, if it is a failure."""
        if not self.failed:
            return self
        return replace(
            self, record=replace(self.record, cause=cause, evidence=Evidence(explanation))
        )
