"""A rank's program: run the script as torchrun would, until it has taken its steps."""

from __future__ import annotations

import ast
import functools
import os
import random
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parcheck.engines import every_engine
from parcheck.errors import CannotTell, Reason
from parcheck.hooks import frames, patches
from parcheck.launch import exceptions
from parcheck.launch.devices import has_gpu_files
from parcheck.launch.messages import Error
from parcheck.launch.rank import Rank
from parcheck.script.pairing import declared
from parcheck.script.rank import contained
from parcheck.script.rank.loaders import Loaders
from parcheck.script.rank.optimizers import Optimizers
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

_DECORATOR = "__parcheck_batches__"
_SETS = re.compile(
    rb"(?<!sorted\()(?<!len\()(?<![\w.])((frozen)?set\(|hash\(|\{[^{}:]*\sfor\s)"
    rb"|\sin \{|\.keys\(\) [&|-]"
)


def main(rank: Rank) -> NoReturn:
    for job in rank.jobs():
        assert isinstance(job, RunScript)
        _Run(rank, job).run()
    rank.leave()


class _Run:
    """One run of the script on this rank: the engines' `ScriptHooks` and the `RunControl`."""

    def __init__(self, rank: Rank, job: RunScript):
        self._rank, self._job = rank, job
        self._recording = ScriptRecording()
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
        self._followed: list[nn.Module] = []

    def run(self) -> NoReturn:
        try:
            self._prepare()
            self._execute()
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
            if self._job.options.ends_epoch and self.rank == 0 and _may_use_hash_order():
                self._recording.habits.add(Habit.HASHES)
            if self._job.layouts:
                self._recording.layouts = declared.load(self._job.layouts, self._own_names)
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

    def follow(self, holder: nn.Module) -> None:
        self._followed.append(holder)

    def _hear(self, call: Call) -> None:
        """Note what a collective shows of how the script is parallel."""
        steps, recording = self._steps, self._recording
        if call.is_p2p and call.peer is not None and steps.is_between_calls:
            recording.neighbours.add(call.peer)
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
        self._execute("__mp_main__")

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

    def _execute(self, name: str = "__main__") -> None:
        job, module = self._job, ModuleType(name)
        folder = job.admission.working_folder
        if job.is_module:
            sys.path.insert(0, folder)
            spec = find_spec(job.target)
            if spec and spec.submodule_search_locations is not None:
                spec = find_spec(f"{job.target}.__main__")
            if spec is None or spec.origin is None:
                raise CannotTell(Reason.BAD_OPTION, f"there is no module {job.target} to run.")
            file, module.__spec__, module.__package__ = spec.origin, spec, spec.parent
        else:
            file = os.path.normpath(os.path.join(folder, job.target))
            sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
        module.__file__, sys.modules["__main__"], sys.modules[name] = file, module, module
        self._own_names = {"__main__", "__mp_main__", job.target, Path(file).stem}
        sys.argv = [file if job.is_module else job.target, *job.arguments]
        tree = ast.parse(Path(file).read_bytes(), file)
        if any(map(_names_wrapper, ast.walk(tree))):
            self._recording.habits.add(Habit.NAMES_WRAPPER)
        if job.batches:
            self._take_batches(tree, module)
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))

    def _take_batches(self, tree: ast.Module, script: ModuleType) -> None:
        module, _, function = self._job.batches.partition(":")
        path = [name for name in function.split(".") if name != "<locals>"]
        if module.removesuffix(".py") not in self._own_names:
            return patches.when_imported(module, functools.partial(self._decorate, path))
        found: list[Any] = [tree]
        for name in path:
            found = [n for node in found for n in ast.walk(node) if getattr(n, "name", "") == name]
        if not (functions := [node for node in found if isinstance(node, ast.FunctionDef)]):
            words = f"--batches: the script defines no function {function}."
            raise CannotTell(Reason.BAD_OPTION, words)
        for node in functions:
            node.decorator_list.append(ast.copy_location(ast.Name(_DECORATOR, ast.Load()), node))
        setattr(script, _DECORATOR, self._loaders.taking_batches_of)

    def _decorate(self, path: list[str], owner: Any) -> None:
        try:
            owner = functools.reduce(getattr, path[:-1], owner)
            function: Callable[..., Any] = getattr(owner, path[-1])
        except AttributeError as error:
            self.refuse(CannotTell(Reason.BAD_OPTION, f"--batches: {error}."))
        patches.replace(owner, path[-1], self._loaders.taking_batches_of(function))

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


def _may_use_hash_order() -> bool:
    """Whether the user's code makes sets, and the hash seed is not fixed. If so, it is tried."""
    if os.environ.get("PYTHONHASHSEED", "").isdecimal():
        return False
    files = {vars(module).get("__file__") or "" for module in list(sys.modules.values()) if module}
    own = (f for f in files if f.endswith(".py") and frames.owner_of(f) is frames.Owner.USER)
    return any(os.path.isfile(file) and _SETS.search(Path(file).read_bytes()) for file in own)


def _names_wrapper(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=name) | ast.alias(name=name):
            return any(name in engine.wrappers for engine in every_engine())
    return False
