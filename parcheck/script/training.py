"""Compares the ranks' steps with one rank's, and looks into a difference with further runs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from msgspec.structs import replace

from parcheck.core.outcome import Outcome
from parcheck.launch.failure import name_ranks
from parcheck.results import Kind
from parcheck.script import causes
from parcheck.script.baselines import Baselines
from parcheck.script.causes import Difference
from parcheck.script.comparison import StepComparison
from parcheck.script.controls import Controls
from parcheck.script.dealing import Dealer
from parcheck.script.findings import Findings
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import CHOSE, ScriptRecording
from parcheck.script.runs import Request
from parcheck.script.samples import split_with_other_data
from parcheck.script.store import Store
from parcheck.script.structure import trained

_TIPPED = 0.05  # the largest relative error that a tipped choice is asked to explain
_MOST_REPLICAS_RUN_ALONE = 8
# Jitter of one rounding leaves many float32 sums as they were, where another order would not.
# 16-bit sums are kept in float32, and have no precision to spare.
_FLOAT32_JITTER = 8
_WHOLE_STORY = ("scaled", "missing-reduction", "non-finite")  # causes that need no further runs

_BATCH_NORM = (
    "BatchNorm takes its statistics from each rank's own samples, and all else matches. Use "
    "SyncBatchNorm, or accept it with --local-batch-norm."
)
_EARLY_CLIP = (
    "each rank clips its own gradients, and they are reduced afterwards. Reduce them first."
)
_MEAN_OF_MEANS = (
    "it is the mean of what each rank's batch gives alone, and not what they give together. "
    "Reduce sums and counts (of tokens, say) over the ranks, then divide."
)


class Training:
    def __init__(
        self,
        request: Request,
        dealer: Dealer,
        one_rank: OneRank,
        store: Store,
        findings: Findings,
        device: torch.device,
    ):
        self._dealer, self._ranks, self._one_rank = dealer, dealer.ranks, one_rank
        self._store, self._findings, self._device = store, findings, device
        self._turns = max(1, findings.steps // request.steps)  # optimizers may take turns
        self._plan = dealer.plan()
        self._dtype: torch.dtype = getattr(torch, self._plan.dtype)
        self._batch_norms = self._ranks[0].batch_norms if len(dealer.replicas) > 1 else []
        findings.dtype, findings.data = self._plan.dtype, self._describe_data(request.batches)
        self._follow(request.local_batch_norm)

    def _follow(self, local_batch_norm: bool) -> None:
        self._plan = plan = replace(self._plan, local_batch_norm=local_batch_norm)
        roundings = _FLOAT32_JITTER if self._dtype.itemsize > 2 else 1

        def follow(seed: int | None, size: int) -> ScriptRecording:
            how = "on the ranks' weights and data" + ", jittered" * (seed is not None)
            jittered = replace(plan, jitter_seed=seed, jitter_size=size * roundings)
            jittered.gradients_only = bool(seed or size != 1)
            return self._one_rank.following(how, jittered)

        terms = len(self._ranks) * len(self._ranks[0].steps[0].microbatches)
        length = self._dealer.values
        self.baselines = Baselines(follow, self._store, self._dtype, terms, length, self._device)

    def step_matches(self, step: int) -> bool:
        outcomes, findings = self._outcomes(step), self._findings
        if _failures(outcomes) and self._batch_norms and not self._plan.local_batch_norm:
            self._follow(local_batch_norm=True)
            together, outcomes = outcomes, self._outcomes(step)
            if not _failures(outcomes) and not findings.add(together) and findings.difference:
                findings.difference.blame("local-statistic", _BATCH_NORM)
                findings.difference.begins_in_forward(self._batch_norms[0])
                return False
        controls = Controls(self._dealer, self.baselines, self._one_rank, self._store)
        of_pass = [
            each for each in _failures(outcomes) if each.record.kind in (Kind.GRADIENT, Kind.BUFFER)
        ]
        forward = None
        if of_pass and not self._dealer.has_padded:
            forward = causes.first_wrong_module(self._ranks, step, self.baselines, self._dtype)
        if of_pass and not any(causes.copies_differ(each.case) for each in of_pass):
            controls.refuse_undealt(self._turns, self._plan.local_batch_norm)
            controls.refuse_fixed_divisor(outcomes)
            controls.refuse_other_axis(forward)
        if not findings.add(outcomes) and findings.difference:
            self._find_cause(findings.difference, step, forward)
        return findings.difference is None

    def _outcomes(self, step: int) -> list[Outcome]:
        unpaired = {}
        if len(self._plan.steps[step].arguments) != len(self._ranks[0].steps[step].microbatches):
            unpaired[""] = "one rank updates it in more micro-batches than each of the ranks"
        for name in self._batch_norms if self._plan.local_batch_norm else ():
            unpaired[f"{name}."] = "each rank has its own statistics"
        comparison = StepComparison(self._ranks, step, self.baselines, self._store)
        if not self._may_have_tipped(outcomes := comparison.outcomes(unpaired)):
            return outcomes
        self.baselines.allows_ties = True
        if not _failures(outcomes := comparison.outcomes(unpaired)):
            self._findings.notes.append("A ReLU or top-k near a tie was allowed to tip.")
        return outcomes

    def _may_have_tipped(self, outcomes: Sequence[Outcome]) -> bool:
        cases = [each.case for each in _failures(outcomes) if each.record.kind == Kind.GRADIENT]
        is_loss_right = not outcomes[0].failed  # a tip moves the loss no more than rounding does
        return (
            bool(cases and is_loss_right)
            and CHOSE in self._dealer.own.seen
            and self._dtype.itemsize > 2  # in 16 bits, any jitter tips many
            and not self.baselines.allows_ties
            and all(case and case.measure.error < _TIPPED * case.baseline.size for case in cases)
        )

    def _find_cause(self, difference: Difference, step: int, forward: str | None) -> None:
        baselines, dealer = self.baselines, self._dealer
        if (case := difference.gradient) is None:
            return

        def alone() -> list[ScriptRecording]:
            plans = (dealer.plan(range(step + 1), only=rank) for rank in dealer.replicas)
            plans = (replace(plan, gradients_only=True) for plan in plans)
            return [self._one_rank.following("on one replica's data", p, step + 1) for p in plans]

        if words := causes.clipping_by_hand(difference, self._ranks, step, baselines.truth):
            return difference.blame("clipping", words)
        if causes.clips_before_reducing(case, self._ranks, step):
            return difference.blame("clipping", _EARLY_CLIP)
        if peers := split_with_other_data(self._ranks):
            words = f"{name_ranks(peers)} share one model's layers, but read different batches."
            return difference.blame("different-samples", f"{words} Give them the same.")
        if (
            difference.leading.record.cause not in _WHOLE_STORY
            and 1 < len(dealer.replicas) <= _MOST_REPLICAS_RUN_ALONE
            and causes.is_mean_of_replicas(case, step, baselines, alone)
        ):
            difference.blame("local-statistic", _MEAN_OF_MEANS)
        if forward is not None:
            difference.begins_in_forward(forward)
        elif len(difference.gradients) < len(trained(baselines.truth)):
            difference.begins_in_backward(list(baselines.truth.steps[step].activations))

    def _describe_data(self, function: str) -> str:
        dealer, arguments = self._dealer, self._plan.steps[0].arguments
        sources = [function or "the DataLoader"] * dealer.uses_draws
        sources += ["the arguments of the model and the loss"] * any(arguments)
        return (
            f"from {' and '.join(sources)}: {dealer.rows} samples a step from "
            f"{name_ranks(dealer.replicas)}, {'padded and ' * dealer.has_padded}given to one rank "
            f"in {len(arguments)} micro-batch{'es' * (len(arguments) > 1)}"
        )


def _failures(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.failed]
