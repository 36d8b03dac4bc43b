"""The oracle's optimizer, fed a run's own weights and gradients at every step.

A free-running oracle drifts away from correct code, so its error would grow with every step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from parcheck.core.observation import NORM, Observation, by_name
from parcheck.engines.optimizers import GroupSettings, settings_by_name
from parcheck.errors import UsageError
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest
from parcheck.judge.limits import least_for_norm
from parcheck.judge.updates import update_baseline
from parcheck.oracle.optimizers import (
    Follower,
    InitialOptimizerState,
    OptimizerFactory,
    SchedulerFactory,
)
from parcheck.oracle.precision import cast
from parcheck.oracle.replay import Replay
from parcheck.oracle.replay.playback import Playback
from parcheck.oracle.runs import Oracle, Weights
from parcheck.results import Kind

_CLIP_EPSILON = 1e-6  # clip_grad_norm_'s
_CLOSE = 0.03  # the relative distance within which a tensor of the ranks' optimizer is the oracle's


class OptimizerTraits(NamedTuple):
    """What the oracle's optimizer does beside its updates."""

    may_draw: bool
    idle_state: list[tuple[str, str]]  # by parameter and key


@dataclass
class Updates:
    """The baselines of each step's gradient norm and updates, step after step."""

    oracle: Oracle
    make_optimizer: OptimizerFactory
    clip: float | None
    make_scheduler: SchedulerFactory | None = None
    initial_state: InitialOptimizerState = field(default_factory=InitialOptimizerState)

    def __post_init__(self) -> None:
        self._followers: list[Follower] = []
        self.unused: dict[int | None, Collection[str]] = {}  # by step: these got no gradient
        self._norm: Baseline | None = None
        self._weights: dict[str, Tensor] = {}
        self._settings: dict[str, GroupSettings] = {}
        self._step: Observation | None = None  # the last that was followed
        self.replay = Replay(has_tables=False)  # of that step's draws

    def traits(self) -> OptimizerTraits:
        """Find out what the ranks must record of their steps."""
        if Follower(self.make_optimizer, self.oracle, {}, None).is_plain:
            return OptimizerTraits(may_draw=False, idle_state=[])
        try:
            return OptimizerTraits(may_draw=True, idle_state=self._idle_state())
        except UsageError:  # it cannot step on made-up gradients, or its first real step will tell
            return OptimizerTraits(may_draw=True, idle_state=[])

    def _idle_state(self) -> list[tuple[str, str]]:
        """Find the state of a weight's shape that the next step does not depend on.

        Other state is judged by the updates, and each optimizer may keep it in a form of its own.
        """
        seeded = torch.Generator().manual_seed(0)
        trained = {n: w for n, w in self.oracle.parameters.items() if w.requires_grad}
        gradients = {
            name: torch.randn(weight.shape, generator=seeded, device="cpu").to(weight)
            for name, weight in trained.items()
        }

        def stepped_twice(spoilt: str | None) -> tuple[Follower, dict[str, Tensor]]:
            follower = Follower(self.make_optimizer, self.oracle, {}, None)
            follower.step({}, gradients, 1.0)
            for name, key in follower.weight_like_state():
                if key == spoilt:
                    follower.state(name)[key].detach().fill_(torch.nan)
            return follower, follower.step({}, gradients, 1.0)

        follower, usual = stepped_twice(None)
        kept, idle = follower.weight_like_state(), set()
        for key in {key for _, key in kept}:
            with suppress(UsageError):  # as from the decomposition of a matrix of NaN
                if all(weight.equal(usual[name]) for name, weight in stepped_twice(key)[1].items()):
                    idle.add(key)
        return [(name, key) for name, key in kept if key in idle]

    def follower(
        self, weights: Weights, dtype: torch.dtype | None, playback: Playback | None = None
    ) -> Follower:
        """Make an optimizer that starts from the state which the ranks' own began with."""
        follower = Follower(
            self.make_optimizer, self.oracle, weights, dtype, self.make_scheduler, playback
        )
        if self.initial_state.state or self.initial_state.schedule_position:
            follower.adopt(
                self.initial_state, self._stepped(weights, dtype, self.initial_state.state)
            )
        return follower

    def minds_zero(self, name: str) -> bool:
        """Whether the optimizer tells a zero gradient from None: it decays, or counts the step."""
        name = self.oracle.aliases(name)[0]
        weights = {name: torch.ones_like(self.oracle.parameters[name], dtype=torch.float64)}
        follower = self._stepped(weights, torch.float64, [name])
        has_moved = not follower.step(weights, {name: weights[name] * 0}, 1.0)[name].equal(
            weights[name]
        )
        return has_moved or any(value is not None for value in follower.state(name).values())

    def _stepped(
        self, weights: Weights, dtype: torch.dtype | None, names: Iterable[str]
    ) -> Follower:
        """Make an optimizer to look at, and step it with zero gradients for these parameters."""
        follower = Follower(self.make_optimizer, self.oracle, weights, dtype)
        own = self.oracle.parameters | dict(weights)
        follower.step(weights, {name: torch.zeros_like(own[name]) for name in names}, 1.0)
        return follower

    def clipping(self, norm: float) -> float:
        """The factor by which gradients of this norm are scaled."""
        return 1.0 if self.clip is None else min(1.0, self.clip / (norm + _CLIP_EPSILON))

    def once(self, tensors: Mapping[str, Sharded]) -> dict[str, Sharded]:
        """Move tensors to the oracle's device, and list a tied one under its first name only."""
        own, first = self.oracle.parameters, {n: tie[0] for tie in self.oracle.ties for n in tie}
        return {first.get(n, n): each.to(own[n].device) for n, each in tensors.items()}

    def baseline(
        self, step: Observation, unused: Collection[str], subject: Subject
    ) -> Baseline | None:
        """Make the baseline of a step's gradient norm, of an update, or of the state after it."""
        self.follow(step, unused)
        if subject == NORM:
            return self._norm
        if subject.kind == Kind.OPTIMIZER_STATE:
            return None if step.skipped[0] else self._state_baseline(subject)
        before = step.before[Subject(Kind.WEIGHT, subject.of)]
        if step.skipped[0]:
            return Baseline(torch.zeros(before.placements[0].full_shape, dtype=torch.float64), None)
        first = self.oracle.aliases(subject.of)[0]
        old, (rounded, exact) = self._weights[first], self._followers
        dtype = coarsest(old.dtype, step.results[Subject(Kind.GRADIENT, subject.of)].dtype)
        truth, sample = exact.weights[first].detach(), rounded.weights[first].detach()
        baseline = update_baseline(old, truth, sample, dtype, roundings=0 if first in unused else 1)
        baseline.is_step = True
        return baseline

    def _state_baseline(self, subject: Subject) -> Baseline | None:
        key, _, name = subject.of.partition(" of ")
        sample, truth = (follower.state(name).get(key) for follower in self._followers)
        if sample is None or truth is None:  # its parameter has had no gradient yet
            return None
        # Nothing puts it back to the ranks', so that each step adds its roundings.
        baseline = Baseline(truth.detach().clone(), sample.dtype, terms=len(self.unused))
        baseline.observe(sample.detach().clone())
        return baseline

    def settings(self, name: str) -> GroupSettings:
        return self._settings.get(self.oracle.aliases(name)[0], {})

    def follow(self, step: Observation, unused: Collection[str]) -> None:
        """Take the step from the ranks' weights and gradients, unless it has been taken."""
        if step is self._step:
            return
        self._step, self.unused[step.step], self._norm = step, unused, None
        if step.skipped[0]:
            return
        before = self.once(by_name(step.before, Kind.WEIGHT))
        self._weights = {name: each.full() for name, each in before.items()}
        gradients = {n: g.full() for n, g in self.once(step.gradients).items() if n not in unused}
        scale = self.clipping(self._take_norm(step, list(gradients.values()))) if self.clip else 1.0
        self.replay = self.replay.of(step.step_recordings, _CLOSE, step.step or 0)
        runs = (None, self.replay.matching_draws()), (torch.float64, self.replay.draws_only())
        if not self._followers:
            self._followers = [self.follower(self._weights, *run) for run in runs]
        self._settings = settings_by_name(self._followers[0].optimizer, self._followers[0].weights)
        for follower, (_, playback) in zip(self._followers, runs, strict=True):
            follower.playback = playback
            follower.step(self._weights, gradients, scale)

    def _take_norm(self, step: Observation, gradients: list[Tensor]) -> float:
        """Make the norm's baseline, and return the norm to clip by."""
        norm = total_norm(gradients, torch.float64)
        if theirs := step.clipping.get(NORM):
            dtype = coarsest(theirs.dtype, *(each.dtype for each in gradients))
            least = least_for_norm(torch.finfo(dtype).eps) if dtype else 0.0
            self._norm = Baseline(norm, dtype, len(step.grid) * step.microbatches, least=least)
            self._norm.observe(total_norm(gradients, None))
            if not theirs.misfit() and self._norm.accepts(theirs.full()):
                norm = theirs.full()  # its rounding is the run's own, not the optimizer's error
        return float(norm)


def total_norm(gradients: list[Tensor], dtype: torch.dtype | None) -> Tensor:
    """Take the norm of the norms, as clip_grad_norm_ does, each in `dtype` or its own."""
    norms = [torch.linalg.vector_norm(cast(gradient, dtype)) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())
