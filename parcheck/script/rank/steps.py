"""Records a script's training steps from hooks, and at one rank makes it follow the plan."""

from __future__ import annotations

import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from parcheck import torch_private
from parcheck.layouts import Grid, Placement, Replicate, dtensor
from parcheck.script import CannotTell
from parcheck.script.rank import switches
from parcheck.script.rank.activations import Activations, numbers
from parcheck.script.rank.data import Data
from parcheck.script.rank.follower import Follower
from parcheck.script.rank.models import Models, is_a, is_wrapper
from parcheck.script.rank.patching import named_arguments, when_imported, wrap
from parcheck.script.rank.weights import EngineWeights, Weights
from parcheck.script.recording import NO_STEP, SCHEDULES_BY_BATCH, Piece, Recording, RunScript, Step
from parcheck.script.store import Store

# After this many backward passes with no optimizer step, there will be none.
_MOST_MICROBATCHES = 1024
# An optimizer that steps less often than this beside another is not waited for.
_MOST_STEPS_APART = 8
_OVERFLOW = (
    f"the gradients overflow even at a loss scale of {switches.LOSS_SCALE:g}, so a step was "
    "skipped. Run the script in bfloat16 or float32."
)


class Steps:
    """`stop` ends the run, with a reason if it cannot be judged. `progress` hears of each step.

    `done` is called as the step after the last begins. The script then runs on, unrecorded.
    """

    def __init__(
        self,
        job: RunScript,
        rank: int,
        world: int,
        recording: Recording,
        stop: Callable[[str], NoReturn],
        progress: Callable[[int], None],
        on_begin: Callable[[], None],
        done: Callable[[], None],
    ):
        self._job, self._rank, self._grid = job, rank, Grid.of(world=world)
        self._recording, self._stop = recording, stop
        self._progress, self._on_begin = progress, on_begin
        self._done, self.is_done = done, False
        self._store = Store(job.store, job.most_bytes)
        self._models = Models()
        self._weights = Weights()
        self._activations = Activations(self._models, recording)
        self.data = Data(self._store, recording)
        self._follower = job.plan and Follower(job.plan, self._store, self._models, self.data)
        self._gradients_only = bool(job.plan and job.plan.gradients_only)
        self._is_jittered = bool(job.plan and job.plan.jitter_seed is not None)
        self._step: Step | None = None
        self._has_stepped = False
        self._generation = 0
        self._unclipped: dict[str, Piece | None] = {}
        self._counts: Counter[int] = Counter()  # of steps, by optimizer
        self._schedulers: Counter[int] = Counter()
        self._stepping = 0  # how many optimizers are within `step`: one may wrap another
        self._closure_calls = 0  # in this optimizer step
        self._calls = 0  # how many modules are within a call

    def install(self) -> None:
        self._models.install()
        torch_private.wrap_module_calls(self._call)
        self.data.on_backward = self._backward
        self.data.__enter__()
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
        if self._follower and self._job.plan and self._job.plan.local_batch_norm:
            switches.batch_norm_by_rank(self._follower.shares)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Around parcheck's own work. An error in it ends the run, and is not the script's."""
        try:
            with self.data.pause():
                yield
        except CannotTell as refusal:
            self._stop(str(refusal))
        except Exception:
            self._stop(f"parcheck could not follow the script.\n\n{traceback.format_exc(-3)}")

    # Forward and backward

    def _call(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        data = self.data
        if data.paused:
            return original(module, *args, **kwargs)
        if not self._calls and torch.is_grad_enabled():
            self._forward(module)
            if self.is_done:
                return original(module, *args, **kwargs)
        counts = not is_wrapper(module)
        outermost = counts and not data.depth
        if outermost:
            with self.unwatched():
                args, kwargs = data.enter_model(args, kwargs, is_a(module, "_Loss"))
        self._calls, data.depth = self._calls + 1, data.depth + counts
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._calls, data.depth = self._calls - 1, data.depth - counts
        if counts:
            with self.unwatched():
                if self._step and not self._has_stepped:
                    self._activations.note(module, result)
                if outermost:
                    data.leave_model((args, kwargs), result)
        return result

    def _forward(self, module: nn.Module) -> None:
        """The first forward pass with gradients after an optimizer step begins the next step."""
        if next(module.parameters(), None) is None:
            return
        is_early = self._step is not None and not self._step.microbatches
        if self._step is None or self._has_stepped:
            self.end_step()
            counts = self._counts.values() or [0]
            if min(counts) >= self._job.steps or max(counts) >= _MOST_STEPS_APART * self._job.steps:
                self.is_done = self.data.paused = True
                return self._done()
            self._begin_step()
        elif is_early and self._generation != self._models.generation and not self._counts:
            self._recording.states.clear()  # that pass was part of setting up
            self._begin_step()

    def _begin_step(self) -> None:
        self._step, self._has_stepped, self._generation = Step(), False, self._models.generation
        self._activations.clear()
        self._on_begin()
        with self.unwatched():
            if not self._recording.states:
                engine = next(
                    (m for m in self._models.modules() if is_a(m, "DeepSpeedEngine")), None
                )
                self._weights = EngineWeights(engine) if engine else Weights()
                self._record_state(keep=not self._follower)
            if self._follower:
                self._follower.begin(len(self._recording.steps), self._weights)

    def end_step(self) -> None:
        """Called as late as can be, since a script may still send its new weights around."""
        if self._step and self._has_stepped:
            with self.unwatched():
                self._step.activations = self._activations.sums()
                self._recording.steps.append(self._step)
                self._record_state(keep=True)
            self._step = None

    def _record_state(self, keep: bool) -> None:
        models = self._models
        models.find(isinstance(self._weights, EngineWeights))
        kept = models.buffers if self._gradients_only else models.tensors
        state = {
            name: self._piece(self._weights.read(tensor), keep and name in kept)
            for name, tensor in models.tensors.items()
        }
        self._recording.states.append(state)
        self._recording.buffers, self._recording.ties = models.buffers, models.ties

    def _piece(self, tensor: Tensor, keep: bool = True) -> Piece:
        with torch.no_grad():
            if dtensor.is_dtensor(tensor):
                where, layout = dtensor.place(
                    tensor, Replicate(), tensor.shape, self._grid, self._rank
                )
            else:
                where, layout = Placement(tuple(tensor.shape)), repr(Replicate())
            keep = keep and not self._job.data_only
            key = self._store.put(dtensor.local(tensor.detach())) if keep else ""
        return Piece(key, where.encode(), layout)

    def _backward(self, losses: list[Tensor], run: Callable[[], Any]) -> Any:
        with self.unwatched():
            if self._step is None:
                raise CannotTell(
                    "a backward pass came before any call to a module with parameters. Put the "
                    "weights in a torch.nn.Module, and call it as model(...)."
                )
            microbatch, draws = self.data.end_microbatch(losses)
            if self._follower:
                self._follower.end_microbatch(draws)
            self._step.microbatches.append(microbatch)
            if len(self._step.microbatches) > _MOST_MICROBATCHES:
                raise CannotTell(f"in {_MOST_MICROBATCHES} backward passes, {NO_STEP}")
            self._step.in_eval_mode = self._activations.in_eval_mode()
            self._unclipped, self._step.norms = {}, []
        with self.data.pause():
            result = run()
        if not self._job.data_only:
            with self.unwatched():
                self._step.rescaling = (self._local_norm(), math.nan)
        return result

    def _local_norm(self) -> float:
        with torch.no_grad():
            held = [
                t.grad for t in self._models.tensors.values() if t.is_leaf and t.grad is not None
            ]
            norms = [dtensor.local(each).norm(dtype=torch.float64) for each in held]
            return math.hypot(*numbers(norms))

    # Clipping and the optimizer

    def _gradients(self, weights: Iterable[Tensor], clipped: bool) -> dict[str, Piece | None]:
        """Record these gradients. At one rank, the ranks' own then take their place."""
        assert self._step is not None
        if self._step.rescaling and math.isnan(self._step.rescaling[1]):
            self._step.rescaling = (self._step.rescaling[0], self._local_norm())
        pieces = {}
        for weight in weights:
            if (name := self._models.name(weight)) is None:
                raise CannotTell(
                    f"an optimizer holds a tensor of shape {list(weight.shape)} that did not exist "
                    "at the forward pass. Make the model and the optimizer before the first one."
                )
            gradient = self._weights.gradient(weight)
            keep = not (clipped and (self._is_jittered or self._gradients_only))
            pieces[name] = None if gradient is None else self._piece(gradient, keep)
            if self._follower:
                self._follower.give_gradient(name, weight, clipped)
        return pieces

    def _clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._step is None or self.data.paused:
            return original(*args, **kwargs)
        given = named_arguments(original, args, kwargs)
        weights = given["parameters"]
        given["parameters"] = weights = [weights] if isinstance(weights, Tensor) else list(weights)
        with self.unwatched():
            known = [
                w for w in weights if (self._models.name(w) or "") not in {"", *self._unclipped}
            ]
            self._unclipped |= self._gradients(known, clipped=False)
        with self.data.pause():
            norm = original(**given)
        if norm is not None and math.isfinite(given["max_norm"]):
            with self.unwatched():
                self._step.norms.append(self._piece(norm))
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
                self._stop("the optimizer calls its closure several times a step. Use another.")
            loss = closure()
            self._record_step(optimizer, self._stepped_by(optimizer))
            return loss

        return args[:1], kwargs | {"closure": closure_then_record}

    def _stepped_by(self, optimizer: Optimizer) -> list[Tensor]:
        return [weight for group in optimizer.param_groups for weight in group["params"]]

    def _record_step(self, optimizer: Any, weights: list[Tensor]) -> None:
        step = self._step
        if step is None or not step.microbatches:
            return  # also once the recording is done
        with self.unwatched():
            was_clipped = [w for w in weights if self._models.name(w) in self._unclipped]
            others = [w for w in weights if self._models.name(w) not in self._unclipped]
            clipped = self._gradients(was_clipped, clipped=True)
            step.gradients |= {name: self._unclipped[name] for name in clipped}
            step.gradients |= self._gradients(others, clipped=False)
            step.clipped |= clipped
            step.scheduled = max(self._schedulers.values(), default=0)
            for number, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None:
                    names = [self._models.name(w) or f"group {number}" for w in group["params"]]
                    if isinstance(self._weights, EngineWeights):
                        names = [f"group {number}"]
                    step.rates |= dict.fromkeys(names, float(group["lr"]))
                    if self._follower:
                        self._follower.give_rate(group, names)
        self._has_stepped = self.data.paused = True  # until the optimizer is done
        self._counts[id(optimizer)] += 1
        self._progress(max(self._counts.values()))

    def _after_step(self) -> None:
        self._stepping -= 1
        if not self._stepping:
            self._closure_calls, self.data.paused = 0, self.is_done
            if self._follower:
                self._follower.restore_rates()

    def _engine_step(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        """DeepSpeed clips, steps its own optimizer on flat buffers and steps its scheduler."""
        self._record_step(
            engine.optimizer, [w for w in engine.module.parameters() if w.requires_grad]
        )
        self._stepping += 1
        original(engine, *args, **kwargs)
        self._after_step()
        if not engine.was_step_applied():
            self._stop(_OVERFLOW)

    def _schedule(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if self._follower:
            self._follower.restore_rates()
        self._schedulers[id(scheduler)] += 1
        original(scheduler, *args, **kwargs)

    def _accelerate(self, module: Any) -> None:
        def step(original: Any, *args: Any, **kwargs: Any) -> None:
            self._recording.seen.add(SCHEDULES_BY_BATCH)
            original(*args, **kwargs)

        wrap(module.AcceleratedScheduler, "step", step)

    def _update_scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        original(scaler, *args, **kwargs)
        if scaler.get_scale() < before:
            self._stop(_OVERFLOW)
