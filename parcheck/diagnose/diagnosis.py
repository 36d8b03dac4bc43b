"""The failures of one pass or step, and what is known of their causes."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from parcheck.diagnose import evidence, wording
from parcheck.diagnose.values import UNEXPLAINED, Clues, Finding, diagnose
from parcheck.judge.case import Case, Subject
from parcheck.judge.outcome import Outcome
from parcheck.observation import Observation
from parcheck.oracle import Oracle
from parcheck.oracle.updates import Updates
from parcheck.results import Comparison, Evidence

_EXPLAINED, _MAPPED = 32, 4  # how many of a check's failures get a cause, and a heat map
_MOST_SEARCHED = 1 << 24  # elements, after which no further failure gets one
_BLUNT_LOSS = 1e-4  # a loss that hides more than this says little about the forward pass


@dataclass
class Context:
    """`history` has the steps that are still remembered, and ends with the one that failed."""

    oracle: Oracle
    history: Sequence[Observation]
    updates: Updates | None = None

    @property
    def observation(self) -> Observation:
        return self.history[-1]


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
def best_effort() -> Iterator[None]:
    """Around a search for the cause, which must not turn a mismatch into another error."""
    try:
        yield
    except Exception:
        logging.getLogger("parcheck").debug("a search for the cause gave up", exc_info=True)


class Diagnosis:
    def __init__(self, outcomes: Sequence[Outcome], context: Context | None):
        self._context = context
        self.comparisons = [outcome.record for outcome in outcomes]
        self.failures = [
            Failure(o.record, o.case, bool(o.record.cause)) for o in outcomes if o.failed
        ]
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

    def clues(self, subject: Subject) -> Clues:
        if self._context is None:
            return Clues()
        oracle, seen = self._context.oracle, self._context.observation
        is_gradient = subject.kind == "gradient"
        if seen.step is not None:
            return Clues(microbatches=seen.microbatches if is_gradient else 1)
        known = {
            seen.inputs.name(at): t for at, t in seen.inputs.tensors.items()
        } | oracle.parameters
        if is_gradient:
            known = {
                f"the gradient of {output.name}": seen.upstream[path].full
                for output, path in seen.outputs.items()
                if path in seen.upstream
            }
        averaged = seen.averaged if is_gradient and subject.of in oracle.parameters else None
        return Clues(averaged=averaged, known={name: t.detach() for name, t in known.items()})

    def _with_forward(self, clues: Clues) -> Clues:
        forward = [c for c in self.comparisons if c.kind in ("output", "loss")]
        detects = [c.detects for c in forward if c.verdict == "pass"]
        right = bool(detects) and all(c.verdict != "fail" for c in forward)
        if not right or (forward[0].kind == "loss" and detects[0] > _BLUNT_LOSS):
            return clues
        return replace(clues, forward_detects=max(detects))

    @torch.no_grad()
    def from_values(self) -> None:
        searched = 0
        for number, failure in enumerate(self.failures):
            record, case = failure.record, failure.case
            if case is None:
                continue
            known = record.evidence.explanation if record.evidence else ""
            in_reach = number < _EXPLAINED and searched < _MOST_SEARCHED
            searched += case.baseline.truth.numel()
            if in_reach:
                with best_effort():
                    record.evidence = evidence.locate(case, with_map=number < _MAPPED)
            if record.cause:
                failure.blame(record.cause, known, failure.firm)
            elif in_reach:
                self.diagnose(failure)

    def diagnose(self, failure: Failure) -> None:
        failure.adopt(UNEXPLAINED)
        if case := failure.case:
            with best_effort():
                failure.adopt(diagnose(case, self._with_forward(self.clues(case.sharded.subject))))

    def message(self, setting: str, rerun: str) -> str:
        first = self.leading
        if first.case is not None and (found := first.record.evidence) and not found.heat_map:
            mapped = evidence.locate(first.case)
            mapped.explanation, mapped.first_module = found.explanation, found.first_module
            first.record.evidence = replace(mapped, dump=found.dump)
        return wording.message(
            first.case, first.record, self.comparisons, setting, rerun, first.place
        )
