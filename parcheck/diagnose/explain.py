"""From the failures of one pass or step to their causes, and to the message."""

from __future__ import annotations

from collections.abc import Sequence

from parcheck.diagnose import evidence, wording
from parcheck.diagnose.findings import Cause, Finding, Onset
from parcheck.diagnose.from_reruns import first_module
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.diagnose.hypotheses import PASS, diagnose
from parcheck.diagnose.search import FailedRun, Search, best_effort
from parcheck.diagnose.wrong_tensor import Clues, WrongTensor
from parcheck.judge.case import Subject
from parcheck.judge.outcome import Outcome
from parcheck.results import Evidence

_EXPLAINED, _MAPPED = 32, 4  # how many of a check's failures get a cause, and a heat map
_MOST_SEARCHED = 1 << 24  # elements, after which no further failure gets one
_BLUNT_LOSS = 1e-4  # a loss that hides more than this says little about the forward pass
_OF_THE_LOOP = (Cause.ACCUMULATION, Cause.WRONG_UPDATE)  # no module is at fault


def explain(
    outcomes: Sequence[Outcome], context: FailedRun | None, reruns: Reruns | None
) -> Diagnosis:
    """`outcomes` are all of one pass or step, and at least one has failed."""
    diagnosis = Diagnosis(outcomes, context)
    diagnosis.search(reruns)
    return diagnosis


class Diagnosis:
    """At first, what the values show. Failures go by their names."""

    def __init__(self, outcomes: Sequence[Outcome], context: FailedRun | None):
        self._context, self._records = context, [outcome.record for outcome in outcomes]
        self._failed = {outcome.record.name: outcome for outcome in outcomes if outcome.failed}
        self._wrongs: dict[str, WrongTensor] = {}
        self._findings: dict[str, Finding] = {}
        self._onset, searched = Onset([]), 0
        for number, (name, outcome) in enumerate(self._failed.items()):
            # Some causes show as soon as the tensors are compared.
            if (case := outcome.case) and not outcome.record.cause:
                wrong = self._wrongs[name] = WrongTensor(case, self._clues(case.sharded.subject))
                if number < _EXPLAINED and searched < _MOST_SEARCHED:
                    self._findings[name] = diagnose(wrong)
                searched += case.baseline.truth.numel()
        self.leading = self._clearest()

    def _clearest(self) -> Outcome:
        """The failure that the message is about: the earliest, or a peer with a clearer cause."""
        kind = next(iter(self._failed.values())).record.kind
        kinds = ("loss", "gradient") if kind == "loss" else (kind,)

        def doubt(outcome: Outcome) -> tuple[bool, bool]:
            if not (found := self._findings.get(outcome.record.name)):
                return (not outcome.record.cause,) * 2
            # One number shows no pattern, so a loss gives way to any gradient that does.
            return not found.proven, kind == "loss" and found.cause == Cause.UNEXPLAINED

        return min((each for each in self._failed.values() if each.record.kind in kinds), key=doubt)

    def search(self, reruns: Reruns | None) -> None:
        """Look further, with the oracle and the ranks. Then write the causes into the records."""
        wrongs = [each for each in self._wrongs.values() if each.case.actual is not None]
        wrong = self._wrongs.get(self.leading.record.name)
        if self._context is not None and wrong is not None and wrong in wrongs:
            search = Search(wrong, wrongs, self._context, reruns, diagnose)
            found = diagnose(wrong, search)
            if wrong.kind in PASS and found.cause not in _OF_THE_LOOP:
                self._onset = search.recall(first_module.onset) or Onset([])
            if (nearer := self._onset.nearer) and not found.covers:
                wrong, self.leading = self._wrongs[nearer.name], self._failed[nearer.name]
                found = self._onset.finding or diagnose(wrong)
            self._findings |= {each.name: found for each in (wrong.subject, *found.covers)}
        self._record()

    def _record(self) -> None:
        for number, (name, outcome) in enumerate(self._failed.items()):
            record, case, leads = outcome.record, outcome.case, outcome is self.leading
            words = record.evidence.explanation if record.evidence else ""
            if case and (found := self._findings.get(name)):
                record.cause = found.cause.value
                words = wording.sentences(found.facts, case.sharded.grid)
            record.evidence = Evidence() if record.cause else None
            if case and record.cause and (leads or number < _EXPLAINED):
                with best_effort():
                    record.evidence = evidence.locate(case, with_map=leads or number < _MAPPED)
            if record.evidence:
                record.evidence.explanation = words
                record.evidence.first_module = self._onset.module * leads

    def message(self, setting: str, rerun: str) -> str:
        first, place = self.leading, wording.sentences(self._onset.facts)
        return wording.message(first.case, first.record, self._records, setting, rerun, place)

    def _clues(self, subject: Subject) -> Clues:
        if self._context is None:
            return Clues()
        seen, weights = self._context.observation, self._context.oracle.parameters
        forward = [each for each in self._records if each.kind in ("output", "loss")]
        detects = max((each.detects for each in forward if each.verdict == "pass"), default=None)
        if any(
            c.verdict == "fail" or (c.kind == "loss" and c.detects > _BLUNT_LOSS) for c in forward
        ):
            detects = None
        is_gradient = subject.kind == "gradient"
        if seen.step is not None:
            return Clues(detects, microbatches=seen.microbatches if is_gradient else 1)
        known = {seen.inputs.name(at): each for at, each in seen.inputs.tensors.items()} | weights
        if is_gradient:
            known = {
                f"the gradient of {output.name}": seen.upstream[path].total(exact=True)
                for output, path in seen.outputs.items()
                if path in seen.upstream
            }
        averaged = seen.averaged if is_gradient and subject.of in weights else None
        return Clues(detects, averaged, known={name: each.detach() for name, each in known.items()})
