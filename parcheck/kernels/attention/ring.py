"""Ranks in a ring, and transfers that run while the caller computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from parcheck.kernels.collectives import Group, place


@dataclass
class Transfer:
    sent: Sequence[Tensor]  # kept alive until the wait
    received: Sequence[Tensor]
    works: list[dist.Work]

    def wait(self) -> Sequence[Tensor]:
        while self.works:
            self.works.pop().wait()
        self.sent = ()
        return self.received


class Ring:
    def __init__(self, group: Group):
        self.rank, self.size = place(group)
        self.group = group

    def ahead(self, hops: int) -> int:
        return (self.rank + hops) % self.size

    def shift(self, send: Sequence[Tensor], into: Sequence[Tensor], hops: int = 1) -> Transfer:
        """Start to send to the rank `hops` ahead, and to receive from the one as far behind."""
        send = [tensor.contiguous() for tensor in send]
        to, source = self.ahead(hops), self.ahead(-hops)
        ops = [dist.P2POp(dist.isend, t, group=self.group, group_peer=to) for t in send]
        ops += [dist.P2POp(dist.irecv, t, group=self.group, group_peer=source) for t in into]
        return Transfer(send, into, dist.batch_isend_irecv(ops) if ops else [])

    def circulate(
        self, own: Sequence[Tensor], reach: Callable[[int], int] | None = None
    ) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yield each rank's number and block, ours first, with the next block already on its way.

        A rank's block travels `reach(rank)` hops; beyond that it is yielded empty.
        """
        reach = reach or (lambda rank: self.size - 1)
        block = own
        for step in range(self.size):
            source, following = self.ahead(-step), self.ahead(-step - 1)
            send = block if step < reach(source) else ()
            into = [t.new_empty(t.shape) for t in own] if step < reach(following) else ()
            transfer = self.shift(send, into)
            yield source, block
            block = transfer.wait()
