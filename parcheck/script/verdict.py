"""The runs and comparisons that lead to the verdict on a script, in their order."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from parcheck.containment import refusals
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.diagnose.explain import explain
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.errors import CannotTell, Mismatch, Reason, UsageError
from parcheck.launch import LaunchError
from parcheck.launch.failure import Failure
from parcheck.report import overview
from parcheck.results import Cause, Cell, Kind
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.controls import Unrepeatable
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import NO_STEP, Habit, RunOptions, ScriptRecording
from parcheck.script.reference import ScriptReference
from parcheck.script.rules import samples, schedule, start, structure
from parcheck.script.runs import ScriptRunner
from parcheck.script.step import Recordings, ScriptStep
from parcheck.verify import Verification, verify
from parcheck.verify.overrides import Overrides
from parcheck.verify.strength import shortfalls

# The search for a cause begins nothing new after these seconds and as many as the verdict took.
_SEARCH_SECONDS = 15
# Errors that come from the machine: from standing the CPU in for GPUs, or from sharing one.
_OF_THE_MACHINE = {
    "cpu": re.compile(r"(?i)cuda|nccl|\bgpus?\b|accelerator|gloo.* not support"),
    "cuda": re.compile(r"(?i)out of memory|invalid device ordinal"),
}


class ScriptVerdict:
    """Fills in `cell`. What has been compared is worth reporting however the comparison ends."""

    def __init__(self, runner: ScriptRunner, cell: Cell):
        self._runner, self._one_rank, self.cell = runner, OneRank(runner), cell
        self._began = time.monotonic()
        self._outcomes: list[Outcome] = []
        self.data = ""  # where it was taken from, in words
        self.steps = 0

    def reach(self) -> None:
        cell = self.cell
        try:
            self._compare_or_start_over()
        except Mismatch as mismatch:
            cell.status, cell.cause, cell.message = "fail", mismatch.cause, str(mismatch)
        except CannotTell as refusal:
            self._cannot_tell(refusal)
        except LaunchError as error:
            self._cannot_tell(CannotTell(Reason.INTERNAL_ERROR, str(error)))
        except UsageError:
            raise
        except Exception:  # which must not end with the exit code of a difference
            details = traceback.format_exc(-3)
            self._cannot_tell(CannotTell(Reason.INTERNAL_ERROR, "parcheck itself failed.", details))
        cell.comparisons = [outcome.record for outcome in self._outcomes]
        if cell.status == "pass" and (reasons := overview.weak_reasons(cell.comparisons)):
            cell.status, cell.message = "weak", "\n".join(reasons)
        self._allow_for_containment()

    def _compare_or_start_over(self) -> None:
        request = self._runner.request
        try:
            self._compare()
        except Unrepeatable as refusal:
            if not refusal.maker or request.batches:
                raise
            request.batches, self._outcomes = refusal.maker, []
            self._compare()

    def _compare(self) -> None:
        """Return if the script trains the same. Otherwise raise Mismatch or CannotTell."""
        request, one_rank = self._runner.request, self._one_rank
        ranks = self._run_on_ranks()
        runs = Recordings(ranks, one_rank.on_own_data("on its own data"), self._runner.store)
        self.steps = len(ranks[0].steps)
        structure.require_pairing(runs)
        self._require(structure.compare_ranks(runs))
        self._require(start.compare_start(runs, one_rank))
        self.cell.warnings += start.identical_shards(runs, self.cell.device)
        data = Rebatcher(runs)
        self._require([samples.compare_samples(data, one_rank)])
        device = torch.device(self.cell.device)
        reference = ScriptReference(data, one_rank, device, request.local_batch_norm)
        self.cell.dtype = reference.plan.dtype
        self.data = data.describe(reference.plan, request.batches)
        for index in range(self.steps):
            self._verify_step(runs, index, reference)
        self.cell.warnings += reference.notes
        rates = schedule.compare_rates(data, reference.followed)
        self.cell.warnings += filter(None, [rates.record.note])
        self._require([rates])
        _require_evidence(self._outcomes)
        self._require(shortfalls(self._outcomes))

    def _verify_step(self, runs: Recordings, index: int, reference: ScriptReference) -> None:
        step = ScriptStep(runs, index, reference.followed)
        verification = verify(step, reference, Overrides())
        if verification.diagnosis and reference.batch_norms and not reference.plan.local_batch_norm:
            # Local statistics change every result, so any other fault shows only without them.
            together, reference = verification.outcomes, reference.with_local_batch_norm()
            step = ScriptStep(runs, index, reference.followed)
            verification = verify(step, reference, Overrides())
            if not verification.diagnosis:
                module = reference.batch_norms[0]
                facts = [Claim.LOCAL_BATCH_NORM(module=module)]
                finding = Finding(Cause.LOCAL_STATISTIC, facts, module=module)
                self._require(outcome.because(finding) for outcome in together)
        if verification.diagnosis:
            reruns = Reruns(partial(step.rerun, self._runner), only_in_place=False)
            verification.diagnosis.search(reruns, _SEARCH_SECONDS + time.monotonic() - self._began)
        self._record(verification)

    def _require(self, outcomes: Iterable[Outcome]) -> None:
        outcomes = list(outcomes)
        self._record(Verification(outcomes, explain(outcomes)))

    def _record(self, verification: Verification) -> None:
        self._outcomes += verification.outcomes
        if diagnosis := verification.diagnosis:
            setting = ", ".join(filter(None, [f"world {self.cell.world}", self.cell.dtype]))
            message = f"Mismatch: {diagnosis.message(setting, self.cell.rerun)}"
            raise Mismatch(message, diagnosis.leading.record.cause)

    def _run_on_ranks(self) -> list[ScriptRecording]:
        runner, what = self._runner, f"on {self.cell.world} ranks"
        run = runner.run(what, RunOptions(), on_ranks=True)
        has_trained = any(rank.steps for rank in run.recordings)
        if not has_trained and any(Habit.ASKS_FOR_GPUS in rank.habits for rank in run.recordings):
            runner.pretend_gpus = True
            run = runner.run(f"{what}, told that it has GPUs", RunOptions(), on_ranks=True)
        notes = dict.fromkeys(note for rank in run.recordings for note in rank.notes)
        self.cell.warnings = [*notes, *run.attempt.warnings]
        self._outcomes += [Outcome(each, is_evidence=False) for each in run.attempt.doubts]
        run.raise_refusal()
        if failure := run.failure:
            self._refuse_unrelated(failure)
            self.cell.ranks = failure.ranks
            raise Mismatch(failure.text, failure.cause)
        structure.refuse_pipeline(run.recordings)
        if not any(rank.steps for rank in run.recordings):
            raise CannotTell(Reason.NO_STEP, NO_STEP, run.last_words())
        return run.recordings

    def _refuse_unrelated(self, failure: Failure) -> None:
        """Give no verdict on an error that has nothing to do with the number of ranks."""
        is_raised = failure.unraised is None
        if is_raised and _OF_THE_MACHINE[self.cell.device].search(failure.headline):
            words = "the script needs GPUs that this machine has not:"
            raise CannotTell(Reason.NEEDS_GPUS, words, failure.text)
        if is_raised or failure.cause == Cause.CRASH:
            alone = self._runner.run("at one rank", RunOptions(data_only=True)).failure
            if alone and _ending(alone) == _ending(failure):
                words = "the script fails at one rank too:"
                raise CannotTell(Reason.FAILS_AT_ONE_RANK, words, alone.text)

    def _allow_for_containment(self) -> None:
        """A script that was refused something may fail for that reason, however far downstream."""
        if not (refused := refusals.explain(self._runner.refusals)):
            return
        if self.cell.status in ("pass", "weak"):
            self.cell.warnings.append(f"It went on after {refused}")
        else:
            words = f"{refused} What followed may be due to that:"
            self._cannot_tell(CannotTell(Reason.CONTAINED, words, self.cell.message))

    def _cannot_tell(self, refusal: CannotTell) -> None:
        self.cell.status, self.cell.cause = "error", Cause.CANNOT_TELL
        self.cell.message = f"Cannot tell ({refusal.reason}): {refusal}"


def _ending(failure: Failure) -> tuple[str, str] | None:
    """Say how and where the first rank failed."""
    ended = (rank for rank in failure.ranks if rank.ending not in ("waiting", "finished"))
    return next(((rank.ending, rank.stack) for rank in ended), None)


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
