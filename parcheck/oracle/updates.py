"""The oracle's optimizer, fed a run's own weights and gradients at every step.

A free-running oracle drifts away from correct code, so its error would grow with every step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from parcheck.core.observation import NORM, Observation, by_name
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest
from parcheck.layouts.pieces import widened
from parcheck.oracle.optimizers import Arrival, Follower, OptimizerFactory, SchedulerFactory
from parcheck.oracle.precision import cast
from parcheck.oracle.runs import Oracle, Weights
from parcheck.results import Kind

# Fused optimizers hold their betas in float32, which moves 1 - 0.999 by about this much.
HYPERPARAMETER_ROUNDING = 1e-5
_CLIP_EPSILON = 1e-6  # clip_grad_norm_'s


@dataclass
class Updates:
    """The baselines of each step's gradient norm and updates, step after step."""

    oracle: Oracle
    make_optimizer: OptimizerFactory
    clip: float | None
    make_scheduler: SchedulerFactory | None = None
    arrival: Arrival = field(default_factory=Arrival)

    def __post_init__(self) -> None:
        self._followers: list[Follower] = []
        self.unused: dict[int | None, Collection[str]] = {}  # by step: these got no gradient

    def follower(self, weights: Weights, dtype: torch.dtype | None) -> Follower:
        """A new one, at the state with which the ranks' optimizer arrived."""
        follower = Follower(self.make_optimizer, self.oracle, weights, dtype, self.make_scheduler)
        if self.arrival.state or self.arrival.schedule_position:
            follower.adopt(self.arrival, self._stepped(weights, dtype, self.arrival.state))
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
        """One to look at, which has taken a step with zero gradients for these parameters."""
        follower = Follower(self.make_optimizer, self.oracle, weights, dtype)
        own = self.oracle.parameters | dict(weights)
        follower.step(weights, {name: torch.zeros_like(own[name]) for name in names}, 1.0)
        return follower

    def clipping(self, norm: float) -> float:
        """The factor by which gradients of this norm are scaled."""
        return 1.0 if self.clip is None else min(1.0, self.clip / (norm + _CLIP_EPSILON))

    def once(self, tensors: Mapping[str, Sharded]) -> dict[str, Sharded]:
        """On the oracle's device, under the name by which it first lists each parameter."""
        own, first = self.oracle.parameters, {n: tie[0] for tie in self.oracle.ties for n in tie}
        return {first.get(n, n): each.to(own[n].device) for n, each in tensors.items()}

    def baselines(
        self, step: Observation, unused: Collection[str]
    ) -> Iterator[tuple[Subject, Baseline]]:
        before, self.unused[step.step] = by_name(step.before, Kind.WEIGHT), unused
        if step.skipped[0]:
            for name, weight in before.items():
                nothing = torch.zeros(weight.placements[0].full_shape, dtype=torch.float64)
                yield Subject(Kind.UPDATE, name), Baseline(nothing, None)
            return
        weights = {name: each.full() for name, each in self.once(before).items()}
        gradients = {n: g.full() for n, g in self.once(step.gradients).items() if n not in unused}
        norm = total_norm(list(gradients.values()), torch.float64) if self.clip else torch.zeros(())
        if self.clip is not None and step.norm is not None:
            dtype = coarsest(step.norm.dtype, *(each.dtype for each in gradients.values()))
            terms = len(step.grid) * step.microbatches
            baseline = Baseline(norm, dtype, terms, least=least_for_norm(dtype))
            baseline.observe(total_norm(list(gradients.values()), None))
            yield NORM, baseline
            if not step.norm.misfit() and baseline.accepts(step.norm.full()):
                norm = step.norm.full()  # its rounding is the run's own, not the optimizer's error
        self._followers = self._followers or [
            self.follower(weights, d) for d in (torch.float64, None)
        ]
        scale = self.clipping(float(norm))
        exact, rounded = (each.step(weights, gradients, scale) for each in self._followers)
        for name in before:
            first = self.oracle.aliases(name)[0]
            old, stored = widened(weights[first]), weights[first].dtype
            # The update is judged against its own size. Storing the sum costs up to one spacing.
            baseline = Baseline(
                exact[first] - old,
                coarsest(stored, step.results[Subject(Kind.GRADIENT, name)].dtype),
                least=HYPERPARAMETER_ROUNDING,
            )
            if stored.is_floating_point and first in gradients:
                baseline.slack = spacing(torch.maximum(old.abs(), exact[first].abs()), stored)
            baseline.observe(widened(rounded[first]) - old)
            yield Subject(Kind.UPDATE, name), baseline


def least_for_norm(dtype: torch.dtype | None) -> float:
    """One number, summed in an order of the run's own: one sample cannot tell its noise."""
    return 0.0 if dtype is None else torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 0.5)


def total_norm(gradients: list[Tensor], dtype: torch.dtype | None) -> Tensor:
    """As clip_grad_norm_ takes it: the norm of the norms, each in `dtype` or its own."""
    norms = [torch.linalg.vector_norm(cast(gradient, dtype)) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring floats of `dtype` at each value."""
    info = torch.finfo(dtype)
    return values.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
