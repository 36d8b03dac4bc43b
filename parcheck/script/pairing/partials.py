"""Gradients that were recorded before the ranks reduced them, read as the terms of a sum."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from parcheck.layouts import Placement
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import Habit, RecordedStep, ScriptRecording, StoredShard, are_apart
from parcheck.script.step import SUMMED, Recordings, divisors_of

Gradients = dict[str, StoredShard | None]


def with_partials(runs: Recordings, one_rank: OneRank) -> Recordings:
    """Take the ranks' mean or their sum, whichever is nearer. The update shows which was taken."""
    habits = set().union(*(rank.habits for rank in runs.ranks))
    trained = dict.fromkeys(name for rank in runs.ranks for name in rank.trained())
    if Habit.STEPS_UNSEEN in habits and len(runs.ranks) > 1:
        names = list(trained)
    elif Habit.REDUCES_LATE in habits:
        names = [name for name in trained if _is_unreduced(runs.ranks, name)]
    else:
        return runs
    if not names:
        return runs
    plan = structs.replace(Rebatcher(runs).plan(), gradients_only=True)
    followed = one_rank.following("to see how the gradients add up", plan)
    summed = _as_terms(runs.ranks, dict.fromkeys(names, 1))
    divisors = {name: _divisor(runs, summed, followed, name) for name in names}
    return replace(
        runs,
        ranks=_as_terms(runs.ranks, divisors),
        translate=lambda ranks: _as_terms(runs.translate(ranks), divisors),
        has_partials=True,
    )


def _is_unreduced(ranks: Sequence[ScriptRecording], name: str) -> bool:
    together = zip(*(rank.steps for rank in ranks), strict=False)
    return any(are_apart(name, (step.gradients for step in steps)) for steps in together)


def _divisor(
    runs: Recordings, summed: Sequence[ScriptRecording], followed: ScriptRecording, name: str
) -> int:
    along = size = 0.0
    for own, *steps in zip(followed.steps, *(rank.steps for rank in summed), strict=False):
        shards = [step.gradients.get(name) for step in steps]
        if any(shards) and (truth := own.gradients.get(name)):
            total, wanted = (runs.store.full(each).double() for each in (shards, [truth]))
            along, size = along + float(total.norm()), size + float(wanted.norm())
    counts = divisors_of(runs, len(runs.ranks))
    return min(counts, key=lambda count: abs(along / count - size))


def _as_terms(
    ranks: Sequence[ScriptRecording], divisors: Mapping[str, int]
) -> list[ScriptRecording]:
    steps: list[list[RecordedStep]] = [[] for _ in ranks]
    for together in zip(*(rank.steps for rank in ranks), strict=False):
        gradients = _placed([step.gradients for step in together], divisors)
        clipped = _placed([step.clipped for step in together], divisors)
        for own, step, *new in zip(steps, together, gradients, clipped, strict=True):
            own.append(structs.replace(step, gradients=new[0], clipped=new[1]))
    return [structs.replace(rank, steps=own) for rank, own in zip(ranks, steps, strict=True)]


def _placed(by_rank: Sequence[Gradients], divisors: Mapping[str, int]) -> list[Gradients]:
    found = [{n: s for n, s in each.items() if s or n not in divisors} for each in by_rank]
    for name, divisor in divisors.items():
        shards = [(own, shard) for own in found if (shard := own.get(name))]
        copies, seen = Counter(shard.placement for _, shard in shards), Counter[Placement]()
        words = SUMMED if divisor == 1 else f"{SUMMED}, divided by {divisor}"
        for own, shard in shards:
            terms = {"partial": seen[shard.placement], "partials": max(copies.values())}
            placement = replace(shard.placement, **terms).scaled(1 / divisor)  # type: ignore[arg-type]
            own[name] = StoredShard(shard.key, placement, words)
            seen[shard.placement] += 1
    return found
