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
from parcheck.watch.guards.sharing import SharedLog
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
_COPIES = ("copy_", "to", "_foreach_copy_", "type_as")
# The user cannot mend how torch orders its own streams.
_TORCHS_OWN = ("at torch/distributed/fsdp/", "at torch/distributed/_symmetric_memory/")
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
        self._memory = Memory(self._order)
        self._shared = SharedLog(self._order, self._rank)
        self._unseen_until = 0  # on the default stream, if the guard started in mid-test
        # torch reports from any thread and from destructors, so its reports only queue up.
        self._reports: deque[tuple[Any, ...]] = deque()
        self._lock = threading.RLock()
        self._thread = _Thread()
        self._numbers: dict[Stream, int] = {}
        self._calls: deque[tuple[Stream, int, int]] = deque(maxlen=_CALLS_KEPT)  # time, number

    def start(self, *, late: bool = False) -> None:
        """Follow this thread. A `late` guard may have missed some of the test's operations."""
        if not self.is_on:
            self.is_on = True
            self._unseen_until = self._order.launch(DEFAULT_STREAM) if late else 0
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
        for step, its_uses in groupby(uses, attrgetter("step")):
            if step:
                time = self._order.launch(stream)
            if operations.SYMMETRIC_COLLECTIVE.search(name):  # it has a barrier at each end
                mapped = (symmetric.find(use.storage) for use in uses)
                if ranks := next((each.buffer.ranks for each in mapped if each), ()):
                    self._shared.meet(stream, time, f"collective {ranks}", ranks, ranks)
            self._access(stream, time, name, list(its_uses))

    def meet(self, name: str, to: Sequence[int], awaited: Sequence[int], *, on_host: bool) -> None:
        """Note a signal to some ranks and a wait for some, on the current stream or the host."""
        with self._lock:
            self._catch_up()
            stream = HOST if on_host else self._gpu.current_stream()
            self._shared.meet(stream, self._order.launch(stream), name, to, awaited)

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
        # A send from C++ may be in a batch, whose end we would not see.
        call = collective.call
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

    def _access(self, stream: Stream, time: int, name: str, uses: list[Use]) -> None:
        __tracebackhide__ = True
        on_gpu = [use.tensor is None or self._gpu.holds(use.tensor) for use in uses]
        is_copy = name in _COPIES and any(on_gpu)
        with self._lock:
            self._catch_up()
            placed = [
                (use, by)
                for use, is_on_gpu in zip(uses, on_gpu, strict=True)
                if (by := stream if is_on_gpu else self._user_of_host(use, stream, is_copy))
                is not None
            ]
            if not placed or _is_start_of_ddp(where := operations.where()):
                return
            name, races = operations.what(name), []
            clocks = {by: self._order.clock(by, time) for by in {by for _, by in placed}}
            for use, by in placed:
                is_atomic = use.manner is Manner.ATOMIC
                access = Access(
                    by, time, use.region, use.writes, use.partly, name, where, is_atomic, clocks[by]
                )
                races += self._enter(use, access)
            for race in races:
                both = race.first, race.second
                if all(each.where.startswith(_TORCHS_OWN) for each in both):
                    continue
                if not any(map(self._shared.is_after_a_wait, both)):
                    self._writer.fail(Cause.STREAM_RACE, self._message(race))
                self._shared.suspect(*both, self._message(race))

    def _user_of_host(self, use: Use, stream: Stream, is_copy: bool) -> Stream | None:
        """Tell who touches a tensor in the host's memory. None if that cannot race."""
        assert use.tensor is not None
        if is_copy and self._gpu.copies_directly(use.tensor):
            if use.storage not in self._memory:
                weakref.finalize(use.tensor.untyped_storage(), self.report, "unpin", use.storage)
            return stream
        if is_copy and use.writes:  # into pageable memory: the host waits for it
            self._order.wait_stream(stream)
        return HOST if use.storage in self._memory else None

    def _enter(self, use: Use, access: Access) -> list[Race]:
        """Note one access as a wait, a signal or a use of data, and return its races."""
        shared, address, size = self._shared, use.storage, 0
        if mapped := symmetric.find(address):
            address, size = mapped.start, mapped.buffer.size
        elif use.tensor is None:
            address = self._memory.holding(address)
        else:
            size = use.tensor.untyped_storage().nbytes()
        is_pad = not address or (mapped is not None and mapped.is_pad)
        if use.manner is Manner.WAIT or (mapped and is_pad and not use.writes):
            if not mapped and address not in shared.flags:
                shared.flags.add(address)
                for earlier in filter(attrgetter("writes"), self._memory.accesses(address)):
                    shared.set_flag(earlier, address, mapped)
            shared.wait_for_flag(access, address, mapped)
        if use.writes and (mapped or is_pad or address in shared.flags):
            shared.set_flag(access, address, mapped)
        if is_pad or use.manner is Manner.WAIT:
            return []
        if use.manner is Manner.UNSEEN:  # kept only as the signal that it may turn out to be
            access = access._replace(region=AddressRange(0, 0), partly=True)
        elif mapped:
            shared.use_buffer(access, mapped)
        elif self._unseen_until and address not in self._memory:
            self._warn_if_early(access)
        races = self._memory.races(address, size, access)
        return [] if use.manner is Manner.UNSEEN else races

    def _warn_if_early(self, access: Access) -> None:
        if access.clock.get(DEFAULT_STREAM, 0) < self._unseen_until:
            self._unseen_until = 0
            self._writer.note(
                "blind",
                f"parcheck cannot tell whether {access.what}() {access.where} races: its stream "
                "has not waited for the default stream, whose earlier work was not followed. "
                "Name torch.cuda.Stream in the test to have that followed",
            )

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


def _as_signal(call: Call, rank: int) -> tuple[str, Sequence[int], Sequence[int]]:
    """Name a call as its peers do, with the ranks that it signals and those that it waits for."""
    if not call.is_p2p or call.peer is None:
        return f"{call.op} {call.group}", call.ranks, call.ranks
    if call.op == "send":
        return f"message {call.group} {rank} {call.peer}", [call.peer], []
    return f"message {call.group} {call.peer} {rank}", [], [call.peer]


def _is_start_of_ddp(where: str) -> bool:
    """Lightning makes DDP, which broadcasts the weights, on a stream that nothing waits for."""
    if not where.startswith("at torch/distributed/utils.py"):
        return False
    return all(frame.f_code.co_name != "_recursive_to" for frame in frames.stack())  # of inputs
