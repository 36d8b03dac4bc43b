"""The comparisons of one check: judge them on the root, record them, and fail on every rank."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parcheck.checks import dump, scope
from parcheck.checks.overrides import Overrides
from parcheck.checks.team import Team
from parcheck.errors import HiddenBugWarning, Mismatch, UsageError
from parcheck.judge import Standard, evidence, limits, wording
from parcheck.judge.case import Case, Spread, Subject
from parcheck.judge.diagnosis import diagnose
from parcheck.results import Comparison, Evidence

_EXPLAINED, _MAPPED = 32, 4  # how many of a check's failures get a cause, and a heat map


@dataclass
class Failure:
    record: Comparison
    case: Case | None

    def blame(self, cause: str, explanation: str) -> None:
        self.record.cause = cause
        self.record.evidence = self.record.evidence or Evidence()
        self.record.evidence.explanation = explanation


class Exam:
    """Only the root has comparisons and failures. `settle` and `conclude` are for every rank."""

    def __init__(self, team: Team, overrides: Overrides | None = None):
        self.team = team
        self.overrides = overrides or Overrides()
        self.scope = scope.current()
        self.number = self.scope.checks
        self.scope.checks += 1
        self.step: int | None = None
        self.comparisons: list[Comparison] = []
        self.failures: list[Failure] = []

    def compare(
        self, spread: Spread, standard: Standard, resample: Callable[[], None] | None = None
    ) -> Case:
        """`resample` adds jittered samples to the standard. A clear pass needs none."""
        standard.tolerance = self.overrides.tolerance(spread.subject)
        case = Case.judged(spread, standard)
        small = standard.truth.numel() < limits.SMALL
        in_doubt = 1 < case.measure.used < (float("inf") if small else limits.JITTERED_CAP)
        if resample is not None and in_doubt:
            resample()
            case = Case.judged(spread, standard)
        self.add(case.record(), case)
        return case

    def add(self, record: Comparison, case: Case | None = None) -> Failure:
        """The result counts as a failure only if the record says so."""
        record.check, record.step = self.number, self.step
        self.comparisons.append(record)
        self.scope.comparisons.append(record)
        failure = Failure(record, case)
        if record.verdict == "fail":
            self.failures.append(failure)
        return failure

    def fail(self, subject: Subject, cause: str, explanation: str) -> None:
        """A failure that is not a distance between two tensors."""
        record = Comparison(subject.name, subject.kind, "fail", used=float("inf"))
        self.add(record).blame(cause, explanation)

    def retract(self, first: int) -> None:
        """Forget the comparisons from this one on, and their failures."""
        del self.scope.comparisons[len(self.scope.comparisons) - len(self.comparisons) + first :]
        del self.comparisons[first:]
        self.failures.clear()

    def skip(self, subject: Subject) -> bool:
        """Whether the user leaves this tensor out, which goes on record."""
        ignored = self.overrides.ignores(subject)
        if ignored and self.team.is_root:
            self.add(Comparison(subject.name, subject.kind, "ignored"))
        return ignored

    def settle(
        self, judge: Callable[[], Any], investigate: Callable[[], None] | None = None
    ) -> None:
        """Run `judge` on the root, and raise Mismatch on every rank if anything has failed.

        After a failure every rank calls `investigate`, which may run things again to find out more.
        """
        __tracebackhide__ = True

        def judged() -> bool:
            judge()
            self._explain()
            return bool(self.failures)

        if self.team.on_root(judged):
            if investigate is not None:
                investigate()
            text, cause, names = self.team.on_root(self._word)
            raise Mismatch(text, cause, tuple(names))

    def conclude(self) -> None:
        """A check that cannot fail is not a pass."""
        __tracebackhide__ = True
        self.settle(self._refuse_blind)

    def _refuse_blind(self) -> None:
        made = [c for c in self.comparisons if c.kind != "weight" and c.verdict != "ignored"]
        blind = [c for c in made if c.verdict == "blind"]
        if not made:
            raise UsageError("there is nothing to compare: every result is None or ignored")
        if not blind:
            return
        names = ", ".join(dict.fromkeys(c.name for c in blind[:4]))
        words = (
            f"zeros would pass for {names}: the error "
            "allowed is as large as the values. Tighten tolerance=, or use inputs, weights and "
            "learning rates that keep the result well above the dtype's rounding."
        )
        if len(blind) == len(made):
            blind[0].verdict = "fail"
            self.failures.append(Failure(blind[0], None))
            self.failures[0].blame("blind", f"this check cannot fail, as {words}")
        elif not self.scope.nodeid:  # under pytest the status `weak` says it
            warnings.warn(HiddenBugWarning(words), stacklevel=2)

    def _explain(self) -> None:
        for number, failure in enumerate(self.failures[:_EXPLAINED]):
            record, case = failure.record, failure.case
            if case is not None:
                known = record.evidence.explanation if record.evidence else ""
                record.evidence = evidence.locate(case, with_map=number < _MAPPED)
                failure.blame(*((record.cause, known) if record.cause else diagnose(case)))

    def _word(self) -> list[Any]:
        first = self.failures[0]
        if self.scope.dump_dir is not None:
            for failure in self.failures[:_EXPLAINED]:
                dump.save(self.scope.dump_dir, self.scope.nodeid, failure.record, failure.case)
        dtype = self.scope.dtype or first.record.dtype
        setting = [f"world {len(self.team.grid)}", dtype, f"seed {self.scope.seed}"]
        text = wording.message(
            first.case,
            first.record,
            self.comparisons,
            ", ".join(filter(None, setting)),
            self.scope.rerun,
        )
        return [text, first.record.cause, [failure.record.name for failure in self.failures]]
