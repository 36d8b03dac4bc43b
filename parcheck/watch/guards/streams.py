"""Fails a stream race every time, whether or not the GPU happens to run the two in the right order.

torch reports its events, synchronisations and allocations, from C++ too. With the operations and
collectives that the recorder sees, those are all that `races` needs.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NoReturn

from parcheck.hooks import frames, torch_private
from parcheck.results import Cause
from parcheck.watch.guards.gpu import GpuActivity
from parcheck.watch.guards.races import (
    DEFAULT_STREAM,
    HOST,
    Access,
    Communicator,
    Memory,
    Race,
    Stream,
    StreamOrder,
)
from parcheck.watch.guards.regions import AddressRange
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective
from parcheck.watch.recording import operations
from parcheck.watch.recording.uses import Use, with_storage

CAUSE = Cause.STREAM_RACE
# Code with none of these names has one stream, and a host that waits for each of its copies.
TELLING_NAMES = frozenset(
    {"Stream", "ExternalStream", "wait_stream", "wait_event", "non_blocking", "pin_memory"}
)
_COPIES = ("copy_", "to", "_foreach_copy_", "type_as")
# The user cannot mend how FSDP orders its own streams.
_FSDP = "at torch/distributed/fsdp/"
# Nor that Lightning makes DDP, which broadcasts the weights, on a stream that nothing waits for.
_DDP_START = "at torch/distributed/utils.py"
_CALLS_KEPT = 256


class _Thread(threading.local):
    inside: Communicator | None = None  # whose async call it is making
    is_aside = False
    launch: tuple[Stream, int] | None = None  # of the call that it is making


class StreamGuard:
    """The guard of one test. It does nothing until `start`."""

    def __init__(self, gpu: GpuActivity, rank: int, fail: Callable[[str, str], NoReturn]):
        self.is_on = False
        self._gpu = gpu
        self._rank = rank
        self._fail = fail
        self._order = StreamOrder()
        self._memory = Memory(self._order)
        # torch reports from any thread and from destructors, so its reports only queue up.
        self._reports: deque[tuple[Any, ...]] = deque()
        self._lock = threading.RLock()
        self._thread = _Thread()
        self._numbers: dict[Stream, int] = {}
        self._calls: deque[tuple[Stream, int, int]] = deque(maxlen=_CALLS_KEPT)  # time, number

    def start(self) -> None:
        if not self._gpu.is_in_use():
            return
        if not self.is_on:
            self.is_on = True
            self._gpu.report_to(self.report)
        operations.start(self)

    def close(self) -> None:
        if self.is_on:
            self.is_on = False
            operations.stop(self)
            self._gpu.report_to(None)

    def report(self, kind: str, *values: Any) -> None:
        """The kinds are `StreamOrder`'s methods, and "allocate", "free" and "unpin"."""
        # NCCL's stream comes from the same pool as the user's, and may be one of them by chance.
        if (inside := self._thread.inside) and kind in ("record", "wait_event") and values[1:]:
            if kind == "record":
                self._reports.append((kind, values[0], inside))
        elif kind == "allocate":
            self._reports.append((kind, *values, self._gpu.current_stream()))
        elif self._thread.is_aside and kind.startswith("wait_") and not values[1:]:
            pass  # the host's wait is not the user's
        elif self.is_on:
            self._reports.append((kind, *values))

    def before_operation(self) -> tuple[Stream, int] | None:
        # During a capture nothing runs, and the replay is out of sight.
        if self._thread.is_aside or self._gpu.is_capturing():
            return None
        with self._lock:
            self._catch_up()
            stream = self._gpu.current_stream()
            return stream, self._order.launch(stream)

    def after_operation(self, began: tuple[Stream, int] | None, name: str, uses: list[Use]) -> None:
        __tracebackhide__ = True
        # A graph keeps the state of its random numbers in order by other means than events.
        if (
            began
            and uses
            and not frames.caller(sys._getframe()).endswith(torch_private.GRAPHS_FILE)
        ):
            self._access(*began, name, uses)

    @contextmanager
    def collective(self, collective: Collective) -> Iterator[None]:
        __tracebackhide__ = True
        self._thread.launch = None
        # A send from C++ may be in a batch, whose end we would not see.
        is_hidden = collective.call.is_p2p and collective.call.waiting == "unseen"
        if not self.is_on or is_hidden or not (began := self.before_operation()):
            yield
            return
        (stream, time), call = began, collective.call
        own = self._communicator(call)
        with self._lock:
            if call.stream is not None and collective.is_async:
                self._order.wait_stream(stream, own)
                stream, time = own, self._order.launch(own)
            elif call.stream is not None:  # NCCL runs a communicator's calls in order
                self._order.wait_stream(own, stream)
        uses = [Use(*each, False) for each in with_storage(collective.inputs)]
        uses += [Use(*each, True) for each in with_storage(collective.outputs)]
        self._access(stream, time, call.op, uses)
        self._thread.launch = None if call.stream is None else (stream, time)
        with self.inside(call) if stream == own else nullcontext():
            yield

    def calls_before(self) -> list[int]:
        """Within `collective`: the last call on each other stream that events make it wait for."""
        if self._thread.launch is None:
            return []
        with self._lock:
            own = self._gpu.current_stream()
            awaited = (c for c in self._calls if c[1] <= self._order.awaited(c[0], own))
            return list({other: n for other, _, n in awaited if other != own}.values())

    def number_call(self, number: int) -> None:
        if self._thread.launch is not None:
            with self._lock:
                self._calls.append((*self._thread.launch, number))

    @contextmanager
    def inside(self, call: Call) -> Iterator[None]:
        """The events recorded in here mark the end of this async call."""
        self._thread.inside = None if call.stream is None else self._communicator(call)
        try:
            yield
        finally:
            self._thread.inside = None

    @property
    def is_aside(self) -> bool:
        return self._thread.is_aside

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Every stream has finished in here, and nothing done in here counts as an order."""
        was_aside, self._thread.is_aside = self._thread.is_aside, self.is_on
        try:
            if self.is_on and not self._gpu.is_capturing():
                self._gpu.synchronize()
            yield
        finally:
            self._thread.is_aside = was_aside

    def follow(self, call: Call, work: object) -> None:
        self.report("record", ("work", id(work)), self._communicator(call))

    def has_completed(self, work: object) -> None:
        self.report("wait_event", ("work", id(work)))

    def _communicator(self, call: Call) -> Communicator:
        return Communicator(*call.communicator_of(self._rank))

    def _access(self, stream: Stream, time: int, name: str, uses: list[Use]) -> None:
        __tracebackhide__ = True
        gpu, races, where = self._gpu, [], ""
        on_gpu = [gpu.holds(use.tensor) for use in uses]
        is_copy = name in _COPIES and any(on_gpu)
        with self._lock:
            self._catch_up()
            for (tensor, address, writes, partly), is_on_gpu in zip(uses, on_gpu, strict=True):
                by = stream
                if is_on_gpu:
                    pass
                elif is_copy and gpu.copies_directly(tensor):
                    if address not in self._memory:
                        weakref.finalize(tensor.untyped_storage(), self.report, "unpin", address)
                else:
                    if is_copy and writes:  # into pageable memory: the host waits for it
                        self._order.wait_stream(stream)
                    if address not in self._memory:
                        continue
                    by = HOST
                if not where:
                    name, where = operations.what(name), operations.where()
                access = Access(by, time, AddressRange.of(tensor), writes, partly, name, where)
                races += self._memory.races(address, tensor.untyped_storage().nbytes(), access)
        for race in races:
            places = race.first.where, where
            is_fsdp = all(place.startswith(_FSDP) for place in places)
            if not (is_fsdp or any(place.startswith(_DDP_START) for place in places)):
                self._fail(CAUSE, self._message(race))

    def _catch_up(self) -> None:
        if not self._reports:
            return
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        held_back = cache(self._gpu.is_held_back)
        allocations = [at for at, (kind, *_) in enumerate(reports) if kind == "allocate"]

        def is_held_back(at: int, address: int) -> bool:
            # An allocation lets go of the blocks whose streams are done, and so hides the answer.
            return bool(allocations and at < allocations[-1]) or held_back()(address)

        for at, (kind, *values) in enumerate(reports):
            if kind == "free":
                self._memory.free(values[0], partial(is_held_back, at, values[0]))
            elif kind == "unpin":
                self._memory.forget(*values)
            else:
                getattr(self._memory if kind == "allocate" else self._order, kind)(*values)

    def _message(self, race: Race) -> str:
        first, second = race.first, race.second
        early, late = self._name(first.stream), self._name(second.stream)
        doing = "writing" if first.writes else "reading"
        headline = f"{late} {'writes' if second.writes else 'reads'} what {early} may be {doing}"
        if race.freed:
            headline = f"{late} reuses freed memory that {early} may still be {doing}"
            fix = (
                "freed memory is reused in the order of the stream that allocated it, and no other."
                "\nCall tensor.record_stream() with each other stream that uses it, or wait first."
            )
        elif second.stream == HOST:
            fix = (
                "a non_blocking copy returns before it has run.\n"
                "Synchronize its stream, or an event recorded after it, before the host goes on."
            )
        elif isinstance(first.stream, Communicator):
            fix = (
                "wait() holds back only the stream on which it is called.\n"
                "Call it on the stream that uses the tensor, or make that stream wait as well."
            )
        else:
            fix = (
                "nothing orders the two, so they are right only by luck.\n"
                "Make the second's stream wait for the first's, with wait_stream or an event."
            )
        rows = [
            f"  {label:9} {each.what}() {'writes' if each.writes else 'reads'} it {each.where}"
            for label, each in (("first", first), ("second", second))
        ]
        return "\n".join([headline, *rows, "  cause     " + fix.replace("\n", "\n" + " " * 12)])

    def _name(self, stream: Stream) -> str:
        if isinstance(stream, Communicator):
            return "NCCL's stream"
        if stream in (HOST, DEFAULT_STREAM):
            return "the host" if stream == HOST else "the default stream"
        return f"side stream {self._numbers.setdefault(stream, len(self._numbers) + 1)}"
