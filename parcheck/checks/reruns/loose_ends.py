"""The sends and receives of a rerun, which must all be seen through even if it is given up.

gloo never again reads from a peer once a message has arrived for a receive that was dropped.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parcheck.hooks import torch_private
from parcheck.watch import recorder
from parcheck.watch.ops import Collective, work_of


class Half(NamedTuple):
    """A send or a receive. Ranks are global."""

    op: str
    group: str
    tag: int
    peer: int
    dtype: str
    shape: list[int]

    def route(self, rank: int) -> tuple[Any, ...]:
        ends = (rank, self.peer) if self.op == "send" else (self.peer, rank)
        return (self.group, self.tag, *ends)


class LooseEnds:
    """Every rank keeps the same account of all ranks' calls."""

    def __init__(self) -> None:
        self._unmatched: dict[tuple[Any, ...], deque[tuple[int, Half]]] = defaultdict(deque)
        self._works: list[dist.Work] = []

    @property
    def are_none(self) -> bool:
        return not any(self._unmatched.values())

    def are_awaited(self, halves: Mapping[int, Half]) -> bool:
        """Whether each of these calls meets an earlier one, so that it may block."""
        return all(self._partner(rank, half) for rank, half in halves.items())

    def admit(self, halves: Mapping[int, Half]) -> bool:
        """Enter these calls, unless one does not fit the earlier call that it would meet."""
        for rank, half in halves.items():
            other = self._partner(rank, half)
            if other and (other.dtype, other.shape) != (half.dtype, half.shape):
                return False
        for rank, half in halves.items():
            if self._partner(rank, half):
                self._unmatched[half.route(rank)].popleft()
            else:
                self._unmatched[half.route(rank)].append((rank, half))
        return True

    def start(self, collective: Collective) -> Any:
        result = collective.run()
        if work := work_of(result):
            self._works.append(work)
        return result

    def tie_up(self) -> None:
        """Answer the calls that are still waiting for this rank, and finish its own."""
        with recorder.gated(Collective.run):
            for queue in self._unmatched.values():
                for rank, half in queue:
                    if half.peer == dist.get_rank():
                        self._answer(rank, half)
        for work in self._works:
            if not work.is_completed():  # a second wait would never end
                work.wait()

    def _answer(self, rank: int, half: Half) -> None:
        scratch = torch.zeros(half.shape, dtype=getattr(torch, half.dtype), device="cpu")
        counterpart: Any = dist.irecv if half.op == "send" else dist.isend
        group = torch_private.group_named(half.group)
        self._works.append(counterpart(scratch, rank, group, half.tag))

    def _partner(self, rank: int, half: Half) -> Half | None:
        queue = self._unmatched[half.route(rank)]
        return queue[0][1] if queue and queue[0][1].op != half.op else None
