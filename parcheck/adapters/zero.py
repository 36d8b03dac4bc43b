"""`parcheck.kernels.ZeroOptimizer` as a Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks.trainer import StepInfo, Trainer
from parcheck.kernels.zero import ZeroOptimizer


class ZeroTrainer(Trainer):
    """Shows the optimizer's own shards, so the parameters' layout is `Flat()` over its group.

    `loss(model, batch)` returns a scalar. `clip` and `replicated` go to `clip_grad_norm_`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: ZeroOptimizer,
        loss: Callable[[Any, Any], Tensor],
        *,
        clip: float | None = None,
        replicated: Iterable[Tensor] = (),
    ):
        self.model = model
        self.optimizer = optimizer
        self.loss = loss
        self.clip = clip
        self.replicated = list(replicated)

    def backward(self, microbatches: Sequence[Any]) -> Tensor:
        losses = []
        for count, batch in enumerate(microbatches, 1):
            loss = self.loss(self.model, batch)
            self.optimizer.backward(loss / len(microbatches), sync=count == len(microbatches))
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def grads(self) -> dict[str, Tensor | None]:
        return {name: shard.grad for name, shard in self.params().items()}

    def step(self) -> StepInfo:
        norm = None
        if self.clip is not None:
            norm = self.optimizer.clip_grad_norm_(self.clip, self.replicated)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return StepInfo(norm, self.optimizer.skipped)

    def params(self) -> dict[str, Tensor]:
        shards = self.optimizer.shards
        return {name: shards[p] for name, p in self.model.named_parameters() if p in shards}

    def compute_params(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def named_buffers(self) -> Iterable[tuple[str, Tensor]]:
        return self.model.named_buffers()
