"""The parallel side of check_training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parcheck.checks.parameters import settled_parameters


class StepInfo(NamedTuple):
    """What an optimizer step reports: the gradient norm before clipping, and whether it skipped."""

    norm: float | Tensor | None = None
    skipped: bool = False


class Trainer(ABC):
    """An engine that owns the training loop. Any object with these four methods will do."""

    @abstractmethod
    def backward(self, microbatches: Sequence[Any]) -> Tensor | float | None:
        """Run forward and backward on each; return the mean loss, or None if this rank has none."""

    @abstractmethod
    def grads(self) -> Mapping[str, Tensor | None]:
        """This rank's piece of each gradient, synchronised but neither scaled nor clipped."""

    @abstractmethod
    def step(self) -> StepInfo:
        """Clip, update the weights and clear the gradients."""

    @abstractmethod
    def params(self) -> Mapping[str, Tensor]:
        """This rank's piece of each parameter: the master weights, if there are any."""


@dataclass
class ModuleTrainer(Trainer):
    """The usual loop around a module."""

    module: nn.Module
    loss: Callable[[Any, Any], Tensor]
    make_optimizer: Callable[..., Any]
    clip: float | None
    clip_with: Callable[..., Any] | None
    after_backward: Callable[[Any], Any] | None

    def __post_init__(self) -> None:
        self._optimizer: Any = None

    def backward(self, microbatches: Sequence[Any]) -> Tensor:
        if self._optimizer is None:  # not before: it may copy the weights, which load=True changes
            self.module.zero_grad()
            self._optimizer = self.make_optimizer(list(self.module.parameters()))
        losses = []
        for microbatch in microbatches:
            with torch.enable_grad():
                loss = self.loss(self.module, microbatch)
                (loss / len(microbatches)).backward()
            losses.append(loss.detach())
        if self.after_backward is not None:
            self.after_backward(self.module)
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)

    def grads(self) -> dict[str, Tensor | None]:
        return {name: weight.grad for name, weight in self.params().items()}

    def step(self) -> StepInfo:
        norm = None
        if self.clip is not None:
            clip = self.clip_with or nn.utils.clip_grad_norm_
            norm = clip(list(self.module.parameters()), self.clip)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.module.zero_grad()
        return StepInfo(norm)

    def params(self) -> dict[str, Tensor]:
        return settled_parameters(self.module)
