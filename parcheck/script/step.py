"""The `Step` of a script: one of the steps that its ranks have recorded."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from parcheck.core.activations import Spot
from parcheck.core.observation import LOSS, NORM, Observation, Rescaling
from parcheck.core.pairing import Pairing
from parcheck.diagnose.from_reruns.requests import Change, Rerun
from parcheck.errors import CannotTell, Reason
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid, Placement
from parcheck.layouts.fit import candidates, fit, shapes_of
from parcheck.results import Kind
from parcheck.script.mesh import MeshAxis, Way, grid_of
from parcheck.script.pairing.renaming import Renaming
from parcheck.script.recording import (
    Epoch,
    Habit,
    RecordedStep,
    RunOptions,
    ScriptRecording,
    StoredShard,
)
from parcheck.script.runs import ScriptRunner
from parcheck.script.store import Store

SUMMED = "the sum over ranks"


@dataclass
class Recordings:
    """The run on the ranks, beside the script's `own` at one rank on its own data."""

    ranks: list[ScriptRecording]
    own: ScriptRecording
    store: Store
    # What has been done to the ranks' recordings, to give them one rank's names and shapes.
    translate: Callable[[Sequence[ScriptRecording]], list[ScriptRecording]] = list
    renaming: Renaming | None = None  # at world 1
    axes: Sequence[MeshAxis] = ()  # of the mesh, named by their roles
    ways: Mapping[Way, int | None] = field(default_factory=dict)  # each over so many ranks
    stages: Sequence[Mapping[str, int]] = ()  # in a pipeline, of each rank's weights
    cut_by_hand: Set[str] = frozenset()
    assumed: Set[str] = frozenset()  # those whose layout is a guess
    has_partials: bool = False  # the gradients are not yet reduced

    def with_ranks(self, ranks: list[ScriptRecording]) -> Recordings:
        return replace(self, ranks=self.translate(ranks))

    def holder(self, name: str) -> ScriptRecording:
        """Find the first rank that has this weight or buffer."""
        return next((rank for rank in self.ranks if name in rank.states[0]), self.ranks[0])

    def epochs(self) -> Iterator[tuple[Epoch, dict[int, Epoch]]]:
        """Pair each of one rank's loaders with the ranks', by the order of their first use."""
        by_rank = [list(rank.epochs.values()) for rank in self.ranks]
        for at, own in enumerate(self.own.epochs.values()):
            yield own, {rank: each[at] for rank, each in enumerate(by_rank) if at < len(each)}

    @cached_property
    def grid(self) -> Grid:
        return grid_of(self.axes or self.ranks[0].axes, len(self.ranks))

    @cached_property
    def pairing(self) -> Pairing:
        return Pairing(self.own.holdings, [rank.holdings for rank in self.ranks])

    @property
    def peers(self) -> int:
        """How many ranks make up one copy of the model."""
        return len(self.ranks[0].model_peers) or 1

    def state(self, subject: Subject, step: int) -> Sharded:
        """Load a weight or a buffer as it was before a step."""
        shards = [rank.states[step].get(subject.of) for rank in self.ranks]
        return self.store.sharded(subject, shards, self.grid)


def divisors_of(runs: Recordings, count: int) -> list[int]:
    """List what a sum of `count` ranks' terms may be divided by. A schedule divides afterwards."""
    found = [each for each in range(count, 0, -1) if not count % each]
    passes = len(runs.ranks[0].steps[0].fed)
    return found + [each * passes for each in found] if runs.stages else found


def loss_weight(runs: Recordings, steps: Sequence[RecordedStep], truth: float) -> float:
    """Nothing says whether the losses are meant to be averaged or added: the nearest counts."""
    losses = [step.loss for step in steps]
    counts = divisors_of(runs, sum(map(bool, losses)) if runs.stages else len(losses)) or [1]
    return 1 / min(counts, key=lambda count: abs(sum(losses) / count - truth))


def norm_subject(index: int) -> Subject:
    return Subject(Kind.NORM, f"{NORM.of} #{index + 1}") if index else NORM


