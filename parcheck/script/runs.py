"""Runs the script, each time on new ranks and in a new part of the sandbox."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from parcheck.containment import refusals
from parcheck.containment.refusals import Refusal
from parcheck.containment.rules import Admission
from parcheck.containment.sandbox import Sandbox
from parcheck.errors import CannotTell
from parcheck.launch.devices import Devices
from parcheck.launch.failure import Failure, failure_of
from parcheck.launch.messages import Message, Program
from parcheck.launch.pools import Fresh, LocalPools, PoolKind
from parcheck.launch.supervisor import Attempt, Supervisor
from parcheck.script.recording import (
    Compared,
    Habit,
    Imported,
    Recorded,
    RunOptions,
    RunScript,
    ScriptRecording,
    Stepped,
)
from parcheck.script.request import PROGRAM, Request, Sandboxes
from parcheck.script.store import Store

_MOST_BYTES = 64 << 30  # of recordings, and at most half of the free space
# The end of an epoch gets these seconds, and as many as the run has taken until then.
_ENDING_SECONDS = 20
_CALLS = 16  # that are compared in inference, as the faults of a cache show late


@dataclass
class EpochEnd:
    """What came after the compared steps."""

    recordings: list[ScriptRecording]  # continued, of the ranks that sent one
    failure: Failure | None
    refusals: list[Refusal]


@dataclass
class ScriptRun:
    attempt: Attempt
    failure: Failure | None
    recordings: list[ScriptRecording] = field(default_factory=list)  # of the ranks that sent one
    ending: EpochEnd | None = None
    is_ending_partial: bool = False  # some ranks went on to the end of an epoch, and others not

    @property
    def has_stepped(self) -> bool:
        return any(each.steps for each in self.recordings)

    @property
    def is_complete(self) -> bool:
        """Whether every rank has taken a step, and none has failed."""
        return not self.failure and all(each.steps for each in self.recordings)

    def shows(self, habit: Habit) -> bool:
        return any(habit in each.habits for each in self.recordings)

    def raise_refusal(self) -> None:
        for recording in self.recordings:
            if recording.refusal:
                raise CannotTell(*recording.refusal)

    def complaints(self) -> str:
        """Join the failure, and all that the ranks and their children printed."""
        printed = [each.stdout + each.stderr for each in self.attempt.results.values()]
        printed += [each.stdout + each.stderr for each in self.attempt.last_output.values()]
        failure = failure_of(self.attempt)
        return "\n".join([failure.text if failure else "", *printed])

    def last_words(self) -> str:
        """Quote the end of what the first rank printed."""
        output = self.attempt.results.get(0) or self.attempt.last_output.get(0)
        lines = (output.stdout + output.stderr).splitlines() if output else []
        return "\n".join(line[:200] for line in lines[-6:])


class ScriptRunner:
    """Starts every run. `progress(what, step)` hears of its start, at step 0, and of each step."""

    def __init__(
        self,
        request: Request,
        sandboxes: Sandboxes,
        devices: Devices,
        progress: Callable[[str, int], None],
    ):
        self.request, self._sandboxes, self._progress = request, sandboxes, progress
        self.pretend_gpus = self.infers = self.spawns = self.steps_unseen = False
        self.replays_dropout = True
        self.refusals: list[Refusal] = []  # what containment has kept the script from, so far
        folder = sandboxes.recordings
        self.store = Store(folder, min(_MOST_BYTES, shutil.disk_usage(folder).free // 2))
        self._pools = {each: _pools_in(each, devices) for each in {*sandboxes[:2]}}

    def close(self) -> None:
        for pools in self._pools.values():
            pools.close()

    def run(self, what: str, options: RunOptions, on_ranks: bool = False) -> ScriptRun:
        """Run the tested script on all the ranks, or the oracle at one."""
        what += "" if self.replays_dropout else ", with dropout off"
        self._progress(what, 0)
        sandbox = self._sandboxes.tested if on_ranks else self._sandboxes.oracle
        with sandbox.new_run(self.request.named_places) as admission:
            run = self._run(sandbox, self._job(admission, options, on_ranks), what, on_ranks)
            refused = run.ending.refusals if run.ending else self.refusals
            refused += sandbox.take_refusals()
            if failure_of(run.attempt) or not any(each.steps for each in run.recordings):
                refused += refusals.shown_by(run.complaints(), admission)
        return run

    def _job(self, admission: Admission, options: RunOptions, on_ranks: bool) -> RunScript:
        request = self.request
        job = RunScript(
            target=request.target,
            is_module=request.is_module,
            arguments=request.arguments if on_ranks else request.one_rank_arguments,
            steps=options.steps or (max(request.steps, _CALLS) if self.infers else request.steps),
            world=request.world,
            seed=request.seed,
            store=str(self.store.folder),
            most_bytes=self.store.most_bytes,
            admission=admission,
            batches=request.batches,
            pretend_gpus=self.pretend_gpus,
            compiles=request.is_change and not (options.uncompiled or options.traced),
            replays_dropout=self.replays_dropout,
            steps_unseen=self.steps_unseen,
            infers=self.infers,
            spawns=self.spawns,
            layouts=request.layouts if on_ranks else "",
            options=options,
        )
        if (checkout := request.checkout) and not on_ranks:
            job.checkout = checkout
            admission.working_folder = checkout.locate(admission.working_folder)
            job.target = job.target if job.is_module else checkout.locate(job.target)
        return job

    def _run(self, sandbox: Sandbox, job: RunScript, what: str, on_ranks: bool) -> ScriptRun:
        compared: dict[int, ScriptRecording] = {}
        began, pools = time.monotonic(), self._pools[sandbox]

        def hear(rank: int, message: Message) -> None:
            if rank == 0 and isinstance(message, Stepped):
                self._progress(what, message.count)
            elif isinstance(message, Imported):
                sandbox.server.preload([message.module])
            elif isinstance(message, Compared):
                compared[rank] = message.recording
                if len(compared) == pool.world:
                    self.refusals += sandbox.take_refusals()
                    supervisor.give_up_in(_ENDING_SECONDS + time.monotonic() - began)

        fresh: Fresh = "spawn one" if job.options.own_hashes else True
        pool = pools.take(PoolKind(job.world if on_ranks else 1), fresh)
        try:
            pool.monitor.begin()
            supervisor = Supervisor(pool, pool.monitor, hear)
            attempt = supervisor.run(job, self.request.timeout)
            attempt.warnings, attempt.doubts = pool.monitor.warnings(), pool.monitor.doubts()
            if failure_of(attempt):
                attempt.recent = {rank: pool.monitor.recent(rank) for rank in range(pool.world)}
        finally:
            pools.kill(pool)
        results = [result for _, result in sorted(attempt.results.items())]
        recordings = [result.recording for result in results if isinstance(result, Recorded)]
        if len(compared) < pool.world:
            return ScriptRun(attempt, failure_of(attempt), recordings, None, bool(compared))
        ending = EpochEnd(recordings, failure_of(attempt), [])
        return ScriptRun(attempt, None, [compared[rank] for rank in range(pool.world)], ending)


def _pools_in(sandbox: Sandbox, devices: Devices) -> LocalPools:
    # The script's own folder leads its path, and not the one that parcheck was started from.
    path = sys.path if sys.flags.safe_path else sys.path[1:]
    path = sandbox.python.path if sandbox.python else path
    program = Program(f"{PROGRAM}:main", os.getcwd(), path, init_group=False)
    return LocalPools(devices, program, lambda _: None, lambda: [sandbox.server])
