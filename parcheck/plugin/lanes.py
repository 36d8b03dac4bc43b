"""Runs the tests that may overlap ahead of pytest, so that no set of ranks waits for another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from parcheck.launch.pools import PoolKind
from parcheck.launch.supervisor import Attempt


class Lanes:
    """A thread for each kind of pool, which sees that kind's tests through in order."""

    def __init__(self) -> None:
        self._threads: dict[PoolKind, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "parcheck-lane")
        )
        self.attempts: dict[pytest.Item, Future[Attempt]] = {}

    def add(self, item: pytest.Item, kind: PoolKind, run: Callable[[], Attempt]) -> None:
        self.attempts[item] = self._threads[kind].submit(run)

    def close(self, interrupt: Callable[[], None] | None) -> None:
        """Start no more tests, and wait for those that are running, or `interrupt` them."""
        for attempt in reversed(self.attempts.values()):
            attempt.cancel()
        if interrupt:
            interrupt()
        for thread in self._threads.values():
            thread.shutdown()
