"""Records the end of a step: gradients, clipping, learning rates and the optimizer's settings."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from parcheck.engines import weight_of
from parcheck.engines.base import LARGEST_LOSS_SCALE
from parcheck.engines.optimizers import settings_by_name
from parcheck.errors import CannotTell, Reason
from parcheck.hooks import dynamo, patches
from parcheck.layouts import dtensor
from parcheck.script.rank import courses
from parcheck.script.rank.models import numbers
from parcheck.script.rank.steps import Phase, Steps
from parcheck.script.recording import Plan, StoredShard

T = TypeVar("T")


class Optimizers:
    def __init__(self, steps: Steps, plan: Plan | None):
        self._steps, self._models = steps, steps.models
        self._is_for_noise = bool(plan and (plan.jitter_seed is not None or plan.gradients_only))
        self._schedulers: Counter[Any] = Counter()  # how often each has been stepped
        self._functions = courses.RateFunctions()
        self._stepping = 0  # how many optimizers are within `step`: one may wrap another
        self._closure_calls = 0  # in this optimizer step

    @property
    def is_stepping(self) -> bool:
        return bool(self._stepping) and self._steps.phase is Phase.STEPPED

    def install(self) -> None:
        patches.wrap(nn.utils, "clip_grad_norm_", self._torchs_clip, nn.utils.clip_grad)
        for name in ("clip_grad_value_", "clip_grads_with_norm_"):
            patches.wrap(nn.utils, name, self._torchs_clip)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(lambda *_: self._after_step())
        patches.wrap(torch.optim.lr_scheduler.LRScheduler, "step", self._schedule)
        patches.wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", self._follow_metric)
        patches.wrap(torch.amp.GradScaler, "update", self._update_scale)

    def clip(self, tensors: Sequence[Tensor], clip: Callable[[], T]) -> T:
        """Record the gradients before a clip, and the norm that it returns."""
        steps = self._steps
        if not steps.is_in_step or steps.data.paused or steps.raw:
            return clip()
        with steps.unwatched():
            names = [name for tensor in tensors for name in self._models.names(tensor)]
            steps.unclipped |= self._gradients(n for n in names if n not in steps.unclipped)
        with steps.data.pause():
            norm = clip()
        if isinstance(norm, Tensor):
            with steps.unwatched(), torch.no_grad():
                steps.step.norms.append(steps.stored(weight_of(norm).read()))
        return norm

    def step(self, optimizer: Optimizer, tensors: Sequence[Tensor], step: Callable[[], T]) -> T:
        """Record a step that an engine takes in its own way."""
        self._record_step(optimizer, tensors)
        self._stepping += 1
        result = step()
        self._after_step()
        return result

    def _torchs_clip(self, original: patches.Original, *args: Any, **kwargs: Any) -> object:
        given = patches.named_arguments(original, args, kwargs)
        if given.get("max_norm") == math.inf:  # it only measures, perhaps before a reduction
            with self._steps.data.pause():
                return original(**given)
        tensors = given["parameters"]
        given["parameters"] = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        return self.clip(given["parameters"], partial(original, **given))

    def _gradients(
        self, names: Iterable[str], clipped: bool = False
    ) -> dict[str, StoredShard | None]:
        """Record these gradients. At one rank, the ranks' own then take their place."""
        steps = self._steps
        keep = not (clipped and self._is_for_noise)
        if steps.step.norm_at_step is None and steps.step.norm_after_backward:
            steps.step.norm_at_step = self._models.gradient_norm()
        shards = {}
        for name in names:
            with torch.no_grad():
                gradient = self._models.weights[name].gradient()
                shards[name] = None if gradient is None else steps.stored(gradient, keep)
                if steps.follower:
                    steps.follower.give_gradient(name, clipped)
        return shards

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._stepping += 1
        if self._stepping > 1:
            return None
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if closure is None:
            return self._record_step(optimizer, tensors)

        def closure_then_record() -> object:
            self._closure_calls += 1
            if self._closure_calls > 1:
                words = "the optimizer calls its closure several times a step. Use another."
                self._steps.stop(CannotTell(Reason.CLOSURE, words))
            loss = closure()
            self._record_step(optimizer, tensors)
            return loss

        return args[:1], kwargs | {"closure": closure_then_record}

    @dynamo.uncompiled  # a script may compile its optimizer's step, and so these hooks
    def _record_step(self, optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
        steps, step = self._steps, self._steps.step
        if not (steps.is_in_step and step.microbatches):
            return
        with steps.unwatched():
            names = [] if steps.raw else self._names(tensors)
            if steps.raw:
                held = [dtensor.local(each.grad) for each in tensors if each.grad is not None]
                norms = numbers([each.norm(dtype=torch.float64) for each in held])
                step.held_squares += math.hypot(*norms) ** 2
                step.held_count += sum(each.numel() for each in held)
            clipped = self._gradients((n for n in names if n in steps.unclipped), clipped=True)
            step.gradients |= {name: steps.unclipped[name] for name in clipped}
            step.gradients |= self._gradients(n for n in names if n not in clipped)
            step.clipped |= clipped
            step.scheduled = max(self._schedulers.values(), default=0)
            stepped = {name: self._models.weights[name].tensor for name in names}
            step.settings |= settings_by_name(optimizer, stepped)
            self._record_rates(optimizer)
            if not (self._schedulers or self._is_for_noise):
                self._functions.stepped(optimizer, next(iter(step.rates.values()), 0))
        steps.stepped(id(optimizer))
        steps.data.paused = True  # until the optimizer is done

    def _names(self, tensors: Sequence[Tensor]) -> list[str]:
        for tensor in tensors:
            if not self._models.names(tensor):
                raise CannotTell(
                    Reason.UNKNOWN_TENSOR,
                    f"an optimizer holds a tensor of shape {list(tensor.shape)} that did not exist "
                    "at the forward pass. Make the model and the optimizer before the first one.",
                )
        return [name for tensor in tensors for name in self._models.names(tensor)]

    def _record_rates(self, optimizer: Optimizer) -> None:
        for number, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None:
                names = [name for tensor in group["params"] for name in self._models.names(tensor)]
                names = names if names and not self._steps.raw else [f"group {number}"]
                self._steps.step.rates |= dict.fromkeys(names, float(group["lr"]))
                if self._steps.follower:
                    self._steps.follower.give_rate(group, names)

    @dynamo.uncompiled
    def _after_step(self) -> None:
        self._stepping -= 1
        if not self._stepping:
            self._closure_calls, self._steps.data.paused = 0, self._steps.phase is Phase.DONE
            if self._steps.follower:
                self._steps.follower.restore_rates()

    def _schedule(
        self, original: patches.Original, scheduler: object, *args: Any, **kw: Any
    ) -> None:
        if self._steps.follower:
            self._steps.follower.restore_rates()
        self._schedulers[scheduler] += 1
        original(scheduler, *args, **kw)

    def _follow_metric(self, original: patches.Original, *args: Any, **kwargs: Any) -> None:
        metric = patches.named_arguments(original, args, kwargs)["metrics"]
        self._steps.recording.metrics.append(float(metric))
        original(*args, **kwargs)

    def foresee_rates(self) -> None:
        """Record the further course of the schedule, if there is just one."""
        counts, recording = self._schedulers.copy(), self._steps.recording
        recording.course = self._functions.course()
        for scheduler in counts if len(counts) == 1 else ():
            recording.course = courses.of_scheduler(scheduler)
        self._schedulers = counts

    def _update_scale(self, original: patches.Original, scaler: Any, *args: Any, **kw: Any) -> None:
        before = scaler.get_scale()
        original(scaler, *args, **kw)
        if scaler.get_scale() < before:
            self._steps.stop(CannotTell.overflow(LARGEST_LOSS_SCALE))
