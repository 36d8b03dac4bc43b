"""Dropout for ranks that are seeded alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from parcheck.kernels.collectives import Group, place


class ParallelDropout(nn.Module):
    """The group's ranks draw one mask for a replicated input, and each its own if `sharded`.

    Each call takes one number from torch's CPU generator, whatever the input's size. So the ranks'
    generators stay in step, and activation checkpointing draws the same mask again.
    """

    def __init__(self, p: float = 0.5, *, sharded: bool = False, group: Group = None):
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"the dropout probability must be at least 0 and below 1; got {p}")
        self.p = p
        self.stream = place(group)[0] if sharded else 0

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        seed = int(torch.randint(2**62, (), device="cpu")) + self.stream
        return _Drop.apply(x, self.p, seed)


class _Drop(torch.autograd.Function):
    """Backward draws the mask again from its seed, so no mask is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int) -> Tensor:
        ctx.p, ctx.seed = p, seed
        return _masked(x, p, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _masked(grad, ctx.p, ctx.seed), None, None


def _masked(x: Tensor, p: float, seed: int) -> Tensor:
    generator = torch.Generator(x.device).manual_seed(seed)
    kept = x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x * kept / (1 - p)
