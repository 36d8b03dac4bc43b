"""Keeps the accesses and signals that one rank's streams cannot judge alone, for the monitor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from parcheck.watch.guards.races import Access, Clock, Stream, StreamOrder
from parcheck.watch.log import MOMENTS_KEPT, TOO_MANY_MOMENTS, Act, Moment
from parcheck.watch.recording.symmetric import Mapped
from parcheck.watch.recording.writer import LogWriter

_PADS = "pads"  # one key for all signal pads, and for flags whose address is not known


class SharedLog:
    """What one rank does, in one test, to memory that peers or spinning kernels also use."""

    def __init__(self, order: StreamOrder, rank: int):
        self._moments: dict[Moment, None] = {}
        self._is_needed = False  # there is more in it than barriers
        self.flags: set[int] = set()  # the blocks of its own memory that something has waited on
        self._order = order
        self._rank = rank
        self._counts = Counter[str]()
        self._first_waits: Clock = {}  # for a flag or a signal

    def is_after_a_wait(self, access: Access) -> bool:
        """If so, a flag may give it an order that the streams do not show."""
        return any(access.clock.get(s, 0) >= time for s, time in self._first_waits.items())

    def meet(
        self, stream: Stream, time: int, name: str, to: Sequence[int], awaited: Sequence[int]
    ) -> None:
        """Note one side of a barrier or a message. The ranks' n-th of one name go together."""
        self._counts[name] += 1
        key, clock = f"{name} {self._counts[name]}", self._order.clock(stream, time)
        if to:
            self._add(Act.SIGNAL, stream, clock, key)
        if awaited:
            self._add(Act.WAIT, stream, clock, key, tuple(awaited))

    def wait_for_flag(self, access: Access, address: int, mapped: Mapped | None) -> None:
        self._is_needed = True
        self._first_waits.setdefault(access.stream, access.time)
        self._add(Act.SPIN, access.stream, access.clock, _key(address, mapped))

    def set_flag(
        self, stream: Stream, clock: Clock, address: int = 0, mapped: Mapped | None = None
    ) -> None:
        """With no address, the flag is in a signal pad."""
        self._add(Act.SIGNAL, stream, clock, _key(address, mapped))

    def use_buffer(self, access: Access, mapped: Mapped) -> None:
        start, end, *outline = access.region
        region = (start - mapped.start, end - mapped.start, *outline)
        details = (region, access.writes, access.partly, access.atomic, access.what, access.where)
        self._is_needed = True
        self._add(
            Act.ACCESS, access.stream, access.clock, mapped.buffer.name, (mapped.owner,), details
        )

    def suspect(self, first: Access, second: Access, message: str) -> None:
        """Leave a race to the monitor, which will know by then which flags were set."""
        self._is_needed = True
        key = str(len(self._moments))
        for each in (first, second):
            self._add(Act.SUSPECT, each.stream, each.clock, key, details=(message,))

    def write(self, writer: LogWriter) -> None:
        if self._is_needed and len(self._moments) >= MOMENTS_KEPT:
            writer.note("blind", TOO_MANY_MOMENTS)
        elif self._is_needed:
            for moment in self._moments:
                writer.note("moment", *moment)

    def _add(
        self,
        act: Act,
        stream: Stream,
        clock: Clock,
        key: str,
        ranks: tuple[int, ...] = (),
        details: tuple[object, ...] = (),
    ) -> None:
        if len(self._moments) < MOMENTS_KEPT:
            named = tuple((f"{self._rank} {each}", time) for each, time in clock.items())
            own = f"{self._rank} {stream}"
            self._moments[Moment(act, own, clock[stream], named, key, ranks, details)] = None


def _key(address: int, mapped: Mapped | None) -> str:
    if mapped and not mapped.is_pad:
        return mapped.buffer.name
    return _PADS if mapped or not address else f"own {address}"
