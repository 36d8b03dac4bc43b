"""The oracle's optimizer, fed a run's own weights and gradients at every step.

A free-running oracle drifts away from correct code, so its error would grow with every step.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest
from parcheck.layouts.pieces import widened
from parcheck.observation import NORM, Observation, by_name
from parcheck.oracle.precision import cast
from parcheck.oracle.runs import Oracle, Weights

OptimizerFactory = Callable[[Any], Any]

# Fused optimizers hold their betas in float32, which moves 1 - 0.999 by about this much.
_HYPERPARAMETER_ROUNDING = 1e-5
_CLIP_EPSILON = 1e-6  # clip_grad_norm_'s


@dataclass
class Updates:
    """The baselines of each step's gradient norm and updates, step after step."""

    oracle: Oracle
    make_optimizer: OptimizerFactory
    clip: float | None

    def __post_init__(self) -> None:
        self._followers: list[Follower] = []

    def follower(self, weights: Weights, dtype: torch.dtype | None) -> Follower:
        return Follower(self.make_optimizer, self.oracle, weights, dtype)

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
        before = by_name(step.before, "weight")
        if step.skipped[0]:
            for name, weight in before.items():
                nothing = torch.zeros(weight.placements[0].full_shape, dtype=torch.float64)
                yield Subject("update", name), Baseline(nothing, None)
            return
        weights = {name: each.full() for name, each in self.once(before).items()}
        gradients = {n: g.full() for n, g in self.once(step.gradients).items() if n not in unused}
        norm = total_norm(list(gradients.values()), torch.float64) if self.clip else torch.zeros(())
        if self.clip is not None and step.norm is not None:
            dtype = coarsest(step.norm.dtype, *(each.dtype for each in gradients.values()))
            terms = len(step.grid) * step.microbatches
            baseline = Baseline(norm, dtype, terms, least=_least_for_norm(dtype))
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
                coarsest(stored, step.results[Subject("gradient", name)].dtype),
                least=_HYPERPARAMETER_ROUNDING,
            )
            if stored.is_floating_point and first in gradients:
                baseline.slack = spacing(torch.maximum(old.abs(), exact[first].abs()), stored)
            baseline.observe(widened(rounded[first]) - old)
            yield Subject("update", name), baseline


def _least_for_norm(dtype: torch.dtype | None) -> float:
    """One number, summed in an order of the run's own: one sample cannot tell its noise."""
    return 0.0 if dtype is None else torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 0.5)


def total_norm(gradients: list[Tensor], dtype: torch.dtype | None) -> Tensor:
    """As clip_grad_norm_ takes it: the norm of the norms, each in `dtype` or its own."""
    norms = [torch.linalg.vector_norm(cast(gradient, dtype)) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


class Follower:
    """It keeps only its own optimizer state from step to step. `dtype` None keeps the weights'."""

    def __init__(
        self,
        make: OptimizerFactory,
        oracle: Oracle,
        weights: Weights,
        dtype: torch.dtype | None,
    ):
        self._dtype, self._guard = dtype, oracle.guard
        copies = {name for tie in oracle.ties for name in tie[1:]}
        self._weights = {
            name: nn.Parameter(cast(weights.get(name, own), dtype), own.requires_grad)
            for name, own in oracle.parameters.items()
            if name not in copies
        }
        self._optimizer = make(list(self._weights.values()))

    def step(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], scale: float
    ) -> dict[str, Tensor]:
        """The weights after a step on the gradients times `scale`. They last until the next."""
        for name, weight in self._weights.items():
            weight.detach().copy_(weights.get(name, weight.detach()))
            gradient = gradients.get(name)
            if gradient is not None:
                gradient = (cast(gradient, self._dtype) * scale).to(weight.dtype)
            weight.grad = gradient
        with self._guard():
            self._optimizer.step()
        self._optimizer.zero_grad()
        return {name: weight.detach() for name, weight in self._weights.items()}


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring floats of `dtype` at each value."""
    info = torch.finfo(dtype)
    return values.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
