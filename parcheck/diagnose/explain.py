"""From the failures of one pass or step to their causes, and to the message."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding, Onset
from parcheck.core.observation import LOSS
from parcheck.core.outcome import Outcome, failures
from parcheck.diagnose import evidence, wording
from parcheck.diagnose.clues import clues_of
from parcheck.diagnose.from_oracle import loop
from parcheck.diagnose.from_reruns import experiments, first_line, first_module
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.diagnose.hypotheses import diagnose
from parcheck.diagnose.search import FailedStep, Search, best_effort
from parcheck.diagnose.wrong_tensor import PASS, Clues, WrongTensor
from parcheck.judge.case import Subject
from parcheck.layouts import Grid
from parcheck.results import Cause, Evidence, Kind

_EXPLAINED, _MAPPED = 32, 4  # how many of a check's failures get a cause, and a heat map
_MOST_SEARCHED = 1 << 23  # elements: a second or two, after which no further failure gets one
_OF_THE_LOOP = (Cause.ACCUMULATION, Cause.CLIPPING, Cause.WRONG_UPDATE)  # no module is at fault
_TRACED = (*PASS, Kind.BUFFER, Kind.INPUT)
_TELL_NOTHING = (Cause.UNEXPLAINED, Cause.SOME_ROWS)
# These say how a result is wrong, but not where in the code, so a line is looked for too.
_SYMPTOMS = (
    Cause.CONSTANT_OFFSET,
    Cause.IDENTICAL_SHARDS,
    Cause.LOCAL_STATISTIC,
    Cause.NON_FINITE,
    Cause.PERMUTED,
    Cause.REPLICAS_DIFFER,
    Cause.SCALED,
    Cause.SOME_RANKS,
    Cause.SOME_ROWS,
    Cause.WRONG_CHOICE,
)


def explain(outcomes: Sequence[Outcome], context: FailedStep | None = None) -> Diagnosis | None:
    """Give each failure among the outcomes of one pass or step the cause that its values show."""
    return Diagnosis(outcomes, context) if failures(outcomes) else None


class Diagnosis:
    """Finds the cause of each failed comparison, and writes it into its record.

    The constructor tries the cheap hypotheses, and `search` tries the rest.
    """

    def __init__(self, outcomes: Sequence[Outcome], context: FailedStep | None):
        self._context, self._records = context, [outcome.record for outcome in outcomes]
        self._failed = {outcome.record.name: outcome for outcome in outcomes if outcome.failed}
        self._wrongs: dict[str, WrongTensor] = {}
        self._findings: dict[str, Finding] = {}
        self._module = self._line = Onset([])
        self._buffers: list[Fact] = []
        self._autograd: list[Fact] = []
        self._setbacks: list[Fact] = []
        searched = 0
        for number, (name, outcome) in enumerate(self._failed.items()):
            if outcome.finding:
                self._findings[name] = outcome.finding
            elif case := outcome.case:
                wrong = self._wrongs[name] = WrongTensor(case, self._clues(case.sharded.subject))
                if number < _EXPLAINED and searched < _MOST_SEARCHED:
                    self._findings[name] = diagnose(wrong)
                searched += case.baseline.truth.numel()
        self.leading = self._clearest()
        if given := self.leading.finding:  # replay knows the place of a wrong draw
            self._module, self._line = Onset([], given.module), Onset([], line=given.line)
        self._record()

    def _clearest(self) -> Outcome:
        """Pick the failure that the message is about: the earliest, or a clearer peer."""
        kind = next(iter(self._failed.values())).record.kind
        kinds = (Kind.LOSS, Kind.GRADIENT) if kind == Kind.LOSS else (kind,)

        def doubt(outcome: Outcome) -> tuple[bool, bool]:
            if not (found := self._findings.get(outcome.record.name)):
                return True, True
            # One number shows no pattern, so a loss gives way to a gradient that does. But which
            # rows of a gradient a wrong forward pass spoils says nothing of the fault.
            return not found.proven, kind == Kind.LOSS and found.cause in _TELL_NOTHING

        return min((each for each in self._failed.values() if each.record.kind in kinds), key=doubt)

    def search(self, reruns: Reruns | None, seconds: float = math.inf) -> None:
        """Look further, by running the reference and the ranks again for up to `seconds`."""
        wrongs = [each for each in self._wrongs.values() if each.given.actual is not None]
        wrong = self._wrongs.get(self.leading.record.name)
        if self._context is None or wrong is None or wrong not in wrongs:
            return
        search = Search(wrong, wrongs, self._context, reruns, diagnose, time.monotonic() + seconds)
        found = diagnose(wrong, search)
        is_clips = any(fact.claim is Claim.THROUGH_THE_NORM for fact in found.facts)
        if wrong.kind in PASS and found.cause not in _OF_THE_LOOP and not is_clips:
            self._module = search.recall(first_module.onset) or Onset([])
        if (nearer := self._module.nearer) and not found.covers:
            wrong, self.leading = self._wrongs[nearer.name], self._failed[nearer.name]
            if found.facts[0].claim is Claim.AFTER_FORWARD:  # which holds for this gradient too
                wrong = WrongTensor(wrong.given, replace(wrong.clues, only_loss=False))
            search = replace(search, wrong=wrong)
            found = self._module.finding or diagnose(wrong)
        if wrong.kind == Kind.GRADIENT and LOSS.name in self._failed and not self._module.finding:
            self._module = Onset([])  # its place in backward would lead away from the forward pass
        self._findings |= {each.name: found for each in (wrong.subject, *found.covers)}
        self._line = Onset([], line=found.line)
        is_open = found.cause in _SYMPTOMS or not found.proven
        lacks_a_sum = any(fact.claim is Claim.SUM_IN_BACKWARD for fact in found.facts)
        if (is_open or lacks_a_sum) and search.seen.is_check:
            self._autograd = search.recall(experiments.plain_collective) or []
        if is_open and wrong.kind in _TRACED and search.seen.is_check:
            self._line = self._traced(search, found)
            self._buffers = search.recall(loop.differing_buffers) or []
        self._setbacks = [claim() for claim in search.setbacks]
        self._record()

    def _traced(self, search: Search, found: Finding) -> Onset:
        # The way back from a wrong loss is shorter than that from its gradients.
        search = replace(search, wrong=self._wrongs.get(LOSS.name, search.wrong))
        onset = search.recall(first_line.onset) or Onset([])
        return replace(onset, line=found.line or onset.line)

    def _record(self) -> None:
        """Write what is known into the records."""
        for number, (name, outcome) in enumerate(self._failed.items()):
            record, case, leads = outcome.record, outcome.case, outcome is self.leading
            known = record.evidence or Evidence()
            if found := self._findings.get(name):
                record.cause = found.cause.value
                grid = case.sharded.grid if case else Grid.of()
                known.explanation = wording.sentences(found.facts, grid)
            is_new = known.heat_map is None if leads else number < _EXPLAINED and not known.by_rank
            if case and record.cause and is_new:
                with best_effort():
                    located = evidence.locate(case, leads or number < _MAPPED, self._excess(name))
                    known = replace(located, explanation=known.explanation)
            if leads:
                known.first_module, known.line = self._module.module, self._line.line
            record.evidence = known if record.cause else None

    def _excess(self, name: str) -> Tensor | None:
        """Reuse the hypotheses' excess, if they saw the tensor as it was judged."""
        wrong = self._wrongs.get(name)
        is_shared = wrong and wrong.case is wrong.given and wrong.given.actual is not None
        return wrong.excess if wrong and is_shared else None

    @property
    def line(self) -> str:
        return self._line.line

    def message(self, setting: str, rerun: str) -> str:
        notes = {"autograd": self._autograd, "module": self._module.facts}
        notes["line" if self._line.line else "lines"] = self._line.facts
        notes |= {"buffers": self._buffers, "search": self._setbacks}
        return wording.message(self.leading, self._records, setting, rerun, notes)

    def _clues(self, subject: Subject) -> Clues:
        return Clues() if self._context is None else clues_of(subject, self._records, self._context)
