"""Before a difference is believed: was the run at one rank a fair copy of the ranks'?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from parcheck.core.outcome import Outcome, failures
from parcheck.diagnose.wrong_tensor import WrongTensor
from parcheck.errors import CannotTell, Reason
from parcheck.judge.case import Subject
from parcheck.results import Kind
from parcheck.script.baselines import StepBaselines
from parcheck.script.batches.joining import unjoinable
from parcheck.script.batches.rebatching import Rebatcher, samples
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import Plan
from parcheck.script.rules.samples import has_own_data
from parcheck.script.step import SUMMED

_SLACK = 2.0  # of the error allowed, as a control gets no second opinion
# A mean magnitude is one number, so one jittered run may happen to leave it almost as it was.
_NOISES, _ROUNDINGS = 8, 16


class Unrepeatable(CannotTell):
    """One rank uses data of its own. `maker` is the function that its batches seem to come from."""

    def __init__(self, maker: str, has_padded: bool):
        padding = "how far a batch is padded, " if has_padded else ""
        super().__init__(
            Reason.UNREPEATABLE,
            "the results differ, but at one rank they depend on more than the weights and data "
            f"that it was given: on {padding}a count taken from its own batch, Python's or NumPy's "
            "random numbers, or the step. If a function makes the batches, name it with --batches "
            "module:function.",
        )
        self.maker = maker


@dataclass
class Controls:
    data: Rebatcher
    one_rank: OneRank
    baselines: StepBaselines
    plan: Plan

    def require_fair(self, outcomes: Sequence[Outcome]) -> None:
        """Raise CannotTell if the failures of a pass may be parcheck's own doing."""
        if self.plan.steps_unseen:
            self._require_fair_update(outcomes)
        kinds = (Kind.LOSS, Kind.GRADIENT, Kind.BUFFER)
        cases = [each.case for each in failures(outcomes) if each.record.kind in kinds]
        wrongs = [WrongTensor(case) for case in cases if case and case.actual is not None]
        # Replicas that disagree with each other are wrong, whatever one rank makes of their data.
        if not wrongs or any(wrong.are_replicas_apart for wrong in wrongs):
            return
        self._refuse_joined_indices()
        self._require_repeatable([wrong.subject for wrong in wrongs])
        self._refuse_fixed_divisor(next(o for o in outcomes if o.record.kind == Kind.LOSS))
        self._refuse_other_axis()

    def _require_fair_update(self, outcomes: Sequence[Outcome]) -> None:
        """A step by hand may use master weights or a learning rate that one rank is not given."""
        runs, index = self.data.runs, self.baselines.index
        cases = [o.case for o in failures(outcomes) if o.case and o.record.kind == Kind.UPDATE]
        if not cases or any(case.actual is None or case.versions[1:] for case in cases):
            return
        name, update = cases[0].sharded.subject.of, cases[0].baseline.truth.cpu()
        given = runs.state(Subject(Kind.WEIGHT, name), index).full().double()
        back = runs.store.full([runs.own.states[0][name]]).double() - given
        if not index and (update - back).norm() < update.norm() / 2:
            raise CannotTell(
                Reason.HIDDEN_MASTERS,
                "the step starts from a copy of the first weights, which at one rank are others. "
                "Have the ranks cut their shards from the weights that one rank starts with.",
            )
        growth, has_rates = float(self.data.growth), bool(runs.ranks[0].steps[index].rates)
        for factor in (growth, growth**0.5) if growth != 1 and not has_rates else ():
            if all(c.actual is not None and c.baseline.accepts(c.actual / factor) for c in cases):
                raise CannotTell(
                    Reason.SCHEDULE_UNCLEAR,
                    f"every update is {factor:.3g} times the oracle's, as after a sum in place of "
                    "a mean, or with a rate that grows with the batch. Give --one-rank-args with a "
                    "batch as large as all the ranks' together.",
                )

    def _require_repeatable(self, wrong: list[Subject]) -> None:
        """Give one rank a later step in place of its first: it must get that step's results."""
        runs = self.data.runs
        count = len(runs.ranks[0].steps)
        turns = max(1, count // self.one_rank.steps)  # until each optimizer has had one
        later: Sequence[int] = [] if has_own_data(runs) else range(turns, count, turns)
        if self.baselines.index in later:  # the step that has failed, if it is not the first
            later = [self.baselines.index]
        # What the script takes from its own batch may be the same in two steps by chance.
        for index in later[: 1 if self.data.uses_loader else 2] or [0]:
            self._repeat(range(index, min(count, index + turns)), wrong)

    def _repeat(self, order: range, wrong: list[Subject]) -> None:
        runs, followed, index = self.data.runs, self.baselines.follow(None, 1), order[0]
        plan = self.data.plan(order, padded=followed if self.data.has_padded else None)
        plan.reseed = plan.gradients_only = True
        plan.local_batch_norm = self.plan.local_batch_norm
        again = self.one_rank.following("once more, as a control", plan, 1)
        baselines = replace(self.baselines, index=index)
        earlier = [rank.steps[max(0, index - len(order))] for rank in runs.ranks]
        names = [name for name, shard in followed.steps[index].gradients.items() if shard]
        has_gradient = any(subject.kind == Kind.GRADIENT for subject in wrong)
        for subject in [Subject(Kind.GRADIENT, name) for name in names] if has_gradient else wrong:
            values = [baselines.value(again, subject, index=0)]
            # A script that never clears its gradients has the last step's in this one.
            kept = [s.clipped.get(subject.of) or s.gradients.get(subject.of) for s in earlier]
            if any(kept):
                values.append(values[0] + runs.store.full(kept).to(values[0]))
            baseline = baselines.of(subject)
            if not any(baseline.measure(each).used <= _SLACK for each in values):
                raise Unrepeatable(self._maker(), self.data.has_padded)

    def _maker(self) -> str:
        makers = {first.maker for first in map(samples, self.data.runs.own.microbatches) if first}
        return makers.pop() if len(makers) == 1 and not self.data.uses_loader else ""

    def _refuse_joined_indices(self) -> None:
        """Each rank's rows and offsets count from 0, which in a joined batch they must not."""
        if self.data.uses_samples or self.data.joined == 1:
            return
        for epoch in self.data.runs.own.epochs.values():
            for name in (name for name, field in (epoch.collated or {}).items() if field.is_index):
                raise unjoinable(
                    f"the results differ, but the batch's field {name} holds positions within the "
                    "batch, which are wrong once the ranks' batches are joined."
                )

    def _refuse_fixed_divisor(self, loss: Outcome) -> None:
        """A loss that is divided by the batch size as a constant is wrong on a larger batch."""
        own = self.data.runs.own
        first = samples(own.microbatches[0])
        rows = first.shape[0] if first else 1
        is_sum = loss.record.layout == SUMMED and not loss.failed
        fixed = set(own.divisors) & set(self.baselines.follow(None, 1).divisors)
        if self.data.growth != 1 and is_sum and any(d > 1 and not d % rows for d in fixed):
            raise CannotTell(
                Reason.FIXED_BATCH_SIZE,
                "the loss is divided by a fixed batch size, so one rank cannot take the ranks' "
                "batches together. Give --one-rank-args with a batch as large as all of theirs.",
            )

    def _refuse_other_axis(self) -> None:
        """Batches that were joined along the sequence look like a module that mixes samples."""
        runs, data = self.data.runs, self.data
        is_collated = data.uses_samples and not any(self.plan.steps[0].arguments)
        if (
            runs.peers > 1
            or data.joined == 1
            or data.has_padded
            or is_collated
            or has_own_data(runs)
        ):
            return
        for batch in runs.ranks[0].steps[0].batches[:1]:
            tensors = map(runs.store.get, batch.tensors.values())
            if next((len(tensor) for tensor in tensors if tensor.dim()), 0) == batch.batch_size:
                return
        if (module := self._first_changed_module()) is not None:
            raise CannotTell(
                Reason.SPLIT_SAMPLES,
                f"the outputs of {module or 'the model'} differ once the batches are joined. "
                "That is a fault if it takes a statistic of the batch, and none if the samples are "
                "not along the first dimension. Give --one-rank-args with which one rank takes as "
                "many micro-batches as all the ranks together.",
            )

    def _first_changed_module(self) -> str | None:
        """Compare mean magnitudes, which are the same along whatever dimension the samples lie."""
        index, dtype = self.baselines.index, self.baselines.dtype
        plain, jittered = (self.baselines.follow(s, 1).steps[index].magnitudes for s in (None, 0))
        rounding = torch.finfo(dtype).eps * (_ROUNDINGS if dtype.itemsize > 2 else 1)
        for name, own in plain.items():
            held = [rank.steps[index].magnitudes.get(name) for rank in self.data.runs.ranks]
            if all(held) and name in jittered and own[1]:
                expected = _mean([own])
                allowed = _NOISES * abs(_mean([jittered[name]]) - expected) + rounding * expected
                if not abs(_mean(list(filter(None, held))) - expected) <= allowed:
                    return name
        return None


def _mean(sums: list[tuple[float, int]]) -> float:
    return sum(total for total, _ in sums) / max(1, sum(size for _, size in sums))
