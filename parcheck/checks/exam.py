"""The comparisons of one check: judge them on the root, record them, and fail on every rank."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from parcheck.checks import dump, scope
from parcheck.checks.group import Group
from parcheck.checks.overrides import Overrides
from parcheck.diagnose import evidence, wording
from parcheck.diagnose.values import UNEXPLAINED, Clues, Finding, diagnose
from parcheck.errors import HiddenBugWarning, Mismatch, UsageError
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject, judge
from parcheck.results import Comparison, Evidence

_EXPLAINED, _MAPPED = 32, 4  # how many of a check's failures get a cause, and a heat map
_MOST_SEARCHED = 1 << 24  # elements, after which no further failure gets one
_BLUNT_LOSS = 1e-4  # a loss that hides more than this says little about the forward pass


@dataclass
class Failure:
    record: Comparison
    case: Case | None
    firm: bool = False  # its cause is settled
    place: str = ""  # the first wrong module, in words

    def blame(self, cause: str, explanation: str, firm: bool = True) -> None:
        self.record.cause, self.firm = cause, firm
        self.record.evidence = self.record.evidence or Evidence()
        self.record.evidence.explanation = explanation

    def adopt(self, finding: Finding) -> None:
        self.blame(finding.cause, finding.words, finding.firm)

    def point_at(self, module: str, words: str) -> None:
        self.record.evidence = self.record.evidence or Evidence()
        self.record.evidence.first_module, self.place = module, words


@contextmanager
def at_best() -> Iterator[None]:
    """Around a search for the cause, which must not turn a mismatch into another error."""
    try:
        yield
    except Exception:
        logging.getLogger("parcheck").debug("a search for the cause gave up", exc_info=True)


class Exam:
    """Only the root has comparisons and failures. `settle` and `conclude` are for every rank."""

    def __init__(self, group: Group, overrides: Overrides | None = None):
        self.group = group
        self.overrides = overrides or Overrides()
        self.scope = scope.current()
        self.number = self.scope.checks
        self.scope.checks += 1
        self.step: int | None = None
        self.comparisons: list[Comparison] = []
        self.failures: list[Failure] = []
        self.clues: Callable[[Subject], Clues] = lambda subject: Clues()
        self.chosen: Failure | None = None

    @property
    def leading(self) -> Failure:
        """The failure that the message is about: the earliest, or a peer with a clearer cause."""
        first = self.failures[0]
        if self.chosen or first.firm:
            return self.chosen or first
        peers = {"loss": ("loss", "gradient")}.get(first.record.kind, (first.record.kind,))
        alike = [failure for failure in self.failures if failure.record.kind in peers]
        if first.record.kind == "loss":  # one number shows no pattern
            first = next((f for f in alike if f.record.cause not in ("", "unexplained")), first)
        return next((failure for failure in alike if failure.firm), first)

    def compare(self, sharded: Sharded, baseline: Baseline) -> Case:
        baseline.tolerance = self.overrides.tolerance(sharded.subject)
        case = judge(sharded, baseline)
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
        if ignored and self.group.is_root:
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

        if self.group.on_root(judged):
            if investigate is not None:
                investigate()
            text, cause, names = self.group.on_root(self._word)
            raise Mismatch(text, cause, tuple(names))

    def conclude(self, hiding: Callable[[], Iterable[str]] = list) -> None:
        """A check that cannot fail is not a pass. `hiding` lists, on the root, what it would miss.

        Every rank warns, so that where warnings are errors none is left waiting for another.
        """
        __tracebackhide__ = True
        doubts = self.group.on_root(lambda: [*self._refuse_blind(), *hiding(), bool(self.failures)])
        if doubts.pop():
            self.settle(list)
        for words in doubts:
            warnings.warn(HiddenBugWarning(words), stacklevel=3)

    def _refuse_blind(self) -> Iterator[str]:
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
            yield words

    def clues_for(self, subject: Subject) -> Clues:
        forward = [
            c for c in self.comparisons if c.kind in ("output", "loss") and c.step == self.step
        ]
        detects = [c.detects for c in forward if c.verdict == "pass"]
        right = bool(detects) and all(c.verdict != "fail" for c in forward)
        if not right or (forward[0].kind == "loss" and detects[0] > _BLUNT_LOSS):
            return self.clues(subject)
        return replace(self.clues(subject), forward_detects=max(detects))

    @torch.no_grad()
    def _explain(self) -> None:
        searched = 0
        for number, failure in enumerate(self.failures):
            record, case = failure.record, failure.case
            if case is None:
                continue
            known = record.evidence.explanation if record.evidence else ""
            in_reach = number < _EXPLAINED and searched < _MOST_SEARCHED
            searched += case.baseline.truth.numel()
            if in_reach:
                with at_best():
                    record.evidence = evidence.locate(case, with_map=number < _MAPPED)
            if record.cause:
                failure.blame(record.cause, known, failure.firm)
            elif in_reach:
                self.diagnose(failure)

    def diagnose(self, failure: Failure) -> None:
        failure.adopt(UNEXPLAINED)
        if case := failure.case:
            with at_best():
                failure.adopt(diagnose(case, self.clues_for(case.sharded.subject)))

    def _word(self) -> list[Any]:
        first = self.leading
        if first.case is not None and (found := first.record.evidence) and not found.heat_map:
            mapped = evidence.locate(first.case)
            first.record.evidence = replace(
                mapped, explanation=found.explanation, first_module=found.first_module
            )
        if self.scope.dump_dir is not None:
            for failure in self.failures[:_EXPLAINED]:
                dump.save(self.scope.dump_dir, self.scope.nodeid, failure.record, failure.case)
        dtype = self.scope.dtype or first.record.dtype
        setting = [f"world {len(self.group.grid)}", dtype, f"seed {self.scope.seed}"]
        text = wording.message(
            first.case,
            first.record,
            self.comparisons,
            ", ".join(filter(None, setting)),
            self.scope.rerun,
            first.place,
        )
        return [text, first.record.cause, [failure.record.name for failure in self.failures]]
