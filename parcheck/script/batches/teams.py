"""The ranks that make up one copy of the model, and the data that they take together.

Afterwards each of them shows all of that data, so that they count as one reader.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from msgspec import structs

from parcheck.launch.failure import group_by
from parcheck.script.batches.rebatching import model_inputs, numbered, readers
from parcheck.script.batches.sequences import SequenceSplit
from parcheck.script.mesh import MeshAxis, Way
from parcheck.script.pairing.stages import Pipeline, connected
from parcheck.script.recording import (
    DRAWN,
    LABEL,
    Habit,
    Microbatch,
    RecordedStep,
    ScriptRecording,
    are_apart,
)
from parcheck.script.step import Recordings


class Teams:
    """`parts` tells the ranks apart by what they hold of the model, where no engine has cut it."""

    def __init__(self, runs: Recordings, pipelines: Sequence[Pipeline], parts: Sequence[Hashable]):
        self._pipelines = pipelines
        ranks = self._join_stages(runs.ranks)
        # In generation, peers that go on with other tokens are at fault, and no other readers.
        same_data = readers(ranks, model_inputs, 1 if runs.own.infers else None)
        by_engine = [[at, *rank.model_peers] for at, rank in enumerate(ranks)]
        by_hand = [team for group in same_data for team in _one_of_each(group, parts)]
        stages = len({stage.rank for stage in pipelines[0]}) if pipelines else 1
        self._stages, self._takes_labels = stages, any(team[stages:] for team in by_hand)
        self._layers = connected([*by_engine, *by_hand])
        self._sequences = SequenceSplit(runs, ranks)
        self._teams = connected([*self._layers, *self._sequences.groups])
        alike = readers(ranks, model_inputs)
        shared = (set(team).intersection(group) for team in self._layers for group in alike)
        is_stacked = any(len(each.shape) == 3 for each in runs.own.holdings.values())
        # DTensors of stacked experts are cut between ranks that each have data of their own.
        self._has_stacks = is_stacked and not any(set(self._layers[0]) <= set(g) for g in alike)
        self._merged = connected([*shared, *self._sequences.groups])

    def ways(self, has_experts: bool) -> dict[Way, int | None]:
        """List the kinds of model parallelism, with their sizes where the teams show them."""
        stages = self._stages
        layers, team = len(self._layers[0]) // stages, len(self._teams[0]) // stages
        cut = Way.EXPERT if self._has_stacks else Way.TENSOR
        sizes = {Way.PIPELINE: stages, cut: layers, Way.CONTEXT: team // max(1, layers)}
        ways: dict[Way, int | None] = {way: size for way, size in sizes.items() if size > 1}
        if has_experts:
            ways.setdefault(Way.EXPERT, None)
        return ways

    def apply(self, ranks: Sequence[ScriptRecording]) -> list[ScriptRecording]:
        ranks = self._join_stages(ranks if self._takes_labels else [*map(_without_labels, ranks)])
        for group in (group for group in self._merged if group[1:]):
            data = self._sequences.joined([ranks[rank] for rank in group])
            for rank in group:
                ranks[rank] = _with_data(ranks[rank], data)
        for team in (team for team in self._teams if team[1:]):
            for rank in team:
                ranks[rank] = structs.replace(ranks[rank], model_peers=team)
        return ranks

    def _join_stages(self, given: Sequence[ScriptRecording]) -> list[ScriptRecording]:
        ranks = list(given)
        for pipeline in self._pipelines:
            members = list(dict.fromkeys(stage.rank for stage in pipeline))
            data = []
            for index in range(min(len(given[rank].steps) for rank in members)):
                passes = [_passes(given[rank].steps[index], model) for rank, model in pipeline]
                data.append(_through_stages([each for each in passes if each]))
            for rank in members:
                ranks[rank] = _with_data(ranks[rank], data)
                if rank != pipeline[-1].rank:
                    ranks[rank] = _without_results(ranks[rank])
        return ranks


def named_axes(runs: Recordings, pipelines: Sequence[Pipeline]) -> list[MeshAxis]:
    """Name the axes that the script has not, by what the ranks along them share."""
    first, own, grid, found = runs.ranks[0], runs.own.holdings, runs.grid, []
    shapes = {each.shape for each in own.values()}
    is_cut = any(each.shape not in shapes for each in first.holdings.values())
    is_cut |= any(each.label for each in first.holdings.values())
    roles = {
        "pp": [[stage.rank for stage in pipeline] for pipeline in pipelines],
        "cp": SequenceSplit(runs, runs.ranks).groups,
        "tp": readers(runs.ranks, model_inputs, 1) if is_cut or first.model_peers else [],
        "ep": [[0, at] for at, rank in enumerate(runs.ranks) if _holds_other_values(first, rank)],
        "dp": [list(grid.ranks)],
    }
    for name in grid.wide_axes[::-1] if grid.wide_axes[1:] else ():
        line = grid.peers(0, [name])
        role = next(r for r, groups in roles.items() if any({0, line[1]} <= set(g) for g in groups))
        found.append(MeshAxis(line[1], len(line), role if name.startswith("group ") else name))
    return found


def _holds_other_values(one: ScriptRecording, other: ScriptRecording) -> bool:
    return any(are_apart(name, (one.states[0], other.states[0])) for name in one.trained())


def _without_labels(rank: ScriptRecording) -> ScriptRecording:
    """Where no layer is cut by hand, they reach the loss as they are, and are taken there."""

    def without(microbatch: Microbatch) -> Microbatch:
        arguments = [each for each in microbatch.arguments if not each.name.startswith(LABEL)]
        return structs.replace(microbatch, arguments=arguments)

    return _with_data(rank, [[*map(without, step.microbatches)] for step in rank.steps])


def _one_of_each(group: list[int], parts: Sequence[Hashable]) -> list[list[int]]:
    """Divide ranks into teams in which no two hold the same."""
    seen, turns = Counter[Hashable](), {}
    for rank in group:
        turns[rank] = seen[parts[rank]]
        seen[parts[rank]] += 1
    return group_by(group, turns.__getitem__)


def _passes(step: RecordedStep, model: str) -> list[Microbatch]:
    return [each for each in step.fed if each.model == model]


def _through_stages(stages: list[list[Microbatch]]) -> list[Microbatch]:
    """Add to the first stage's data what only later ones are given, as the labels are."""
    first, *later = stages or [[]]
    joined = [structs.replace(each, arguments=list(each.arguments)) for each in first]
    sources = {batch.source for each in first for batch in each.batches}
    for stage in later:
        given = [each for each in stage if each.arguments]
        for microbatch, own in (
            zip(joined, given, strict=False) if len(given) == len(joined) else ()
        ):
            known = numbered(microbatch)
            new = (a for name, a in numbered(own).items() if a.name in DRAWN or name not in known)
            microbatch.arguments += new
            microbatch.batches = microbatch.batches + [
                b for b in own.batches if b.source not in sources
            ]
        sources |= {batch.source for each in stage for batch in each.batches}
    return joined


def _without_results(rank: ScriptRecording) -> ScriptRecording:
    """An early stage hands its outputs on, and may call backward on a stand-in for them."""
    has_loss = Habit.RELAYS in rank.habits  # then it is an auxiliary one
    steps = [structs.replace(s, outputs={}, loss=s.loss if has_loss else 0.0) for s in rank.steps]
    return structs.replace(rank, steps=steps)


def _with_data(rank: ScriptRecording, data: Sequence[list[Microbatch]]) -> ScriptRecording:
    pairs = zip(rank.steps, data, strict=False)
    steps = [structs.replace(step, microbatches=own) for step, own in pairs]
    return structs.replace(rank, steps=steps + rank.steps[len(steps) :])
