"""A DeepSpeed engine, at any ZeRO stage, as a Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.trainer import StepInfo, Trainer
from parcheck.errors import UsageError


class DeepSpeedTrainer(Trainer):
    """Shows whole gradients and whole master weights, so the parameters need no layouts.

    `engine` is the first result of `deepspeed.initialize`; `loss(engine, batch)` returns a scalar.
    """

    def __init__(self, engine: Any, loss: Callable[[Any, Any], Tensor]):
        if not hasattr(engine, "gradient_accumulation_steps"):
            raise UsageError(
                f"DeepSpeedTrainer needs an engine, not a {type(engine).__name__}: "
                "pass deepspeed.initialize(...)[0]"
            )
        self.engine = engine
        self.loss = loss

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
        from deepspeed.utils import safe_get_full_grad

        optimizer = self.engine.optimizer
        scale = getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", 1.0)
        grads: dict[str, Tensor | None] = {}
        for name, parameter in self.engine.module.named_parameters():
            scaled = safe_get_full_grad(parameter) if parameter.requires_grad else None
            grads[name] = None if scaled is None else scaled.float() / scale
        return grads

    def step(self) -> StepInfo:
        self.engine.step()
        norm = self.engine.get_global_grad_norm() if self.engine.gradient_clipping() else None
        return StepInfo(norm, skipped=not self.engine.was_step_applied())

    def params(self) -> dict[str, Tensor]:
        return {name: whole_weight(p) for name, p in self.engine.module.named_parameters()}

    def compute_params(self) -> dict[str, Tensor]:
        return {name: _gathered(p) for name, p in self.engine.module.named_parameters()}

    def named_buffers(self) -> Iterable[tuple[str, Tensor]]:
        return self.engine.module.named_buffers()


def whole_weight(parameter: Tensor) -> Tensor:
    from deepspeed.utils import safe_get_full_fp32_param

    master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
    return _gathered(parameter) if master is None else master


def _gathered(parameter: Tensor) -> Tensor:
    from deepspeed import zero

    with zero.GatheredParameters([parameter]):  # stage 3 shards them, the frozen ones too
        return parameter.detach().clone()
