"""A rank's program: run the script as torchrun would, until it has taken its steps."""

from __future__ import annotations

import os
import random
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from parcheck.engines import every_engine
from parcheck.errors import CannotTell
from parcheck.hooks import frames, patches
from parcheck.launch import exceptions
from parcheck.launch.devices import has_gpu_files
from parcheck.launch.messages import Error
from parcheck.launch.rank import Rank
from parcheck.script.pairing import declared
from parcheck.script.rank import contained
from parcheck.script.rank.loaders import Loaders
from parcheck.script.rank.optimizers import Optimizers
from parcheck.script.rank.source import ScriptSource, may_use_hash_order
from parcheck.script.rank.stand_ins import compiling, switches
from parcheck.script.rank.stand_ins.devices import DeviceStandIn
from parcheck.script.rank.stand_ins.dropout import DropoutSwitch
from parcheck.script.rank.stand_ins.groups import Groups
from parcheck.script.rank.stand_ins.spawning import Spawner
from parcheck.script.rank.steps import Steps
from parcheck.script.recording import (
    Compared,
    Habit,
    Imported,
    Recorded,
    RunScript,
    ScriptRecording,
    Stepped,
)
from parcheck.script.store import Store
from parcheck.watch import recorder
from parcheck.watch.log import Call

T = TypeVar("T")


def main(rank: Rank) -> NoReturn:
    for job in rank.jobs():
        assert isinstance(job, RunScript)
        _Run(rank, job).run()
    rank.leave()


