"""One test's events on one rank: writes the log, and knows what each thread is waiting for."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from parcheck.errors import Mismatch
from parcheck.watch import log
from parcheck.watch.log import Call


class LogWriter:
    def __init__(self, file: int, identity: tuple[int, int], sees_waits: bool):
        # A test may start a world of its own, whose ranks are not those that the monitor knows.
        self.identity = identity
        self.sees_waits = sees_waits
        self.calls = 0
        self.has_queued = False  # a call on a CUDA stream
        self.blocked: dict[int, Sequence[int]] = {}  # by thread: the calls that it waits for
        self.on_channel: dict[int, Sequence[int]] = {}  # by thread: the ranks
        self._file: int | None = file
        self._unhurried = b""
        self._lock = threading.RLock()

    def add(self, call: Call) -> int:
        """Log a call and return its number."""
        line = log.encode_call(call)
        with self._lock:
            self._write(line)
            self.calls += 1
            self.has_queued |= call.stream is not None
            return self.calls - 1

    def note(self, *event: Any) -> None:
        with self._lock:
            self._write(log.encode(*event))

    def note_host_wait(self, number: int) -> None:
        """Nobody needs this before the test ends, so it goes with the next line."""
        with self._lock:
            self._unhurried += b'["wait",%d,null]\n' % number

    def fail(self, cause: str, message: str) -> NoReturn:
        """The log keeps the fault even if the user's code swallows the exception."""
        __tracebackhide__ = True
        self.note("found", cause, message)
        raise Mismatch(message, cause)

    def close(self, failed: bool) -> None:
        with self._lock:
            self.note("end", failed)
            self._file = None

    @contextmanager
    def waiting_for(self, ranks: Sequence[int]) -> Iterator[None]:
        self.on_channel[threading.get_ident()] = ranks
        try:
            yield
        finally:
            self.on_channel.pop(threading.get_ident(), None)

    def _write(self, line: bytes) -> None:
        if self._file is not None:
            os.write(self._file, self._unhurried + line)
            self._unhurried = b""
