"""Which accesses to symmetric memory, or to memory behind a flag, nothing orders.

Each rank gives its own streams' vector clocks. A wait adds to them the clocks of the signals that
it needs, and that is repeated until no wait learns more.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise, permutations

from parcheck.results import Cause
from parcheck.watch.analysis.mismatches import Hazard
from parcheck.watch.guards.races import Access, Clock, merge
from parcheck.watch.guards.regions import AddressRange
from parcheck.watch.log import Act, Moment

# The user cannot mend torch's own fused operations.
_TORCHS_OWN = "at torch/distributed/_symmetric_memory/"


def find_race(logs: Sequence[Sequence[Moment]]) -> Hazard | None:
    """`logs` has each rank's moments, in the order in which its host issued them."""
    order = _Order(logs)
    for rank, log in enumerate(logs):
        suspects = [moment for moment in log if moment.act == Act.SUSPECT]
        for first, second in zip(suspects[::2], suspects[1::2], strict=False):
            if not order.precedes(first, second) and not order.precedes(second, first):
                message = first.details[0].replace("\n", f", on rank {rank}\n", 1)
                return Hazard(Cause.STREAM_RACE, message)
    # By buffer and owner, then by rank and stream.
    places: dict[object, dict[tuple[int, str], list[Moment]]] = defaultdict(dict)
    for rank, log in enumerate(logs):
        for moment in log:
            if moment.act == Act.ACCESS:
                places[moment.key, moment.ranks].setdefault((rank, moment.stream), []).append(
                    moment
                )
    for lanes in places.values():
        for one, other in permutations(lanes, 2):
            for write, use in order.races(lanes[one], lanes[other]) if one[0] != other[0] else ():
                if not all(_access(each).where.startswith(_TORCHS_OWN) for each in (write, use)):
                    return _missing_barrier(one[0], write, other[0], use)
    return None


class _Order:
    def __init__(self, logs: Sequence[Sequence[Moment]]):
        self._logs = logs
        self._signals: dict[tuple[int, str], list[Moment]] = defaultdict(list)  # by rank and key
        self._patterns: dict[tuple[int, str], list[str]] = defaultdict(list)  # signals and spins
        waits: list[tuple[float, int, Moment]] = []
        for rank, log in enumerate(logs):
            for index, moment in enumerate(log):
                if moment.act == Act.SIGNAL:
                    self._signals[rank, moment.key].append(moment)
                if moment.act in (Act.SIGNAL, Act.SPIN):
                    self._patterns[rank, moment.key].append(moment.act)
                if moment.act in (Act.WAIT, Act.SPIN):
                    waits.append((index / len(log), rank, moment))
        waits.sort()  # roughly as they happen, so that few rounds are needed
        self._ends = [_latest(log) for log in logs]
        self._waits = _by_stream(wait for *_, wait in waits)
        self._learnt: dict[tuple[str, int], Clock] = defaultdict(dict)  # by stream and time
        earlier = {b: [a] for lane in self._waits.values() for a, b in pairwise(lane)}
        sources = {w: [w, *earlier.get(w, ()), *self._sources(rank, w)] for _, rank, w in waits}
        is_learning = True
        while is_learning:
            is_learning = False
            for wait, its_sources in sources.items():
                before = dict(learnt := self._learnt[wait.stream, wait.time])
                for source in its_sources:
                    merge(learnt, self._clock(source))
                is_learning |= learnt != before
        self._settled_clock = cache(self._clock)

    def precedes(self, one: Moment, other: Moment) -> bool:
        return one.time <= self._settled_clock(other).get(one.stream, 0)

    def races(self, ones: list[Moment], others: list[Moment]) -> Iterator[tuple[Moment, Moment]]:
        """Pair the writes on one stream with the accesses on another that race with them."""
        for write in (each for each in ones if _access(each).writes):
            finished = self._settled_clock(write).get(others[0].stream, 0)
            for index in range(bisect_right(others, finished, key=_time), len(others)):
                if self.precedes(write, others[index]):
                    break
                if _access(write).collides(_access(others[index])):
                    yield write, others[index]

    def _clock(self, moment: Moment) -> Clock:
        clock: Clock = dict(moment.clock)
        for stream, time in moment.clock:
            waits = self._waits.get(stream, [])
            if count := bisect_right(waits, time, key=_time):
                merge(clock, self._learnt[stream, waits[count - 1].time])
        return clock

    def _sources(self, rank: int, wait: Moment) -> Iterator[Moment]:
        """Find the signals that a wait may need. Where in doubt, it is given too many."""
        if wait.act == Act.WAIT:
            for peer in wait.ranks:
                yield from self._signals.get((peer, wait.key)) or self._ends[peer]
            return
        # Which writes end a spin is not known: any that does not come after it may.
        own = self._signals[rank, wait.key]
        latest = {
            signal.stream: index
            for index, signal in enumerate(own)
            if dict(signal.clock).get(wait.stream, 0) <= wait.time
        }
        yield from (own[index] for index in latest.values())
        for peer in range(len(self._logs)) if not wait.key.startswith("own") else ():
            theirs = self._signals[peer, wait.key]
            if latest and self._patterns[peer, wait.key] == self._patterns[rank, wait.key]:
                yield from _latest(theirs[: max(latest.values()) + 1])  # it does as this rank does
            elif peer != rank:
                yield from _latest(theirs)


def _time(moment: Moment) -> int:
    return moment.time


def _by_stream(moments: Iterable[Moment]) -> dict[str, list[Moment]]:
    lanes = defaultdict(list)
    for moment in sorted(moments, key=_time):
        lanes[moment.stream].append(moment)
    return lanes


def _latest(moments: Iterable[Moment]) -> list[Moment]:
    return [lane[-1] for lane in _by_stream(moments).values()]


def _access(moment: Moment) -> Access:
    region, writes, partly, atomic, what, where = moment.details
    return Access(0, 0, AddressRange(*region), writes, partly, what, where, atomic)


def _missing_barrier(writer: int, write: Moment, user: int, use: Moment) -> Hazard:
    (owner,), verb = write.ranks, "writes" if _access(use).writes else "reads"
    lines = [
        f"rank {user} {verb} the symmetric buffer of rank {owner}, and rank {writer} writes it, "
        "with no barrier between",
        f"  {f'rank {writer}':9} {_access(write).what}() writes it {_access(write).where}",
        f"  {f'rank {user}':9} {_access(use).what}() {verb} it {_access(use).where}",
        "  cause     a buffer needs a barrier after it is filled and before a peer reads it,",
        "            and another after those reads and before it is filled again.",
    ]
    return Hazard(Cause.MISSING_BARRIER, "\n".join(lines))
