"""Before a difference is believed: was the run at one rank a fair copy of the ranks'?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Kind
from parcheck.script import CannotTell
from parcheck.script.baselines import Baselines
from parcheck.script.dealing import Dealer, draws, microbatches, samples
from parcheck.script.one_rank import OneRank
from parcheck.script.samples import has_own_data
from parcheck.script.store import Store

_SLACK = 2.0  # of the error allowed, as a control gets no second opinion


class Undealt(CannotTell):
    """One rank uses data of its own. `maker` is the function that its batches seem to come from."""

    def __init__(self, maker: str, has_padded: bool):
        padding = "how far a batch is padded, " * has_padded
        super().__init__(
            "the gradients differ, but at one rank they depend on more than the weights and data "
            f"that it was dealt: on {padding}a count taken from its own batch, Python's or NumPy's "
            "random numbers, or the step. If a function makes the batches, name it with --batches "
            "module:function."
        )
        self.maker = maker


@dataclass
class Controls:
    dealer: Dealer
    baselines: Baselines
    one_rank: OneRank
    store: Store

    def refuse_undealt(self, turns: int, local_batch_norm: bool) -> None:
        """Dealt a later step in place of its first, one rank must get that step's gradients again.

        `turns` is how many steps it takes for each optimizer to have had one.
        """
        dealer, truth = self.dealer, self.baselines.truth
        count = len(dealer.ranks[0].steps)
        is_own = has_own_data(dealer.ranks, dealer.own, self.store)
        step = 0 if turns >= count or is_own else turns
        order = range(step, min(count, step + turns))
        plan = dealer.plan(order, extra_padding=int(dealer.has_padded))
        plan.reseed = plan.gradients_only = True
        plan.local_batch_norm = local_batch_norm
        again = self.one_rank.following("once more, as a control", plan, 1)
        for name in (name for name, piece in truth.steps[step].gradients.items() if piece):
            subject = Subject(Kind.GRADIENT, name)
            baseline, value = (
                self.baselines.of(step, subject),
                self.baselines.value(again, 0, subject),
            )
            # A script that never clears its gradients has the first step's in the later one.
            first = [rank.steps[0] for rank in dealer.ranks]
            kept = [each.clipped.get(name) or each.gradients.get(name) for each in first]
            values = [value, value + self.store.full(kept).to(value)] if any(kept) else [value]
            if all(not baseline.measure(each).used <= _SLACK for each in values):
                raise Undealt(self._maker(), dealer.has_padded)

    def _maker(self) -> str:
        makers = {first.maker for first in map(samples, microbatches(self.dealer.own)) if first}
        return makers.pop() if len(makers) == 1 and not self.dealer.uses_draws else ""

    def refuse_fixed_divisor(self, outcomes: Sequence[Outcome]) -> None:
        """A loss that is divided by the batch size as a constant is wrong on a larger batch."""
        own, loss = self.dealer.own, outcomes[0]
        first = samples(own.steps[0].microbatches[0])
        rows = first.shape[0] if first else 1
        is_sum = loss.record.layout.startswith("the sum") and not loss.failed
        fixed = set(own.divisors) & set(self.baselines.truth.divisors)
        if self.dealer.growth != 1 and is_sum and any(d > 1 and not d % rows for d in fixed):
            raise CannotTell(
                "the loss is divided by a fixed batch size, so one rank cannot take the ranks' "
                "batches together. Give --one-rank-args with a batch as large as all of theirs."
            )

    def refuse_other_axis(self, module: str | None) -> None:
        """Batches that were joined along the sequence look like a `module` that mixes samples."""
        first = self.dealer.ranks[0]
        if module is None or first.model_peers or self.dealer.joined == 1:
            return
        draw = next(iter(draws(first.steps[0])), None)
        tensors = map(self.store.get, draw.tensors.values() if draw else ())
        if not (draw and next((len(t) for t in tensors if t.dim()), 0) == draw.batch_size):
            raise CannotTell(
                f"the outputs of {module or 'the model'} differ once the batches are joined. "
                "That is a fault if it takes a statistic of the batch, and none if the samples are "
                "not along the first dimension. Give --one-rank-args with which one rank takes as "
                "many micro-batches as all the ranks together."
            )
