"""Fails a stream race every time, whether or not the GPU happens to run the two in the right order.

torch reports its events, synchronisations and allocations, from C++ too. With the operations and
collectives that the recorder sees, those are all that `races` needs.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any

from parcheck.hooks import frames, torch_private
from parcheck.watch.guards.accesses import Accesses
from parcheck.watch.guards.gpu import GpuActivity
from parcheck.watch.guards.races import DEFAULT_STREAM, HOST, Communicator, Stream, StreamOrder
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective
from parcheck.watch.recording import launches, operations, symmetric
from parcheck.watch.recording.symmetric import Mapped, SymmetricBuffer
from parcheck.watch.recording.uses import Manner, Use, with_storage
from parcheck.watch.recording.writer import LogWriter

# Code with none of these names has one stream, and a host that waits for each of its copies.
TELLING_NAMES = frozenset(
    {"Stream", "ExternalStream", "wait_stream", "wait_event", "non_blocking", "pin_memory"}
    | {"rendezvous", "get_symm_mem_workspace", "_SymmetricMemory"}
    # Only these let the user's code run while FSDP's own streams do.
    | {"register_hook", "register_post_accumulate_grad_hook", "register_full_backward_hook"}
    | {"set_all_reduce_hook", "unshard"}
)
_CALLS_KEPT = 256


class _Thread(threading.local):
    inside: Communicator | None = None  # whose async call it is making
    is_aside = False
    launch: tuple[Stream, int] | None = None  # of the call that it is making


class StreamGuard:
    """The guard of one test. It does nothing until `start`."""

    def __init__(self, gpu: GpuActivity, writer: LogWriter):
        self.is_on = False
        self._gpu = gpu
        self._rank = writer.identity[0]
        self._writer = writer
        self._order = StreamOrder()
        self._accesses = Accesses(gpu, self._order, writer, self.report)
        self._memory, self._shared = self._accesses.memory, self._accesses.shared
        # torch reports from any thread and from destructors, so its reports only queue up.
        self._reports: deque[tuple[Any, ...]] = deque()
        self._lock = threading.RLock()
        self._thread = _Thread()
        self._calls: deque[tuple[Stream, int, int]] = deque(maxlen=_CALLS_KEPT)  # time, number

    def start(self, *, late: bool = False) -> None:
        """Follow this thread. A `late` guard may have missed some of the test's operations."""
        if not self.is_on:
            self.is_on = True
            self._accesses.unseen_until = self._order.launch(DEFAULT_STREAM) if late else 0
            self._gpu.report_to(self.report)
        operations.start(self)

    def close(self) -> None:
        if self.is_on:
            self.is_on = False
            operations.stop(self)
            self._gpu.report_to(None)
            self._shared.write(self._writer)

    def report(self, kind: str, *values: Any) -> None:
        """The kinds are `StreamOrder`'s methods, and "allocate", "free" and "unpin"."""
        # NCCL's stream comes from the same pool as the user's, and may be one of them by chance.
        if (inside := self._thread.inside) and kind in ("record", "wait_event") and values[1:]:
            if kind == "record":
                self._reports.append((kind, values[0], inside))
        elif kind == "allocate":
            self._reports.append((kind, *values, self._gpu.current_stream()))
        elif kind.startswith("wait_") and not values[1:] and self._is_not_the_users():
            pass  # the host's wait is not the user's
        elif self.is_on:
            self._reports.append((kind, *values))

    def before_operation(self, stream: int | None = None) -> tuple[Stream, int] | None:
        # During a capture nothing runs, and the replay is out of sight.
        if self._is_not_the_users() or not self._gpu.is_in_use() or self._gpu.is_capturing():
            return None
        with self._lock:
            self._catch_up()
            stream = self._gpu.current_stream() if stream is None else stream
            return stream, self._order.launch(stream)

    def _is_not_the_users(self) -> bool:
        return self._thread.is_aside or launches.is_compiling()

    def after_operation(self, began: tuple[Stream, int] | None, name: str, uses: list[Use]) -> None:
        __tracebackhide__ = True
        # A graph keeps the state of its random numbers in order by other means than events.
        if not began or frames.caller(sys._getframe()).endswith(torch_private.GRAPHS_FILE):
            return
        stream, time = began
        with self._lock:
            self._catch_up()
            if uses and uses[0].manner is Manner.COLLECTIVE:
                ranks = symmetric.members(use.storage for use in uses)
                self._shared.meet(stream, time, f"collective {ranks}", ranks, ranks)
            for step, its_uses in groupby(uses, attrgetter("step")):
                time = self._order.launch(stream) if step else time
                self._accesses.add(stream, time, name, list(its_uses))

    def meet(self, name: str, to: Sequence[int], awaited: Sequence[int], *, on_host: bool) -> None:
        """Note a signal to some ranks and a wait for some, on the current stream or the host."""
        with self._lock:
            self._catch_up()
            stream = HOST if on_host else self._gpu.current_stream()
            time = self._order.launch(stream)
            self._shared.meet(stream, time, name, to, awaited)
            if not on_host and not awaited:  # put_signal, for which a kernel may be spinning
                self._shared.set_flag(stream, self._order.clock(stream, time))

    def share(self, buffer: SymmetricBuffer, storage: object) -> None:
        """Note a buffer's first rendezvous, and what this rank has done to its own part so far."""
        start = buffer.addresses[buffer.ranks.index(self._rank)]
        with self._lock:
            self.meet(f"rendezvous {buffer.ranks}", buffer.ranks, buffer.ranks, on_host=True)
            for access in self._memory.accesses(start):
                self._shared.use_buffer(access, Mapped(buffer, self._rank, start, is_pad=False))
        for address in buffer.addresses:  # torch does not report that it frees these
            weakref.finalize(storage, self.report, "unpin", address)

    @contextmanager
    def collective(self, collective: Collective) -> Iterator[None]:
        __tracebackhide__ = True
        self._thread.launch = None
        call = collective.call
        # A send from C++ may be in a batch, whose end we would not see.
        is_hidden = call.is_p2p and call.waiting == "unseen"
        began = self.before_operation() if self.is_on and not is_hidden else None
        if not began:
            self.meet(*_as_signal(call, self._rank), on_host=True)
            yield
            return
        stream, time = began
        own = self._communicator(call)
        with self._lock:
            if call.stream is not None and collective.is_async:
                self._order.wait_stream(stream, own)
                stream, time = own, self._order.launch(own)
            elif call.stream is not None:  # NCCL runs a communicator's calls in order
                self._order.wait_stream(own, stream)
            # gloo knows of no stream unless it is given a GPU's tensors.
            if call.stream is None and (call.op == "barrier" or collective.device.type == "cpu"):
                self.meet(*_as_signal(call, self._rank), on_host=True)
            else:
                self._shared.meet(stream, time, *_as_signal(call, self._rank))
            uses = [Use(*each, False) for each in with_storage(collective.inputs)]
            uses += [Use(*each, True) for each in with_storage(collective.outputs)]
            self._accesses.add(stream, time, call.op, uses)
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
            if self.is_on and self._gpu.is_in_use() and not self._gpu.is_capturing():
                self._gpu.synchronize()
            yield
        finally:
            self._thread.is_aside = was_aside

    def follow(self, call: Call, work: object) -> None:
        self.report("record", ("work", id(work)), self._communicator(call))

    def wait_if_on_side_stream(self) -> None:
        if self.is_on and self._gpu.current_stream() != DEFAULT_STREAM:
            self._gpu.synchronize()

    def has_completed(self, work: object) -> None:
        self.report("wait_event", ("work", id(work)))

    def _communicator(self, call: Call) -> Communicator:
        return Communicator(*call.communicator_of(self._rank))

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


def _as_signal(call: Call, rank: int) -> tuple[str, Sequence[int], Sequence[int]]:
    """Name a call as its peers do, with the ranks that it signals and those that it waits for."""
    if not call.is_p2p or call.peer is None:
        return f"{call.op} {call.group}", call.ranks, call.ranks
    if call.op == "send":
        return f"message {call.group} {rank} {call.peer}", [call.peer], []
    return f"message {call.group} {call.peer} {rank}", [], [call.peer]
