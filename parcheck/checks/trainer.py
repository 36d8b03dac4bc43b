"""The parallel side of check_training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parcheck.engines import settled_parameters
from parcheck.errors import UsageError
from parcheck.oracle.optimizers import SchedulerFactory, build_scheduler


class StepInfo(NamedTuple):
    """What an optimizer step reports: the gradient norm before clipping, and whether it skipped."""

    norm: float | Tensor | None = None
    skipped: bool = False


class Trainer(ABC):
    """An engine that owns the training loop. Any object with the first four methods will do."""

    @abstractmethod
    def backward(self, microbatches: Sequence[Any]) -> Tensor | float | None:
        """Run forward and backward on each; return the mean loss, or None if this rank has none."""

    @abstractmethod
    def grads(self) -> Mapping[str, Tensor | None]:
        """This rank's shard of each gradient, synchronised but neither scaled nor clipped."""

    @abstractmethod
    def step(self) -> StepInfo:
        """Clip, update the weights and clear the gradients."""

    @abstractmethod
    def params(self) -> Mapping[str, Tensor]:
        """This rank's shard of each parameter: the master weights, if there are any."""

    def compute_params(self) -> Mapping[str, Tensor]:
        """Optional, with master weights: the weights that the forward pass has computed with."""
        return {}

    def named_buffers(self) -> Iterable[tuple[str, Tensor]]:
        """Optional: this rank's buffers, as a module lists them."""
        return ()

    def optimizer_state(self) -> Mapping[str, Mapping[str, Any]]:
        """Optional, for a run that has stepped before: each parameter's state, cut as it is.

        By default that of an optimizer among its attributes, if that holds the `params()`.
        """
        held = getattr(self, "__dict__", {}).values()
        first = next((each for each in held if isinstance(each, torch.optim.Optimizer)), None)
        optimizer = getattr(self, "optimizer", first)
        # ZeroRedundancyOptimizer keeps its share in the optimizer that it wraps.
        state = getattr(getattr(optimizer, "optim", optimizer), "state", None)
        if not isinstance(state, Mapping) or not state:
            return {}
        found = {name: state.get(weight) for name, weight in self.params().items()}
        return {name: each for name, each in found.items() if isinstance(each, Mapping)}


@dataclass
class ModuleTrainer(Trainer):
    """The usual loop around a module."""

    module: nn.Module
    loss: Callable[[Any, Any], Tensor]
    clip: float | None
    clip_with: Callable[..., Any] | None
    after_backward: Callable[[Any], Any] | None
    # These two are built only once the weights are loaded, as an optimizer may copy them.
    optimizer: Any = None
    scheduler: Any = None

    def backward(self, microbatches: Sequence[Any]) -> Tensor:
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
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.module.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()
        return StepInfo(norm)

    def params(self) -> dict[str, Tensor]:
        return settled_parameters(self.module)

    def resume(
        self, resume: Callable[..., Any], make_scheduler: SchedulerFactory | None, carry: bool
    ) -> bool:
        """Whether this rank goes on. With `carry` a new scheduler gets the old one's position."""
        restored = resume(self.module, self.optimizer)
        if restored is None:
            return False
        if not (
            isinstance(restored, tuple | list)
            and len(restored) == 2
            and isinstance(restored[0], nn.Module)
        ):
            raise UsageError(f"resume= must return (model, optimizer), not {restored!r:.200}")
        old, (self.module, self.optimizer) = self.optimizer, restored
        self.module.zero_grad()
        if make_scheduler is not None and not (carry and self.optimizer is old):
            # A new scheduler sets the first step's rates, which is why it is usually built before
            # the optimizer's state is loaded.
            loaded = [dict(group) for group in self.optimizer.param_groups]
            position, self.scheduler = (
                self.scheduler,
                build_scheduler(make_scheduler, self.optimizer),
            )
            if carry:
                self.scheduler.load_state_dict(position.state_dict())
            for group, settings in zip(self.optimizer.param_groups, loaded, strict=True):
                group.update(settings if "initial_lr" in settings else {})
        return True
