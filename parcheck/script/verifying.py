"""Hands each recorded step to `verify`, and tries the causes that only a script can have."""

from __future__ import annotations

import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome, failures
from parcheck.diagnose.explain import explain
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.errors import CannotTell, Reason
from parcheck.results import Cause, Kind
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.recording import RunOptions
from parcheck.script.reference import OtherMasks, ScriptReference
from parcheck.script.rules import change, collators
from parcheck.script.runs import ScriptRunner
from parcheck.script.step import Recordings, ScriptStep
from parcheck.verify import Verification, verify
from parcheck.verify.compare import compare
from parcheck.verify.overrides import Overrides

# The search for a cause begins nothing new after these seconds and as many as the verdict took.
_SEARCH_SECONDS = 15


def may_have_masks(runs: Recordings, runner: ScriptRunner) -> bool:
    """Whether dropout was on at world 1. What is compiled may have some that is not seen."""
    may_have = any(each.dropout_rates or each.compiles for each in (runs.own, *runs.ranks))
    return runner.replays_dropout and may_have and len(runs.ranks) == 1


@dataclass
class StepVerifier:
    runner: ScriptRunner
    data: Rebatcher
    reference: ScriptReference
    overrides: Overrides
    began: float  # when the command did

    def verify(self, index: int, pass_only: bool = False) -> Verification:
        runs, reference = self.data.runs, self.reference
        step = ScriptStep(runs, index, reference.followed, pass_only)
        verification = verify(step, reference, self.overrides)
        if verification.diagnosis and reference.batch_norms and not reference.plan.local_batch_norm:
            # Local statistics change every result, so any other fault shows only without them.
            together, reference = verification.outcomes, reference.with_local_batch_norm()
            step = ScriptStep(runs, index, reference.followed, pass_only)
            verification = verify(step, reference, self.overrides)
            if not verification.diagnosis:
                module = reference.batch_norms[0]
                facts = [Claim.LOCAL_BATCH_NORM(module=module)]
                return _because(Finding(Cause.LOCAL_STATISTIC, facts, module=module), together)
        if verification.diagnosis:
            outcomes = verification.outcomes
            for hypothesis in (self._of_a_changed_loss, self._of_compiling, self._of_collating):
                if finding := hypothesis(outcomes, index):
                    return _because(finding, outcomes)
            if pass_only:  # a rerun would not end its epoch early
                return verification
            reruns = Reruns(partial(step.rerun, self.runner), only_in_place=False)
            verification.diagnosis.search(reruns, _SEARCH_SECONDS + time.monotonic() - self.began)
        return verification

    def _of_a_changed_loss(self, outcomes: Sequence[Outcome], index: int) -> Finding | None:
        """Before a change is laid to the model, look at the masks, the data and the pairing."""
        runs = self.data.runs
        if len(runs.ranks) > 1 or all(
            o.record.kind not in (Kind.LOSS, Kind.OUTPUT) for o in failures(outcomes)
        ):
            return None
        if may_have_masks(runs, self.runner):
            raise OtherMasks
        if changed := change.changed_batches(self.data):
            return changed
        if runs.renaming and not index and not runs.renaming.is_proven(runs.ranks[0], runs.own):
            raise CannotTell(
                Reason.UNPAIRED,
                "the losses differ, which may be due to how weights were paired. Have both sides "
                "start from the same weights, as from one checkpoint.",
            )
        return None

    def _of_compiling(self, outcomes: Sequence[Outcome], index: int) -> Finding | None:
        """Lay a wrong first pass to the compiler, if the script takes it rightly without."""
        runs, options = self.data.runs, RunOptions(steps=1, uncompiled=True)
        if index or not (runs.ranks[0].compiles and _fails_in_pass(outcomes)):
            return None
        eager = self.runner.run("again, without torch.compile", options, on_ranks=True)
        if not eager.is_complete:
            return None
        seen = ScriptStep(runs.with_ranks(eager.recordings), 0, self.reference.followed).observe()
        if _fails_in_pass(compare(seen, copy(self.reference).expect(seen), self.overrides)):
            return None
        return Finding(Cause.COMPILED, [Claim.RIGHT_UNCOMPILED()])

    def _of_collating(self, outcomes: Sequence[Outcome], index: int) -> Finding | None:
        is_loss_wrong = any(each.record.kind == Kind.LOSS for each in failures(outcomes))
        is_first = is_loss_wrong and not index and len(self.data.runs.ranks) > 1
        return collators.local_statistic(self.data) if is_first else None


def _fails_in_pass(outcomes: Sequence[Outcome]) -> bool:
    return any(each.record.kind in (Kind.LOSS, Kind.GRADIENT) for each in failures(outcomes))


def _because(finding: Finding, outcomes: Sequence[Outcome]) -> Verification:
    explained = [outcome.because(finding) for outcome in outcomes]
    return Verification(explained, explain(explained))
