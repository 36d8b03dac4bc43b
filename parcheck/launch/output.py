"""The files that a rank writes as it goes, which can be read however it ends."""

from __future__ import annotations

import linecache
import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from parcheck.launch.messages import Message

STACK_SIGNAL = signal.SIGUSR2
MOST_OUTPUT = 1 << 20  # bytes kept of one stream, for one test on one rank
ANOTHER_THREAD = "\nanother thread:\n"

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PACKAGE = re.escape(str(Path(__file__).parent.parent))
_HARNESS = re.compile(
    rf"^{_PACKAGE}/(launch|plugin|script|watch|hooks|checks|verify|oracle|channel|wires)\b"
    r"|/(_pytest|pluggy)/|c10d_logger"
    r"|/torch/overrides.py$|^<(string|frozen .*)>$"
)
# A thread with no other frames is idle, as those of a DataLoader mostly are.
_PLUMBING = re.compile(r"/(threading|queue|selectors|multiprocessing/\w+|_utils/pin_memory)\.py$")


class LastOutput(Message):
    """What a rank that is stuck or dead has left in its files."""

    stdout: str = ""
    stderr: str = ""
    stack: str = ""


class OutputFiles:
    """One rank's stdout, stderr and stack dump."""

    def __init__(self, folder: Path, rank: int):
        self.paths = {name: f"{folder}/rank{rank}.{name}" for name in ("stdout", "stderr", "stack")}

    def open(self, name: str) -> int:
        return os.open(self.paths[name], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def take(self, name: str) -> str:
        """What was written since the last call."""
        with suppress(FileNotFoundError):
            if size := os.stat(self.paths[name]).st_size:
                with open(self.paths[name], "r+b") as file:
                    cut = file.seek(max(0, size - MOST_OUTPUT))
                    text = file.read(MOST_OUTPUT).decode(errors="replace")
                    file.truncate(0)
                return f"[the first {cut:,} bytes are left out]\n{text}" if cut else text
        return ""

    def last_output(self) -> LastOutput:
        stack = readable_stack(self.take("stack"))
        return LastOutput(self.take("stdout"), self.take("stderr"), stack)

    def stack_size(self) -> int:
        with suppress(FileNotFoundError):
            return os.stat(self.paths["stack"]).st_size
        return 0


def await_stacks(files: Iterable[OutputFiles], seconds: float = 0.6) -> None:
    """After STACK_SIGNAL: wait until every dump has begun and has stopped growing."""
    watched = list(files)
    deadline = time.monotonic() + seconds
    before: list[int] = []
    while watched and time.monotonic() < deadline:
        sizes = [each.stack_size() for each in watched]
        if all(sizes) and sizes == before:
            return
        before = sizes
        time.sleep(0.02)


def readable_stack(dump: str) -> str:
    """faulthandler's dump as tracebacks, the main thread's first, and equal ones once."""
    threads = []
    for block in reversed(re.split(r"^(?:Current t|T)hread 0x.*$", dump, flags=re.MULTILINE)):
        frames = [(file, int(line), name) for file, line, name in _FRAME.findall(block)][::-1]
        if not all(_HARNESS.search(file) or _PLUMBING.search(file) for file, _, _ in frames):
            threads.append(format_frames(frames))
    return ANOTHER_THREAD.join(dict.fromkeys(filter(None, threads)))


def format_frames(frames: Iterable[tuple[str, int, str]]) -> str:
    """Oldest call first, with source, from where pytest hands over to the user's code."""
    calls = list(frames)
    start = max(
        (i + 1 for i, call in enumerate(calls) if "/_pytest/runner.py" in call[0]), default=0
    )
    lines = []
    for file, line, function in calls[start:]:
        source = linecache.getline(file, line).strip()
        if not (_HARNESS.search(file) or "handle_torch_function(" in source):
            lines.append(f'  File "{file}", line {line}, in {function}')
            if source:
                lines.append(f"    {source}")
    return "\n".join(lines)
