"""Every hypothesis, from the most specific on.

Each undoes a supposed fault, or runs something with it, and asks the tensor's own baseline whether
what is left is rounding. The first proof is the answer, or else the first description.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from parcheck.core.findings import Finding
from parcheck.diagnose.from_oracle import loop, optimizer, rounding, shards, updates
from parcheck.diagnose.from_reruns import experiments, first_module
from parcheck.diagnose.from_values import clipping, factors, order, places, replicas, special, state
from parcheck.diagnose.search import Search, best_effort
from parcheck.diagnose.wrong_tensor import PASS, WrongTensor
from parcheck.results import Kind


@dataclass
class Cheap:
    """Needs only the values, so it is tried on every wrong tensor."""

    test: Callable[[WrongTensor], Finding | None]
    of_one_value: bool = False  # it would mislead where replicas have different values

    def __call__(self, wrong: WrongTensor, search: Search | None) -> Finding | None:
        return None if self.of_one_value and wrong.are_replicas_apart else wrong.recall(self.test)


@dataclass
class Costly:
    """Needs the whole step or any `Reference`, so it is tried on the leading failure only."""

    test: Callable[[Search], Finding | None]
    kinds: tuple[Kind, ...]

    def __call__(self, wrong: WrongTensor, search: Search | None) -> Finding | None:
        return search.recall(self.test) if search and wrong.kind in self.kinds else None


class InProcess(Costly):
    """Needs the oracle's own code in this process, as a check has it and a script has not."""

    def __call__(self, wrong: WrongTensor, search: Search | None) -> Finding | None:
        return super().__call__(wrong, search) if search and search.seen.is_check else None


HYPOTHESES: list[Cheap | Costly] = [
    Cheap(special.dropped_rows),
    Cheap(special.misfit),
    Cheap(special.non_finite),
    Cheap(special.complex_and_real),
    Cheap(special.last_bits),
    Cheap(state.frozen),
    Cheap(state.tied),
    # Clipping that the loop shows.
    Costly(clipping.by_hand, PASS),
    Costly(clipping.before_reducing, PASS),
    Cheap(clipping.wrong_clip),
    # A buffer or a cache.
    Cheap(state.unmoved, of_one_value=True),
    InProcess(shards.local_batch, (Kind.BUFFER,)),
    # A step from the right gradients.
    Costly(updates.miscounted_norm, (Kind.NORM,)),
    Cheap(updates.wrong_norm),
    InProcess(updates.clipped_otherwise, (Kind.UPDATE,)),
    InProcess(updates.on_shards, (Kind.UPDATE,)),
    InProcess(optimizer.none_or_zero, (Kind.UPDATE,)),
    Cheap(updates.unchanged),
    # The values alone.
    Cheap(special.zeros),
    Cheap(replicas.missing_reduction),
    Costly(replicas.faint_missing_reduction, (Kind.UPDATE,)),
    Cheap(replicas.differ),
    Cheap(updates.other_settings),
    InProcess(optimizer.altered, (Kind.UPDATE,)),
    InProcess(experiments.ignored_grad_output, (Kind.GRADIENT,)),  # which may look like a factor
    Cheap(state.moved_too_far, of_one_value=True),
    Cheap(factors.named_factor, of_one_value=True),
    Cheap(factors.any_factor, of_one_value=True),
    Cheap(order.permuted, of_one_value=True),
    Cheap(replicas.identical_shards, of_one_value=True),
    Cheap(order.mistaken_rows, of_one_value=True),
    Cheap(factors.bias, of_one_value=True),
    Cheap(factors.any_offset, of_one_value=True),
    # The oracle, fed as the ranks may have been.
    InProcess(loop.other_buffers, PASS),
    Costly(loop.not_cleared, PASS),
    InProcess(shards.cut_otherwise, (Kind.OUTPUT,)),
    InProcess(shards.shard_alone, (Kind.OUTPUT,)),
    Costly(shards.mean_of_means, PASS),
    Costly(loop.stale_weights, PASS),  # a run for each module, which may take all the time left
    InProcess(loop.reweighted, PASS),
    # The ranks, once more.
    Costly(first_module.cause, PASS),
    InProcess(experiments.in_float32, PASS),
    InProcess(experiments.sum_in_backward, (Kind.GRADIENT,)),
    # What replay saw, and TF32, which no rerun can take out of a kernel.
    InProcess(rounding.deviation, PASS),
    InProcess(rounding.tf32, PASS),
    # Where it is wrong, if not why.
    Costly(first_module.backward_alone, (Kind.GRADIENT,)),
    Cheap(places.stage),
    InProcess(experiments.pattern_in_float32, PASS),
]


def diagnose(wrong: WrongTensor, search: Search | None = None) -> Finding:
    """Find the cause of one wrong tensor. Without a `search`, only its values are used."""
    description = None
    for hypothesis in HYPOTHESES:
        with best_effort():
            if (found := hypothesis(wrong, search)) and found.proven:
                return found
            description = description or found
    return description or places.unexplained(wrong)