class _Run:
    """One run of the script on this rank: the engines' `ScriptHooks` and the `RunControl`."""

    def __init__(self, rank: Rank, job: RunScript):
        self._rank, self._job = rank, job
        self._recording = ScriptRecording(damping=job.options.damping)
        self._process = os.getpid()
        self._has_reported = False
        self.rank, self.world, self.device = rank.rank, rank.world, rank.device
        self._on_cpu = rank.device.type == "cpu"
        gpus = 0 if self._on_cpu else torch.cuda.device_count()
        self._devices = DeviceStandIn(gpus, job.world, job.pretend_gpus, self._recording)
        store, plan = Store(job.store, job.most_bytes), job.options.plan
        self._steps = steps = Steps(job, self._recording, store, self)
        self._loaders = Loaders(steps.data, self._recording, job.options, store, steps.unwatched)
        self._optimizers = Optimizers(steps, plan)
        self._source = ScriptSource(job, self._recording, self._loaders, self.refuse)

    def run(self) -> NoReturn:
        try:
            self._prepare()
            self._source.execute()
        except CannotTell as refusal:
            self.refuse(refusal)
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                if not self._has_reported and os.getpid() == self._process:
                    self._rank.announce_raise()
                self._finish([exceptions.describe(error)])
        self._end()

    def _end(self) -> NoReturn:
        if os.getpid() == self._process and not self._steps.is_past_compared:
            self._steps.end_training()
            self._look_ahead()
        self._finish([])

    def _exit(self, original: patches.Original, status: int) -> None:
        if status == 0 and os.getpid() == self._process:
            self._end()
        original(status)

    def end_compared_steps(self) -> bool:
        goes_on = self._look_ahead() and self._job.options.ends_epoch
        if goes_on:
            self._rank.link.send(Compared(self._recording))
        return goes_on

    def _look_ahead(self) -> bool:
        """Record the rest of the schedule and of the epoch. Says whether there is an epoch."""
        with self._steps.unwatched():
            if self._steps.models.has_had_optimizer:
                self._recording.habits.add(Habit.TRAINS)
            if self._job.options.ends_epoch and self.rank == 0 and may_use_hash_order():
                self._recording.habits.add(Habit.HASHES)
            if self._job.layouts:
                self._recording.layouts = declared.load(self._job.layouts, self._source.own_names)
            self._optimizers.foresee_rates()
            return self._job.options.plan is None and self._loaders.cut_epochs()

    def has_restarted(self) -> bool:
        return self._loaders.has_restarted

    def progress(self, steps: int) -> None:
        self._rank.link.send(Stepped(steps))

    def report(self) -> None:
        self._report([])

    def note(self, words: str) -> None:
        self._recording.note(words)

    def refuse(self, refusal: CannotTell) -> NoReturn:
        self._recording.refusal = refusal.reason, str(refusal)
        if not self._has_reported and os.getpid() == self._process:
            self._rank.announce_raise()  # or its peers would wait for it until the timeout
        self._finish([])

    def real_device(self, device: T) -> T | str:
        return self._devices.real(device)

    def clip(self, tensors: Sequence[Tensor], clip: Callable[[], T]) -> T:
        return self._optimizers.clip(tensors, clip)

    def step(self, optimizer: Optimizer, tensors: Sequence[Tensor], step: Callable[[], T]) -> T:
        return self._optimizers.step(optimizer, tensors, step)

    def backward(self, outputs: Sequence[Tensor], backward: Callable[[], T]) -> T:
        return self._steps.backward(outputs, backward)

    def unrecorded(self) -> AbstractContextManager[None]:
        return self._steps.data.pause()

    def _hear(self, call: Call) -> None:
        """Note what a collective shows of how the script is parallel."""
        steps, recording = self._steps, self._recording
        if call.is_p2p and call.peer is not None and steps.is_between_calls:
            recording.neighbours.add(call.peer)
        elif call.is_p2p and call.peer is not None and not (call.backward or steps.data.paused):
            recording.links.add((call.op, call.peer))
        elif call.reduce and len(call.ranks) > 1:
            is_after_call = self._job.infers and steps.is_in_step and steps.is_between_calls
            if is_after_call or self._optimizers.is_stepping:
                recording.habits.add(Habit.REDUCES_LATE)

    def schedules_by_batch(self) -> None:
        self._recording.habits.add(Habit.SCHEDULES_BY_BATCH)

    def _prepare(self) -> None:
        rank, job = self._rank, self._job
        contained.enter(job.admission)
        os.environ.update(LOCAL_RANK=str(rank.rank))
        if self._on_cpu:
            os.environ.update(CUDA_VISIBLE_DEVICES="")
        self._seed()
        if job.options.another_seed:
            switches.reseed((job.seed + 2**21) % 2**32)
        self._devices.install(rank.world if job.spawns else None)
        Groups(rank, self._recording, self.refuse, self._hear, self._steps.end_training).install()
        Spawner(rank, self._recording, self.refuse, self._import_anew).install()
        switches.install(self.note, self._on_cpu)
        hand_over = self._steps.data.mask if job.world > 1 else None
        DropoutSwitch(job.replays_dropout, hand_over, self._recording).install()
        if job.compiles:
            compiling.follow(self._steps.call_compiled, self._recording)
        else:
            compiling.switch_off(self._recording)
        self._loaders.install(from_loaders=not job.batches)
        self._steps.install()
        self._optimizers.install()
        patches.wrap(os, "_exit", self._exit)
        os.register_at_fork(after_in_child=lambda: setattr(self._steps.data, "paused", True))
        for engine in every_engine():
            engine.patch(self)
        if job.checkout:
            job.checkout.redirect_imports()
        # What the server imports would see the GPUs that these ranks are kept from.
        if rank.rank == 0 and not (self._on_cpu and has_gpu_files()):
            self._report_slow_imports()

    def _seed(self) -> None:
        """New processes would each have a seed of their own, where forks all have the server's."""
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed((self._job.seed * self._job.world + self.rank + 2**20) % 2**32)

    def _import_anew(self) -> None:
        """Do what a spawned process does before it calls its function."""
        self._seed()
        self._source.execute("__mp_main__")

    def _report_slow_imports(self) -> None:
        """Offer the slow libraries for preloading, unless the script has configured them first."""
        is_configured = False

        def set_variable(original: patches.Original, *args: bytes) -> None:
            nonlocal is_configured
            is_configured |= frames.owner_of(frames.caller(sys._getframe())) is frames.Owner.USER
            original(*args)

        def imported(module: ModuleType) -> None:
            is_installed = frames.owner_of(module.__file__ or "") is not frames.Owner.USER
            if is_installed and not is_configured and os.getpid() == self._process:
                self._rank.link.send(Imported(module.__name__))

        patches.wrap(os, "putenv", set_variable)
        for name in (name for engine in every_engine() for name in engine.slow_imports):
            if name not in sys.modules:
                patches.when_imported(name, imported)

    def _finish(self, errors: list[Error]) -> NoReturn:
        """Leave the script where it stands: unwinding it would save checkpoints, and wait."""
        if os.getpid() != self._process:
            os._exit(1 if errors or self._recording.refusal else 0)
        self._steps.data.paused = True
        recorder.end(failed=bool(errors or self._recording.refusal))
        self._report(errors)
        while True:
            signal.pause()

    def _report(self, errors: list[Error]) -> None:
        """Send the recording. The rank may run on, as its peers may need it for their steps."""
        if not self._has_reported:
            self._has_reported = True
            self._rank.finish(Recorded(errors=errors, recording=self._recording))
