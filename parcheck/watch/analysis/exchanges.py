"""Pairs up the ranks' calls, as the backend will: the n-th on a group with the others' n-th."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from parcheck.watch.log import Call

Key = tuple[Any, ...]
Lane = tuple[int, int]  # a rank and one of its CUDA streams


@dataclass(eq=False, slots=True)
class Exchange:
    """One collective, or one send with its receive."""

    key: Key
    position: int  # among those with this key, from 1
    members: tuple[int, ...]
    calls: dict[int, Call] = field(default_factory=dict)
    numbers: dict[int, int] = field(default_factory=dict)  # of those calls, on their ranks
    held: dict[int, Lane] = field(default_factory=dict)  # made, but queued behind another wait
    unseen: set[int] = field(default_factory=set)  # ranks that may be waiting for it unseen
    done: bool = False
    disputed: bool = False  # the calls do not agree

    @property
    def absent(self) -> list[int]:
        return [rank for rank in self.members if rank not in self.calls]


class Exchanges:
    """The exchanges of one test that cannot have completed yet."""

    def __init__(self) -> None:
        self.open: dict[tuple[Key, int], Exchange] = {}
        self.of_call: dict[tuple[int, int], Exchange] = {}  # by rank and number
        self.from_anyone: dict[tuple[int, int], Call] = {}
        # What each stream has yet to do, in order: (exchange, whether to wait for it or start it).
        self.lanes: dict[Lane, deque[tuple[Exchange, bool]]] = {}
        self._counts: Counter[tuple[int, Key]] = Counter()
        self._lost: set[Key] = set()

    def add(self, rank: int, number: int, call: Call) -> Exchange | None:
        queued = call.stream is not None
        if not call.is_p2p:
            key: Key = (call.group, call.ranks, queued, call.op == "new_group")
            members = call.ranks
        elif call.peer is None:
            self.from_anyone[rank, number] = call
            self._lose((call.group, call.ranks, queued, call.tag, rank))
            return None
        else:
            members = (rank, call.peer) if call.op == "send" else (call.peer, rank)
            key = (call.group, call.ranks, queued, call.tag, members[1], members[0])
        if len(set(members)) == 1 or not self.can_follow(key):
            return None
        self._counts[rank, key] += 1
        place = (key, self._counts[rank, key])
        exchange = self.open.get(place) or self.open.setdefault(place, Exchange(*place, members))
        exchange.calls[rank] = call
        exchange.numbers[rank] = number
        self.of_call[rank, number] = exchange
        if call.waiting == "unseen":
            exchange.unseen.add(rank)
        if call.stream is not None:
            if (lane := (rank, call.stream)) in self.lanes:
                exchange.held[rank] = lane
                self.lanes[lane].append((exchange, False))
            if call.waiting == "blocking":
                self.wait_on_stream(rank, number, call.stream)
        if len(exchange.calls) == len(members) and not exchange.held:
            self._complete(exchange)
        return exchange

    def wait_on_stream(self, rank: int, number: int, stream: int) -> None:
        if exchange := self.of_call.get((rank, number)):
            self.lanes.setdefault((rank, stream), deque()).append((exchange, True))

    def refused(self, rank: int, number: int) -> None:
        """Whether the backend counted the call is anyone's guess, so no later pairing is sure."""
        if exchange := self.of_call.get((rank, number)):
            self._lose(exchange.key)

    @property
    def all_complete(self) -> bool:
        return not self.open and not self._lost

    def can_follow(self, key: Key) -> bool:
        return key not in self._lost and key[:5] not in self._lost

    def run_streams(self) -> None:
        """Let each stream go as far as the calls made so far allow."""
        moved = True
        while moved:
            moved = False
            for lane, steps in list(self.lanes.items()):
                while steps and (steps[0][0].done or not steps[0][1]):
                    exchange, _ = steps.popleft()
                    moved = True
                    exchange.held.pop(lane[0], None)
                    if not (exchange.done or exchange.held or exchange.absent):
                        self._complete(exchange)
                if not steps:
                    del self.lanes[lane]

    def _lose(self, key: Key) -> None:
        if key not in self._lost:
            self._lost.add(key)
            for exchange in list(self.open.values()):
                if not self.can_follow(exchange.key):
                    self._complete(exchange)

    def _complete(self, exchange: Exchange) -> None:
        exchange.done = True
        del self.open[exchange.key, exchange.position]
        for rank, number in exchange.numbers.items():
            del self.of_call[rank, number]
