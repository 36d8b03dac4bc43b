"""Faults of the loop around a pass: the state that it begins with, and its accumulation."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

import torch

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.observation import by_name
from parcheck.diagnose.from_oracle.shards import by_microbatch
from parcheck.diagnose.from_values.factors import LEAST_FOR_FIT
from parcheck.diagnose.search import Search
from parcheck.judge.case import Subject
from parcheck.oracle import state
from parcheck.oracle.baselines import results_of, run
from parcheck.oracle.shards import MOST_RUNS
from parcheck.results import Cause, Kind

_ALIKE = 0.1  # weights that differ by less are one factor, which says nothing of micro-batches
_NAMED = 4  # buffers in a message


def stale_weights(search: Search) -> Finding | None:
    """The pass computed with the last step's weights: all of them, or those of one module."""
    if len(search.history) < 2:
        return None
    old = {name: w.full() for name, w in by_name(search.history[-2].before, Kind.WEIGHT).items()}
    modules = [name.rpartition(".")[0] for name in old] + [name.partition(".")[0] for name in old]
    for part in islice(dict.fromkeys(["", *modules, *old]), MOST_RUNS):
        if not search.has_time():
            break
        stale = {name: old[name] for name in old if not part or f"{name}.".startswith(f"{part}.")}
        fact = Claim.STALE(part=Claim.OF_PART(name=part) if part else None)
        if found := search.predicted(search.reference.rerun(stale), Cause.WRONG_UPDATE, fact):
            return found
    return None


def _unlike_oracles(search: Search) -> dict[str, dict[int, torch.Tensor]]:
    """Find each member's buffers that began with the oracle's shape and other values."""
    oracle, found = search.oracle, dict[str, dict[int, torch.Tensor]]()
    for name, own in (state.buffers(oracle.target) | dict(oracle.buffers)).items():
        held = search.seen.before.get(Subject(Kind.BUFFER, name))
        for member, shard in enumerate(held.shards if held else ()):
            if own is None or shard is None or shard.shape != own.shape:
                continue
            if not shard.to(own).equal(own):
                found.setdefault(name, {})[member] = shard.to(own)
    return found


def _few(names: Collection[str]) -> list[str]:
    return [*names] if len(names) <= _NAMED else [*islice(names, _NAMED), "more"]


def differing_buffers(search: Search) -> list[Fact]:
    """Mention buffers that began otherwise. It is no cause: a rank may keep its offset in one."""
    names = _unlike_oracles(search)
    return [Claim.BUFFERS_DIFFER(names=_few(names)), Claim.RAN_BEFORE()] if names else []


def other_buffers(search: Search) -> Finding | None:
    """A buffer that no pass changes is never compared, so only its effect shows."""
    oracle = search.oracle
    theirs = {
        name: shards[0]
        for name, shards in _unlike_oracles(search).items()
        if len(shards) == len(search.seen.grid) and all(map(shards[0].equal, shards.values()))
    }
    if not theirs:
        return None
    changed = replace(oracle, buffers=dict(oracle.buffers) | theirs)
    results = results_of(run(changed, search.seen, True, {}, search.weights), search.seen)
    facts = Claim.OTHER_BUFFERS(names=_few(theirs)), Claim.RAN_BEFORE()
    return search.predicted(results, Cause.WRONG_BUFFER, *facts)


def not_cleared(search: Search) -> Finding | None:
    if len(search.history) < 2:
        return None
    earlier = search.history[-2].results
    sums = {
        wrong.subject: wrong.truth + earlier[wrong.subject].to(wrong.truth.device).full()
        for wrong in search.of_kind(Kind.GRADIENT)
    }
    return search.predicted(sums, Cause.ACCUMULATION, Claim.NOT_CLEARED())


def reweighted(search: Search) -> Finding | None:
    """Fit a weight to each micro-batch, over all the wrong gradients at once."""
    wrongs, count = search.of_kind(Kind.GRADIENT), search.seen.microbatches
    enough = count > 1 and sum(wrong.truth.numel() for wrong in wrongs) >= LEAST_FOR_FIT * count
    if not enough or not (results := search.recall(by_microbatch)):
        return None
    parts = {w: torch.stack([each[w.subject].double() for each in results], -1) for w in wrongs}
    columns = torch.cat([parts[w].reshape(-1, count) / w.baseline.limit for w in wrongs])
    wanted = torch.cat([w.actual.reshape(-1, 1) / w.baseline.limit for w in wrongs])
    weights = torch.linalg.lstsq(columns.cpu(), wanted.cpu()).solution[:, 0]
    if weights.max() - weights.min() < _ALIKE * weights.abs().max():
        return None
    fact = Claim.REWEIGHTED(weights=[f"{round(w, 3) + 0:g}" for w in weights.tolist()], count=count)
    sums = {wrong.subject: part @ weights.to(part) for wrong, part in parts.items()}
    return search.predicted(sums, Cause.ACCUMULATION, fact)
