"""A `torch.distributed.pipelining` schedule as a Trainer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.trainer import StepInfo, Trainer
from parcheck.errors import UsageError


class PipelineTrainer(Trainer):
    """Each rank shows its own stages' parameters. Only the last stage has the loss.

    `stages` is what the schedule was built from: this rank's stage, or a list of them. A batch is
    `(*inputs, target)`, which the schedule cuts into its own micro-batches. `clip(parameters)`, if
    given, clips this rank's gradients and returns the norm of all the stages' together.
    """

    def __init__(
        self,
        schedule: Any,
        stages: Any,
        optimizer: Callable[[list[Tensor]], torch.optim.Optimizer],
        *,
        clip: Callable[[list[Tensor]], Tensor] | None = None,
    ):
        self.schedule = schedule
        self.stages = list(stages) if isinstance(stages, Sequence) else [stages]
        self.clip = clip
        self._parameters: dict[str, Tensor] = {}
        for stage in self.stages:
            for name, parameter in stage.submod.named_parameters():
                if self._parameters.setdefault(name, parameter) is not parameter:
                    raise UsageError(
                        f"two stages of this rank each have a parameter called {name!r}: "
                        "keep the whole model's names in its stages"
                    )
        self.optimizer = optimizer(list(self._parameters.values()))

    def backward(self, microbatches: Sequence[Any]) -> Tensor | None:
        if len(microbatches) != 1:
            raise UsageError("the schedule makes its own micro-batches: leave out accumulate=")
        batch = microbatches[0]
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise UsageError(
                f"a pipeline's batch is (*inputs, target), not a {type(batch).__name__}"
            )
        *inputs, target = batch
        first = any(stage.is_first for stage in self.stages)
        last = any(stage.is_last for stage in self.stages)
        losses: list[Tensor] = []
        self.schedule.step(
            *(inputs if first else ()), target=target if last else None, losses=losses
        )
        return torch.stack(losses).detach().mean() if last else None

    def grads(self) -> dict[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self._parameters.items()}

    def step(self) -> StepInfo:
        norm = self.clip(list(self._parameters.values())) if self.clip else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        return StepInfo(norm)

    def params(self) -> dict[str, Tensor]:
        return dict(self._parameters)
