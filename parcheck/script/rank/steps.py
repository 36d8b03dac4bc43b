"""Cuts a script's training into steps, and records their weights, data and losses."""

from __future__ import annotations

import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from parcheck.hooks import torch_private
from parcheck.layouts import Grid, Placement, Replicate, dtensor
from parcheck.script import CannotTell
from parcheck.script.rank import switches
from parcheck.script.rank.activations import MeanSquares, numbers
from parcheck.script.rank.data import Data
from parcheck.script.rank.follower import RankFollower
from parcheck.script.rank.models import Models, is_a, is_wrapper
from parcheck.script.rank.weights import EngineWeights, Weights
from parcheck.script.recording import NO_STEP, RunScript, ScriptRecording, ScriptStep, StoredPiece
from parcheck.script.store import Store
from parcheck.watch import recorder

# After this many backward passes with no optimizer step, there will be none.
_MOST_MICROBATCHES = 1024
# An optimizer that steps less often than this beside another is not waited for.
_MOST_STEPS_APART = 8


class Steps:
    """`stop` ends the run, with a reason if it cannot be judged.

    `done` is called as the step after the last begins. The script then runs on, unrecorded.
    """

    def __init__(
        self,
        job: RunScript,
        rank: int,
        world: int,
        recording: ScriptRecording,
        stop: Callable[[str], NoReturn],
        on_begin: Callable[[], None],
        done: Callable[[], None],
    ):
        self._job, self._rank, self._grid = job, rank, Grid.of(world=world)
        self.recording, self.stop = recording, stop
        self._on_begin = on_begin
        self._done, self.is_done = done, False
        self._store = Store(job.store, job.most_bytes)
        self.models = Models()
        self.weights = Weights()
        self._activations = MeanSquares(self.models, recording)
        self.data = Data(self._store, recording)
        self.follower = job.plan and RankFollower(job.plan, self._store, self.models, self.data)
        self._gradients_only = bool(job.plan and job.plan.gradients_only)
        self.step: ScriptStep | None = None
        self.has_stepped = False
        self._generation = 0
        self.unclipped: dict[str, StoredPiece | None] = {}
        self.counts: Counter[int] = Counter()  # of steps, by optimizer
        self._calls = 0  # how many modules are within a call

    def install(self) -> None:
        self.models.install()
        torch_private.wrap_module_calls(self._call)
        self.data.on_backward = self._backward
        self.data.__enter__()
        if self.follower and self._job.plan and self._job.plan.local_batch_norm:
            switches.batch_norm_by_rank(self.follower.shares)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Around parcheck's own work. An error in it ends the run, and is not the script's."""
        try:
            with self.data.pause(), recorder.aside():
                yield
        except CannotTell as refusal:
            self.stop(str(refusal))
        except Exception:
            self.stop(f"parcheck could not follow the script.\n\n{traceback.format_exc(-3)}")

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
                if self.step and not self.has_stepped:
                    self._activations.note(module, result)
                if outermost:
                    data.leave_model((args, kwargs), result)
        return result

    def _forward(self, module: nn.Module) -> None:
        """The first forward pass with gradients after an optimizer step begins the next step."""
        if next(module.parameters(), None) is None:
            return
        is_early = self.step is not None and not self.step.microbatches
        if self.step is None or self.has_stepped:
            self.end_step()
            counts = self.counts.values() or [0]
            if min(counts) >= self._job.steps or max(counts) >= _MOST_STEPS_APART * self._job.steps:
                self.is_done = self.data.paused = True
                return self._done()
            self._begin_step()
        elif is_early and self._generation != self.models.generation and not self.counts:
            self.recording.states.clear()  # that pass was part of setting up
            self._begin_step()

    def _begin_step(self) -> None:
        self.step, self.has_stepped, self._generation = ScriptStep(), False, self.models.generation
        self._activations.clear()
        self._on_begin()
        with self.unwatched():
            if not self.recording.states:
                engine = next(
                    (m for m in self.models.modules() if is_a(m, "DeepSpeedEngine")), None
                )
                self.weights = EngineWeights(engine) if engine else Weights()
                self._record_state(keep=not self.follower)
            if self.follower:
                self.follower.begin(len(self.recording.steps), self.weights)

    def end_step(self) -> None:
        """Called as late as can be, since a script may still send its new weights around."""
        if self.step and self.has_stepped:
            with self.unwatched():
                self.step.activations = self._activations.sums()
                self.recording.steps.append(self.step)
                self._record_state(keep=True)
            self.step = None

    def _record_state(self, keep: bool) -> None:
        models = self.models
        models.find(isinstance(self.weights, EngineWeights))
        kept = models.buffers if self._gradients_only else models.tensors
        state = {
            name: self.piece(self.weights.read(tensor), keep and name in kept)
            for name, tensor in models.tensors.items()
        }
        self.recording.states.append(state)
        self.recording.buffers, self.recording.ties = models.buffers, models.ties

    def piece(self, tensor: Tensor, keep: bool = True) -> StoredPiece:
        with torch.no_grad():
            if dtensor.is_dtensor(tensor):
                where, layout = dtensor.place(
                    tensor, Replicate(), tensor.shape, self._grid, self._rank
                )
            else:
                where, layout = Placement(tuple(tensor.shape)), repr(Replicate())
            keep = keep and not (self._job.data_only and self.recording.states)
            key = self._store.put(dtensor.local(tensor.detach())) if keep else ""
        return StoredPiece(key, where, layout)

    def _backward(self, losses: list[Tensor], run: Callable[[], Any]) -> Any:
        with self.unwatched():
            if self.step is None:
                raise CannotTell(
                    "a backward pass came before any call to a module with parameters. Put the "
                    "weights in a torch.nn.Module, and call it as model(...)."
                )
            microbatch, draws = self.data.end_microbatch(losses)
            if self.follower:
                self.follower.end_microbatch(draws)
            self.step.microbatches.append(microbatch)
            if len(self.step.microbatches) > _MOST_MICROBATCHES:
                raise CannotTell(f"in {_MOST_MICROBATCHES} backward passes, {NO_STEP}")
            self.step.in_eval_mode = self._activations.in_eval_mode()
            self.unclipped, self.step.norms = {}, []
        with self.data.pause():
            result = run()
        if not self._job.data_only:
            with self.unwatched():
                self.step.rescaling = (self.local_norm(), math.nan)
        return result

    def local_norm(self) -> float:
        with torch.no_grad():
            held = [
                t.grad for t in self.models.tensors.values() if t.is_leaf and t.grad is not None
            ]
            norms = [dtensor.local(each).norm(dtype=torch.float64) for each in held]
            return math.hypot(*numbers(norms))
