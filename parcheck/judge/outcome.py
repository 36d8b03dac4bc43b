"""The result of one comparison."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from parcheck.judge.case import Case, Subject
from parcheck.results import Comparison, Evidence, Verdict


@dataclass(frozen=True)
class Outcome:
    """`case` has the tensors of a failure. The record has a cause if comparing has shown it."""

    record: Comparison
    case: Case | None = None

    @classmethod
    def of(cls, case: Case) -> Outcome:
        return cls(case.record(), None if case.measure.passes else case)

    @classmethod
    def noted(cls, subject: Subject, verdict: Verdict, note: str = "") -> Outcome:
        """A verdict that is not a distance between two tensors."""
        used = math.inf if verdict == "fail" else 0.0
        return cls(Comparison(subject.name, subject.kind, verdict, used=used, note=note))

    @classmethod
    def failure(cls, subject: Subject, cause: str, explanation: str) -> Outcome:
        return cls.noted(subject, "fail").because(cause, explanation)

    @property
    def failed(self) -> bool:
        return self.record.verdict == "fail"

    def because(self, cause: str, explanation: str) -> Outcome:
        """With this cause, if it is a failure."""
        if not self.failed:
            return self
        return replace(
            self, record=replace(self.record, cause=cause, evidence=Evidence(explanation))
        )
