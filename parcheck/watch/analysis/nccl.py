"""Whether calls that worked on gloo would work under NCCL, found by replaying them by its rules.

NCCL ignores tags, runs each communicator's calls in order, and connects one inside its first call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from parcheck.watch.analysis import deadlocks
from parcheck.watch.analysis.exchanges import Exchanges
from parcheck.watch.log import SPARSE, Call

# Of a test, over all ranks. Patterns of calls repeat, so more would take time and add little.
STEPS_REPLAYED = 20_000
_STREAM = 0  # code that runs on a CPU has only the one
_BITWISE = ("BAND", "BOR", "BXOR")


class NcclModel:
    """The calls of the groups on which gloo stands in for NCCL."""

    def __init__(self, world: int):
        self._room = STEPS_REPLAYED // world
        # By rank: the number of a call with the call, or with None for its wait.
        self._steps: list[list[tuple[int, Call | None]]] = [[] for _ in range(world)]
        self._is_cut_short = self._may_differ = False
        self.unconnected: set[str] = set()  # the groups that no call has used before the test

    def add(self, rank: int, number: int, call: Call | None) -> None:
        if len(self._steps[rank]) < self._room:
            self._steps[rank].append((number, call))
        else:
            self._is_cut_short = True
        if call and not self._may_differ:
            self._may_differ = call.is_p2p or any(_unsupported([(rank, call)]))

    def unreplayed(self) -> Iterator[str]:
        """Say if calls were left out, unless all are such as NCCL takes just as gloo does."""
        if self._is_cut_short and self._may_differ:
            yield (
                f"only each rank's first {self._room:,} calls and waits were held to NCCL's rules. "
                "Make the test shorter, or run it on GPUs."
            )

    def warnings(self) -> list[str]:
        calls = [(r, call) for r, steps in enumerate(self._steps) for _, call in steps if call]
        # Each fault upsets the pairing that the next is found by.
        faults = list(dict.fromkeys(_unsupported(calls))) or list(_swapped(calls))[:1]
        if not faults and (self.unconnected or any(call.is_p2p for _, call in calls)):
            faults = self._hang()
        return [f"this works on gloo and cannot under NCCL: {fault}" for fault in faults]

    def _hang(self) -> list[str]:
        exchanges = Exchanges()
        for rank, steps in enumerate(self._steps):
            for number, call in steps:
                if call is None:
                    exchanges.wait_on_stream(rank, number, _STREAM)
                    continue
                call = _queued(call)
                if call.communicator == "pair" or call.group in self.unconnected:
                    exchanges.connect(rank, call, _STREAM)
                exchanges.add(rank, number, call)
        exchanges.run_streams()
        whole = {rank for rank, steps in enumerate(self._steps) if len(steps) < self._room}
        deadlock = deadlocks.find(exchanges, {}, whole)
        return [deadlock.finding().message] if deadlock else []


@lru_cache(maxsize=4096)
def _queued(call: Call) -> Call:
    return call._replace(stream=_STREAM, tag=0)


def _unsupported(calls: list[tuple[int, Call]]) -> Iterator[str]:
    for _, call in calls:
        if call.op == "recv" and call.peer is None:
            yield f"the recv {call.where} names no source, and NCCL needs one."
        elif call.op == "monitored_barrier":
            yield f"it has no monitored_barrier ({call.where}). Use a group with backend='gloo'."
        elif call.dtype.startswith(SPARSE):
            yield f"it takes no sparse tensors ({call.op} {call.where}). Make them dense."
        elif call.reduce in _BITWISE:
            yield f"it has no {call.reduce} ({call.op} {call.where}). For flags, use MIN or MAX."


def _swapped(calls: list[tuple[int, Call]]) -> Iterator[str]:
    routes: dict[Any, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
    for rank, call in calls:
        if call.op == "send":
            routes[call.group, rank, call.peer][0].append(call)
        elif call.op == "recv":
            routes[call.group, call.peer, rank][1].append(call)
    for (_, source, target), (sends, receives) in routes.items():
        for send, receive in zip(sends, receives, strict=False):
            if send.tag != receive.tag:
                yield (
                    "it ignores tags, and would deliver a message to the wrong receive\n"
                    f"  {f'rank {source}':9} {send} {send.where}\n"
                    f"  {f'rank {target}':9} {receive} {receive.where}\n"
                    "  cause     messages pair up in order. Receive them in the order of the sends."
                )
