"""Cuts a script's training into steps, and records their weights, data and losses."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn

from parcheck.core.pairing import holdings_of
from parcheck.engines import is_wrapper
from parcheck.engines.base import Placed, is_a
from parcheck.errors import CannotTell, Reason
from parcheck.hooks import patches, torch_private
from parcheck.layouts import dtensor, trees
from parcheck.script.rank.data import Data
from parcheck.script.rank.follower import RankFollower
from parcheck.script.rank.models import Models
from parcheck.script.rank.modules import ModuleNotes
from parcheck.script.rank.raw_gradients import RawGradients
from parcheck.script.rank.stand_ins import batch_norm, switches
from parcheck.script.rank.stand_ins.dropout import generator_state
from parcheck.script.rank.tracing import Tracer
from parcheck.script.recording import (
    NO_STEP,
    Habit,
    RecordedStep,
    RunScript,
    ScriptRecording,
    StoredShard,
)
from parcheck.script.store import Store
from parcheck.watch import recorder

T = TypeVar("T")

# After this many backward passes with no optimizer step, there will be none.
_MOST_MICROBATCHES = 1024
# An optimizer that steps less often than this beside another is not waited for.
_MOST_STEPS_APART = 8
# Batches that were read ahead make a few more steps before an epoch that was cut really ends.
_MOST_LATER_STEPS = 5
_MOST_CALLS = 256  # of all modules together, in inference
_MOST_OUTPUTS = 8  # of one call: the rest are the caches of further layers
_FIRST_SEED = 2**22  # of those that steps start from, which no script is likely to have used


class Phase(Enum):
    """Where a run stands. A forward pass with gradients begins a step, and so ends the last."""

    BETWEEN = auto()  # before the first step, or after one has been recorded
    PASSES = auto()  # forward and backward, until an optimizer steps
    STEPPED = auto()  # the script may still send its new weights around
    DONE = auto()  # the script runs on, unrecorded


class RunControl(Protocol):
    """What the steps ask of the run that they belong to."""

    rank: int
    device: torch.device

    def refuse(self, refusal: CannotTell) -> NoReturn:
        """End the run with no verdict."""

    def end_compared_steps(self) -> bool:
        """Wind up what is compared with the oracle. Says whether the recording is to go on."""

    def has_restarted(self) -> bool:
        """Whether an epoch has begun since then."""

    def progress(self, steps: int) -> None:
        """Say how many steps have been taken."""

    def report(self) -> None:
        """Send the recording."""


class Steps:
    """The clock of a run."""

    def __init__(self, job: RunScript, recording: ScriptRecording, store: Store, run: RunControl):
        self._job, self._options, self._run = job, job.options, run
        self.recording, self.stop, self._store = recording, run.refuse, store
        self._compared = 0  # how many steps are, once they have all been taken
        self._is_in_new_epoch = False
        self.models = Models()
        self.data = Data(self._store, recording, job)
        self._notes = ModuleNotes(self.models, recording)
        self._tracer = Tracer(job.options.traced, self.models, self._store, recording)
        plan = job.options.plan
        self.follower = RankFollower(plan, self._store, self.models, self.data) if plan else None
        self.phase, self.step = Phase.BETWEEN, RecordedStep()
        self.unclipped: dict[str, StoredShard | None] = {}
        self.raw: RawGradients | None = None  # if the weights are stepped unseen
        self.counts: Counter[int] = Counter()  # of steps, by optimizer
        self._generation = 0
        self._calls = 0  # how many modules are within a call
        self._unheld: list[str] = []  # the weights that have a gradient and no optimizer
        self._sums: list[float] = []  # of the weights, after the last backward pass

    @property
    def is_in_step(self) -> bool:
        return self.phase in (Phase.PASSES, Phase.STEPPED)

    @property
    def is_past_compared(self) -> bool:
        return bool(self._compared)

    @property
    def is_between_calls(self) -> bool:
        return not (self._calls or self.data.paused)

    def install(self) -> None:
        self.models.install()
        torch_private.wrap_module_calls(self._call)
        self.data.on_backward = self.backward
        self.data.has_optimizer = lambda: self.models.has_optimizer
        self.data.__enter__()
        if self.follower and self._options.plan and self._options.plan.local_batch_norm:
            batch_norm.normalise_by_rank(self.follower.shares)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Hide parcheck's own work. An error in it ends the run, and is not the script's."""
        try:
            with self.data.pause(), recorder.aside():
                yield
        except CannotTell as refusal:
            self.stop(refusal)
        except Exception:
            words, details = "parcheck could not follow the script.", traceback.format_exc(-3)
            self.stop(CannotTell(Reason.INTERNAL_ERROR, words, details))

    def stored(self, placed: Placed, keep: bool = True) -> StoredShard:
        is_unwanted = self._options.data_only and bool(self.recording.states)
        return self._store.shard(placed, keep and not is_unwanted)

    def end_training(self) -> None:
        """Record the last step. After an epoch, a rank may rightly have changed its weights."""
        if not self.is_past_compared:
            self._notice_step()
            self._end_step()

    def stepped(self, optimizer: int) -> None:
        if self.raw:
            with self.unwatched(), torch.no_grad():
                made = self.raw.gradients().items()
                self.step.gradients = {name: self.stored(placed) for name, placed in made}
        self.phase = Phase.STEPPED
        self.counts[optimizer] += 1
        self._run.progress(max(self.counts.values()))

    def _notice_step(self) -> None:
        """Without an optimizer, a step is where the weights change."""
        if self.phase is Phase.PASSES and self._sums and not self.models.has_optimizer:
            with self.unwatched():
                has_changed = self.models.sums() != self._sums
            if has_changed:
                self.stepped(0)

    def _end_step(self) -> None:
        """Record the step that has been taken, with the weights as they are now."""
        if self.phase is Phase.STEPPED:
            with self.unwatched():
                self.step.magnitudes = self._notes.magnitudes()
                self.recording.steps.append(self.step)
                if self._job.infers:
                    self.recording.states.append(self.recording.states[0])
                else:
                    self._record_state(keep=True)
                    before, after = self.recording.states[-2:]
                    if any(before.get(name) != after.get(name) for name in self._unheld):
                        self.recording.habits.add(Habit.STEPS_BESIDE)
            self.phase = Phase.BETWEEN

    def _call(self, original: patches.Original, module: nn.Module, *args: Any, **kw: Any) -> object:
        if self._may_begin_step() and next(module.parameters(), None) is not None:
            self._forward()
        return self._follow_call(partial(original, module), module, args, kw)

    def call_compiled(self, call: Callable[..., T], compiled: object, args: Any, kw: Any) -> T:
        """Follow a compiled module or function as one call, since nothing within it is seen."""
        if self._may_begin_step():
            self._forward()
        self._notes.note_autocast(self._run.device)
        return self._follow_call(call, compiled, args, kw)

    def _may_begin_step(self) -> bool:
        return self.data.is_recording and not self._calls

    def _follow_call(self, call: Callable[..., T], called: Any, args: Any, kw: Any) -> T:
        data = self.data
        if data.paused:
            return call(*args, **kw)
        counts = not is_wrapper(called)
        outermost = counts and not data.depth
        if outermost:
            with self.unwatched():
                name = "loss" if is_a(called, "_Loss") else "model"
                args, kw = data.enter_model(args, kw, name, self.models.top(called))
        self._calls, data.depth = self._calls + 1, data.depth + counts
        try:
            result = call(*args, **kw)
        finally:
            self._calls, data.depth = self._calls - 1, data.depth - counts
        if counts:
            is_recording = data.is_recording
            with self.unwatched():
                if self.phase is Phase.PASSES:
                    self._notes.note_start(called, self._run.device)
                    self._notes.note(called, args, result, is_recording)
                if outermost:
                    data.leave_model((args, kw), result)
            if outermost and self._job.infers and self.phase is Phase.PASSES:
                self._end_call(called, result)
        return result

    def _end_call(self, called: object, result: object) -> None:
        """In inference, a step is one call of a model."""
        with self.unwatched():
            self.step.microbatches.append(self.data.end_call())
            for path, leaf in trees.leaves(result).items():
                is_output = isinstance(leaf, Tensor) and leaf.is_floating_point()
                if is_output and len(self.step.outputs) < _MOST_OUTPUTS:
                    shard = self._store.shard(Placed.whole(dtensor.local(leaf.detach())))
                    self.step.outputs[" ".join(["output", ".".join(path)]).strip()] = shard
            self._tracer.end_forward()
            self._tracer.end_backward()
        self.stepped(id(called))  # a loop may call the layers one by one

    def _forward(self) -> None:
        self._notice_step()
        if self.phase is Phase.PASSES:
            is_first = not (self.step.microbatches or self.counts)
            if is_first and self._generation != self.models.generation:
                self.recording.states.clear()  # the pass so far was part of setting up
                self._begin_step()
            return
        self._end_step()
        if self._goes_on():
            self._begin_step()
        else:
            self.phase, self.data.paused = Phase.DONE, True
            self._run.report()

    def _goes_on(self) -> bool:
        taken, counts = len(self.recording.steps), self.counts.values() or [0]
        if self.is_past_compared:
            self.recording.has_stepped_on = self._is_in_new_epoch
            self._is_in_new_epoch = self._run.has_restarted()
            return not self.recording.has_stepped_on and taken < self._compared + _MOST_LATER_STEPS
        is_enough = self._job.infers and taken >= max(_MOST_CALLS, self._job.steps)
        is_short = (
            min(counts) < self._job.steps and max(counts) < _MOST_STEPS_APART * self._job.steps
        )
        if is_short and not is_enough:
            return True
        self._compared = taken
        return self._run.end_compared_steps()

    def _begin_step(self) -> None:
        self.phase, self.step, self._sums = Phase.PASSES, RecordedStep(), []
        self._generation, index = self.models.generation, len(self.recording.steps)
        self._notes.clear()
        switches.full_precision(self.recording.note, self._run.device.type == "cpu")
        with self.unwatched():
            if not self.recording.states:
                self._begin_training()
            if self.follower:
                self.follower.begin(index, with_weights=not (self._job.infers and index))
            if self.raw:
                self.raw.begin()
            if self._job.replays_dropout and self._job.world == 1:
                number = self.follower.number_on_ranks if self.follower else index
                torch.manual_seed(self._job.seed + _FIRST_SEED + number)
            self._tracer.begin(index)

    def _begin_training(self) -> None:
        models, recording, plan = self.models, self.recording, self._options.plan
        self._record_state(keep=not self.follower)
        recording.holdings = holdings_of(models.parameters)
        recording.parallelism = models.parallelism()
        recording.models.clear()
        if self._options.weights:
            with torch.no_grad():
                for name, key in self._options.weights[self._run.rank].items():
                    models.weights[name].write(self._store.get(key))
            recording.states.clear()
            self._record_state(keep=True)
        if self.raw:
            self.raw.close()
        recording.habits.discard(Habit.STEPS_UNSEEN)
        self.raw = None
        is_unseen = (
            models.are_stepped_unseen or self._job.steps_unseen or (plan and plan.steps_unseen)
        )
        if is_unseen and not self._job.infers:
            self.raw = RawGradients(models, self.follower)
            recording.habits.add(Habit.STEPS_UNSEEN)

    def _record_state(self, keep: bool) -> None:
        models, plan = self.models, self._options.plan
        models.find()
        kept = set(models.buffers if plan and plan.gradients_only else models.weights)
        with torch.no_grad():
            state = {
                name: self.stored(weight.read(), keep and name in kept)
                for name, weight in models.weights.items()
            }
        self.recording.states.append(state)
        self.recording.buffers = models.buffers

    def backward(self, losses: Sequence[Tensor], run: Callable[[], T]) -> T:
        if self.data.paused:
            return run()
        self.recording.habits.add(Habit.TRAINS)
        with self.unwatched():
            if not self.is_in_step:
                raise CannotTell(
                    Reason.NO_MODULE,
                    "a backward pass came before any call to a module with parameters. Put the "
                    "weights in a torch.nn.Module, and call it as model(...).",
                )
            microbatch, batches = self.data.end_microbatch(list(losses))
            for loss in losses:
                self._add_loss(loss)
            microbatch.generator = generator_state(self._run.device)
            if self.follower:
                self.follower.end_microbatch(batches)
            self.step.microbatches.append(microbatch)
            if len(self.step.microbatches) > _MOST_MICROBATCHES:
                words = f"in {_MOST_MICROBATCHES} backward passes, {NO_STEP}"
                raise CannotTell(Reason.NO_STEP, words)
            self.step.in_eval_mode = self._notes.in_eval_mode()
            self.unclipped, self.step.norms = {}, []
            self._tracer.end_forward()
        with self.data.pause():
            result = run()
        with self.unwatched():
            if self.raw:
                self.raw.end_backward()
            if not self.models.has_optimizer:
                self._sums = self.models.sums()
            if not (self.raw or self.recording.steps):
                weights = self.models.weights
                self._unheld = [
                    n for n in self.models.unheld if weights[n].own_gradient() is not None
                ]
            self.step.norm_after_backward, self.step.norm_at_step = (
                self.models.gradient_norm(),
                None,
            )
            self._tracer.end_backward()
        return result

    def _add_loss(self, loss: Tensor) -> None:
        if loss.numel() > 1:
            self.recording.habits.add(Habit.RELAYS)
            return
        self.step.loss += float(dtensor.local(loss.detach()).double().sum())
        if self._options.damping != 1:
            loss.register_hook(lambda gradient: gradient * self._options.damping)
