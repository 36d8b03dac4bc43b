"""Ranks in a ring, and transfers that run while the caller computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from parcheck.kernels.collectives import Group, place


@dataclass
class Bundle:
    """Tensors of one dtype that lie in one buffer, so that they travel as one message."""

    buffer: Tensor
    tensors: list[Tensor]

    @classmethod
    def empty(cls, like: Tensor, shapes: Sequence[Sequence[int]]) -> Bundle:
        sizes = [math.prod(shape) for shape in shapes]
        buffer = like.new_empty(sum(sizes))
        parts = zip(buffer.split_with_sizes(sizes), shapes, strict=True)
        return cls(buffer, [part.view(shape) for part, shape in parts])

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> Bundle:
        bundle = cls.empty(tensors[0], [tensor.shape for tensor in tensors])
        for part, tensor in zip(bundle.tensors, tensors, strict=True):
            part.copy_(tensor)
        return bundle


@dataclass
class Transfer:
    sent: Bundle | None  # kept alive until the wait
    received: Bundle | None
    works: list[dist.Work]

    def wait(self) -> Sequence[Tensor]:
        while self.works:
            self.works.pop().wait()
        self.sent = None
        return self.received.tensors if self.received else ()


class Ring:
    def __init__(self, group: Group):
        self.rank, self.size = place(group)
        self.group = group
        self._queued: list[dist.P2POp] = []
        self._works: list[dist.Work] = []  # of those, once they have started

    def ahead(self, hops: int) -> int:
        return (self.rank + hops) % self.size

    def queue(self, send: Bundle | None, into: Bundle | None, hops: int) -> Transfer:
        """Let a transfer start with the next `shift`: one batch takes less time than two."""
        halves = (dist.isend, send, self.ahead(hops)), (dist.irecv, into, self.ahead(-hops))
        for op, bundle, peer in halves:
            if bundle:
                self._queued += [dist.P2POp(op, bundle.buffer, group=self.group, group_peer=peer)]
        return Transfer(send, into, self._works)

    def shift(self, send: Bundle | None, into: Bundle | None, hops: int = 1) -> Transfer:
        """Start to send to the rank `hops` ahead, and to receive from the one as far behind."""
        transfer = self.queue(send, into, hops)
        if self._queued:
            transfer.works += dist.batch_isend_irecv(self._queued)
        self._queued, self._works = [], []
        return transfer

    def circulate(
        self, own: Sequence[Tensor], reach: Callable[[int], int] | None = None
    ) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Yield each rank's number and block, ours first, with the next block already on its way.

        A rank's block travels `reach(rank)` hops; beyond that it is yielded empty.
        """
        reach = reach or (lambda rank: self.size - 1)
        shapes = [tensor.shape for tensor in own]
        block, held = own, Bundle.of(own) if reach(self.rank) else None
        for step in range(self.size):
            source, following = self.ahead(-step), self.ahead(-step - 1)
            send = held if step < reach(source) else None
            into = Bundle.empty(own[0], shapes) if step < reach(following) else None
            transfer = self.shift(send, into)
            yield source, block
            block, held = transfer.wait(), into
