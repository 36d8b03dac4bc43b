"""Follows each call's Work until it is waited for.

The user gets the backend's own Work. It is the methods of that class that report here, so code
that waits in C++ (DDP, functional collectives) runs exactly as it would unwatched.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from parcheck.hooks import torch_private
from parcheck.results import Cause
from parcheck.watch.guards.buffers import AsyncBuffers
from parcheck.watch.guards.regions import AddressRange
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective
from parcheck.watch.recording import operations
from parcheck.watch.recording.uses import Manner, Use, with_storage
from parcheck.watch.recording.writer import LogWriter

CAUSE = Cause.MISSING_WAIT


@dataclass(eq=False, slots=True)
class Handle:
    """The calls behind one Work: one, or a coalesced batch."""

    call: Call  # the first
    device: torch.device
    is_async: bool  # to the backend
    numbers: list[int] = field(default_factory=list)
    guarded: list[AsyncBuffers] = field(default_factory=list)
    work: Any = None


class Handles:
    def __init__(self, writer: LogWriter):
        self._writer = writer
        self._by_work: dict[int, Handle] = {}
        self._pending: dict[Handle, None] = {}  # those with guarded buffers, oldest first
        self._filling: dict[int, list[AsyncBuffers]] = {}  # by the storage of their outputs
        self._verdicts: list[tuple[torch.Tensor, str]] = []
        self._deliveries: WeakKeyDictionary[dist.Work, Any] = WeakKeyDictionary()  # futures
        self._lock = threading.RLock()

    def guard(self, collective: Collective, handle: Handle) -> Any:
        buffers = AsyncBuffers(collective, self._fail)
        result = buffers.start(collective)
        with self._lock:
            handle.guarded.append(buffers)
            self._pending[handle] = None
            for storage in buffers.storages:
                self._filling.setdefault(storage, []).append(buffers)
            if buffers.storages:
                operations.start(self, first=True)  # a missing wait says more than its race
        return result

    def before_operation(self, stream: int | None = None) -> None:
        pass

    def after_operation(self, began: None, name: str, uses: list[Use]) -> None:
        __tracebackhide__ = True
        for use in uses:
            for buffers in tuple(self._filling.get(use.storage, ())):
                if use.manner is not Manner.UNSEEN and buffers.holds(use.region, wholly=use.partly):
                    buffers.used(name)

    def follow(self, handle: Handle, work: dist.Work | None) -> None:
        if work is None:
            self._complete(handle)
        else:
            handle.work = work  # so that Python keeps handing out this same object
            self._by_work[id(work)] = handle

    def refuse_unfinished(self, collective: Collective) -> None:
        """A collective, too, must not use a result that is still in flight."""
        if not self._filling:
            return
        for tensor, storage in with_storage([collective.inputs, collective.outputs]):
            for buffers in tuple(self._filling.get(storage, ())):
                if buffers.holds(AddressRange.of(tensor)):
                    if not self._in_order(buffers, collective.call):
                        buffers.used(collective.call.op)
                    self.complete_earlier(collective.call, self._writer.calls)

    def wait(self, wait: Callable[..., Any], work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        handle = self._by_work.get(id(work))
        if handle is None:
            try:
                result = wait(work, *args, **kwargs)
            finally:
                self._writer.blocked.pop(threading.get_ident(), None)  # as a blocking call left it
            if self._deliveries and work in self._deliveries:
                self._deliveries[work].wait()
            return result
        # A wait with a timeout ends by itself, so it is no part of a deadlock.
        endless = not any(args) and not any(kwargs.values())
        thread = threading.get_ident()
        if endless and handle.call.stream is None:
            self._writer.blocked[thread] = handle.numbers
            if handle.call.communicator:
                self._writer.note_host_wait(handle.numbers[0])
        elif endless:
            stream = torch_private.current_stream(handle.device)
            for number in handle.numbers:
                self._writer.note("wait", number, stream)
        try:
            result = wait(work, *args, **kwargs)
        except BaseException:
            self._release(handle)
            raise
        finally:
            self._writer.blocked.pop(thread, None)
        self._by_work.pop(id(work), None)
        self._complete(handle)
        self.complete_earlier(handle.call, handle.numbers[0])
        return result

    def synchronize(self, synchronize: Callable[..., None], work: dist.Work) -> None:
        """Under NCCL this orders the streams, as wait() does."""
        handle = self._by_work.get(id(work))
        if handle and handle.call.stream is not None:
            return self.wait(synchronize, work)
        return synchronize(work)

    def is_completed(self, is_completed: Callable[..., bool], work: dist.Work) -> bool:
        completed = is_completed(work)
        if completed and (handle := self._by_work.get(id(work))):
            self._complete(handle)
        return completed and (work not in self._deliveries or self._deliveries[work].done())

    def get_future(self, get_future: Callable[..., Any], work: dist.Work) -> Any:
        if work in self._deliveries:
            return self._deliveries[work]
        future = get_future(work)
        guarded = self._hand_over(work)
        if not any(buffers.runs_on_copies for buffers in guarded):
            return future

        def deliver(done: Any) -> Any:
            value = done.value()
            with torch_private.no_torch_function(), operations.unobserved():
                for buffers in guarded:
                    buffers.deliver()
                    value = buffers.originals(value) if buffers.storages else value
            return value

        self._deliveries[work] = future.then(deliver)
        return self._deliveries[work]

    def result(self, result: Callable[..., Any], work: dist.Work) -> Any:
        """The copies hold the same values as the user's tensors, once those are delivered."""
        tensors = result(work)
        if handle := self._by_work.get(id(work)):
            self._complete(handle)
        return tensors

    def register(self, register: Callable[..., Any], tensor: Any, work: dist.Work) -> None:
        """A custom op leaves the wait to torch's wait_tensor, which would deliver nothing."""
        handle = self._by_work.get(id(work))
        if handle and any(buffers.runs_on_copies for buffers in handle.guarded):
            work.wait()
        self._hand_over(work)
        register(tensor, work)

    def _hand_over(self, work: dist.Work) -> list[AsyncBuffers]:
        """From now on the wait is out of sight."""
        handle = self._by_work.pop(id(work), None)
        if handle is None:
            return []
        for number in handle.numbers:
            self._writer.note("unseen", number)
        return self._release(handle)

    def complete_earlier(self, call: Call, number: int) -> None:
        """A wait for this call covers those before it that the backend keeps in order."""
        if self._pending:
            for handle in list(self._pending):
                issued = handle.work is not None and handle.numbers[0] < number
                if issued and handle.guarded and self._in_order(handle.guarded[0], call):
                    if call.stream is None:
                        handle.work.wait()
                    self._complete(handle)

    def complete_queued(self) -> None:
        """The whole device was synchronised."""
        for handle in list(self._pending):
            if handle.call.stream is not None:
                self._complete(handle)

    def close(self, failed: bool) -> None:
        # gloo stops reading from a peer whose message finds its receive gone.
        if any(handle.call.is_p2p for handle in self._by_work.values()):
            self._writer.note("dropped")
        for handle in list(self._pending):
            # After a failure, a handle that is still held may simply not have had its turn.
            forgotten = not failed or sys.getrefcount(handle.work) <= 2
            for buffers in self._release(handle):
                queued_send = buffers.call.stream is not None and not buffers.storages
                if forgotten and buffers.by_user and not queued_send:
                    headline = f"an async {buffers.call.op} was never waited for"
                    self._writer.note("found", CAUSE, buffers.message(headline))
                elif buffers.runs_on_copies:
                    with suppress(RuntimeError):  # a library's prefetch, say: leave it no NaN
                        handle.work.get_future().then(lambda _, buffers=buffers: buffers.deliver())
        for written, message in self._verdicts:
            if not failed and written.item():
                self._writer.note("found", CAUSE, message)

    def _release(self, handle: Handle) -> list[AsyncBuffers]:
        with self._lock:
            guarded, handle.guarded = handle.guarded, []
            self._pending.pop(handle, None)
            for buffers in guarded:
                for storage in buffers.storages:
                    self._filling[storage].remove(buffers)
                    if not self._filling[storage]:
                        del self._filling[storage]
            if not self._filling:
                operations.stop(self)
        return guarded

    def _complete(self, handle: Handle) -> None:
        __tracebackhide__ = True
        if not handle.guarded:
            return
        with torch_private.no_torch_function(), operations.unobserved():
            for buffers in self._release(handle):
                written = buffers.was_written()
                buffers.deliver()
                if isinstance(written, torch.Tensor):
                    self._verdicts.append((written, _overwritten(buffers)))
                elif written:
                    self._fail(_overwritten(buffers))

    def _in_order(self, buffers: AsyncBuffers, later: Call) -> bool:
        """NCCL runs a communicator's calls in order. Libraries count on that on gloo as well."""
        call, rank = buffers.call, self._writer.identity[0]
        if call.group != later.group or (call.stream is None) != (later.stream is None):
            return False
        if call.stream is None and buffers.by_user:
            return False
        if call.stream is not None and call.communicator:
            return call.communicator_of(rank) == later.communicator_of(rank)
        return not (call.is_p2p or later.is_p2p)

    def _fail(self, message: str) -> NoReturn:
        __tracebackhide__ = True
        self._writer.fail(CAUSE, message)


def _overwritten(buffers: AsyncBuffers) -> str:
    return buffers.message(f"a buffer of {buffers.call.op} was changed before wait()")
