"""pdb on a rank. Its input and output pass through the controller, which has the terminal."""

from __future__ import annotations

import io
import pdb
import sys
from typing import TYPE_CHECKING, Any

import pytest

from parcheck.launch.link import Message
from parcheck.plugin import stash

if TYPE_CHECKING:
    from parcheck.launch.rank import Rank


class _Line(io.TextIOBase):
    """The controller's terminal, as a file."""

    def __init__(self, rank: Rank):
        self._link = rank.link

    def write(self, text: str) -> int:
        self._link.send({"kind": "say", "text": text})
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self._link.send({"kind": "ask"})
        answer = self._link.receive()
        return answer["line"] if answer else ""


class _Pdb(pdb.Pdb):
    def __init__(self, rank: Rank):
        line: Any = _Line(rank)
        super().__init__(stdin=line, stdout=line, nosigint=True)
        self.prompt = f"(Pdb rank {rank.rank}) "
        self._rank = rank

    def interaction(self, *args: Any) -> None:
        self._rank.link.send({"kind": "debugging"})
        try:
            super().interaction(*args)
        finally:
            self._rank.link.send({"kind": "debugged"})

    def do_quit(self, arg: str) -> Any:
        super().do_quit(arg)
        self._rank.link.send({"kind": "quit"})
        return 1

    do_q = do_exit = do_quit


class RankDebugger:
    """Asks the controller whether this rank is the one to stop."""

    def __init__(self, rank: Rank):
        self._rank = rank

    def install(self) -> None:
        pdb.set_trace = pytest.set_trace = self._set_trace  # breakpoint() calls the first

    def after_failure(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        if self._rank.spec["post_mortem"] and call.excinfo and (debugger := self._claim()):
            debugger.message(report.longreprtext)
            debugger.reset()
            debugger.interaction(None, call.excinfo.tb)

    def _set_trace(self, *, header: str | None = None, **_: Any) -> None:
        if debugger := self._claim():
            if header:
                debugger.message(header)
            debugger.set_trace(sys._getframe(1))

    def _claim(self) -> _Pdb | None:
        self._rank.link.send({"kind": "claim"})
        answer = self._rank.link.receive()
        return _Pdb(self._rank) if answer and answer["granted"] else None


class Terminal:
    """The controller's side, for one test. With no rank chosen, the first to ask is the one."""

    def __init__(self, config: pytest.Config):
        self._config = config
        self._rank = config.stash[stash.SETTINGS].debug_rank

    def __call__(self, rank: int, message: Message) -> Message | None:
        kind = message["kind"]
        if kind == "claim":
            self._rank = rank if self._rank is None else self._rank
            if rank == self._rank:
                self._take_terminal()
            return {"kind": "answer", "granted": rank == self._rank}
        if kind == "quit":
            pytest.exit("Quitting debugger")
        if kind == "say":
            print(message["text"], end="", flush=True)
            return None
        return {"kind": "answer", "line": sys.stdin.readline()}

    def _take_terminal(self) -> None:
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        if capture:
            capture.suspend_global_capture(in_=True)
        self._config.hook.pytest_enter_pdb(config=self._config, pdb=None)
        print()
