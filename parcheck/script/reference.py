"""The `Reference` of a script: the same script at one rank, on the ranks' weights and data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache

import torch
from msgspec import structs
from torch import Tensor

from parcheck.core.activations import ActivationTrace, Spot
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import LOSS, Observation
from parcheck.core.outcome import Outcome, failures
from parcheck.core.sides import Expectation, Tensors
from parcheck.engines.base import Placed
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject
from parcheck.results import Cause, Kind
from parcheck.script.baselines import StepBaselines
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.controls import Controls
from parcheck.script.mesh import Way
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import MASK, Habit, Key, Plan, ScriptRecording
from parcheck.script.rules.copies import of_first_rank
from parcheck.script.rules.samples import split_with_other_data
from parcheck.script.step import Recordings

# Jitter of one rounding leaves many float32 sums as they were, where another order would not.
# 16-bit sums are kept in float32, and have no precision to spare.
_FLOAT32_JITTER = 8
_TIPPED = 0.05  # the largest relative error that a tipped choice is asked to explain
_COUNTED = 0.01  # of the first rank's error: a sum that comes so near is what was meant
_MOST_PARTS_RUN_ALONE = 8
_NO_UPDATE = "in a step where one rank makes none either, as at a learning rate of 0"
_OF_ZEROS = "within the rounding of a weight whose gradient is zero, as that of a key's bias is"


class OtherMasks(Exception):
    """The two sides cannot be given the same masks for their dropout, so it has to be off."""


def hands_masks_over(runs: Recordings) -> bool:
    given = (each for rank in runs.ranks for each in rank.microbatches)
    return any(argument.name == MASK for each in given for argument in each.arguments)


class ScriptReference:
    """Each run is made when it is first needed, and serves all the steps."""

    def __init__(
        self,
        data: Rebatcher,
        one_rank: OneRank,
        device: torch.device,
        local_batch_norm: bool,
        steps: int = 0,  # of each optimizer; by default those that the user asked for
    ):
        self._data, self._runs, self._one_rank, self._device = data, data.runs, one_rank, device
        self.plan = structs.replace(data.plan(), local_batch_norm=local_batch_norm)
        self.history: list[Observation] = []
        self.notes: list[str] = []
        self._dtype: torch.dtype = getattr(torch, self.plan.dtype)
        self._follow = cache(self._run_following)
        self._allows_ties = False
        self._steps = steps
        # Those that take their statistics from other samples at one rank than on several.
        batch_norms = dict.fromkeys(name for rank in self._runs.ranks for name in rank.batch_norms)
        self.batch_norms = list(batch_norms) if len(data.replicas) > 1 else []

    @property
    def followed(self) -> ScriptRecording:
        """The run that gives the truth."""
        return self._follow(None, 1)

    def with_local_batch_norm(self) -> ScriptReference:
        return ScriptReference(self._data, self._one_rank, self._device, local_batch_norm=True)

    def for_other(self, data: Rebatcher, steps: int) -> ScriptReference:
        """Follow another run of the ranks, which was asked for so many steps."""
        return ScriptReference(
            data, self._one_rank, self._device, self.plan.local_batch_norm, steps
        )

    def expect(self, observation: Observation) -> Expectation:
        assert observation.step is not None
        self.history, self._index = [*self.history[-1:], observation], observation.step - 1
        self.baselines = StepBaselines(
            self._follow,
            self._index,
            self._runs.store,
            self._device,
            self._dtype,
            parts=len(observation.grid) * observation.microbatches,
            length=self._data.most_values,
            allows_ties=self._allows_ties,
            has_partials=self._runs.has_partials or self.plan.steps_unseen,
        )
        return self._expectation()

    def reconsider(self, outcomes: Sequence[Outcome]) -> Expectation | None:
        failed = failures(outcomes)
        if [each.record.kind for each in failed] == [Kind.LOSS]:
            return self._expectation(self._loss_factor())
        if self._may_have_tipped(failed):
            self._allows_ties = self.baselines.allows_ties = True
            self.notes.append("A ReLU or top-k near a tie was allowed to tip.")
            return self._expectation()
        return None

    def review(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        awaits_batch_norm = self.batch_norms and not self.plan.local_batch_norm
        if self._may_have_other_masks(outcomes):
            raise OtherMasks
        if failures(outcomes) and not awaits_batch_norm:
            Controls(self._data, self._one_rank, self.baselines, self.plan).require_fair(outcomes)
        has_wrong_gradient = any(o.record.kind == Kind.GRADIENT for o in failures(outcomes))
        if (
            has_wrong_gradient
            and Way.EXPERT not in self._runs.ways
            and (peers := split_with_other_data(self._runs.ranks))
        ):
            finding = Finding(Cause.DIFFERENT_SAMPLES, [Claim.PEERS_READ_APART(ranks=peers)])
            return [outcome.because(finding) for outcome in outcomes]
        return list(_without_idle_updates(outcomes))

    def rerun(self, weights: Mapping[str, Tensor]) -> Tensors:
        plan = self._plan_so_far()
        given = {name: self._runs.store.shard(Placed.whole(w)) for name, w in weights.items()}
        plan.steps[-1].state = [state | given for state in plan.steps[-1].state]
        return self._results("with an earlier step's weights", plan)

    def rerun_on_shards(self) -> list[Tensors]:
        parts = self._data.parts
        if not 1 < parts <= _MOST_PARTS_RUN_ALONE:
            return []
        mean: dict[Subject, Tensor] = {}
        for part in range(parts):
            alone = self._results("on one part of the data", self._plan_so_far(only=part))
            mean = {s: mean.get(s, 0) + each.double() / parts for s, each in alone.items()}
        return [mean]

    def activations(self) -> tuple[ActivationTrace, ActivationTrace] | None:
        """Trace as many rows as the first micro-batches of all the replicas have together."""
        if self._data.has_padded:  # no tensor would have the shape that it has on the ranks
            return None
        return self._trace(None), self._trace(0)

    def _may_have_other_masks(self, outcomes: Sequence[Outcome]) -> bool:
        """Only a sharp match of the loss shows that masks were put together rightly."""
        kinds = {each.record.kind for each in failures(outcomes)}
        is_unshown = {Kind.LOSS, Kind.OUTPUT, Kind.BUFFER} & kinds or self._dtype.itemsize <= 2
        if self._index and not self._data.has_padded:  # the first step has shown it
            return False
        return hands_masks_over(self._runs) and bool(kinds - {Kind.UPDATE} and is_unshown)

    def _run_following(self, seed: int | None, size: int) -> ScriptRecording:
        how = "on the tested weights and data"
        plan = self._jittered(self.plan, seed, size)
        plan.gradients_only = bool(seed or size != 1 or plan.cut_after)
        how = "through the end of the epoch" if plan.cut_after else how
        how = how if seed is None else f"{how}, jittered"
        return self._one_rank.following(how, plan, self._steps)

    def _jittered(self, plan: Plan, seed: int | None, size: int = 1) -> Plan:
        roundings = _FLOAT32_JITTER if self._dtype.itemsize > 2 else 1
        return structs.replace(plan, jitter_seed=seed, jitter_size=size * roundings)

    def _plan_so_far(self, only: int | None = None) -> Plan:
        plan = self._data.plan(range(self._index + 1), only)
        plan.gradients_only, plan.local_batch_norm = True, self.plan.local_batch_norm
        return plan

    def _results(self, how: str, plan: Plan) -> Tensors:
        run = self._one_rank.following(how, plan, self._index + 1)
        return {subject: self.baselines.value(run, subject) for subject in self.history[-1].results}

    def _trace(self, seed: int | None) -> ActivationTrace:
        wanted = len(self._data.replicas) / self._data.joined  # in micro-batches of one rank
        plan, count = self._jittered(self._plan_so_far(), seed), math.ceil(wanted)
        traced = self._index, count
        run = self._one_rank.following("tracing its modules", plan, self._index + 1, traced)
        flow = run.traces[0].flow

        def joined(by_microbatch: list[list[Key]]) -> dict[Spot, Tensor]:
            found = {}
            for spot, *keys in zip(flow.forward, *by_microbatch, strict=True):
                if all(keys):
                    rows = torch.cat([torch.atleast_1d(self._runs.store.get(k)) for k in keys])
                    found[spot] = rows[: math.ceil(len(rows) * wanted / count)].to(self._device)
            return found

        values = joined([trace.values for trace in run.traces])
        return ActivationTrace(flow, values, joined([trace.gradients for trace in run.traces]))

    def _expectation(self, loss_factor: float = 1.0) -> Expectation:
        seen, baselines = self.history[-1], self.baselines
        own = self.followed.steps[self._index]

        def baseline(subject: Subject) -> Baseline:
            if subject.kind == Kind.UPDATE:
                weight = seen.before[Subject(Kind.WEIGHT, subject.of)]
                return baselines.of_update(subject, weight.to(self._device).full())
            if subject.kind in (Kind.NORM, Kind.CLIPPED_GRADIENT):
                found = baselines.of_clip(subject)
                if not own.norms:  # the script took the norm, and of one rank's own gradients
                    found.least = max(found.least, distance())
                return found
            if subject == LOSS and loss_factor != 1:
                found = baselines.of(subject)
                samples = [sample * loss_factor for sample in found.samples]
                return replace(
                    found, truth=found.truth * loss_factor, samples=samples, resample=None
                )
            return baselines.of(subject)

        distance = cache(self._distance)
        state, earlier, remarks = {}, {}, list(self._unheld_parameters())
        for subject in self._changed_buffers():
            if reason := self._why_uncompared(subject.of):
                remarks.append(Outcome.noted(subject, "ignored", reason))
            else:
                state[subject] = self._buffer(subject)
                earlier[subject] = self._runs.state(subject, self._index).full()
        expectation = Expectation(baseline, lambda: self._dtype, state, earlier, remarks)
        expectation.settings = lambda name: own.settings.get(name, {})
        return expectation

    def _buffer(self, subject: Subject) -> Sharded:
        """Take the first rank's copy, which DDP hands to the others. Or add up a local counter."""
        before, after = (self._runs.state(subject, self._index + at) for at in (0, 1))
        first = of_first_rank(after)
        if first is after or len(after.versions()) == 1 or after.dtype == torch.bool:
            return first
        if before.placements[0].full_shape != after.placements[0].full_shape:
            return first
        if any(shard is None for shard in after.shards):
            return first
        own, *others = self._data.replicas
        total = after.full([own]) + sum(after.full([r]) - before.full([r]) for r in others)
        truth = self.baselines.value(self.followed, subject).cpu()
        if (total - truth).abs().sum() > _COUNTED * (first.full() - truth).abs().sum():
            return first
        self.notes.append(f"Each rank counts for itself in {subject.of}: their sum was compared.")
        return replace(first, shards=[total] * len(first.shards))

    def _distance(self) -> float:
        """Measure the relative distance of the ranks' gradients from one rank's, as one vector."""
        errors, sizes = [], []
        for gradient in self.history[-1].gradients.values():
            truth = self.baselines.value(self.followed, gradient.subject).double()
            errors.append(float((gradient.to(self._device).full() - truth).norm()))
            sizes.append(float(truth.norm()))
        return math.hypot(*errors) / (math.hypot(*sizes) or math.inf)

    def _unheld_parameters(self) -> Iterator[Outcome]:
        held = {name for rank in self._runs.ranks for name in rank.steps[self._index].gradients}
        for name in self.history[-1].gradients:
            if name not in held and not self._runs.pairing.frozen_on(name):
                finding = Finding(Cause.WRONG_UPDATE, [Claim.NOT_IN_OPTIMIZER()])
                yield Outcome.failure(Subject(Kind.UPDATE, name), finding)

    def _changed_buffers(self) -> Iterator[Subject]:
        own = self.followed.states[self._index + 1]
        for name in self.followed.buffers if not self.followed.infers else ():
            first = self._runs.holder(name)
            before, after = first.states[self._index : self._index + 2]
            is_shared = name in first.used and name in before and name in after and name in own
            if is_shared and own[name].key != before[name].key:
                yield Subject(Kind.BUFFER, name)

    def _why_uncompared(self, buffer: str) -> str:
        first, index = self._runs.holder(buffer), self._index
        if len(self.followed.steps[index].fed) != len(first.steps[index].fed):
            return "one rank updates it in more micro-batches than each of the ranks"
        if self.plan.local_batch_norm and buffer.rpartition(".")[0] in self.batch_norms:
            return "each rank has its own statistics"
        shapes = (run.states[index + 1][buffer].full_shape for run in (first, self.followed))
        return "its shape depends on the world" if next(shapes) != next(shapes) else ""

    def _loss_factor(self) -> float:
        """Find the ratio of two counts that best explains the loss, where the gradients are right.

        A script may scale its loss by the world or the micro-batches, and its gradients back.
        """
        seen, world = self.history[-1], len(self._runs.ranks)
        own = self.followed.steps[self._index]
        ranks = {1, world, len(self._data.replicas), self._runs.peers}
        passes = {Fraction(1), Fraction(seen.microbatches, len(own.fed))}
        factors = [float(Fraction(a, b) * c) for a in ranks for b in ranks for c in passes]
        loss = float(seen.results[LOSS].full())
        return min(factors, key=lambda factor: abs(loss - factor * own.loss))

    def _may_have_tipped(self, failed: Sequence[Outcome]) -> bool:
        kinds = {each.record.kind for each in failed}
        cases = [each.case for each in failed if each.record.kind == Kind.GRADIENT]
        return (
            Kind.GRADIENT in kinds
            and Kind.LOSS not in kinds  # a tip moves the loss no more than rounding does
            and Habit.CHOOSES in self._runs.own.habits
            and self._dtype.itemsize > 2  # in 16 bits, any jitter tips many
            and not self._allows_ties
            and all(case and case.measure.error < _TIPPED * case.baseline.size for case in cases)
        )


def _without_idle_updates(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Leave out the updates that agree, where there is nothing for them to show."""
    of_zeros = {
        Subject(Kind.UPDATE, each.record.name.rpartition(" of ")[2]).name
        for each in outcomes
        if each.record.kind == Kind.GRADIENT and not each.record.detects
    }
    for each in outcomes:
        record = each.record
        if record.kind == Kind.UPDATE and record.verdict == "pass" and not each.is_evidence:
            yield each.with_verdict("ignored", _NO_UPDATE)
        elif record.name in of_zeros and record.verdict == "blind":
            yield each.with_verdict("ignored", _OF_ZEROS)
        else:
            yield each
