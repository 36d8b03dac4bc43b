"""Whether the ranks start alike, and from the model that one rank starts from.

No later comparison can show the second, since one rank is given the ranks' weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import combinations

import torch
from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome, failures
from parcheck.judge import Baseline
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.one_rank import OneRank
from parcheck.script.step import Recordings
from parcheck.verify.compare import compare_tensor
from parcheck.verify.overrides import Overrides

_SAME = 0.01  # relative: above a cast to bfloat16, and a computed weight's rounding
# Two draws of a weight may differ in size by this share, and by this many standard errors.
_SAME_SIZE, _ERRORS = 0.25, 8


def compare_start(runs: Recordings, one_rank: OneRank) -> list[Outcome]:
    replicas = list(_compare_replicas(runs))
    if failures(replicas):
        return replicas
    return list(_unlike_one_rank(runs, one_rank)) or replicas


def _compare_replicas(runs: Recordings) -> Iterator[Outcome]:
    """Require the same bits of all copies of a weight, unless training never calls it."""
    used = {name for rank in runs.ranks for name in rank.called()}
    used -= set(runs.ranks[0].buffers)  # which may hold the rank's own positions or mask
    for name in runs.ranks[0].states[0]:
        shapes = {holding.shape for holding in runs.pairing.holdings(name) if holding}
        if name not in used or len(shapes) > 1:
            continue
        held = runs.state(Subject(Kind.WEIGHT, name), 0)
        if len(held.versions()) == 1:
            yield Outcome.noted(held.subject, "pass")
            continue
        outcome = compare_tensor(held, Baseline(held.full(), None), Overrides())
        unequal = Finding(Cause.REPLICAS_DIFFER, [Claim.UNEQUAL_START()])
        yield outcome.because(outcome.finding or unequal)


def _unlike_one_rank(runs: Recordings, one_rank: OneRank) -> Iterator[Outcome]:
    """Find wrong first values. Shards may draw other random ones, of which only the size counts."""
    reseeded = cache(lambda: one_rank.with_another_seed().states[0])
    for subject in _comparable(runs):
        start = runs.own.states[0][subject.of]
        if all(rank.states[0][subject.of].key == start.key for rank in runs.ranks):
            continue
        held = runs.state(subject, 0)
        if len(held.versions()) > 1:  # a buffer of the rank's own positions or mask
            continue
        theirs, ours = held.full(), runs.store.full([start])
        if _are_close(theirs, ours) or (again := reseeded().get(subject.of)) is None:
            continue
        if again.key == start.key:
            fact: Fact | None = Claim.OTHER_START()
        else:
            fact = other_size(theirs, ours, runs.store.full([again]), len(runs.ranks))
        if fact and subject.kind == Kind.WEIGHT:
            yield Outcome.failure(subject, Finding(Cause.WRONG_START, [fact, Claim.CHECK_KEYS()]))
        elif fact:
            yield Outcome.failure(subject, Finding(Cause.WRONG_BUFFER, [fact, Claim.FILL_AGAIN()]))


def identical_shards(runs: Recordings, device: str) -> list[str]:
    """Note the first weight of which two shards are equal, where one rank's parts differ."""
    for name in (subject.of for subject in _comparable(runs) if subject.kind == Kind.WEIGHT):
        for a, b in combinations([rank.states[0][name] for rank in runs.ranks], 2):
            if a.key == b.key and a.placement != b.placement:
                ours = runs.store.full([runs.own.states[0][name]])
                are_apart = not a.placement.take(ours).equal(b.placement.take(ours))
                if are_apart and len(runs.store.get(a.key).unique()) > 1:
                    note = f"Shards of {name} start with the same values."
                    if device == "cpu":
                        note += " On a CPU, DTensor does that unless each rank has its own seed."
                    return [note]
    return []


def _comparable(runs: Recordings) -> Iterator[Subject]:
    """List the weights and constant buffers that training uses, and that every rank holds."""
    own, first = runs.own, runs.ranks[0]
    used = {*own.used, *own.trained()}
    for name, start in own.states[0].items():
        shards = [rank.states[0].get(name) for rank in runs.ranks]
        if name not in used or not all(s and s.full_shape == start.full_shape for s in shards):
            continue
        if name not in own.buffers:
            yield Subject(Kind.WEIGHT, name)
        # A number may be the world's size, and a buffer that changes may have seen data already.
        elif start.full_shape not in ([], [1]) and shards[0] == first.states[-1].get(name):
            yield Subject(Kind.BUFFER, name)


def _are_close(a: Tensor, b: Tensor) -> bool:
    a, b = (each.to(torch.promote_types(b.dtype, torch.float32)) for each in (a, b))
    usual = float(b.abs().nan_to_num(0, 0).median()) if b.numel() else 0.0
    return a.allclose(b, rtol=_SAME, atol=_SAME * usual, equal_nan=True)


def other_size(theirs: Tensor, ours: Tensor, again: Tensor, world: int) -> Fact | None:
    """Compare the ranks' random weight with two of one rank's, by their sizes.

    Ranks that are seeded alike draw equal shards, so a weight has as few draws as one shard.
    """
    size, *expected = (_root_mean_square(each) for each in (theirs, ours, again))
    chance = _ERRORS * (world / ours.numel()) ** 0.5
    if chance >= 1 or min(expected) < max(expected) / (1 + _SAME_SIZE):
        return None  # too few independent values to have a size
    most = 1 + max(_SAME_SIZE, chance)
    if min(expected) / most <= size <= max(expected) * most:
        return None
    return Claim.OTHER_SIZE(size=size, own=expected[0])


def _root_mean_square(values: Tensor) -> float:
    return float((values * 1.0).abs().double().square().mean().sqrt())
