"""Why a step from the right gradients is wrong.

The oracle's optimizer goes through the steps again, as one rank would with a supposed fault.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.observation import by_name
from parcheck.diagnose.from_values.factors import ratio
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import WrongTensor
from parcheck.judge.case import Sharded
from parcheck.layouts.shards import assemble
from parcheck.oracle.optimizers import Follower
from parcheck.results import Cause, Kind

Gradients = Mapping[str, Sharded]
Norm = Callable[[Gradients, int], float]  # as one member works it out

_FAR_BETTER = 64  # times: a norm this much nearer than the worst is right, and not so by chance


def _norm(tensors: Iterable[Tensor | None]) -> float:
    return math.hypot(*(float(each.abs().double().norm()) for each in tensors if each is not None))


def _true_norm(gradients: Gradients, member: int) -> float:
    return _norm(each.full() for each in gradients.values())


def _own_norms(gradients: Gradients) -> list[float]:
    return list(map(_norm, zip(*(each.shards for each in gradients.values()), strict=True)))


_MISCOUNTS: list[tuple[Fact, Norm]] = [
    (Claim.OWN_NORM(), lambda held, member: _own_norms(held)[member]),
    (Claim.OVERCOUNTED_NORM(), lambda held, _: math.hypot(*_own_norms(held))),
    (Claim.SUMMED_NORMS(how="added up"), lambda held, _: sum(_own_norms(held))),
    (Claim.SUMMED_NORMS(how="averaged"), lambda held, _: fmean(_own_norms(held))),
]


def miscounted_norm(search: Search) -> Finding | None:
    wrong, gradients = search.wrong, search.seen.gradients
    told = [(m, shard) for m, shard in enumerate(wrong.sharded.shards) if shard is not None]
    for fact, norm in _MISCOUNTS:
        if all(wrong.fits(wrong.truth + shard - norm(gradients, m)) for m, shard in told):
            return Finding(Cause.CLIPPING, [fact])
    return None


def wrong_norm(wrong: WrongTensor) -> Finding | None:
    if wrong.kind != Kind.NORM:
        return None
    # A norm that is right on some ranks is no miscount: the others did not take part.
    if min(v.used for v in wrong.case.versions) < min(1, wrong.case.measure.used / _FAR_BETTER):
        return Finding(Cause.REPLICAS_DIFFER, [Claim.NORM_ON_SOME()])
    times = [Claim.TIMES(factor=ratio(wrong.actual, wrong.truth))] if wrong.truth.any() else []
    return Finding(Cause.CLIPPING, [Claim.WRONG_NORM(), *times])


def replay(
    search: Search,
    prepare: Callable[[Follower], object] = id,
    norm: Callable[[Gradients], float] = lambda gradients: _true_norm(gradients, 0),
    member: int | None = None,
) -> tuple[Follower, dict[str, Tensor]]:
    """Take the steps again, on one member's shards if it is given. Returns the last updates."""
    updates, follower = search.updates, None
    assert updates is not None
    for step in (step for step in search.history if not step.skipped[0]):
        before, gradients = map(updates.once, (by_name(step.before, Kind.WEIGHT), step.gradients))
        weights, given = (
            {
                name: each.full()
                if member is None
                else before[name].placements[member].take(each.full())
                for name, each in held.items()
            }
            for held in (before, gradients)
        )
        if follower is None:
            prepare(follower := updates.follower(weights, torch.float64))
        given = {
            name: each for name, each in given.items() if name not in updates.unused[step.step]
        }
        after = follower.step(weights, given, updates.clipping(norm(gradients)))
    assert follower is not None
    return follower, {name: after[name] - weights[name] for name in weights}


def _replayed(
    search: Search, cause: Cause, fact: Fact, norm: Norm, on_shards: bool = False
) -> Finding | None:
    history = search.history
    if history[0].step != 1 or history[0].grid != search.seen.grid:  # its state came from elsewhere
        return None
    by_member = [
        replay(search, id, lambda held, m=m: norm(held, m), m if on_shards else None)[1]  # type: ignore[misc]
        for m in range(len(search.seen.grid))
    ]
    predictions = {}
    for wrong in (each for each in search.of_kind(Kind.UPDATE) if each.subject.of in by_member[0]):
        placements, own = wrong.sharded.placements, [each[wrong.subject.of] for each in by_member]
        shards = (
            own if on_shards else [p.take(each) for p, each in zip(placements, own, strict=True)]
        )
        predictions[wrong.subject] = assemble(placements, shards, wrong.case.members)
    return search.predicted(predictions, cause, fact)


def clipped_otherwise(search: Search) -> Finding | None:
    updates, wrongs = search.updates, search.of_kind(Kind.UPDATE)
    # Where some replicas are right, the fault is that the others are not.
    if updates is None or updates.clip is None or any(w.is_right_somewhere for w in wrongs):
        return None
    for fact, norm in [*_MISCOUNTS, (Claim.UNCLIPPED(), lambda *_: 0.0)]:
        if found := _replayed(search, Cause.CLIPPING, fact, norm):
            return found
    # Each tensor by its own norm. Only an update that is linear in the gradient shows it.
    gradients = search.seen.gradients
    right = updates.clipping(_true_norm(gradients, 0))
    own = {w: updates.clipping(_norm([gradients[w.subject.of].full()])) for w in wrongs}
    predictions = {wrong.subject: wrong.truth * own[wrong] / right for wrong in wrongs}
    if found := search.predicted(predictions, Cause.CLIPPING, Claim.EACH_CLIPPED()):
        return found
    raised = updates.clip / _true_norm(gradients, 0) / right
    predictions = {wrong.subject: wrong.truth * raised for wrong in wrongs}
    return search.predicted(predictions, Cause.CLIPPING, Claim.SCALED_UP())


def on_shards(search: Search) -> Finding | None:
    if not any(own.cuts for wrong in search.failures for own in wrong.sharded.placements):
        return None
    return _replayed(search, Cause.LOCAL_STATISTIC, Claim.STEP_ON_SHARDS(), _true_norm, True)


def other_settings(wrong: WrongTensor) -> Finding | None:
    """The two optimizers' `param_groups` differ."""
    theirs, own = wrong.clues.settings
    settings = [
        Claim.SETTING(name=key.replace("_", " "), value=_shown(theirs[key]), own=_shown(value))
        for key, value in own.items()
        if theirs.get(key, value) != value
    ]
    if not settings:
        return None
    facts = [Claim.OTHER_SETTINGS(settings=settings)]
    if wrong.clues.resumed:
        facts.append(Claim.OVER_RESUME())
    return Finding(Cause.WRONG_UPDATE, facts)


def _shown(setting: object) -> object:
    return tuple(setting) if isinstance(setting, list) else setting


def unchanged(wrong: WrongTensor) -> Finding | None:
    if (
        wrong.kind != Kind.UPDATE
        or wrong.is_right_somewhere
        or not (still := wrong.actual == 0).any()
    ):
        return None
    if still.all():
        return Finding(Cause.WRONG_UPDATE, [Claim.UNCHANGED()])
    fact = Claim.PARTLY_UNCHANGED(count=int(still.sum()), total=still.numel())
    fits = wrong.explains(torch.where(still, wrong.truth, wrong.actual))
    return Finding(Cause.WRONG_UPDATE, [fact]) if fits else None
