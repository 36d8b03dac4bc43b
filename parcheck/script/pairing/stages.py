"""The stages of a pipeline, read from who sends to whom and from when each model first runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from parcheck.script.recording import Habit, ScriptRecording


class Stage(NamedTuple):
    rank: int
    model: str  # the name of its top module there, as a rank may have several


Pipeline = list[Stage]


def pipelines_of(ranks: Sequence[ScriptRecording], own: ScriptRecording) -> list[Pipeline]:
    """List the pipelines, each from its first stage on. Most scripts have none."""
    relays = any(Habit.RELAYS in rank.habits and rank.neighbours for rank in ranks)
    # In a ring, a rank's forward pass sends as well as receives.
    is_chain = not relays and any(len({op for op, _ in rank.links}) == 1 for rank in ranks)
    peers = [rank.neighbours | {at for _, at in rank.links if is_chain} for rank in ranks]
    runs_a_part = all(len(rank.called()) < len(own.called()) for rank in ranks)
    if not (relays or (runs_a_part and all(peers))):
        return []
    return [
        sorted(
            (Stage(rank, model) for rank in linked for model in ranks[rank].models),
            key=lambda stage: ranks[stage.rank].models[stage.model],
        )
        for linked in connected({at, *others} for at, others in enumerate(peers))
    ]


def connected(groups: Iterable[Iterable[int]]) -> list[list[int]]:
    """Merge the groups of ranks that share one."""
    found: dict[int, set[int]] = {}
    for group in map(set, groups):
        merged = group.union(*(found.get(rank, ()) for rank in group))
        found |= dict.fromkeys(merged, merged)
    return sorted(map(list, {tuple(sorted(group)) for group in found.values()}))
