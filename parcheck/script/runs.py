"""Runs the script, each time on new ranks and in a new part of the sandbox."""

from __future__ import annotations

import ast
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parcheck import codec
from parcheck.containment import places, refusals
from parcheck.containment.refusals import Refusal
from parcheck.containment.rules import Admission, Permissions
from parcheck.containment.sandbox import Sandbox
from parcheck.launch.devices import Devices
from parcheck.launch.failure import Failure, failure_of
from parcheck.launch.messages import Message, Program
from parcheck.launch.pools import LocalPools, PoolKind
from parcheck.launch.supervisor import Attempt, Supervisor
from parcheck.script.recording import Recorded, RunScript, ScriptRecording, Stepped

_MOST_BYTES = 64 << 30  # of recordings, and at most half of the free space
_PROGRAM = "parcheck.script.rank.program"
_ENTER_SANDBOX = "parcheck.script.rank.contained:enter_server"
_SETS = re.compile(r"os\.environ(\[|\.setdefault|\.update)")
# For a name that a script imports: what takes seconds to import, and is safe to before a fork.
_SLOW_IMPORTS = {
    "transformers": ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"],
    "transformers.Trainer": ["transformers.trainer"],
    "accelerate": ["accelerate"],
    "datasets": ["datasets"],
    "deepspeed": ["deepspeed"],
    "lightning": ["lightning"],
    "pytorch_lightning": ["pytorch_lightning"],
}


@dataclass
class Request:
    """The command line."""

    target: str
    is_module: bool
    arguments: list[str]
    one_rank_arguments: list[str]
    world: int
    steps: int
    seed: int
    timeout: float
    batches: str = ""
    local_batch_norm: bool = False
    preload: tuple[str, ...] = ()
    permissions: Permissions = field(default_factory=Permissions)

    def source(self) -> str:
        """Of the script itself. It is empty for a module outside the working folder."""
        with suppress(OSError):
            stem = Path(self.target.replace(".", "/"))
            file = f"{stem}.py" if self.is_module else self.target
            return Path(file).read_text(errors="replace")
        return ""


@dataclass
class ScriptRun:
    attempt: Attempt
    failure: Failure | None
    recordings: list[ScriptRecording] = field(default_factory=list)  # of the ranks that sent one

    @property
    def refusal(self) -> str:
        return next((each.refusal for each in self.recordings if each.refusal), "")

    def complaints(self) -> str:
        """The failure, and all that the ranks and their children printed."""
        printed = [each.stdout + each.stderr for each in self.attempt.results.values()]
        printed += [each.stdout + each.stderr for each in self.attempt.last_output.values()]
        return "\n".join([self.failure.text if self.failure else "", *printed])

    def last_words(self) -> str:
        """The end of what the first rank printed."""
        output = self.attempt.results.get(0) or self.attempt.last_output.get(0)
        lines = (output.stdout + output.stderr).splitlines() if output else []
        return "\n".join(line[:200] for line in lines[-6:])


class ScriptRunner:
    """`progress(what, step)` hears when a run starts, at step 0, and of each step."""

    def __init__(self, request: Request, devices: Devices, progress: Callable[[str, int], None]):
        self.request, self._progress = request, progress
        self.pretend_gpus = False
        self.refusals: list[Refusal] = []  # what containment has kept the script from, so far
        words = [request.target, *request.arguments, *request.one_rank_arguments]
        self._named = places.named_in(words, request.source())
        self.sandbox = Sandbox(request.permissions, self._named)
        self._server = self.sandbox.server
        slow = [module for name in _imports(request.source()) for module in _SLOW_IMPORTS[name]]
        self._server.preload([_PROGRAM, "torch._dynamo"], required=True)
        self._server.preload(["torch.distributed.fsdp"])
        self._server.invoke(_ENTER_SANDBOX, codec.to_plain(self.sandbox.admission()))
        self._server.preload(request.preload, required=True)
        if "compile" in request.source():
            slow.append("torch._dynamo.repro.after_dynamo")
        self._server.preload(slow)
        self.store = Path(tempfile.mkdtemp(prefix="recordings-", dir=self._server.folder))
        self.most_bytes = min(_MOST_BYTES, shutil.disk_usage(self.store).free // 2)
        # The script's own folder leads its path, and not the one that parcheck was started from.
        path = sys.path if sys.flags.safe_path else sys.path[1:]
        program = Program(f"{_PROGRAM}:main", os.getcwd(), path, init_group=False)
        self._pools = LocalPools(devices, program, lambda _: None, lambda: self._server)

    def close(self) -> None:
        self._pools.close()
        self.sandbox.close()

    def run(self, what: str, on_ranks: bool = False, steps: int = 0, **options: Any) -> ScriptRun:
        """One run: on all the ranks, or at one."""
        self._progress(what, 0)
        with self.sandbox.new_run(self._named) as admission:
            run = self._run(admission, what, on_ranks, steps, options)
            self.refusals += self.sandbox.take_refusals()
            if run.failure or not any(recording.steps for recording in run.recordings):
                self.refusals += refusals.shown_by(run.complaints(), admission)
        return run

    def _run(
        self, admission: Admission, what: str, on_ranks: bool, steps: int, options: dict[str, Any]
    ) -> ScriptRun:
        request = self.request
        job = RunScript(
            target=request.target,
            is_module=request.is_module,
            arguments=request.arguments if on_ranks else request.one_rank_arguments,
            steps=steps or request.steps,
            world=request.world,
            seed=request.seed,
            store=str(self.store),
            most_bytes=self.most_bytes,
            admission=admission,
            batches=request.batches,
            pretend_gpus=self.pretend_gpus,
            **options,
        )

        def hear(rank: int, message: Message) -> None:
            if rank == 0 and isinstance(message, Stepped):
                self._progress(what, message.count)

        pool = self._pools.take(PoolKind(request.world if on_ranks else 1), fresh=True)
        try:
            pool.monitor.begin()
            attempt = Supervisor(pool, pool.monitor, hear).run(job, request.timeout)
            attempt.warnings = pool.monitor.warnings()
            if failure_of(attempt):
                attempt.recent = {rank: pool.monitor.recent(rank) for rank in range(pool.world)}
        finally:
            self._pools.kill(pool)
        results = [result for _, result in sorted(attempt.results.items())]
        recordings = [result.recording for result in results if isinstance(result, Recorded)]
        return ScriptRun(attempt, failure_of(attempt), recordings)


def _imports(source: str) -> Iterator[str]:
    """The slow libraries that the script imports before it could have configured them."""
    with suppress(SyntaxError, ValueError, RecursionError):
        tree = ast.parse(source)
        sets = (n for n in ast.walk(tree) if isinstance(n, ast.Assign | ast.Expr))
        configured = min((n.lineno for n in sets if _SETS.match(ast.unparse(n))), default=math.inf)
        for node in ast.walk(tree):
            if not isinstance(node, ast.Import | ast.ImportFrom) or node.lineno > configured:
                continue
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [start + alias.name for alias in node.names]
            for name in {*names, *(name.partition(".")[0] for name in names)}:
                if name in _SLOW_IMPORTS and _is_installed(name.partition(".")[0]):
                    yield name


def _is_installed(package: str) -> bool:
    """And not hidden by a file of the script's own that has the same name."""
    return find_spec(package) is not None and not any(Path().glob(f"{package}.py"))
