"""Turns at the GPUs, for controllers that run side by side (pytest -n)."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path
from time import sleep


class GpuLease:
    """Whole GPUs, held through file locks, which the system frees if the holder dies."""

    def __init__(self, count: int, folder: Path | None):
        self._count = count
        self._folder = folder
        self._locks: dict[int, int] = {}

    def try_for(self, world: int) -> list[int] | None:
        """The GPUs for a pool: one a rank, or all there are. None while others hold them."""
        wanted = min(world, self._count)
        if self._folder is None:
            return list(range(wanted))
        for gpu in range(self._count):
            if len(self._locks) < wanted and gpu not in self._locks:
                lock = os.open(self._folder / f"gpu{gpu}.lock", os.O_CREAT | os.O_RDWR, 0o600)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._locks[gpu] = lock
                except BlockingIOError:
                    os.close(lock)
        return sorted(self._locks)[:wanted] if len(self._locks) >= wanted else None

    def wait_for(self, world: int) -> list[int]:
        """Holds nothing while it waits, so two that wait cannot block each other.

        The wait is as bounded as the holder's tests are.
        """
        while (gpus := self.try_for(world)) is None:
            self.release()
            sleep(0.05 + os.getpid() % 50 / 1000)
        return gpus

    def release(self) -> None:
        while self._locks:
            os.close(self._locks.popitem()[1])
