"""Why a step from the right gradients is wrong.

The oracle's optimizer goes through the steps again, as one rank would with a supposed fault.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from parcheck.diagnose.claims import Claim, Fact
from parcheck.diagnose.findings import Cause, Finding
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import WrongTensor
from parcheck.judge.case import Sharded
from parcheck.layouts.pieces import assemble
from parcheck.observation import by_name

Gradients = Mapping[str, Sharded]
Norm = Callable[[Gradients, int], float]  # as one member works it out

_FAR_BETTER = 64  # times: a norm this much nearer than the worst is right, and not so by chance


def _norm(tensors: Iterable[Tensor | None]) -> float:
    return math.hypot(*(float(each.abs().double().norm()) for each in tensors if each is not None))


def _true_norm(gradients: Gradients, member: int) -> float:
    return _norm(each.full() for each in gradients.values())


_MISCOUNTS: dict[Claim, Norm] = {
    Claim.OWN_NORM: lambda held, member: _norm(each.pieces[member] for each in held.values()),
    Claim.OVERCOUNTED_NORM: lambda held, _: _norm(p for each in held.values() for p in each.pieces),
}


def miscounted_norm(search: Search) -> Finding | None:
    wrong, gradients = search.wrong, search.seen.gradients
    told = [(m, piece) for m, piece in enumerate(wrong.sharded.pieces) if piece is not None]
    for claim, norm in _MISCOUNTS.items():
        if all(wrong.fits(wrong.truth + piece - norm(gradients, m)) for m, piece in told):
            return Finding(Cause.CLIPPING, [claim()])
    return None


def wrong_norm(wrong: WrongTensor) -> Finding | None:
    if wrong.kind != "norm":
        return None
    # A norm that is right on some ranks is no miscount: the others did not take part.
    if min(v.used for v in wrong.case.versions) < min(1, wrong.case.measure.used / _FAR_BETTER):
        return Finding(Cause.REPLICAS_DIFFER, [Claim.NORM_ON_SOME()])
    return Finding(Cause.CLIPPING, [Claim.WRONG_NORM()])


def _changes(search: Search, member: int, norm: Norm, on_shards: bool) -> dict[str, Tensor]:
    """This member's piece of each update of the last step."""
    updates, follower = search.context.updates, None
    assert updates is not None
    for step in (step for step in search.context.history if not step.skipped[0]):
        before, gradients = map(updates.once, (by_name(step.before, "weight"), step.gradients))
        take = {name: each.placements[member].take for name, each in before.items()}
        weights, given = (
            {name: take[name](t.full()) if on_shards else t.full() for name, t in held.items()}
            for held in (before, gradients)
        )
        given = {n: g for n, g in given.items() if updates.oracle.parameters[n].requires_grad}
        follower = follower or updates.follower(weights, torch.float64)
        after = follower.step(weights, given, updates.clipping(norm(gradients, member)))
    changes = {name: after[name] - weights[name] for name in weights}
    return changes if on_shards else {name: take[name](each) for name, each in changes.items()}


def _replayed(
    search: Search, cause: Cause, fact: Fact, norm: Norm, on_shards: bool = False
) -> Finding | None:
    if search.context.history[0].step != 1:  # the optimizer's state comes from forgotten steps
        return None
    pieces = [_changes(search, m, norm, on_shards) for m in range(len(search.seen.grid))]
    predictions = {
        w.subject: assemble(w.sharded.placements, [p[w.subject.of] for p in pieces], w.case.members)
        for w in search.of_kind("update")
        if w.subject.of in pieces[0]
    }
    return search.predicted(predictions, cause, fact)


def clipped_otherwise(search: Search) -> Finding | None:
    updates, wrongs = search.context.updates, search.of_kind("update")
    # Where some replicas are right, the fault is that the others are not.
    if updates is None or updates.clip is None or any(w.is_right_somewhere for w in wrongs):
        return None
    for claim, norm in (_MISCOUNTS | {Claim.UNCLIPPED: lambda *_: 0.0}).items():
        if found := _replayed(search, Cause.CLIPPING, claim(), norm):
            return found
    # Each tensor by its own norm. Only an update that is linear in the gradient shows it.
    gradients = search.seen.gradients
    right = updates.clipping(_true_norm(gradients, 0))
    own = {w: updates.clipping(_norm([gradients[w.subject.of].full()])) for w in wrongs}
    predictions = {wrong.subject: wrong.truth * own[wrong] / right for wrong in wrongs}
    return search.predicted(predictions, Cause.CLIPPING, Claim.EACH_CLIPPED())


def on_shards(search: Search) -> Finding | None:
    if not any(own.cuts for wrong in search.failures for own in wrong.sharded.placements):
        return None
    return _replayed(search, Cause.LOCAL_STATISTIC, Claim.STEP_ON_SHARDS(), _true_norm, True)


def unchanged(wrong: WrongTensor) -> Finding | None:
    if wrong.kind != "update" or wrong.is_right_somewhere or not (still := wrong.actual == 0).any():
        return None
    if still.all():
        return Finding(Cause.WRONG_UPDATE, [Claim.UNCHANGED()])
    fact = Claim.PARTLY_UNCHANGED(count=int(still.sum()), total=still.numel())
    fits = wrong.explains(torch.where(still, wrong.truth, wrong.actual))
    return Finding(Cause.WRONG_UPDATE, [fact]) if fits else None
