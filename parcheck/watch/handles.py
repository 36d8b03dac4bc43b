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

from parcheck import torch_private
from parcheck.watch import traps
from parcheck.watch.flights import Flight
from parcheck.watch.journal import Journal
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective
from parcheck.watch.traps import Span

CAUSE = "missing-wait"


@dataclass(eq=False, slots=True)
class Handle:
    """The calls behind one Work: one, or a coalesced batch."""

    call: Call  # the first
    device: torch.device
    numbers: list[int] = field(default_factory=list)
    flights: list[Flight] = field(default_factory=list)
    work: Any = None


class Handles:
    def __init__(self, journal: Journal):
        self._journal = journal
        self._by_work: dict[int, Handle] = {}
        self._flying: dict[Handle, None] = {}  # those with flights, oldest first
        self._filling: dict[int, list[Flight]] = {}  # by the storage of their outputs
        self._verdicts: list[tuple[torch.Tensor, str]] = []
        self._deliveries: WeakKeyDictionary[dist.Work, Any] = WeakKeyDictionary()  # futures
        self._lock = threading.RLock()

    def take_off(self, collective: Collective, handle: Handle) -> Any:
        flight = Flight(collective, self._fail)
        result = flight.start(collective)
        with self._lock:
            handle.flights.append(flight)
            self._flying[handle] = None
            for storage in flight.storages:
                self._filling.setdefault(storage, []).append(flight)
        return result

    def follow(self, handle: Handle, work: dist.Work | None) -> None:
        if work is None:
            self._land(handle)
        else:
            handle.work = work  # so that Python keeps handing out this same object
            self._by_work[id(work)] = handle

    def refuse_unfinished(self, collective: Collective) -> None:
        """A collective, too, must not use a result that is still in flight."""
        if not self._filling:
            return
        for tensor in (*collective.inputs, *collective.outputs):
            if tensor.layout is torch.strided:
                for flight in list(self._filling.get(tensor.untyped_storage().data_ptr(), ())):
                    if not flight.holds(Span.of(tensor)):
                        continue
                    if not _in_order(flight, collective.call):
                        flight.used(collective.call.op)
                    self.land_earlier(collective.call, self._journal.calls)

    def wait(self, wait: Callable[..., Any], work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        handle = self._by_work.get(id(work))
        if handle is None:
            try:
                result = wait(work, *args, **kwargs)
            finally:
                self._journal.blocked.pop(threading.get_ident(), None)  # as a blocking call left it
            if self._deliveries and work in self._deliveries:
                self._deliveries[work].wait()
            return result
        # A wait with a timeout ends by itself, so it is no part of a deadlock.
        endless = not any(args) and not any(kwargs.values())
        thread = threading.get_ident()
        if endless and handle.call.stream is None:
            self._journal.blocked[thread] = handle.numbers
        elif endless:
            stream = torch_private.current_stream(handle.device)
            for number in handle.numbers:
                self._journal.note("wait", number, stream)
        try:
            result = wait(work, *args, **kwargs)
        except BaseException:
            self._release(handle)
            raise
        finally:
            self._journal.blocked.pop(thread, None)
        self._by_work.pop(id(work), None)
        self._land(handle)
        self.land_earlier(handle.call, handle.numbers[0])
        return result

    def synchronize(self, synchronize: Callable[..., None], work: dist.Work) -> None:
        """Under NCCL this orders the streams, as wait() does."""
        handle = self._by_work.get(id(work))
        if handle and handle.call.stream is not None:
            return self.wait(synchronize, work)
        return synchronize(work)

    block_current_stream = synchronize

    def is_completed(self, is_completed: Callable[..., bool], work: dist.Work) -> bool:
        completed = is_completed(work)
        if completed and (handle := self._by_work.get(id(work))):
            self._land(handle)
        return completed and (work not in self._deliveries or self._deliveries[work].done())

    def get_future(self, get_future: Callable[..., Any], work: dist.Work) -> Any:
        if work in self._deliveries:
            return self._deliveries[work]
        future = get_future(work)
        flights = self._hand_over(work)
        if not any(flight.runs_on_copies for flight in flights):
            return future

        def deliver(done: Any) -> Any:
            value = done.value()
            with torch_private.no_torch_function():
                for flight in flights:
                    flight.deliver()
                    value = flight.originals(value) if flight.storages else value
            return value

        self._deliveries[work] = future.then(deliver)
        return self._deliveries[work]

    def result(self, result: Callable[..., Any], work: dist.Work) -> Any:
        """The copies hold the same values as the user's tensors, once those are delivered."""
        tensors = result(work)
        if handle := self._by_work.get(id(work)):
            self._land(handle)
        return tensors

    def register(self, register: Callable[..., Any], tensor: Any, work: dist.Work) -> None:
        """A custom op leaves the wait to torch's wait_tensor, which would deliver nothing."""
        handle = self._by_work.get(id(work))
        if handle and any(flight.runs_on_copies for flight in handle.flights):
            work.wait()
        self._hand_over(work)
        register(tensor, work)

    def _hand_over(self, work: dist.Work) -> list[Flight]:
        """From now on the wait is out of sight."""
        handle = self._by_work.pop(id(work), None)
        if handle is None:
            return []
        for number in handle.numbers:
            self._journal.note("unseen", number)
        return self._release(handle)

    def land_earlier(self, call: Call, number: int) -> None:
        """A wait for this call covers those before it that the backend keeps in order."""
        if self._flying:
            for handle in list(self._flying):
                issued = handle.work is not None and handle.numbers[0] < number
                if issued and handle.flights and _in_order(handle.flights[0], call):
                    if call.stream is None:
                        handle.work.wait()
                    self._land(handle)

    def land_queued(self) -> None:
        """The whole device was synchronised."""
        for handle in list(self._flying):
            if handle.call.stream is not None:
                self._land(handle)

    def close(self, failed: bool) -> None:
        # gloo stops reading from a peer whose message finds its receive gone.
        if any(handle.call.is_p2p for handle in self._by_work.values()):
            self._journal.note("dropped")
        for handle in list(self._flying):
            # After a failure, a handle that is still held may simply not have had its turn.
            forgotten = not failed or sys.getrefcount(handle.work) <= 2
            for flight in self._release(handle):
                queued_send = flight.call.stream is not None and not flight.storages
                if forgotten and flight.by_user and not queued_send:
                    headline = f"an async {flight.call.op} was never waited for"
                    self._journal.note("found", CAUSE, flight.message(headline))
                elif flight.runs_on_copies:
                    with suppress(RuntimeError):  # a library's prefetch, say: leave it no NaN
                        handle.work.get_future().then(lambda _, flight=flight: flight.deliver())
        for written, message in self._verdicts:
            if not failed and written.item():
                self._journal.note("found", CAUSE, message)

    def _release(self, handle: Handle) -> list[Flight]:
        with self._lock:
            flights, handle.flights = handle.flights, []
            self._flying.pop(handle, None)
            for flight in flights:
                traps.lift(flight)
                for storage in flight.storages:
                    self._filling[storage].remove(flight)
                    if not self._filling[storage]:
                        del self._filling[storage]
        return flights

    def _land(self, handle: Handle) -> None:
        __tracebackhide__ = True
        if not handle.flights:
            return
        with torch_private.no_torch_function():
            for flight in self._release(handle):
                written = flight.was_written()
                flight.deliver()
                if isinstance(written, torch.Tensor):
                    self._verdicts.append((written, _overwritten(flight)))
                elif written:
                    self._fail(_overwritten(flight))

    def _fail(self, message: str) -> NoReturn:
        __tracebackhide__ = True
        self._journal.fail(CAUSE, message)


def _overwritten(flight: Flight) -> str:
    return flight.message(f"a buffer of {flight.call.op} was changed before wait()")


def _in_order(flight: Flight, later: Call) -> bool:
    """NCCL runs a group's calls in order. Libraries count on that, and do so on gloo as well."""
    call = flight.call
    if call.group != later.group or (call.stream is None) != (later.stream is None):
        return False
    return call.stream is not None or not (flight.by_user or call.is_p2p or later.is_p2p)
