"""A rank's program: run the script as torchrun would, until it has taken its steps."""

from __future__ import annotations

import ast
import functools
import os
import random
import signal
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from parcheck.launch import exceptions
from parcheck.launch.messages import Error
from parcheck.launch.rank import Rank
from parcheck.script import CannotTell
from parcheck.script.rank import contained, switches
from parcheck.script.rank.devices import DeviceStandIn
from parcheck.script.rank.groups import Groups
from parcheck.script.rank.loaders import Loaders
from parcheck.script.rank.optimizers import Optimizers
from parcheck.script.rank.patching import when_imported
from parcheck.script.rank.steps import Steps
from parcheck.script.recording import Recorded, RunScript, ScriptRecording, Stepped
from parcheck.watch import recorder

_DECORATOR = "__parcheck_batches__"


def main(rank: Rank) -> NoReturn:
    for job in rank.jobs():
        assert isinstance(job, RunScript)
        _Run(rank, job).run()
    rank.leave()


class _Run:
    def __init__(self, rank: Rank, job: RunScript):
        self._rank, self._job = rank, job
        self._recording = ScriptRecording()
        self._process = os.getpid()
        self._has_reported = False
        self._on_cpu = rank.device.type == "cpu"
        gpus = 0 if self._on_cpu else torch.cuda.device_count()
        self._devices = DeviceStandIn(gpus, job.world, job.pretend_gpus, self._recording)
        self._steps = Steps(
            job,
            rank.rank,
            rank.world,
            self._recording,
            self._stop,
            lambda: switches.full_precision(self._devices.note, self._on_cpu),
            lambda: self._report([]),
        )
        self._loaders = Loaders(self._steps.data, self._recording, job.plan, self._steps.unwatched)

    def run(self) -> NoReturn:
        try:
            self._prepare()
            self._execute()
        except CannotTell as refusal:
            self._stop(str(refusal))
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                if not self._has_reported:
                    self._rank.announce_raise()
                self._finish([exceptions.describe(error)])
        self._steps.end_step()
        self._finish([])

    def _prepare(self) -> None:
        rank, job = self._rank, self._job
        contained.enter(job.admission)
        os.environ.update(LOCAL_RANK=str(rank.rank))
        if self._on_cpu:
            os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
        # New processes would each have a seed of their own, where forks all have the server's.
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed((job.seed * job.world + rank.rank + 2**20) % 2**32)
        if job.another_seed:
            switches.reseed((job.seed + 2**21) % 2**32)
        self._devices.install()
        Groups(rank, self._devices, self._recording, self._stop, self._steps.end_step).install()
        switches.install(self._devices.note, self._on_cpu)
        self._loaders.install(take_draws=not job.batches)
        self._steps.install()
        Optimizers(self._steps, job.plan, lambda count: rank.link.send(Stepped(count))).install()

    def _execute(self) -> None:
        job, module = self._job, ModuleType("__main__")
        folder = job.admission.working_folder
        if job.is_module:
            sys.path.insert(0, folder)
            spec = find_spec(job.target)
            if spec and spec.submodule_search_locations is not None:
                spec = find_spec(f"{job.target}.__main__")
            if spec is None or spec.origin is None:
                raise CannotTell(f"there is no module {job.target} to run.")
            file, module.__spec__, module.__package__ = spec.origin, spec, spec.parent
        else:
            file = os.path.normpath(os.path.join(folder, job.target))
            sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
        module.__file__, sys.modules["__main__"] = file, module
        sys.argv = [file if job.is_module else job.target, *job.arguments]
        tree = ast.parse(Path(file).read_bytes(), file)
        if job.batches:
            self._take_batches(tree, module, {"__main__", job.target, Path(file).stem})
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))

    def _take_batches(self, tree: ast.Module, script: ModuleType, own_names: set[str]) -> None:
        module, _, function = self._job.batches.partition(":")
        path = [name for name in function.split(".") if name != "<locals>"]
        if module.removesuffix(".py") not in own_names:
            return when_imported(module, functools.partial(self._decorate, path))
        found: list[Any] = [tree]
        for name in path:
            found = [n for node in found for n in ast.walk(node) if getattr(n, "name", "") == name]
        if not (functions := [node for node in found if isinstance(node, ast.FunctionDef)]):
            raise CannotTell(f"--batches: the script defines no function {function}.")
        for node in functions:
            node.decorator_list.append(ast.copy_location(ast.Name(_DECORATOR, ast.Load()), node))
        setattr(script, _DECORATOR, self._loaders.taking_batches_of)

    def _decorate(self, path: list[str], owner: Any) -> None:
        try:
            owner = functools.reduce(getattr, path[:-1], owner)
            function: Callable[..., Any] = getattr(owner, path[-1])
        except AttributeError as error:
            self._stop(f"--batches: {error}.")
        setattr(owner, path[-1], self._loaders.taking_batches_of(function))

    def _stop(self, refusal: str) -> NoReturn:
        self._recording.refusal = refusal
        self._finish([])

    def _finish(self, errors: list[Error]) -> NoReturn:
        """The script is left where it stands: unwinding it would save checkpoints, and wait."""
        if os.getpid() != self._process:
            os._exit(1)
        self._steps.data.paused = True
        recorder.end(failed=bool(errors or self._recording.refusal))
        self._report(errors)
        while True:
            signal.pause()

    def _report(self, errors: list[Error]) -> None:
        """A rank that has reported may run on, as its peers may need it to finish their steps."""
        if not self._has_reported:
            self._has_reported = True
            self._rank.finish(Recorded(errors=errors, recording=self._recording))
