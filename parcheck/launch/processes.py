"""Ties the life of a process to that of the one that started it."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def die_with(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, even from a session of its own."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def kill_descendants(spare: int = 0) -> None:
    """Kill our children but `spare`. After `adopt_orphans`, theirs come to us and follow."""
    done = {spare}
    while children := [child for child in psutil.Process().children() if child.pid not in done]:
        done.update(child.pid for child in children)
        killed = []
        for child in children:
            with suppress(psutil.Error):  # it has gone, or it has become another user's
                child.kill()
                killed.append(child.pid)
        for pid in killed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
