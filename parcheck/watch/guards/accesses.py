"""Enters what each operation reads and writes, and reports the races that it makes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from operator import attrgetter

from parcheck.hooks import frames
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
from parcheck.watch.recording import operations, symmetric
from parcheck.watch.recording.uses import Manner, Use
from parcheck.watch.recording.writer import LogWriter

_COPIES = ("copy_", "to", "_foreach_copy_", "type_as")
# The user cannot mend how torch orders its own streams.
_TORCHS_OWN = ("at torch/distributed/fsdp/", "at torch/distributed/_symmetric_memory/")


class Accesses:
    """`report` is the guard's, which queues up what happens in destructors."""

    def __init__(
        self, gpu: GpuActivity, order: StreamOrder, writer: LogWriter, report: Callable[..., None]
    ):
        self.memory = Memory(order)
        self.shared = SharedLog(order, writer.identity[0])
        self.unseen_until = 0  # on the default stream, if the guard started in mid-test
        self._gpu = gpu
        self._order = order
        self._writer = writer
        self._report = report
        self._numbers: dict[Stream, int] = {}

    def add(self, stream: Stream, time: int, name: str, uses: list[Use]) -> None:
        __tracebackhide__ = True
        on_gpu = [use.tensor is None or self._gpu.holds(use.tensor) for use in uses]
        is_copy = name in _COPIES and any(on_gpu)
        races, where, clocks = [], "", {}
        for use, is_on_gpu in zip(uses, on_gpu, strict=True):
            by = stream if is_on_gpu else self._user_of_host(use, stream, is_copy)
            if by is None:
                continue
            if not where:
                name, where = operations.what(name), operations.where()
                if _is_start_of_ddp(where):
                    return
            if by not in clocks:
                clocks[by] = self._order.clock(by, time)
            kind = use.writes, use.partly, name, where, use.manner is Manner.ATOMIC
            races += self._enter(use, Access(by, time, use.region, *kind, clocks[by]))
        for race in races:
            both = race.first, race.second
            if all(each.where.startswith(_TORCHS_OWN) for each in both):
                continue
            if not any(map(self.shared.is_after_a_wait, both)):
                self._writer.fail(Cause.STREAM_RACE, self._message(race))
            self.shared.suspect(*both, self._message(race))

    def _user_of_host(self, use: Use, stream: Stream, is_copy: bool) -> Stream | None:
        """Tell who touches a tensor in the host's memory. None if that cannot race."""
        assert use.tensor is not None
        if is_copy and self._gpu.copies_directly(use.tensor):
            if use.storage not in self.memory:
                weakref.finalize(use.tensor.untyped_storage(), self._report, "unpin", use.storage)
            return stream
        if is_copy and use.writes:  # into pageable memory: the host waits for it
            self._order.wait_stream(stream)
        return HOST if use.storage in self.memory else None

    def _enter(self, use: Use, access: Access) -> list[Race]:
        """Note one access as a wait, a signal or a use of data, and return its races."""
        shared, address, size = self.shared, use.storage, 0
        if mapped := symmetric.find(address):
            address, size = mapped.start, mapped.buffer.size
        elif use.tensor is None:
            address = self.memory.holding(address)
        else:
            size = use.tensor.untyped_storage().nbytes()
        is_pad = not address or (mapped is not None and mapped.is_pad)
        if use.manner is Manner.WAIT or (mapped and is_pad and not use.writes):
            if not mapped and address not in shared.flags:
                shared.flags.add(address)
                for earlier in filter(attrgetter("writes"), self.memory.accesses(address)):
                    shared.set_flag(earlier.stream, earlier.clock, address)
            shared.wait_for_flag(access, address, mapped)
        if use.writes and (mapped or is_pad or address in shared.flags):
            shared.set_flag(access.stream, access.clock, address, mapped)
        if is_pad or use.manner is Manner.WAIT:
            return []
        if use.manner is Manner.UNSEEN:  # kept only as the signal that it may turn out to be
            access = access._replace(region=AddressRange(0, 0), partly=True)
        elif mapped:
            shared.use_buffer(access, mapped)
        elif self.unseen_until and address not in self.memory:
            self._warn_if_early(access)
        races = self.memory.races(address, size, access)
        return [] if use.manner is Manner.UNSEEN else races

    def _warn_if_early(self, access: Access) -> None:
        if access.clock.get(DEFAULT_STREAM, 0) < self.unseen_until:
            self.unseen_until = 0
            self._writer.note(
                "blind",
                f"parcheck cannot tell whether {access.what}() {access.where} races: its stream "
                "has not waited for the default stream, whose earlier work was not followed. "
                "Name torch.cuda.Stream in the test to have that followed",
            )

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


def _is_start_of_ddp(where: str) -> bool:
    """Lightning makes DDP, which broadcasts the weights, on a stream that nothing waits for."""
    if not where.startswith("at torch/distributed/utils.py"):
        return False
    return all(frame.f_code.co_name != "_recursive_to" for frame in frames.stack())  # of inputs
