"""Runs the script, each time on new ranks and in a new part of the sandbox."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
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
from parcheck.launch.pools import LocalPools, PoolKind
from parcheck.launch.supervisor import Attempt, Supervisor
from parcheck.script.recording import (
    Imported,
    Recorded,
    RunOptions,
    RunScript,
    ScriptRecording,
    Stepped,
)
from parcheck.script.request import PROGRAM, Request
from parcheck.script.store import Store

_MOST_BYTES = 64 << 30  # of recordings, and at most half of the free space


@dataclass
class ScriptRun:
    attempt: Attempt
    failure: Failure | None
    recordings: list[ScriptRecording] = field(default_factory=list)  # of the ranks that sent one

    def raise_refusal(self) -> None:
        for recording in self.recordings:
            if recording.refusal:
                raise CannotTell(*recording.refusal)

    def complaints(self) -> str:
        """Join the failure, and all that the ranks and their children printed."""
        printed = [each.stdout + each.stderr for each in self.attempt.results.values()]
        printed += [each.stdout + each.stderr for each in self.attempt.last_output.values()]
        return "\n".join([self.failure.text if self.failure else "", *printed])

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
        sandbox: Sandbox,
        devices: Devices,
        progress: Callable[[str, int], None],
    ):
        self.request, self._sandbox, self._progress = request, sandbox, progress
        self.pretend_gpus = False
        self.refusals: list[Refusal] = []  # what containment has kept the script from, so far
        folder = tempfile.mkdtemp(prefix="recordings-", dir=sandbox.server.folder)
        self.store = Store(folder, min(_MOST_BYTES, shutil.disk_usage(folder).free // 2))
        # The script's own folder leads its path, and not the one that parcheck was started from.
        path = sys.path if sys.flags.safe_path else sys.path[1:]
        program = Program(f"{PROGRAM}:main", os.getcwd(), path, init_group=False)
        self._pools = LocalPools(devices, program, lambda _: None, lambda: [sandbox.server])

    def close(self) -> None:
        self._pools.close()

    def run(self, what: str, options: RunOptions, on_ranks: bool = False) -> ScriptRun:
        """Run the script on all the ranks, or at one."""
        self._progress(what, 0)
        with self._sandbox.new_run(self.request.named_places) as admission:
            run = self._run(admission, what, options, on_ranks)
            self.refusals += self._sandbox.take_refusals()
            if run.failure or not any(recording.steps for recording in run.recordings):
                self.refusals += refusals.shown_by(run.complaints(), admission)
        return run

    def _run(
        self, admission: Admission, what: str, options: RunOptions, on_ranks: bool
    ) -> ScriptRun:
        request = self.request
        job = RunScript(
            target=request.target,
            is_module=request.is_module,
            arguments=request.arguments if on_ranks else request.one_rank_arguments,
            steps=options.steps or request.steps,
            world=request.world,
            seed=request.seed,
            store=str(self.store.folder),
            most_bytes=self.store.most_bytes,
            admission=admission,
            batches=request.batches,
            pretend_gpus=self.pretend_gpus,
            options=options,
        )

        def hear(rank: int, message: Message) -> None:
            if rank == 0 and isinstance(message, Stepped):
                self._progress(what, message.count)
            elif isinstance(message, Imported):
                self._sandbox.server.preload([message.module])

        pool = self._pools.take(PoolKind(request.world if on_ranks else 1), fresh=True)
        try:
            pool.monitor.begin()
            attempt = Supervisor(pool, pool.monitor, hear).run(job, request.timeout)
            attempt.warnings, attempt.doubts = pool.monitor.warnings(), pool.monitor.doubts()
            if failure_of(attempt):
                attempt.recent = {rank: pool.monitor.recent(rank) for rank in range(pool.world)}
        finally:
            self._pools.kill(pool)
        results = [result for _, result in sorted(attempt.results.items())]
        recordings = [result.recording for result in results if isinstance(result, Recorded)]
        return ScriptRun(attempt, failure_of(attempt), recordings)
