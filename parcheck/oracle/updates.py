"""The oracle's optimizer, fed a run's own weights and gradients at every step.

A free-running oracle drifts away from correct code, so its error would grow with every step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.oracle.precision import cast


def total_norm(gradients: list[Tensor], dtype: torch.dtype | None) -> Tensor:
    """As clip_grad_norm_ takes it: the norm of the norms, each in `dtype` or its own."""
    norms = [torch.linalg.vector_norm(cast(gradient, dtype)) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


class Follower:
    """It keeps only its own optimizer state from step to step. `dtype` None keeps the weights'."""

    def __init__(
        self,
        make: Callable[..., Any],
        oracle: Mapping[str, Tensor],
        weights: Mapping[str, Tensor],
        dtype: torch.dtype | None,
    ):
        self._dtype = dtype
        self._weights = {
            name: nn.Parameter(cast(weights.get(name, own), dtype), own.requires_grad)
            for name, own in oracle.items()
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
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {name: weight.detach() for name, weight in self._weights.items()}


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring floats of `dtype` at each value."""
    info = torch.finfo(dtype)
    return values.abs().clamp(min=info.smallest_normal).log2().floor().exp2() * info.eps
