"""A thread that tells the monitor when its rank stands still, and in what.

Only a rank that stands still can be part of a deadlock. Each repeat of the word also shows that
the process is getting CPU time, so the monitor needs no clock and a busy machine fools nobody.
"""

from __future__ import annotations

import ctypes
import dis
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

from parcheck.hooks import torch_private
from parcheck.hooks.frames import Owner, owner_of
from parcheck.watch.log import Stillness
from parcheck.watch.recording.writer import LogWriter

PERIOD = 0.12  # seconds
_PARKING = ("threading.py", "queue.py", "selectors.py", "futures/thread.py", "connection.py")
# The last three are how the watcher itself passes an operation on, and how backward runs.
_ALSO_OPERATIONS = ("format", "replay", "_call", "_go_on", "run_backward")


class _MainThread:
    """A loop can look as if it stood still, since we only ever look at the same point in it."""

    def __init__(self) -> None:
        self._mark = (ctypes.c_ubyte * 128)()  # the size of a sigset_t

    def has_run_python(self) -> bool:
        """Since the last time of asking. If so it has made this call, which clears the mark."""
        if self._mark[0]:
            return False
        self._mark[0] = 1
        if ctypes.pythonapi.Py_AddPendingCall(ctypes.CDLL(None).sigemptyset, self._mark):
            self._mark[0] = 0
        return True


def start(current: Callable[[], LogWriter | None]) -> None:
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    threading.Thread(
        target=_beat, args=(current, others), name="parcheck-heartbeat", daemon=True
    ).start()


def _beat(current: Callable[[], LogWriter | None], ignored: set[int | None]) -> None:
    ignored = {*ignored, threading.get_ident()}
    never = threading.Event()  # tests patch time.sleep
    last, was_still, main = None, False, _MainThread()
    while not never.wait(PERIOD):
        writer = current()
        if writer is None:
            last, was_still = None, False
            continue
        position, stillness = _look(writer, ignored, main)
        if stillness is not None and position == last:
            writer.note("still", *stillness)
            was_still = True
        elif was_still:
            writer.note("moved")
            was_still = False
        last = position


def _look(
    writer: LogWriter, ignored: set[int | None], main: _MainThread
) -> tuple[Any, Stillness | None]:
    blocked, on_channel = dict(writer.blocked), dict(writer.on_channel)
    threads = {thread.ident: thread for thread in threading.enumerate()}
    frames = {
        ident: frame
        for ident, frame in sys._current_frames().items()
        if ident not in ignored
        and ident not in blocked
        and ident not in on_channel
        and not _is_parked(threads.get(ident), frame)
    }
    free = list(frames.values())
    position = (
        id(writer),
        writer.calls,
        blocked,
        on_channel,
        [(frame.f_code, frame.f_lasti) for frame in free],
    )
    # While one thread waits another may yet make the missing call, unless all it does is wait for
    # the first, as backward() does for the thread of a GPU.
    if (blocked or on_channel) and any(
        f.f_code.co_name != torch_private.ENGINE_FRAME for f in free
    ):
        return position, None
    in_operation = (
        writer.has_queued
        and bool(free)
        and all(_is_tensor_operation(frame.f_code, frame.f_lasti) for frame in free)
        and not (threading.main_thread().ident in frames and main.has_run_python())
    )
    return position, Stillness(
        tuple(number for numbers in blocked.values() for number in numbers),
        tuple(rank for ranks in on_channel.values() for rank in ranks),
        bool(free) and all(_in_torch(frame) for frame in free),
        in_operation,
    )


@cache
def _is_tensor_operation(code: CodeType, offset: int) -> bool:
    """Whether this instruction could wait for the GPU, unlike a sleep or a wait for a compiler."""
    *earlier, last = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if "CALL" not in last.opname:  # an operator or a test of truth
        return True
    # What is called was loaded last of all that begins where the call does.
    begins = last.positions and (last.positions.lineno, last.positions.col_offset)
    for each in reversed(earlier):
        place = each.positions and (each.positions.lineno, each.positions.col_offset)
        if each.opname.startswith("LOAD_") and place == begins:
            name = str(each.argval)
            owners = (torch, torch.Tensor, torch.cuda, torch.nn.functional)
            return name in _ALSO_OPERATIONS or (
                name != "wait" and any(name in dir(o) for o in owners)
            )
    return False


def _in_torch(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) in (Owner.TORCH, Owner.PLUMBING)


def _serves_torch(frame: FrameType) -> bool:
    """Whether it is one of torch's helpers, such as the one that listens to compile workers."""
    owners = {owner_of(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)}
    return owners == {Owner.TORCH, Owner.PLUMBING}


def _is_parked(thread: threading.Thread | None, frame: FrameType) -> bool:
    """Whether only another thread can set this one going, or it is a daemon's periodic chore."""
    if thread is not None and thread.name.startswith("parcheck-"):
        return True
    if thread is not None and thread.daemon and _serves_torch(frame):
        return True
    file = frame.f_code.co_filename
    if owner_of(file) is not Owner.PLUMBING or not file.endswith(_PARKING):
        return False
    if frame.f_locals.get("timeout") in (None, -1):
        return True
    return thread is not None and thread.daemon and not isinstance(thread, threading.Timer)
