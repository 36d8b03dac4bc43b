"""Pairs up the ranks' calls, as the backend will: the n-th on a group with the others' n-th."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from parcheck.watch.log import Call

Key = tuple[Any, ...]
Lane = tuple[int, Any]  # a rank, and one of its CUDA streams or NCCL communicators
CONNECTING = "connecting"  # begins the key of a communicator's first use


@dataclass(eq=False, slots=True)
class Exchange:
    """One collective, or one send with its receive."""

    key: Key
    position: int  # among those with this key, from 1
    members: tuple[int, ...]
    calls: dict[int, Call] = field(default_factory=dict)
    numbers: dict[int, int] = field(default_factory=dict)  # of those calls, on their ranks
    held: list[Lane] = field(default_factory=list)  # made, but queued behind another wait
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
        # What each lane has yet to do, in order: (exchange, whether to wait for it or start it).
        self.lanes: dict[Lane, deque[tuple[Exchange, bool]]] = {}
        self.joined: set[Lane] = set()  # the communicators that each rank has made a call on
        self._counts: Counter[tuple[int, Key]] = Counter()
        self._lost: set[Key] = set()
        self._wildcard: Call | None = None  # the first receive from any rank
        self._refusals: dict[Key, tuple[int, Call]] = {}  # the first of each, with its position

    def add(self, rank: int, number: int, call: Call) -> Exchange | None:
        queued = call.stream is not None
        if not call.is_p2p:
            key: Key = (call.group, call.ranks, queued, call.op == "new_group")
            members = call.ranks
        elif call.peer is None:
            self.from_anyone[rank, number] = call
            self._wildcard = self._wildcard or call
            self._lose((call.group, call.ranks, queued, call.tag, rank))
            return None
        else:
            members = (rank, call.peer) if call.op == "send" else (call.peer, rank)
            key = (call.group, call.ranks, queued, call.tag, members[1], members[0])
            key += (call.communicator,) * queued
        self._counts[rank, key] += 1
        if len(set(members)) == 1 or not self.can_follow(key):
            return None
        place = (key, self._counts[rank, key])
        exchange = self.open.get(place) or self.open.setdefault(place, Exchange(*place, members))
        exchange.calls[rank] = call
        exchange.numbers[rank] = number
        self.of_call[rank, number] = exchange
        if call.waiting == "unseen":
            exchange.unseen.add(rank)
        if call.stream is not None:
            self._hold(exchange, (rank, call.stream))
            if call.communicator:
                self._queue_on_communicator(exchange, rank)
            if call.waiting == "blocking":
                self.wait_on_stream(rank, number, call.stream)
        self._complete_if_ready(exchange)
        return exchange

    def connect(self, rank: int, call: Call, stream: int) -> None:
        """If this is the rank's first call on its communicator, it waits there for all members."""
        communicator = call.communicator_of(rank)
        place, members = ((CONNECTING, *communicator), 1), communicator[1]
        if (rank, communicator) not in self.joined and len(set(members)) > 1:
            exchange = self.open.setdefault(place, Exchange(*place, members))
            exchange.calls[rank] = call
            self._hold(exchange, (rank, stream))
            self.lanes.setdefault((rank, stream), deque()).append((exchange, True))
            self._complete_if_ready(exchange)

    def _hold(self, exchange: Exchange, lane: Lane, before_last: int = 0) -> None:
        """The call cannot start until the lane has done what is in it, but for its last steps."""
        if len(steps := self.lanes.get(lane, ())) > before_last:
            exchange.held.append(lane)
            self.lanes[lane].insert(len(steps) - before_last, (exchange, False))

    def _queue_on_communicator(self, exchange: Exchange, rank: int) -> None:
        """A communicator finishes each call before the next, but starts a batch all at once."""
        call, number = exchange.calls[rank], exchange.numbers[rank]
        lane = (rank, call.communicator_of(rank))
        self.joined.add(lane)
        steps, together = self.lanes.setdefault(lane, deque()), 0
        for earlier, is_wait in reversed(steps):
            if not is_wait or earlier.numbers[rank] <= number - call.batch:
                break
            together += 1
        self._hold(exchange, lane, together)
        steps.append((exchange, True))

    def crosses(self, exchange: Exchange) -> bool:
        """Whether this message's other half was made, but on the group's other communicator."""
        return any(call.is_p2p for call in exchange.calls.values()) and any(
            other.key[:-1] == exchange.key[:-1]
            and other.key != exchange.key
            and list(other.calls) == exchange.absent
            and other.key[-1] in ("group", "pair")
            for other in self.open.values()
        )

    def wait_on_stream(self, rank: int, number: int, stream: int) -> None:
        if exchange := self.of_call.get((rank, number)):
            self.lanes.setdefault((rank, stream), deque()).append((exchange, True))

    def refused(self, rank: int, number: int) -> None:
        """Whether the backend counted the call is anyone's guess, so no later pairing is sure."""
        if exchange := self.of_call.get((rank, number)):
            self._refusals[exchange.key] = exchange.position, exchange.calls[rank]
            self._lose(exchange.key)

    def uncompared(self) -> Iterator[str]:
        """Say which calls could not be paired up."""
        if call := self._wildcard:
            yield (
                f"the recv {call.where} names no source, so the messages to that rank with its "
                "tag were not compared. Give it src=."
            )
        for key, (position, call) in self._refusals.items():
            if any(self._counts[rank, key] > position for rank in call.ranks):
                yield (
                    f"the backend refused the {call.op} {call.where}, so the later calls on "
                    f"{call.group_text} were not compared. Make that call last, or in a test of "
                    "its own."
                )

    @property
    def all_complete(self) -> bool:
        return not self.open and not self._lost

    def can_follow(self, key: Key) -> bool:
        return key not in self._lost and key[:5] not in self._lost

    def run_streams(self) -> None:
        """Let each lane go as far as the calls made so far allow."""
        moved = True
        while moved:
            moved = False
            for lane, steps in list(self.lanes.items()):
                while steps and (steps[0][0].done or not steps[0][1]):
                    exchange, is_wait = steps.popleft()
                    moved = True
                    if not is_wait:
                        exchange.held.remove(lane)
                        self._complete_if_ready(exchange)
                if not steps:
                    del self.lanes[lane]

    def _lose(self, key: Key) -> None:
        if key not in self._lost:
            self._lost.add(key)
            for exchange in list(self.open.values()):
                if not self.can_follow(exchange.key):
                    self._complete(exchange)

    def _complete_if_ready(self, exchange: Exchange) -> None:
        if len(exchange.calls) == len(exchange.members) and not (exchange.held or exchange.done):
            self._complete(exchange)

    def _complete(self, exchange: Exchange) -> None:
        exchange.done = True
        del self.open[exchange.key, exchange.position]
        for rank, number in exchange.numbers.items():
            del self.of_call[rank, number]
