"""pdb on a rank. Its input and output pass through the controller, which has the terminal."""

from __future__ import annotations

import io
import pdb
import sys
from typing import TYPE_CHECKING, Any

import pytest

from parcheck.launch.messages import Message, Paused, Resumed
from parcheck.plugin import stash

if TYPE_CHECKING:
    from parcheck.launch.rank import Rank


class ClaimTerminal(Message):
    """A rank wants to stop. Only one of a test's ranks may."""


class Claimed(Message):
    granted: bool


class Write(Message):
    text: str


class ReadLine(Message):
    pass


class Typed(Message):
    line: str


class Quit(Message):
    pass


class _RemoteTerminal(io.TextIOBase):
    """The controller's terminal, as a file."""

    def __init__(self, rank: Rank):
        self._link = rank.link

    def write(self, text: str) -> int:
        self._link.send(Write(text))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self._link.send(ReadLine())
        answer = self._link.receive()
        return answer.line if isinstance(answer, Typed) else ""


class _Pdb(pdb.Pdb):
    def __init__(self, rank: Rank):
        terminal: Any = _RemoteTerminal(rank)
        super().__init__(stdin=terminal, stdout=terminal, nosigint=True)
        self.prompt = f"(Pdb rank {rank.rank}) "
        self._rank = rank

    def interaction(self, *args: Any) -> None:
        self._rank.link.send(Paused())
        try:
            super().interaction(*args)
        finally:
            self._rank.link.send(Resumed())

    def do_quit(self, arg: str) -> Any:
        super().do_quit(arg)
        self._rank.link.send(Quit())
        return 1

    do_q = do_exit = do_quit


class RankDebugger:
    """Asks the controller whether this rank is the one to stop."""

    def __init__(self, rank: Rank, post_mortem: bool):
        self._rank = rank
        self._post_mortem = post_mortem

    def install(self) -> None:
        pdb.set_trace = pytest.set_trace = self._set_trace  # breakpoint() calls the first

    def after_failure(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        if self._post_mortem and call.excinfo and (debugger := self._claim()):
            debugger.message(report.longreprtext)
            debugger.reset()
            debugger.interaction(None, call.excinfo.tb)

    def _set_trace(self, *, header: str | None = None, **_: Any) -> None:
        if debugger := self._claim():
            if header:
                debugger.message(header)
            debugger.set_trace(sys._getframe(1))

    def _claim(self) -> _Pdb | None:
        self._rank.link.send(ClaimTerminal())
        return _Pdb(self._rank) if self._rank.link.receive() == Claimed(True) else None


class Terminal:
    """The controller's side, for one test. With no rank chosen, the first to ask is the one."""

    def __init__(self, config: pytest.Config):
        self._config = config
        self._rank = config.stash[stash.SETTINGS].debug_rank

    def __call__(self, rank: int, message: Message) -> Message | None:
        match message:
            case ClaimTerminal():
                self._rank = rank if self._rank is None else self._rank
                if rank == self._rank:
                    self._take_terminal()
                return Claimed(rank == self._rank)
            case Write(text):
                print(text, end="", flush=True)
            case ReadLine():
                return Typed(sys.stdin.readline())
            case Quit():
                pytest.exit("Quitting debugger")
        return None

    def _take_terminal(self) -> None:
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        if capture:
            capture.suspend_global_capture(in_=True)
        self._config.hook.pytest_enter_pdb(config=self._config, pdb=None)
        print()
