"""Whether replicas stay equal. This needs no oracle, so it holds where nothing else can be told."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import ScriptRecording
from parcheck.script.step import Recordings

# Of how far a weight has moved. Kernels that add in any order part replicas by less.
_APART = 0.05
_SAME_LOSS = 1e-5


def compare_replicas(runs: Recordings, one_rank: OneRank) -> Iterator[Outcome]:
    """Find weights, frozen ones too, and buffers that the model reads, that have drifted apart."""
    own, steps = runs.own, len(runs.ranks[0].steps)
    # Stages and local experts that could not be paired hold other weights under one name.
    if not set(runs.pairing.missing).isdisjoint(own.trained()):
        return
    if any(len(rank.steps) != steps for rank in runs.ranks):
        return
    used = own.called() | {*own.used}.intersection(own.buffers)
    names = [name for name in own.states[0] if name in used and _has_one_ranks_shape(runs, name)]
    for name in (name for name in names if name not in own.buffers):
        if has_drifted(runs, name, 0):
            yield drifted(f"weight {name}", Claim.DRIFTED(steps=steps))
    for name in (name for name in names if name in own.buffers):
        holders = [rank for rank in runs.ranks if name in rank.states[0]]
        if _changes_apart(holders, name) and _is_read(runs, holders[-1], name, one_rank):
            yield drifted(f"buffer {name}", Claim.BUFFER_APART())


def drifted(name: str, fact: Fact) -> Outcome:
    return Outcome.failure(Subject(Kind.REPLICAS, name), Finding(Cause.REPLICAS_DIFFER, [fact]))


def has_drifted(runs: Recordings, name: str, since: int) -> bool:
    """Whether copies that were equal before step `since` are apart after the last."""
    holders = [rank for rank in runs.ranks if name in rank.states[since]]
    if all(len({rank.states[at][name].key for rank in holders}) == 1 for at in (since, -1)):
        return False
    before, after = (runs.state(Subject(Kind.WEIGHT, name), at) for at in (since, -1))
    if len(before.versions()) > 1 or len(after.versions()) == 1:
        return False
    start, first, *others = (
        each.to(torch.promote_types(each.dtype, torch.float64))
        for each in (before.full(), *map(after.full, after.versions()))
    )
    moved = max(float((each - start).norm()) for each in (first, *others))
    return any(not float((each - first).norm()) <= _APART * moved for each in others)


def _has_one_ranks_shape(runs: Recordings, name: str) -> bool:
    shards = [r.states[at].get(name) for r in runs.ranks if name in r.states[0] for at in (0, -1)]
    shape = runs.own.states[0][name].full_shape
    return bool(shards) and all(each and each.full_shape == shape for each in shards)


def _changes_apart(ranks: Sequence[ScriptRecording], name: str) -> bool:
    """A constant buffer may hold the rank's own positions or mask."""
    last = [rank.states[-1][name] for rank in ranks]
    is_whole = not any(each.placement.cuts for each in last)
    return is_whole and len({each.key for each in last}) > 1 and last[0] != ranks[0].states[0][name]


def _is_read(runs: Recordings, holder: ScriptRecording, name: str, one_rank: OneRank) -> bool:
    """Whether the loss depends on a buffer. A counter that is only added to may be local."""
    loss = one_rank.with_state({name: holder.states[-1][name]}).steps[0].loss
    own = runs.own.steps[0].loss
    return abs(loss - own) > _SAME_LOSS * abs(own)
