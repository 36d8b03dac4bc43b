"""What controllers that run side by side (pytest -n) share: a folder, and turns at the GPUs.

Both rest on file locks, which the system frees when their holder dies.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from pathlib import Path
from time import sleep

from parcheck.launch.machine import temporary_folder


class SharedFolder:
    """Held by the process that started the controllers. Their ranks end when it lets go."""

    def __init__(self) -> None:
        self.path = temporary_folder()
        self._lock = _try_lock(self.path / "owner.lock", fcntl.LOCK_EX)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)


def is_held(folder: Path) -> bool:
    """Whether a SharedFolder's owner is still there. If it was killed, this clears up for it."""
    try:
        lock = _try_lock(folder / "owner.lock", fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    if lock is not None:
        os.close(lock)
        shutil.rmtree(folder, ignore_errors=True)
    return lock is None


def _try_lock(path: Path, kind: int) -> int | None:
    lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


class GpuLease:
    """Whole GPUs, for as long as a controller has ranks on them."""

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
                lock = _try_lock(self._folder / f"gpu{gpu}.lock", fcntl.LOCK_EX)
                if lock is not None:
                    self._locks[gpu] = lock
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
