"""Faults of a clip whose gradients were seen both before and after it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import WrongTensor
from parcheck.judge.case import Case, Subject
from parcheck.results import Cause, Kind

_WHOLE = 1e-5  # relative: a divisor this close to a whole number counts something, and is no norm


def by_hand(search: Search) -> Finding | None:
    """The gradients were right until the loop scaled them by a norm that it took itself."""
    wrongs, scaled = search.of_kind(Kind.GRADIENT), search.seen.rescaling
    if not wrongs or scaled is None:
        return None
    if math.isclose(1 / scaled.reference, round(1 / scaled.reference), rel_tol=_WHOLE):
        return None

    def was_right(wrong: WrongTensor) -> bool:
        pairs = zip(wrong.sharded.shards, scaled.members, strict=True)
        shards = [p if p is None else p * (scaled.reference / factor) for p, factor in pairs]
        undone = replace(wrong.sharded, shards=shards)
        return all(wrong.baseline.accepts(undone.full(members)) for members in undone.versions())

    # One wrong gradient changes the norm, and so seems to scale all the others.
    if not all(map(was_right, wrongs)):
        return _by_common_factor(search, wrongs)
    factors = list(dict.fromkeys(f"{factor:.4g}" for factor in scaled.members))
    fact = Claim.CLIPPED_BY_HAND(factors=factors, own=scaled.reference)
    return Finding(Cause.CLIPPING, [fact], [wrong.subject for wrong in wrongs])


def _by_common_factor(search: Search, wrongs: Sequence[WrongTensor]) -> Finding | None:
    """Undo the factor that most gradients share. Those that are still wrong have caused it."""
    sizes = ((each.case.actual, each.baseline.truth) for each in wrongs)
    factor = statistics.median(float(a.norm() / t.norm()) for a, t in sizes if a is not None)

    def undone(wrong: WrongTensor) -> Case:
        shards = {id(p): p / factor for p in wrong.sharded.shards if p is not None}
        sharded = replace(wrong.sharded, shards=[shards.get(id(p)) for p in wrong.sharded.shards])
        return Case.judged(sharded, wrong.baseline)

    left = [(each, case) for each in wrongs if not (case := undone(each)).measure.passes]
    covers = [wrong.subject for wrong in wrongs]
    if len(wrongs) < len(search.seen.gradients) / 2 or 2 * len(left) >= len(wrongs):
        return None
    if not left:
        return Finding(Cause.CLIPPING, [Claim.OTHER_NORM(factor=factor)], covers)
    wrong, case = left[0]
    if not (found := search.from_values(WrongTensor(case, wrong.clues))).proven:
        return None
    fact = Claim.THROUGH_THE_NORM(name=wrong.subject.name, fact=found.facts[0])
    return Finding(found.cause, [fact, *found.facts[1:]], covers)


def before_reducing(search: Search) -> Finding | None:
    """Replicas that differ when they are clipped are the same when they are stepped."""
    wrongs = search.of_kind(Kind.GRADIENT)
    if not wrongs or not wrongs[0].are_replicas_apart:
        return None
    stepped = search.seen.clipping.get(Subject(Kind.CLIPPED_GRADIENT, wrongs[0].subject.of))
    if stepped is None or len(stepped.versions()) > 1:
        return None
    return Finding(Cause.CLIPPING, [Claim.CLIPPED_EARLY()], [wrong.subject for wrong in wrongs])


def wrong_clip(wrong: WrongTensor) -> Finding | None:
    if wrong.kind != Kind.CLIPPED_GRADIENT:
        return None
    return Finding(Cause.CLIPPING, [Claim.WRONG_CLIP()])
