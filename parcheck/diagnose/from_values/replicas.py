"""Ranks that should agree and do not, and ranks that agree and should not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.diagnose.from_values.factors import LEAST_FOR_FIT, offset_along
from parcheck.diagnose.from_values.places import stage
from parcheck.diagnose.search import Search
from parcheck.diagnose.wording import axis_argument
from parcheck.diagnose.wrong_tensor import WrongTensor, axis_sets
from parcheck.judge.case import Sharded
from parcheck.layouts.shards import widened
from parcheck.results import Cause, Kind

_ADVICE = {
    Kind.WEIGHT: [Claim.SEED_ALIKE()],
    Kind.UPDATE: [Claim.STEPPED_APART()],
    Kind.RESUMED: [Claim.NOT_RESTORED()],
}


def missing_reduction(wrong: WrongTensor) -> Finding | None:
    if wrong.kind in _ADVICE or not wrong.are_replicas_apart:
        return None
    for axes in axis_sets(wrong.grid):
        if (summed := _summed(wrong.sharded, axes)) is None:
            continue
        for fact, repairs in _reductions(wrong, axes, list(map(summed.full, summed.versions()))):
            if all(map(wrong.explains, repairs)):
                return Finding(Cause.MISSING_REDUCTION, [fact])
    return None


def _reductions(
    wrong: WrongTensor, axes: tuple[str, ...], totals: list[Tensor]
) -> Iterator[tuple[Fact, list[Tensor]]]:
    """Each way in which the ranks' totals may stand for the truth, and the totals put right."""
    grid, full, count = wrong.grid, wrong.truth, wrong.grid.size(axes)

    def declare(*op: str) -> Fact | None:
        if not wrong.clues.can_declare:
            return None
        axis = axis_argument(grid, axes)
        arguments = [*op, f"axis={axis}"] if axis else op
        layout = f"Partial({', '.join(arguments)})"
        is_gradient = wrong.kind == Kind.GRADIENT
        layout = f"{layout} in param_layouts" if wrong.kind == Kind.BUFFER else layout
        return Claim.DECLARE(layout=f"Replicate(grad={layout})" if is_gradient else layout)

    def but(fact: Fact) -> Fact:
        return Claim.PARTIAL_SUM(axes=axes, but=fact, declare=None)

    yield Claim.PARTIAL_SUM(axes=axes, but=None, declare=declare()), totals
    yield Claim.OWN_DATA(axes=axes, declare=declare('"avg"')), [t / count for t in totals]
    if full.numel() < LEAST_FOR_FIT:
        return
    for other in (each for each in axis_sets(grid) if not set(each) & set(axes)):
        size = grid.size(other)
        yield but(Claim.WRONG_AXIS(size=size, axes=other)), [t / size for t in totals]
    for name, whole in wrong.clues.known.items():
        if whole.shape == full.shape:
            repairs = [t - (count - 1) * widened(whole).to(t) for t in totals]
            yield but(Claim.BUT_RESIDUAL(name=name)), repairs
    if full.dim() > 1 and full.numel() >= LEAST_FOR_FIT * full.size(-1):
        yield but(Claim.BUT_BIAS()), [t - offset_along(t - full, [-1]) for t in totals]


def _summed(sharded: Sharded, axes: tuple[str, ...]) -> Sharded | None:
    """The shards after an all-reduce, if the ranks along these axes are replicas."""
    shards = list(sharded.shards)
    for group in sharded.grid.groups(axes):
        partials = {m: widened(shard) for m in group if (shard := sharded.shards[m]) is not None}
        if len({sharded.placements[member] for member in partials}) > 1:
            return None
        total = torch.stack([*partials.values()]).sum(0) if partials else None
        for member in partials:
            shards[member] = total
    return replace(sharded, shards=shards)


def faint_missing_reduction(search: Search) -> Finding | None:
    """Replicas stepped apart, from gradients of their own that were each within the limit."""
    gradient = search.seen.gradients.get(search.wrong.subject.of)
    if gradient is None or not search.wrong.are_replicas_apart or not gradient.versions()[1:]:
        return None
    if not (baseline := search.context.expectation.baseline(gradient.subject)):
        return None
    own = [widened(gradient.full(members)) for members in gradient.versions()]
    mean, *errors = (baseline.measure(each).error for each in (torch.stack(own).mean(0), *own))
    if mean > max(errors) / 2:
        return None
    return Finding(Cause.MISSING_REDUCTION, [Claim.FAINTLY_APART()])


def differ(wrong: WrongTensor) -> Finding | None:
    if not wrong.are_replicas_apart:
        return None
    right: list[int] = []
    others: list[int] = []
    for member, placement in enumerate(wrong.sharded.placements):
        if (shard := wrong.sharded.shards[member]) is not None and placement.partials == 1:
            placement.put(alone := wrong.truth.clone(), widened(shard) * placement.weight)
            (right if wrong.fits(alone) else others).append(member)
    which = Claim.RIGHT_AND_WRONG(right=right, wrong=others) if right and others else None
    facts = [Claim.REPLICAS_APART(which=which), *_ADVICE.get(wrong.kind, [])]
    found = Finding(Cause.REPLICAS_DIFFER, facts, proven=False)
    is_proof = wrong.kind in _ADVICE or wrong.is_right_somewhere
    if is_proof or wrong.clues.only_loss:  # a loss does not tell the stage
        return replace(found, proven=is_proof)
    return stage(wrong, found)


def identical_shards(wrong: WrongTensor) -> Finding | None:
    sharded, twins = wrong.sharded, set[int]()
    # Equal gradients have no seed or slice to blame: a backward gathered the wrong thing.
    if wrong.kind == Kind.GRADIENT:
        return None
    for a, b in combinations(wrong.case.members, 2):
        first, second = sharded.placements[a], sharded.placements[b]
        one, other = sharded.shards[a], sharded.shards[b]
        if one is None or other is None or first.cuts == second.cuts or one.numel() < 2:
            continue
        if one.equal(other) and (one != one.flatten()[0]).any():
            second.put(copied := wrong.truth.clone(), first.take(wrong.truth))
            if not wrong.baseline.accepts(copied):
                twins |= {a, b}
    fact = Claim.IDENTICAL_SHARDS(members=twins)
    return Finding(Cause.IDENTICAL_SHARDS, [fact]) if twins else None
