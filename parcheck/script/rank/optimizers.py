"""Records the end of a step: gradients, clipping and learning rates."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from parcheck.script import CannotTell
from parcheck.script.rank import switches
from parcheck.script.rank.patching import named_arguments, when_imported, wrap
from parcheck.script.rank.steps import Steps
from parcheck.script.rank.weights import EngineWeights
from parcheck.script.recording import (
    SCHEDULES_BY_BATCH,
    Plan,
    StoredPiece,
)

_OVERFLOW = (
    f"the gradients overflow even at a loss scale of {switches.LOSS_SCALE:g}, so a step was "
    "skipped. Run the script in bfloat16 or float32."
)


class Optimizers:
    """`progress` hears how many steps have been taken."""

    def __init__(self, steps: Steps, plan: Plan | None, progress: Callable[[int], None]):
        self._steps, self._progress = steps, progress
        self._is_for_noise = bool(plan and (plan.jitter_seed is not None or plan.gradients_only))
        self._schedulers: Counter[int] = Counter()
        self._stepping = 0  # how many optimizers are within `step`: one may wrap another
        self._closure_calls = 0  # in this optimizer step

    def install(self) -> None:
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            wrap(nn.utils, name, self._clip)
        nn.utils.clip_grad.clip_grad_norm_ = nn.utils.clip_grad_norm_
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(lambda *_: self._after_step())
        wrap(torch.optim.lr_scheduler.LRScheduler, "step", self._schedule)
        wrap(torch.amp.GradScaler, "update", self._update_scale)
        when_imported("accelerate.scheduler", self._accelerate)
        when_imported(
            "deepspeed.runtime.engine",
            lambda module: wrap(module.DeepSpeedEngine, "_take_model_step", self._engine_step),
        )

    def _gradients(self, weights: Iterable[Tensor], clipped: bool) -> dict[str, StoredPiece | None]:
        """Record these gradients. At one rank, the ranks' own then take their place."""
        assert self._steps.step is not None
        if self._steps.step.rescaling and math.isnan(self._steps.step.rescaling[1]):
            self._steps.step.rescaling = (self._steps.step.rescaling[0], self._steps.local_norm())
        pieces = {}
        for weight in weights:
            if (name := self._steps.models.name(weight)) is None:
                raise CannotTell(
                    f"an optimizer holds a tensor of shape {list(weight.shape)} that did not exist "
                    "at the forward pass. Make the model and the optimizer before the first one."
                )
            gradient = self._steps.weights.gradient(weight)
            keep = not (clipped and self._is_for_noise)
            pieces[name] = None if gradient is None else self._steps.piece(gradient, keep)
            if self._steps.follower:
                self._steps.follower.give_gradient(name, weight, clipped)
        return pieces

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._steps.step is None or self._steps.data.paused:
            return original(*args, **kwargs)
        given = named_arguments(original, args, kwargs)
        if given.get("max_norm") == math.inf:  # it only measures, perhaps before a reduction
            with self._steps.data.pause():
                return original(*args, **kwargs)
        weights = given["parameters"]
        given["parameters"] = weights = [weights] if isinstance(weights, Tensor) else list(weights)
        with self._steps.unwatched():
            known = [
                w
                for w in weights
                if (self._steps.models.name(w) or "") not in {"", *self._steps.unclipped}
            ]
            self._steps.unclipped |= self._gradients(known, clipped=False)
        with self._steps.data.pause():
            norm = original(**given)
        if norm is not None:
            with self._steps.unwatched():
                self._steps.step.norms.append(self._steps.piece(norm))
        return norm

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._stepping += 1
        if self._stepping > 1:
            return None
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if closure is None:
            return self._record_step(optimizer, self._stepped_by(optimizer))

        def closure_then_record() -> Any:
            self._closure_calls += 1
            if self._closure_calls > 1:
                self._steps.stop(
                    "the optimizer calls its closure several times a step. Use another."
                )
            loss = closure()
            self._record_step(optimizer, self._stepped_by(optimizer))
            return loss

        return args[:1], kwargs | {"closure": closure_then_record}

    def _stepped_by(self, optimizer: Optimizer) -> list[Tensor]:
        return [weight for group in optimizer.param_groups for weight in group["params"]]

    def _record_step(self, optimizer: Any, weights: list[Tensor]) -> None:
        step = self._steps.step
        if step is None or not step.microbatches:
            return  # also once the recording is done
        with self._steps.unwatched():
            was_clipped = [
                w for w in weights if self._steps.models.name(w) in self._steps.unclipped
            ]
            others = [w for w in weights if self._steps.models.name(w) not in self._steps.unclipped]
            clipped = self._gradients(was_clipped, clipped=True)
            step.gradients |= {name: self._steps.unclipped[name] for name in clipped}
            step.gradients |= self._gradients(others, clipped=False)
            step.clipped |= clipped
            step.scheduled = max(self._schedulers.values(), default=0)
            for number, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None:
                    names = [
                        self._steps.models.name(w) or f"group {number}" for w in group["params"]
                    ]
                    if isinstance(self._steps.weights, EngineWeights):
                        names = [f"group {number}"]
                    step.rates |= dict.fromkeys(names, float(group["lr"]))
                    if self._steps.follower:
                        self._steps.follower.give_rate(group, names)
        self._steps.has_stepped = self._steps.data.paused = True  # until the optimizer is done
        self._steps.counts[id(optimizer)] += 1
        self._progress(max(self._steps.counts.values()))

    def _after_step(self) -> None:
        self._stepping -= 1
        if not self._stepping:
            self._closure_calls, self._steps.data.paused = 0, self._steps.is_done
            if self._steps.follower:
                self._steps.follower.restore_rates()

    def _engine_step(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        """DeepSpeed clips, steps its own optimizer on flat buffers and steps its scheduler."""
        self._record_step(
            engine.optimizer, [w for w in engine.module.parameters() if w.requires_grad]
        )
        self._stepping += 1
        original(engine, *args, **kwargs)
        self._after_step()
        if not engine.was_step_applied():
            self._steps.stop(_OVERFLOW)

    def _schedule(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if self._steps.follower:
            self._steps.follower.restore_rates()
        self._schedulers[id(scheduler)] += 1
        original(scheduler, *args, **kwargs)

    def _accelerate(self, module: Any) -> None:
        def step(original: Any, *args: Any, **kwargs: Any) -> None:
            self._steps.recording.seen.add(SCHEDULES_BY_BATCH)
            original(*args, **kwargs)

        wrap(module.AcceleratedScheduler, "step", step)

    def _update_scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        original(scaler, *args, **kwargs)
        if scaler.get_scale() < before:
            self._steps.stop(_OVERFLOW)
