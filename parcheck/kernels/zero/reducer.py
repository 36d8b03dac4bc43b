"""Averages gradients over the ranks, a bucket at a time, while backward is still running."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from parcheck.kernels.zero import flat

IN_FLIGHT = 2  # buckets: one on the wire while the next is filled


def on_any_rank(flags: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    dist.all_reduce(flags, dist.ReduceOp.MAX, group=group)
    return flags


def _leaves_behind(loss: Tensor) -> set[Tensor]:
    """Find the tensors that backward will give a gradient, but for those in a reentrant pass."""
    seen: set[Any] = set()
    todo: list[Any] = [loss.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


class _Transfer(NamedTuple):
    bucket: flat.Bucket
    work: Any
    sent: Tensor  # kept alive until the work is done
    received: Tensor


class Reducer:
    """Takes each parameter's `.grad` away and returns its mean: whole, or this rank's flat shard.

    Every rank sends every bucket, in one order, with zeros for the gradients that it lacks. So the
    collectives match even when ranks use different parameters.
    """

    def __init__(self, buckets: list[flat.Bucket], group: dist.ProcessGroup | None, scatter: bool):
        self.buckets = buckets
        self.group = group
        self.scatter = scatter
        self.parameters = [tensor for bucket in buckets for tensor in bucket.tensors]
        self.unreduced = False
        """Whether a gradient has arrived since the last reduction."""
        self._idle: set[Tensor] = set()
        self._reset()

        # Weakly, so that a model does not keep a discarded optimizer alive.
        me = weakref.proxy(self)
        for parameter in self.parameters:
            hook = parameter.register_post_accumulate_grad_hook(lambda p: me._arrived(p))
            weakref.finalize(self, hook.remove)

    def _reset(self) -> None:
        self._overlapping = False
        self._unsent = deque(self.buckets)
        self._in_flight: deque[_Transfer] = deque()
        self._ready: set[Tensor] = set()
        self._taken: set[Tensor] = set()
        self._means: dict[Tensor, Tensor] = {}

    def reduce(self, loss: Tensor, overlap: bool) -> dict[Tensor, Tensor]:
        """Run backward, and return the mean gradient of each parameter that some rank used."""
        overlap = overlap and self._all_ranks_reach_all(loss)
        try:
            self._overlapping = overlap
            loss.backward()
            while self._unsent:
                self._send(self._unsent.popleft())
            return self._finish()
        finally:
            self._reset()

    def _all_ranks_reach_all(self, loss: Tensor) -> bool:
        """Whether every rank will fill every bucket during backward.

        A rank that does not would send its buckets after the model's own collectives, and the
        others before them.
        """
        unreached = set(self.parameters) - self._idle - _leaves_behind(loss)
        flag = torch.tensor([bool(unreached)], device=self.parameters[0].device)
        return not on_any_rank(flag, self.group).item()

    def _arrived(self, parameter: Tensor) -> None:
        self.unreduced = True
        if not self._overlapping:
            return
        self._ready.add(parameter)
        # Not waiting for what went unused last time keeps it from holding up every later bucket.
        while self._unsent and all(
            tensor in self._ready or tensor in self._idle for tensor in self._unsent[0].tensors
        ):
            self._send(self._unsent.popleft())

    @torch.no_grad()
    def _send(self, bucket: flat.Bucket) -> None:
        if len(self._in_flight) == IN_FLIGHT:
            self._receive()
        if any(tensor.grad is not None and tensor.grad.is_sparse for tensor in bucket.tensors):
            raise ValueError(
                "ZeRO cannot shard a sparse gradient: build the layer with sparse=False"
            )
        sent = bucket.pack([tensor.grad for tensor in bucket.tensors])
        for tensor in bucket.tensors:
            if tensor.grad is not None:
                self._taken.add(tensor)
                tensor.grad = None
        if self.scatter:
            received = torch.empty_like(sent[0])
            work = flat.reduce_scatter(received, sent.view(-1), group=self.group, async_op=True)
        else:
            received = sent
            work = dist.all_reduce(sent, group=self.group, async_op=True)
        self._in_flight.append(_Transfer(bucket, work, sent, received))

    def _receive(self) -> None:
        bucket, work, _, total = self._in_flight.popleft()
        work.wait()
        mean = total.div_(bucket.world)
        pieces = mean.split(bucket.lengths) if self.scatter else bucket.unpack(mean)
        for tensor, piece in zip(bucket.tensors, pieces, strict=True):
            self._means[tensor] = self._means[tensor] + piece if tensor in self._means else piece

    def _finish(self) -> dict[Tensor, Tensor]:
        # A gradient is late when it comes after its bucket has left: its parameter was idle last
        # time, or is shared between reentrant checkpoints. Such buckets go a second time.
        flags = [[p in self._taken, p.grad is not None] for p in self.parameters]
        agreed = on_any_rank(torch.tensor(flags, device=self.parameters[0].device), self.group)
        taken, late = (
            {p for p, flag in zip(self.parameters, column, strict=True) if flag}
            for column in agreed.T.tolist()
        )
        for bucket in self.buckets:
            if not late.isdisjoint(bucket.tensors):
                self._send(bucket)
        while self._in_flight:
            self._receive()
        self._idle = set(self.parameters) - taken - late
        self.unreduced = False
        return {p: mean for p, mean in self._means.items() if p not in self._idle}
