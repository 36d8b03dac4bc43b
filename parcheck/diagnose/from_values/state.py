"""Parameters that the two sides hold differently, and buffers or caches that did not keep up."""

from __future__ import annotations

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.diagnose.from_values.factors import LEAST_FOR_FIT, ratio
from parcheck.diagnose.wrong_tensor import WrongTensor
from parcheck.layouts.shards import widened
from parcheck.results import Cause, Kind


def frozen(wrong: WrongTensor) -> Finding | None:
    name, on_ranks = wrong.subject.of, wrong.clues.frozen_on
    if wrong.clues.frozen_in_oracle:
        is_trained = len(on_ranks) < len(wrong.grid) and wrong.actual.any()
        fact = Claim.FROZEN_IN_ORACLE(name=name) if is_trained else None
    else:
        fact = Claim.FROZEN_ON_RANKS(name=name, members=on_ranks) if on_ranks else None
    return fact and Finding(Cause.FROZEN_PARAMETER, [fact])


def tied(wrong: WrongTensor) -> Finding | None:
    names = wrong.clues.tied
    return Finding(Cause.TIED_WEIGHTS, [Claim.TIED(names=names)]) if names else None


def unmoved(wrong: WrongTensor) -> Finding | None:
    start, actual = wrong.clues.start, wrong.given.actual
    if start is None or actual is None or not actual.equal(start.to(actual)):
        return None
    if wrong.kind == Kind.BUFFER:
        return Finding(Cause.STALE_STATE, [Claim.BUFFER_UNMOVED()])
    return Finding(Cause.STALE_STATE, [Claim.INPUT_UNMOVED(name=wrong.subject.name)])


def moved_too_far(wrong: WrongTensor) -> Finding | None:
    """State whose change is a multiple of the oracle's, as with another momentum."""
    start = wrong.clues.start
    if start is None or start.shape != wrong.truth.shape:
        return None
    start = widened(start).to(wrong.truth)
    factor = ratio(wrong.actual - start, change := wrong.truth - start)
    is_counter = wrong.given.baseline.exact
    if not (is_counter or int(change.count_nonzero()) >= LEAST_FOR_FIT):
        return None
    fits = wrong.explains(wrong.minus(start + factor * change))
    return Finding(Cause.SCALED, [Claim.MOVED_TIMES(factor=factor)]) if fits else None
