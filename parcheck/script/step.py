"""The `Step` of a script: one of the steps that its ranks have recorded."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from parcheck.core.activations import Spot
from parcheck.core.observation import LOSS, NORM, Observation, Rescaling
from parcheck.core.pairing import Pairing
from parcheck.diagnose.from_reruns.requests import Change, Rerun
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid, Placement
from parcheck.results import Kind
from parcheck.script.mesh import grid_of
from parcheck.script.recording import RecordedStep, RunOptions, ScriptRecording, StoredShard
from parcheck.script.renaming import Renaming
from parcheck.script.runs import ScriptRunner
from parcheck.script.store import Store

SUMMED = "the sum over ranks"


@dataclass
class Recordings:
    """The run on the ranks, beside the script's `own` at one rank on its own data."""

    ranks: list[ScriptRecording]
    own: ScriptRecording
    store: Store
    renaming: Renaming | None = None  # which has been applied to the ranks' recordings

    def with_ranks(self, ranks: list[ScriptRecording]) -> Recordings:
        return replace(self, ranks=[*map(self.renaming.apply, ranks)] if self.renaming else ranks)

    @cached_property
    def grid(self) -> Grid:
        return grid_of(self.ranks[0].axes, len(self.ranks))

    @cached_property
    def pairing(self) -> Pairing:
        return Pairing(self.own.holdings, [rank.holdings for rank in self.ranks])

    @property
    def peers(self) -> int:
        """How many ranks share the layers of one model."""
        return len(self.ranks[0].model_peers) or 1

    def state(self, subject: Subject, step: int) -> Sharded:
        """Load a weight or a buffer as it was before a step."""
        shards = [rank.states[step].get(subject.of) for rank in self.ranks]
        return self.store.sharded(subject, shards, self.grid)


def norm_subject(index: int) -> Subject:
    return Subject(Kind.NORM, f"{NORM.of} #{index + 1}") if index else NORM


@dataclass
class ScriptStep:
    """Step `index`, from 0. `followed` is the same step at one rank, on the ranks' data."""

    runs: Recordings
    index: int
    followed: ScriptRecording

    def observe(self) -> Observation:
        steps, own = self._steps, self.followed.steps[self.index]
        stepped = {
            name for step in (own, *steps) for name, shard in step.gradients.items() if shard
        }
        names = [name for name in self.followed.states[0] if name in stepped]
        weights = [Subject(Kind.WEIGHT, name) for name in names]
        before = {subject: self.runs.state(subject, self.index) for subject in weights}
        gradients = [self._gradient(Kind.GRADIENT, weight) for weight in before.values()]
        return Observation(
            grid=self.runs.grid,
            results={each.subject: each for each in [self.loss(), *gradients]},
            pairing=self.runs.pairing,
            before=before,
            after={subject: self.runs.state(subject, self.index + 1) for subject in weights},
            is_check=False,
            step=self.index + 1,
            microbatches=len(steps[0].microbatches),
            clipping={each.subject: each for each in self._clipping(list(before.values()))},
            rescaling=self._rescaling(),
            settings=steps[0].settings,
        )

    def rerun(self, runner: ScriptRunner, change: Change) -> Rerun | None:
        """Run the ranks again for the activations of this step's first micro-batch."""
        options = RunOptions(steps=self.index + 1, traced=(self.index, 1))
        run = runner.run("again, tracing its modules", options, on_ranks=True)
        if run.failure or not all(recording.traces for recording in run.recordings):
            return None
        again = replace(self, runs=self.runs.with_ranks(run.recordings))
        results = again.observe().results
        # A rank's gradients of activations count as much in the whole as its loss does.
        weight = results[LOSS].placements[0].weight * self.runs.peers if change.backward else 1
        kind, grid = Kind.GRADIENT if change.backward else Kind.OUTPUT, self.runs.grid
        traces = [recording.traces[0] for recording in run.recordings]
        keys = [
            dict(zip(t.flow.forward, t.gradients if change.backward else t.values, strict=True))
            for t in traces
        ]

        def activation(spot: Spot) -> Sharded:
            own = [each.get(spot, "") for each in keys]
            loaded = {key: self.runs.store.get(key) * weight for key in set(own) if key}
            unplaced = [Placement(())] * len(grid)
            return Sharded(Subject(kind, spot.module), "", grid, unplaced, [*map(loaded.get, own)])

        activations = {spot: activation(spot) for spot in change.spots}
        return Rerun(results, activations, [trace.flow.calls for trace in traces])

    @property
    def _steps(self) -> list[RecordedStep]:
        return [rank.steps[self.index] for rank in self.runs.ranks]

    def loss(self) -> Sharded:
        """Nothing says whether the losses are meant to be averaged or added: the nearest counts."""
        losses, world = [step.loss for step in self._steps], len(self._steps)
        truth = self.followed.steps[self.index].loss
        weights = (1 / world, 1 / self.runs.peers, 1.0)
        weight = min(weights, key=lambda each: abs(each * sum(losses) - truth))
        return Sharded(
            LOSS,
            SUMMED if weight == 1 else "the mean over ranks",
            self.runs.grid,
            [Placement((), partial=rank, partials=world, weight=weight) for rank in range(world)],
            [torch.tensor(loss, dtype=torch.float64) for loss in losses],
            getattr(torch, self.runs.ranks[0].dtype),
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
        if all(len(step.norms) == len(own.norms) for step in steps):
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