@dataclass
class ScriptStep:
    """Step `index`, from 0. `followed` is the same step at one rank, on the ranks' data."""

    runs: Recordings
    index: int
    followed: ScriptRecording
    pass_only: bool = False  # leave out its clipping and its update

    def observe(self) -> Observation:
        steps, own = self._steps, self.followed.steps[self.index]
        if self.followed.infers:
            outputs = {each.subject: each for each in self._outputs()}
            return Observation(
                grid=self.runs.grid, results=outputs, is_check=False, step=self.index + 1
            )
        stepped = {
            name for step in (own, *steps) for name, shard in step.gradients.items() if shard
        }
        names = [name for name in self.followed.states[0] if name in stepped]
        weights = [Subject(Kind.WEIGHT, name) for name in names]
        before = {subject: self.runs.state(subject, self.index) for subject in weights}
        gradients = [self._gradient(Kind.GRADIENT, weight) for weight in before.values()]
        if self.pass_only:
            before = {}
        return Observation(
            grid=self.runs.grid,
            results={each.subject: each for each in [self.loss(), *gradients]},
            pairing=self.runs.pairing,
            before=before,
            after={subject: self.runs.state(subject, self.index + 1) for subject in before},
            is_check=False,
            step=self.index + 1,
            microbatches=len(steps[0].fed),
            clipping={each.subject: each for each in self._clipping(list(before.values()))},
            rescaling=self._rescaling(),
            settings={name: each for step in steps for name, each in step.settings.items()},
        )

    def rerun(self, runner: ScriptRunner, change: Change) -> Rerun | None:
        """Run the ranks again for the activations of this step's first micro-batch."""
        options = RunOptions(steps=self.index + 1, traced=(self.index, 1))
        run = runner.run("again, tracing its modules", options, on_ranks=True)
        if run.failure or not all(recording.traces for recording in run.recordings):
            return None
        again = replace(self, runs=self.runs.with_ranks(run.recordings))
        results = again.observe().results
        weight = 1.0
        if change.backward:  # a rank's gradients count as much in the whole as its loss does
            copies = Counter(step.loss for step in self._steps if step.loss)
            weight = results[LOSS].placements[0].weight * max(copies.values(), default=1)
        kind, grid = Kind.GRADIENT if change.backward else Kind.OUTPUT, self.runs.grid
        traces = [recording.traces[0] for recording in again.runs.ranks]
        keys = [
            dict(zip(t.flow.forward, t.gradients if change.backward else t.values, strict=True))
            for t in traces
        ]

        def activation(spot: Spot) -> Sharded:
            own = [each.get(spot, "") for each in keys]
            if held := [key for key in own if key and self.runs.stages]:
                own = _as_on_one_stage(own, held)
            loaded = {key: self.runs.store.get(key) * weight for key in set(own) if key}
            unplaced = [Placement(())] * len(grid)
            return Sharded(Subject(kind, spot.module), "", grid, unplaced, [*map(loaded.get, own)])

        activations = {spot: activation(spot) for spot in change.spots}
        calls = [trace.flow.calls for trace in traces]
        if (
            self.runs.stages
        ):  # an early stage takes several forward passes before its first backward
            calls = [{n: count // min(own.values()) for n, count in own.items()} for own in calls]
        return Rerun(results, activations, calls)

    @property
    def _steps(self) -> list[RecordedStep]:
        return [rank.steps[self.index] for rank in self.runs.ranks]

    def loss(self) -> Sharded:
        losses, world = [step.loss for step in self._steps], len(self._steps)
        weight = loss_weight(self.runs, self._steps, self.followed.steps[self.index].loss)
        return Sharded(
            LOSS,
            SUMMED if weight == 1 else "the mean over ranks",
            self.runs.grid,
            [Placement((), partial=rank, partials=world, weight=weight) for rank in range(world)],
            [torch.tensor(loss, dtype=torch.float64) for loss in losses],
            getattr(torch, self.runs.ranks[0].dtype),
        )

    def _outputs(self) -> Iterator[Sharded]:
        """Read each output by the layout that brings it nearest to one rank's."""
        runs = self.runs
        may_be_terms = any(Habit.REDUCES_LATE in rank.habits for rank in runs.ranks)
        for at, (name, own) in enumerate(self.followed.steps[self.index].outputs.items()):
            subject, truth = Subject(Kind.OUTPUT, name), runs.store.get(own.key)
            shards = [step.outputs.get(name) for step in self._steps]
            held = runs.store.sharded(subject, shards, runs.grid).shards if any(shards) else []
            options = candidates(runs.grid, tuple(truth.shape), shapes_of(held), may_be_terms)
            if ranked := fit(options, held, truth):
                layout, placements = ranked[0][1]
                yield Sharded(subject, repr(layout), runs.grid, list(placements), held)
            elif not at:
                raise CannotTell(
                    Reason.UNPAIRED,
                    f"in call {self.index + 1}, the model's {name} is {own.full_shape} at one "
                    "rank, and the ranks have no shards of that. Give --one-rank-args with which "
                    "it makes the same calls.",
                )

    def _gradient(self, kind: Kind, weight: Sharded) -> Sharded:
        """Load a gradient from the ranks whose optimizers hold it. None stands as zeros."""
        name, subject = weight.subject.of, Subject(kind, weight.subject.of)
        shards: list[StoredShard | None] = []
        for step in self._steps:
            is_clipped = kind == Kind.CLIPPED_GRADIENT and name in step.clipped
            shards.append((step.clipped if is_clipped else step.gradients).get(name))
        if not any(shards):
            nothing = _zeros_like(weight.shards, weight.dtype)
            return replace(weight, subject=subject, shards=nothing, is_none=True)
        held = self.runs.store.sharded(subject, shards, self.runs.grid)
        lacking = [
            m for m, step in enumerate(self._steps) if step.gradients.get(name, True) is None
        ]
        zeros = _zeros_like([weight.shards[member] for member in lacking], held.dtype)
        for member, shard in zip(lacking, zeros, strict=True):
            held.shards[member], held.placements[member] = shard, weight.placements[member]
        return held

    def _clipping(self, weights: list[Sharded]) -> list[Sharded]:
        """Load the norms that the clips returned, and the gradients that either side clipped."""
        steps, own = self._steps, self.followed.steps[self.index]
        found = []
        if weights and all(len(step.norms) == len(own.norms) for step in steps):
            for index, shards in enumerate(zip(*(step.norms for step in steps), strict=True)):
                found.append(self.runs.store.sharded(norm_subject(index), shards, self.runs.grid))
        clipped = [weight for weight in weights if weight.subject.of in own.clipped]
        return found + [self._gradient(Kind.CLIPPED_GRADIENT, weight) for weight in clipped]

    def _rescaling(self) -> Rescaling | None:
        factors = []
        for step in (self.followed.steps[self.index], *self._steps):
            before, after = step.norm_after_backward, step.norm_at_step
            if not (before and after and math.isfinite(after / before)):
                return None
            factors.append(after / before)
        return Rescaling(factors[0], factors[1:])


def _zeros_like(shards: list[Tensor | None], dtype: torch.dtype | None) -> list[Tensor | None]:
    """Make zeros for each shard. Those of one shape are one object, as equal replicas are."""
    zeros = {p.shape: torch.zeros(p.shape, dtype=dtype) for p in shards if p is not None}
    return [None if shard is None else zeros[shard.shape] for shard in shards]


def _as_on_one_stage(keys: list[str], held: list[str]) -> list[str]:
    """Let the ranks of other stages stand for copies of those that have an activation."""
    first = keys.index(held[0])
    stride = next((at for at, key in enumerate(keys[first:]) if not key), len(keys) - first)
    period = stride * len(keys) // len(held)
    return [held[(at // period * stride + at % stride) % len(held)] for at in range(len(keys))]
