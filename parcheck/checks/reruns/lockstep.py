"""Keeps a rerun from hanging: a rank waits for others only by asking the root whether it may go on.

A rerun may raise on one rank alone, or take another path than the first run. The root then finds
that nobody can go on, and all ranks give up together. Sends and receives go through the root too,
so a rerun that is given up leaves no message behind in the user's groups.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor
from torch.autograd.graph import Node

from parcheck.checks.group import Group
from parcheck.hooks import torch_private
from parcheck.hooks.interception import aside
from parcheck.watch.ops import Collective

Route = tuple[str, int, int | None, int | None]  # group, tag, sender and receiver


class _Enter(Struct, tag=True):
    """A collective, which all of `ranks` must be about to enter."""

    ranks: tuple[int, ...]
    call: str


class _Receive(Struct, tag=True, frozen=True):
    route: Route
    number: int  # how many messages took this route before


class _Sum(Struct, tag=True):
    axes: Sequence[str]
    tensor: Tensor


class _End(Struct, tag=True):
    succeeded: bool


_Request = _Enter | _Receive | _Sum | _End
_Message = tuple[_Receive, Tensor]


class AbandonedError(Exception):
    """The ranks are no longer doing the same thing."""


class _Work(dist.Work):
    """The handle of a send or a receive, which calls `finish` at the first wait."""

    def __init__(self, finish: Callable[[], None]):
        super().__init__()
        self._finish = cache(finish)

    def wait(self, timeout: object = None) -> bool:
        self._finish()
        return True


class Lockstep:
    def __init__(self, group: Group):
        self._group, self._thread = group, threading.get_ident()
        self._abandoned = False
        self._calls = Counter[tuple[str, Route]]()
        self._handles: list[_Work] = []  # torch does not keep their Python side alive
        self._unposted: list[_Message] = []
        self._mailbox: dict[_Receive, Tensor] = {}  # on the root
        # By op and site, the collectives that autograd did not record, and their inputs' nodes.
        self.unrecorded: dict[tuple[str, str], list[Node | Tensor]] = {}

    def gate(self, collective: Collective) -> object:
        """Stand in for a call to the backend."""
        call = collective.call
        # A future's callback, as in a DDP hook, runs beside the thread that asks the root.
        is_aside = threading.get_ident() != self._thread and not torch_private.in_backward()
        if len(call.ranks) == 1 or is_aside:
            return collective.run()
        if torch.is_grad_enabled():  # it is not inside an autograd.Function
            nodes = [each.grad_fn or each for each in collective.inputs if each.requires_grad]
            self.unrecorded.setdefault((call.op, call.site), []).extend(nodes)
        if call.is_p2p:
            self._handles.append(self._message(collective))
            return self._handles[-1].boxed()
        agreed = call.op, call.group, call.dtype, call.shapes, call.reduce
        self._ask(_Enter(call.ranks, repr(agreed)))
        return collective.run()

    def summed(self, tensor: Tensor, axes: Sequence[str]) -> Tensor:
        """An all-reduce of our own, which needs none of the user's groups."""
        return self._ask(_Sum(axes, tensor))[0].to(tensor.device)

    def finish(self, succeeded: bool) -> bool:
        """Wait for the other ranks, and return whether all of them got to the end."""
        with suppress(AbandonedError):
            self._ask(_End(succeeded))
        return not self._abandoned

    def _message(self, collective: Collective) -> _Work:
        call, me = collective.call, dist.get_rank()
        sender, receiver = (me, call.peer) if call.op == "send" else (call.peer, me)
        route = call.group, call.tag, sender, receiver
        address = _Receive(route, self._calls[call.op, route])
        self._calls[call.op, route] += 1
        if call.op == "recv":
            return _Work(partial(self._receive, address, collective.outputs[0]))
        self._unposted.append((address, collective.inputs[0].detach().clone()))
        return _Work(lambda: None)

    def _receive(self, address: _Receive, into: Tensor) -> None:
        with aside():
            (message,) = self._ask(address)
            into.data.copy_(message.view(into.dtype).view(into.shape))

    def _ask(self, request: _Request) -> list[Tensor]:
        """Wait until this rank may go on. In a pipeline, others may have to go first."""
        channel = self._group.channel
        while not self._abandoned:
            said = channel.collect((request, self._unposted), tuple[_Request, list[_Message]])
            self._unposted = []
            self._mailbox.update(message for _, posted in said for message in posted)
            requests = [theirs for theirs, _ in said]
            replies = [self._reply(member, requests) for member in range(len(requests))]
            may_go = channel.broadcast([reply is not None for reply in replies])
            tensors = channel.scatter([reply or [] for reply in replies])
            if may_go[channel.me]:
                return tensors
            self._abandoned = not any(may_go)
        raise AbandonedError

    def _reply(self, member: int, requests: list[_Request]) -> list[Tensor] | None:
        """On the root: the tensors with which a member goes on, or None if it has to wait."""
        grid = self._group.grid
        if _End(succeeded=False) in requests:
            return None
        match own := requests[member]:
            case _Enter(ranks):
                by_rank = dict(zip(grid.ranks, requests, strict=True))
                return [] if all(by_rank.get(rank) == own for rank in ranks) else None
            case _Receive():
                return [self._mailbox.pop(own)] if own in self._mailbox else None
            case _Sum(axes, tensor):
                peers = [requests[peer] for peer in grid.peers(member, axes)]
                partials = [each.tensor.cpu() for each in peers if isinstance(each, _Sum)]
                alike = [p for p in partials if (p.shape, p.dtype) == (tensor.shape, tensor.dtype)]
                return [torch.stack(alike).sum(0)] if len(alike) == len(peers) else None
            case _End():
                return [] if all(each == own for each in requests) else None
