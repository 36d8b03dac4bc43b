"""Which accesses to memory nothing orders. It knows streams and events by number, and no CUDA.

Each stream has a vector clock: for every stream, the last of its operations that must have finished
before this one goes on. Events carry clocks from stream to stream, and to the host.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from parcheck.watch.guards.regions import AddressRange

Clock = dict["Stream", int]
HOST = "the host"
DEFAULT_STREAM = 0
# For each stream. The allocator reuses freed memory within a few calls, so more would add little.
_FREED_ACCESSES_KEPT = 256


class Communicator(NamedTuple):
    """The stream on which NCCL runs one communicator's async calls."""

    group: str
    ranks: tuple[int, ...] = ()
    kind: str = ""


Stream = int | str | Communicator


class Access(NamedTuple):
    stream: Stream
    time: int  # from `StreamOrder.launch`
    region: AddressRange
    writes: bool
    partly: bool = False  # only some elements of the region, and we do not know which
    what: str = ""
    where: str = ""
    atomic: bool = False
    clock: Clock = {}  # noqa: RUF012 (never changed)

    def collides(self, other: Access) -> bool:
        """Whether the two surely share a byte that one of them writes."""
        if not (self.writes or other.writes):
            return False
        if (self.partly and other.partly) or (self.atomic and other.atomic):
            return False
        if self.partly or other.partly:
            part, whole = (self, other) if self.partly else (other, self)
            return part.region.within(whole.region)
        return self.region.overlaps(other.region)


class Race(NamedTuple):
    first: Access
    second: Access
    freed: bool = False  # the first one's tensor was freed in between


class StreamOrder:
    def __init__(self) -> None:
        self._now = 0
        self._clocks: dict[Stream, Clock] = defaultdict(dict)
        self._events: dict[Hashable, Clock] = {}

    def launch(self, stream: Stream) -> int:
        """Put an operation on the stream, and return its time."""
        self._now += 1
        self._clocks[stream][stream] = self._now
        return self._now

    def clock(self, stream: Stream, time: int) -> Clock:
        """Tell how far each stream has surely come by that operation of this one."""
        clock = dict(self._clocks[HOST])
        merge(clock, self._clocks[stream])
        clock[stream] = time
        return clock

    def record(self, event: Hashable, stream: Stream) -> None:
        self._events[event] = dict(self._clocks[stream])

    def forget(self, event: Hashable) -> None:
        self._events.pop(event, None)

    def wait_event(self, event: Hashable, stream: Stream = HOST) -> None:
        merge(self._clocks[stream], self._events.get(event, {}))

    def wait_stream(self, other: Stream, stream: Stream = HOST) -> None:
        merge(self._clocks[stream], self._clocks[other])

    def wait_device(self) -> None:
        for stream in list(self._clocks):
            self.wait_stream(stream)

    def finished(self, other: Stream, stream: Stream) -> int:
        """The time up to which `other` has surely run when `stream` starts its next operation."""
        return max(self.awaited(other, stream), self.awaited(other, HOST))

    def awaited(self, other: Stream, stream: Stream) -> int:
        """The same, by that stream's own waits alone."""
        return self._clocks[stream].get(other, 0)

    def awaited_by_any(self, other: Stream) -> int:
        return max((self.awaited(other, each) for each in self._clocks if each != other), default=0)


def merge(clock: Clock, other: Clock) -> None:
    for stream, time in other.items():
        if time > clock.get(stream, 0):
            clock[stream] = time


@dataclass(slots=True)
class _Block:
    """One allocation."""

    owner: Stream = DEFAULT_STREAM  # the allocator reuses it in this stream's order only
    born: int = 0  # how many blocks had been freed by then
    size: int = 0
    # By stream, oldest first. A later access replaces an earlier one of the same kind and region.
    accesses: dict[Stream, dict[Hashable, Access]] = field(default_factory=dict)


class _Freed(NamedTuple):
    access: Access
    owner: Stream
    size: int
    number: int  # among the frees


class Memory:
    """The accesses that a later one could still race with. Blocks are known by their address."""

    def __init__(self, order: StreamOrder):
        self._order = order
        self._blocks: dict[int, _Block] = {}
        self._frees = 0
        self._freed: dict[Stream, deque[_Freed]] = defaultdict(
            lambda: deque(maxlen=_FREED_ACCESSES_KEPT)
        )

    def __contains__(self, address: int) -> bool:
        return address in self._blocks

    def holding(self, address: int) -> int:
        """Find the block that an address lies in. One that is not known starts there."""
        blocks = self._blocks.items()
        return next((at for at, block in blocks if 0 <= address - at < block.size), address)

    def accesses(self, address: int) -> list[Access]:
        """List those that are kept of a block, oldest first."""
        lanes = self._blocks.get(address, _Block()).accesses.values()
        return sorted((each for lane in lanes for each in lane.values()), key=attrgetter("time"))

    def allocate(self, address: int, stream: Stream) -> None:
        self._blocks[address] = _Block(stream, self._frees)

    def forget(self, address: int) -> None:
        self._blocks.pop(address, None)

    def free(self, address: int, is_held_back: Callable[[], bool]) -> None:
        """`is_held_back` asks the allocator whether it waits for other streams. It may be slow."""
        if (block := self._blocks.pop(address, None)) is None:
            return
        self._frees += 1
        for stream, accesses in block.accesses.items():
            is_foreign = stream != block.owner
            finished = self._order.finished(stream, block.owner if is_foreign else HOST)
            pending = [access for access in accesses.values() if access.time > finished]
            if isinstance(stream, Communicator):
                # torch keeps a call's tensors until it has ended, or any stream has waited for it.
                awaited = self._order.awaited_by_any(stream)
                pending = [access for access in pending if access.time <= awaited]
            if pending and not (is_foreign and is_held_back()):
                self._freed[stream] += [
                    _Freed(access, block.owner, block.size, self._frees) for access in pending
                ]

    def races(self, address: int, size: int, access: Access) -> list[Race]:
        """Enter an access to the block at this address, and return those that it races with."""
        block = self._blocks.get(address) or self._blocks.setdefault(address, _Block())
        block.size = size or block.size
        races = []
        for stream, accesses in block.accesses.items():
            if stream != access.stream:
                finished = self._order.finished(stream, access.stream)
                for earlier in reversed(accesses.values()):
                    if earlier.time <= finished:
                        break
                    if earlier.time < access.time and earlier.collides(access):
                        races.append(Race(earlier, access))
        if access.writes and block.born:
            races += self._reuses(block, access)
        if access.stream != HOST:  # what the host did is over before anything later starts
            own = block.accesses.setdefault(access.stream, {})
            kind = (access.region, access.writes, access.partly, access.atomic)
            own.pop(kind, None)
            own[kind] = access
        return races

    def _reuses(self, block: _Block, access: Access) -> list[Race]:
        races = []
        for stream, freed in self._freed.items():
            if stream != access.stream:
                finished = self._order.finished(stream, access.stream)
                for earlier, owner, size, number in freed:
                    if earlier.time > finished and owner == block.owner and number <= block.born:
                        # Which free block of a size the allocator picks is a matter of luck.
                        could_be_it = size == block.size and owner == access.stream
                        if could_be_it or earlier.collides(access):
                            races.append(Race(earlier, access, freed=True))
        return races
