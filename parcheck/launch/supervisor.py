"""Sees one job through on a pool, and decides when to stop waiting for it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from parcheck.launch import machine
from parcheck.launch.messages import (
    Ended,
    Job,
    Message,
    Paused,
    Raised,
    Result,
    Resumed,
    SearchBegan,
    SearchEnded,
)
from parcheck.launch.output import LastOutput
from parcheck.launch.pool import Pool
from parcheck.results import CallPairing, Comparison
from parcheck.watch.monitor import Hazard, Monitor

POLL_SECONDS = 0.05
# In a large world one look at the logs is slow. Looking takes no more of a core than this.
_WATCHER_SHARE = 0.2
# How long the others get to finish by themselves after a rank has...
AFTER_CRASH = 0.25
AFTER_RAISE = 0.8
# How long a rank that has raised gets to send its result, and all of them to clean up.
WIND_DOWN = 30.0


@dataclass
class Attempt:
    """What the ranks said and did. The dicts are by rank, in order of arrival."""

    world: int
    results: dict[int, Result] = field(default_factory=dict)  # the latest of each rank
    done: set[int] = field(default_factory=set)
    raised: dict[int, float] = field(default_factory=dict)  # when
    ended: dict[int, str] = field(default_factory=dict)  # "was killed by SIGSEGV"
    crashed_first: bool = False  # before any rank had raised
    last_output: dict[int, LastOutput] = field(default_factory=dict)  # of those not done
    finding: Hazard | None = None
    timed_out: float | None = None  # the limit that passed
    recent: dict[int, list[str]] = field(default_factory=dict)  # collectives, after a failure
    pairings: dict[int, list[CallPairing | None]] = field(default_factory=dict)  # of those
    searches: dict[int, SearchBegan] = field(default_factory=dict)  # those that never ended
    finding_before_search: bool = False
    warnings: list[str] = field(default_factory=list)  # the watcher's
    doubts: list[Comparison] = field(default_factory=list)  # what makes a pass weak
    full_disk: str = ""  # after a failure, if the ranks' folder has no room left
    seconds: float = 0.0

    @property
    def complete(self) -> bool:
        return len(self.done) == self.world and not self.ended

    def pending(self) -> set[int]:
        return set(range(self.world)) - self.done - self.ended.keys()


class Supervisor:
    """`on_message(rank, message)` gets a program's own messages, and may return an answer."""

    def __init__(
        self,
        pool: Pool,
        monitor: Monitor | None = None,
        on_message: Callable[[int, Message], Message | None] | None = None,
    ):
        self._pool = pool
        self._monitor = monitor
        self._on_message = on_message
        self._attempt = Attempt(pool.world)
        self._paused_ranks: set[int] = set()
        self._began = self._now = time.monotonic()
        self._next_look = self._now + POLL_SECONDS
        self._paused_seconds = 0.0
        self._shortened = math.inf
        self._crashed_at: float | None = None
        self._raised_at: float | None = None
        self._search_began_at: dict[int, float] = {}

    def run(self, job: Job, timeout: float) -> Attempt:
        attempt = self._attempt
        job.group_count = self._pool.group_count
        self._pool.broadcast(job)
        while attempt.pending() and not self._out_of_patience(timeout):
            events = self._pool.events(POLL_SECONDS)
            self._tick()
            for rank, message in events:
                self._hear(rank, message)
            if self._now >= self._next_look:
                self._ask_watcher()
        self._ask_watcher()
        attempt.seconds = self._now - self._began
        if attempt.raised or not attempt.complete:
            attempt.full_disk = machine.full_disk(self._pool.folder)
        if not attempt.complete:
            attempt.last_output = self._pool.last_output(set(range(attempt.world)) - attempt.done)
        return attempt

    def give_up_in(self, seconds: float) -> None:
        """Shorten the timeout of the job that is running."""
        self._shortened = self._now - self._began + seconds

    def _tick(self) -> None:
        now = time.monotonic() - self._paused_seconds
        if self._paused_ranks:
            self._paused_seconds += now - self._now
        else:
            self._now = now

    def _hear(self, rank: int, message: Message) -> None:
        attempt = self._attempt
        match message:
            case Result():
                attempt.results[rank] = message
                if message.done:
                    attempt.done.add(rank)
                    self._pool.group_count = max(self._pool.group_count, message.group_count)
            case Raised(at):
                attempt.raised[rank] = at
                self._raised_at = self._now
            case Ended(how):
                attempt.ended[rank] = how
                self._paused_ranks.discard(rank)
                if self._crashed_at is None:
                    self._crashed_at, attempt.crashed_first = self._now, not attempt.raised
            case SearchBegan():
                if not attempt.searches:
                    self._ask_watcher()
                    attempt.finding_before_search = attempt.finding is not None
                attempt.searches[rank], self._search_began_at[rank] = message, self._now
            case SearchEnded():
                attempt.searches.pop(rank, None)
            case Paused():
                self._paused_ranks.add(rank)
            case Resumed():
                self._paused_ranks.discard(rank)
            case _ if self._on_message and (answer := self._on_message(rank, message)):
                self._tick()
                self._pool.send(rank, answer)

    def _ask_watcher(self) -> None:
        attempt, before = self._attempt, time.thread_time()
        if self._monitor and attempt.finding is None:
            attempt.finding = self._monitor.finding()
        cost = time.thread_time() - before
        self._next_look = self._now + max(POLL_SECONDS, cost / _WATCHER_SHARE)

    def _out_of_patience(self, timeout: float) -> bool:
        attempt, now = self._attempt, self._now
        if self._paused_ranks:
            return False
        if self._raised_at is not None:
            winding_down = now - self._raised_at < WIND_DOWN
            told = {rank for rank, result in attempt.results.items() if result.errors}
            if attempt.pending() & attempt.raised.keys() - told:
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
        limits = [(self._search_began_at[r], each.seconds) for r, each in attempt.searches.items()]
        for began, seconds in [*limits, (self._began, min(timeout, self._shortened))]:
            if now - began > seconds:
                attempt.timed_out = seconds
                return True
        return False
