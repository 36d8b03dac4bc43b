"""A thread that tells the monitor when its rank stands still, and in what.

Only a rank that stands still can be part of a deadlock. Each repeat of the word also shows that
the process is getting CPU time, so the monitor needs no clock and a busy machine fools nobody.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from parcheck import torch_private
from parcheck.watch.log import Stillness
from parcheck.watch.recording.sites import Owner, owner_of
from parcheck.watch.recording.writer import LogWriter

PERIOD = 0.12  # seconds
_PARKING = ("threading.py", "queue.py", "selectors.py", "futures/thread.py", "connection.py")


def start(current: Callable[[], LogWriter | None]) -> None:
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    threading.Thread(
        target=_beat, args=(current, others), name="parcheck-heartbeat", daemon=True
    ).start()


def _beat(current: Callable[[], LogWriter | None], ignored: set[int | None]) -> None:
    ignored = {*ignored, threading.get_ident()}
    never = threading.Event()  # tests patch time.sleep
    last, was_still = None, False
    while not never.wait(PERIOD):
        writer = current()
        if writer is None:
            last, was_still = None, False
            continue
        position, stillness = _look(writer, ignored)
        if stillness is not None and position == last:
            writer.note("still", *stillness)
            was_still = True
        elif was_still:
            writer.note("moved")
            was_still = False
        last = position


def _look(writer: LogWriter, ignored: set[int | None]) -> tuple[Any, Stillness | None]:
    blocked, on_channel = dict(writer.blocked), dict(writer.on_channel)
    threads = {thread.ident: thread for thread in threading.enumerate()}
    free = [
        frame
        for ident, frame in sys._current_frames().items()
        if ident not in ignored
        and ident not in blocked
        and ident not in on_channel
        and not _is_parked(threads.get(ident), frame)
    ]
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
    return position, Stillness(
        tuple(number for numbers in blocked.values() for number in numbers),
        tuple(rank for ranks in on_channel.values() for rank in ranks),
        bool(free) and all(_in_torch(frame) for frame in free),
    )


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
