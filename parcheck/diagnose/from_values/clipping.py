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
_MOST_DIAGNOSED = 16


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
    """Undo the factor that the mere multiples share. Those that are still wrong have caused it."""

    def undone(wrong: WrongTensor, factor: float) -> Case:
        shards = {id(p): p / factor for p in wrong.sharded.shards if p is not None}
        sharded = replace(wrong.sharded, shards=[shards.get(id(p)) for p in wrong.sharded.shards])
        return Case.judged(sharded, wrong.baseline)

    sizes = {each: float(each.actual.norm() / each.truth.norm()) for each in wrongs}
    multiples = [size for each, size in sizes.items() if undone(each, size).measure.passes]
    if not multiples or len(wrongs) < len(search.seen.gradients) / 2:
        return None
    factor = statistics.median_low(multiples)
    left = [(each, case) for each in wrongs if not (case := undone(each, factor)).measure.passes]
    covers = [wrong.subject for wrong in wrongs]
    if not left:
        return Finding(Cause.CLIPPING, [Claim.OTHER_NORM(factor=factor)], covers)
    if len(wrongs) - len(left) < 2:
        return None
    # Backward spreads a fault to the earlier weights, so the last ones show it most plainly.
    findings = [
        (search.from_values(WrongTensor(case, wrong.clues)), wrong.subject.name)
        for wrong, case in left[::-1][:_MOST_DIAGNOSED]
    ]
    found, name = max(findings, key=lambda each: each[0].proven)
    if not found.proven and search.of_kind(Kind.LOSS):
        return None  # the forward pass will tell more
    fact = Claim.THROUGH_THE_NORM(name=name, fact=found.facts[0])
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
