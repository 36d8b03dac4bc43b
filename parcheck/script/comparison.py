"""The runs and comparisons that lead to the verdict on a script, in their order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NoReturn

import torch

from parcheck.core.outcome import Outcome
from parcheck.diagnose.explain import explain
from parcheck.errors import CannotTell, Mismatch, Reason
from parcheck.judge.case import Subject
from parcheck.launch.failure import Failure
from parcheck.results import Account, Cell, Kind
from parcheck.script import blame
from parcheck.script.account import account_of
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.controls import Unrepeatable
from parcheck.script.curves import curves_of
from parcheck.script.first_run import first_run
from parcheck.script.one_rank import OneRank
from parcheck.script.pairing.partials import with_partials
from parcheck.script.pairing.renaming import Renaming
from parcheck.script.pairing.search import LayoutSearch
from parcheck.script.pairing.weights import WeightPairs
from parcheck.script.recording import NO_STEP, Habit, RunOptions
from parcheck.script.reference import OtherMasks, ScriptReference, hands_masks_over
from parcheck.script.rules import (
    change,
    collators,
    copies,
    epoch,
    factors,
    inputs,
    replicas,
    samples,
    schedule,
    start,
    structure,
)
from parcheck.script.rules.ending import SAME_SHUFFLE, compare_ending, repeats_shuffle, short_epochs
from parcheck.script.runs import EpochEnd, ScriptRun, ScriptRunner
from parcheck.script.step import Recordings
from parcheck.script.verifying import StepVerifier, may_have_masks
from parcheck.verify import Verification
from parcheck.verify.overrides import Overrides
from parcheck.verify.strength import shortfalls

_IGNORABLE = (Kind.WEIGHT, Kind.GRADIENT, Kind.UPDATE, Kind.BUFFER)
_MOST_NOTES = 3  # on the first weights
_BEFORE_REDUCING = (
    "The gradients were compared before the script reduced them. What it does to them from there "
    "on shows only in the updates."
)


class ScriptComparison:
    """One attempt. Its `outcomes` and `account` are worth reporting however it ends."""

    def __init__(self, runner: ScriptRunner, cell: Cell, began: float):
        self._runner, self._request, self.cell, self._began = runner, runner.request, cell, began
        self._overrides = Overrides(ignore=runner.request.ignore)
        self._one_rank = OneRank(runner)
        self.outcomes: list[Outcome] = []
        self.account = Account()

    def can_retry(self, refusal: CannotTell) -> bool:
        has_maker = isinstance(refusal, Unrepeatable) and bool(refusal.maker)
        return has_maker and not self._request.batches

    def compare(self) -> None:
        """Return if the script trains the same. Otherwise raise Mismatch or CannotTell."""
        run = self._run_on_ranks()
        own = self._one_rank.on_own_data("on its own data")
        self._runs = Recordings(run.recordings, own, self._runner.store)
        self.account = account_of(self._runs, self._runner.replays_dropout)
        self._overrides.require_matches(
            Subject(kind, name) for name in own.states[0] for kind in _IGNORABLE
        )
        try:
            self._compare_steps()
        except CannotTell as refusal:
            if not self.can_retry(refusal):
                self._require_without_oracle(run.ending, refusal)
            if hands_masks_over(self._runs):
                raise OtherMasks from None
            raise
        self._judge_ending(run.ending)

    def _require_without_oracle(self, ending: EpochEnd | None, refusal: CannotTell) -> None:
        """Fail the script for what the ranks show by themselves, where the rest cannot be told."""
        runs = self._runs
        if len(runs.ranks) > 1 and any(Habit.MAKES_GROUP in rank.habits for rank in runs.ranks):
            if refusal.reason != Reason.UNPAIRED:  # or else none is known to be a replica
                self._require(replicas.compare_replicas(runs, self._one_rank))
            if ending and ending.failure:
                self._judge_ending(ending)

    def _compare_steps(self) -> None:
        runs, request, one_rank = self._runs, self._request, self._one_rank
        self._require(structure.compare_recomputation(runs))
        if change.has_same_bits(runs):
            self.account.has_same_bits = True
            self.account.curves = curves_of(runs, runs.own)
            self.outcomes += change.same_bits(runs)
            self._require([*epoch.compare_epochs(runs), *change.compare_epochs(runs, one_rank)])
            return self._require([schedule.compare_rates(Rebatcher(runs), runs.own)])
        if may_have_masks(runs, self._runner) and not change.draw_alike(runs):
            raise OtherMasks
        structure.require_training(runs)
        search = self._pair()
        data = Rebatcher(self._runs)
        self._compare_start_and_data(data)
        device = torch.device(self.cell.device)
        reference = ScriptReference(data, one_rank, device, request.local_batch_norm)
        self.cell.dtype = reference.plan.dtype
        self.account.data = data.describe(reference.plan, request.batches)
        self.account.curves = curves_of(self._runs, reference.followed)
        if not any(math.isfinite(run.steps[0].loss) for run in (runs.own, reference.followed)):
            raise CannotTell(Reason.OVERFLOW, "the first loss is not finite, at one rank either.")
        try:
            self._verify(data, reference)
        except Mismatch:
            self.cell.warnings += search.require_fair() if search else []
            self.cell.warnings += samples.may_be_peers(self._runs, self.outcomes)
            raise
        self.cell.warnings += dict.fromkeys(reference.notes)
        if not runs.own.infers:
            self._compare_settings(data, reference)
        self._require(shortfalls(self.outcomes))

    def _pair(self) -> LayoutSearch | None:
        """Give the ranks' recordings the names and the shapes that one rank has."""
        runs, search = self._runs, None
        if len(runs.ranks) > 1:
            search = LayoutSearch(WeightPairs(runs), self._runner, self._one_rank)
            self._take(search.runs)
        elif (renaming := Renaming.between(runs.ranks[0], runs.own, runs.store)).matches:
            self.cell.warnings.append(renaming.describe())
            runs = replace(runs, renaming=renaming, translate=renaming.apply_to_all)
            self._take(runs.with_ranks(runs.ranks))
        structure.require_pairing(self._runs)
        structure.refuse_growth(self._runs)
        self._require(structure.compare_ranks(self._runs))
        self._require(start.compare_copies_at_start(self._runs))
        if search:
            self._require(samples.compare_masks(runs.ranks, self._runs))
            self._take(with_partials(search.search(), self._one_rank))
            self.cell.warnings += search.describe()
        return search

    def _take(self, runs: Recordings) -> None:
        self._runs, self.account = runs, account_of(runs, self._runner.replays_dropout)

    def _compare_start_and_data(self, data: Rebatcher) -> None:
        runs, one_rank, notes = self._runs, self._one_rank, list[str]()
        self._require(start.identical_shards(runs, self.cell.device, notes))
        self._require(start.misplaced(runs, notes) if runs.ways else ())
        self._require(start.compare_start(runs, one_rank, notes))
        self.cell.warnings += list(dict.fromkeys(notes))[:_MOST_NOTES]
        self._require([*inputs.compare_joined(data), *schedule.compare_stages(runs)])
        if runs.own.infers:
            return self._require(samples.compare_peers(runs))
        self._require([samples.compare_samples(data, one_rank)])
        self._require(epoch.compare_epochs(runs))
        self._require([*collators.compare_collators(data), *inputs.local_statistics(data)])
        if self._request.world == 1:
            self._require(change.compare_data(data, one_rank))

    def _verify(self, data: Rebatcher, reference: ScriptReference) -> None:
        verifier = StepVerifier(self._runner, data, reference, self._overrides, self._began)
        for index in range(self.account.steps):
            verification = verifier.verify(index)
            if not any(o.failed and o.record.kind != Kind.UPDATE for o in verification.outcomes):
                self._require(factors.compare_stepped(data, reference.followed, index))
            self._record(verification)
            if self._runs.own.infers:
                self._require(inputs.compare_tokens(data, reference.baselines))
            else:
                self._require(copies.compare_copies(data, reference.baselines, self._overrides))

    def _compare_settings(self, data: Rebatcher, reference: ScriptReference) -> None:
        """Compare what the steps were given, and so could not show."""
        runs, notes = self._runs, self.cell.warnings
        self._require(structure.compare_dropout(runs))
        rates = schedule.compare_rates(data, reference.followed)
        notes += filter(None, [rates.record.note])
        self._require([rates])
        self._require(
            factors.compare_unclipped(data, reference.followed, self._runner, self._one_rank)
        )
        self._require(factors.compare_small_update(data, reference, self._runner, self._overrides))
        notes += [*samples.shared_noise(data), *epoch.uneven_epochs(runs)]
        if runs.has_partials or reference.plan.steps_unseen:
            notes.append(_BEFORE_REDUCING)
        _require_evidence(self.outcomes)

    def _judge_ending(self, ending: EpochEnd | None) -> None:
        if ending is None:
            return
        excuse = blame.excuse(ending, self.cell.device, self._one_rank)
        if excuse and (shortened := self._with_short_epochs(ending)):
            ending, excuse = shortened, blame.excuse(shortened, self.cell.device, self._one_rank)
        if excuse:
            self.cell.warnings.append(f"The end of an epoch was not reached: {excuse}")
        elif failure := ending.failure:
            self._fail(failure)
        else:
            later = self._runs.with_ranks(ending.recordings)
            self._require(compare_ending(self._runs, later.ranks, self._one_rank))
            self.account.has_ended_epoch = True
            self.cell.warnings += [SAME_SHUFFLE] if repeats_shuffle(later.ranks) else []
            if all(rank.has_stepped_on for rank in later.ranks):
                self._verify_last_step(later)

    def _with_short_epochs(self, cut: EpochEnd) -> EpochEnd | None:
        """A script that counts its steps by its loader's length expects no earlier end."""
        runs, lengths = self._runs, short_epochs(self._runs.ranks)
        has_raised = cut.failure is not None and cut.failure.unraised is None
        if not (lengths and has_raised):
            return None
        options = RunOptions(ends_epoch=True, short_epochs=lengths)
        ending = self._runner.run("again, with short epochs", options, on_ranks=True).ending
        self._one_rank.short_epochs = short_epochs([runs.own])
        return ending

    def _verify_last_step(self, later: Recordings) -> None:
        """Have one rank follow through the end of the epoch, and compare the pass that follows."""
        device, steps = torch.device(self.cell.device), {len(rank.steps) for rank in later.ranks}
        try:
            if len(steps) > 1:
                raise CannotTell(
                    Reason.UNJOINABLE_BATCHES, "the ranks took other numbers of steps."
                )
            data = Rebatcher(later)
            reference = ScriptReference(
                data, self._one_rank, device, self._request.local_batch_norm
            )
            reference.plan.cut_after = self.account.steps
            verifier = StepVerifier(self._runner, data, reference, self._overrides, self._began)
            self._record(verifier.verify(steps.pop() - 1, pass_only=True))
            self._require(schedule.compare_after_epoch(data, reference.followed))
        except (CannotTell, OtherMasks) as refusal:
            why = str(refusal).partition(". ")[0].rstrip(".") or "its dropout draws other masks"
            self.cell.warnings.append(
                f"The step after the epoch was not compared with one rank: {why}."
            )

    def _require(self, outcomes: Iterable[Outcome]) -> None:
        outcomes = [
            each.with_verdict("ignored", "--ignore") if self._is_ignored(each) else each
            for each in outcomes
        ]
        self._record(Verification(outcomes, explain(outcomes)))

    def _is_ignored(self, outcome: Outcome) -> bool:
        name = outcome.record.name.rpartition(" ")[2]
        return self._overrides.ignores(Subject(Kind.WEIGHT, name))

    def _record(self, verification: Verification) -> None:
        self.outcomes += verification.outcomes
        if diagnosis := verification.diagnosis:
            setting = ", ".join(filter(None, [f"world {self.cell.world}", self.cell.dtype]))
            message = f"Mismatch: {diagnosis.message(setting, self.cell.rerun)}"
            raise Mismatch(message, diagnosis.leading.record.cause)

    def _fail(self, failure: Failure) -> NoReturn:
        self.cell.ranks = failure.ranks
        raise Mismatch(failure.text, failure.cause)

    def _run_on_ranks(self) -> ScriptRun:
        run = first_run(self._runner)
        notes = dict.fromkeys(note for rank in run.recordings for note in rank.notes)
        self.cell.warnings = [*notes, *run.attempt.warnings]
        self.outcomes += [Outcome(each, is_evidence=False) for each in run.attempt.doubts]
        run.raise_refusal()
        if run.failure:
            blame.refuse_unrelated(run.failure, self.cell.device, self._one_rank)
            self._fail(run.failure)
        structure.refuse_fallback(run.recordings)
        if not run.has_stepped:
            raise CannotTell(Reason.NO_STEP, NO_STEP, run.last_words())
        return run


def _require_evidence(outcomes: Sequence[Outcome]) -> None:
    """Give no verdict on a script that does not train in the steps compared."""
    compared = [each.record for each in outcomes if each.is_evidence]
    if not any(each.kind == Kind.GRADIENT and 0 < each.detects < 1 for each in compared):
        raise CannotTell(
            Reason.NO_GRADIENT,
            "every gradient is zero, or no larger than its rounding. Check the loss.",
        )
    if not any(each.kind == Kind.UPDATE for each in compared):
        raise CannotTell(
            Reason.NO_UPDATE,
            "the gradients match, but no update is larger than the weights' rounding. Raise "
            "--steps past the start of the warm-up, or raise the learning rate.",
        )
