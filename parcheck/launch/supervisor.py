"""Sees one job through on a pool, and decides when to stop waiting for it.

A rank answers a job with any of these, and ends with `done`:

    raised    its code has just raised
    failed    its account of that, ahead of a clean-up that may block
    done      it has finished
    debugging, say, ask, debugged    a debugger's traffic; no time passes meanwhile
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from parcheck.launch.link import Message
from parcheck.launch.pool import Pool
from parcheck.watch.monitor import Finding, Monitor

POLL_SECONDS = 0.05
# How long the others get to finish by themselves after a rank has...
AFTER_CRASH = 0.25
AFTER_RAISE = 0.8
# How long a rank that has raised gets to give its account, and all of them to clean up.
WIND_DOWN = 30.0


@dataclass
class Attempt:
    """What the ranks said and did. The dicts are by rank, in order of arrival."""

    world: int
    done: dict[int, Message] = field(default_factory=dict)
    raised: dict[int, Message] = field(default_factory=dict)
    failed: dict[int, Message] = field(default_factory=dict)
    ended: dict[int, str] = field(default_factory=dict)  # "was killed by SIGSEGV"
    crashed_first: bool = False  # before any rank had raised
    remains: dict[int, dict[str, str]] = field(default_factory=dict)  # of those not done
    finding: Finding | None = None
    timed_out: float | None = None  # the limit that passed
    recent: dict[int, list[str]] = field(default_factory=dict)  # collectives, after a failure
    seconds: float = 0.0

    @property
    def complete(self) -> bool:
        return len(self.done) == self.world and not self.ended

    def pending(self) -> set[int]:
        return set(range(self.world)) - self.done.keys() - self.ended.keys()


class Supervisor:
    def __init__(
        self,
        pool: Pool,
        monitor: Monitor | None = None,
        debugger: Callable[[int, Message], Message | None] | None = None,
    ):
        self._pool = pool
        self._monitor = monitor
        self._debugger = debugger
        self._attempt = Attempt(pool.world)
        self._debugging: set[int] = set()
        self._began = self._now = self._polled = time.monotonic()
        self._paused = 0.0  # seconds spent in a debugger
        self._crashed_at: float | None = None
        self._raised_at: float | None = None

    def run(self, job: Message, timeout: float) -> Attempt:
        attempt = self._attempt
        self._pool.broadcast(job | {"group_count": self._pool.group_count})
        while attempt.pending() and not self._out_of_patience(timeout):
            events = self._pool.events(POLL_SECONDS)
            self._tick()
            for rank, message in events:
                self._hear(rank, message)
            if self._now - self._polled >= POLL_SECONDS:
                self._ask_watcher()
        self._ask_watcher()
        attempt.seconds = self._now - self._began
        if not attempt.complete:
            attempt.remains = self._pool.remains(set(range(attempt.world)) - attempt.done.keys())
        return attempt

    def _tick(self) -> None:
        now = time.monotonic() - self._paused
        if self._debugging:
            self._paused += now - self._now
        else:
            self._now = now

    def _hear(self, rank: int, message: Message) -> None:
        attempt, kind = self._attempt, message["kind"]
        if kind == "done":
            attempt.done[rank] = message
            self._pool.group_count = max(self._pool.group_count, message["group_count"])
        elif kind == "failed":
            attempt.failed[rank] = message
        elif kind == "raised":
            attempt.raised[rank] = message
            self._raised_at = self._now
        elif kind == "ended":
            attempt.ended[rank] = message["how"]
            self._debugging.discard(rank)
            if self._crashed_at is None:
                self._crashed_at, attempt.crashed_first = self._now, not attempt.raised
        elif kind == "debugging":
            self._debugging.add(rank)
        elif kind == "debugged":
            self._debugging.discard(rank)
        elif self._debugger and (answer := self._debugger(rank, message)):
            self._tick()
            self._pool.send(rank, answer)

    def _ask_watcher(self) -> None:
        attempt = self._attempt
        self._polled = self._now
        if self._monitor and attempt.finding is None:
            attempt.finding = self._monitor.finding()

    def _out_of_patience(self, timeout: float) -> bool:
        attempt, now = self._attempt, self._now
        if self._debugging:
            return False
        if self._raised_at is not None:
            winding_down = now - self._raised_at < WIND_DOWN
            if attempt.pending() & attempt.raised.keys() - attempt.failed.keys():
                return not winding_down
            all_left = attempt.pending() <= attempt.raised.keys()
            if all_left and attempt.finding is None and not attempt.ended:
                return not winding_down
            if now - self._raised_at > AFTER_RAISE:
                return True
        if self._crashed_at is not None:
            return now - self._crashed_at > AFTER_CRASH
        if attempt.finding is not None:
            return True
        if now - self._began > timeout:
            attempt.timed_out = timeout
            return True
        return False
