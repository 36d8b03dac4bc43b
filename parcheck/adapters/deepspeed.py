"""A DeepSpeed engine, at any ZeRO stage, as a Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks.trainer import StepInfo, Trainer
from parcheck.engines.libraries.deepspeed import DeepSpeedEngine, ZeroWeight, loss_scale
from parcheck.errors import UsageError


class DeepSpeedTrainer(Trainer):
    """Shows whole gradients and whole master weights, so the parameters need no layouts.

    `engine` is the first result of `deepspeed.initialize`; `loss(engine, batch)` returns a scalar.
    """

    def __init__(self, engine: DeepSpeedEngine, loss: Callable[[Any, Any], Tensor]):
        if not hasattr(engine, "gradient_accumulation_steps"):
            raise UsageError(
                f"DeepSpeedTrainer needs an engine, not a {type(engine).__name__}: "
                "pass deepspeed.initialize(...)[0]"
            )
        self.engine = engine
        self.loss = loss
        self._clip: float | None = engine.gradient_clipping() or None

    def expect_clip(self, clip: float | None) -> None:
        """Learn the `clip=` of check_training."""
        self._clip = clip

    def backward(self, microbatches: Sequence[Any]) -> Tensor:
        expected = self.engine.gradient_accumulation_steps()
        if len(microbatches) != expected:
            raise UsageError(
                f"the engine has gradient_accumulation_steps={expected}, but a step has "
                f"{len(microbatches)} micro-batches: pass accumulate={expected} to check_training"
            )
        losses: list[Tensor] = []
        for batch in microbatches:
            if losses:
                self.engine.step()  # only counts the micro-batch, until the last one
            loss = self.loss(self.engine, batch)
            losses.append(loss.detach().clone())
            self.engine.backward(loss)
        return torch.stack(losses).mean()

    def grads(self) -> dict[str, Tensor | None]:
        scale, grads = loss_scale(self.engine), dict[str, Tensor | None]()
        for name, weight in self._weights().items():
            scaled = weight.gradient()
            grads[name] = None if scaled is None else scaled.values.float() / scale
        self._refuse_other_clip(grads.values())
        return grads

    def _refuse_other_clip(self, grads: Iterable[Tensor | None]) -> None:
        """Refuse a step that the engine clips otherwise than the oracle was told to."""
        own = self.engine.gradient_clipping()
        if not own or own == self._clip:
            return
        norm = nn.utils.get_total_norm([each for each in grads if each is not None])
        if min(own, self._clip or own) < norm < torch.inf:
            raise UsageError(
                f"the engine has gradient_clipping={own} (1.0 is DeepSpeed's default), and this "
                f"step's gradient norm is {norm:.3g}: pass clip={own} to check_training"
            )

    def step(self) -> StepInfo:
        self.engine.step()
        norm = self.engine.get_global_grad_norm() if self.engine.gradient_clipping() else None
        return StepInfo(norm, skipped=not self.engine.was_step_applied())

    def params(self) -> dict[str, Tensor]:
        return {name: weight.read().values for name, weight in self._weights().items()}

    def compute_params(self) -> dict[str, Tensor]:
        return {name: weight.computing() for name, weight in self._weights().items()}

    def named_buffers(self) -> Iterable[tuple[str, Tensor]]:
        return self.engine.module.named_buffers()

    def _weights(self) -> dict[str, ZeroWeight]:
        return {name: ZeroWeight(each) for name, each in self.engine.module.named_parameters()}
