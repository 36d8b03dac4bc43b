"""Keeps a rerun from hanging: a rank enters a collective only when its partners will too.

A rerun may raise on one rank alone, or take another path than the first run. Either way all ranks
learn of it at the same vote, and give up together.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.checks.reruns.loose_ends import Half, LooseEnds
from parcheck.hooks import torch_private
from parcheck.watch.ops import Collective


class AbandonedError(Exception):
    """The ranks are no longer doing the same thing."""


class Lockstep:
    def __init__(self, group: Group):
        self._group = group
        self._broken, self._thread = False, threading.get_ident()
        self._loose_ends = LooseEnds()

    def gate(self, collective: Collective) -> Any:
        call = collective.call
        # A future's callback, as in a DDP hook, runs beside the thread that votes.
        is_aside = threading.get_ident() != self._thread and not torch_private.in_backward()
        if len(call.ranks) == 1 or is_aside:
            return collective.run()
        self._turn(
            {
                "call": [call.op, call.group, call.dtype, call.shapes, call.reduce, call.ranks],
                "peer": call.peer,
                "tag": call.tag,
                "blocks": call.waiting == "blocking",
            }
        )
        return self._loose_ends.start(collective) if call.is_p2p else collective.run()

    def _turn(self, ballot: dict[str, Any]) -> dict[int, Any]:
        """Vote until this rank may go on. In a pipeline, others may have to go first."""
        while True:
            ballots = self._vote(ballot)
            if all("end" in each for each in ballots.values()):
                return ballots
            # A rank that has raised, or is at a sum of ours, does not vote again.
            self._require(all("call" in each or each.get("end") for each in ballots.values()))
            halves = {r: _half(each) for r, each in ballots.items() if _is_message(each)}
            is_ring = len(halves) == len(ballots) and (
                _opens_ring(ballots) or self._loose_ends.are_awaited(halves)
            )
            ready = {rank for rank in ballots if is_ring or _is_met(rank, ballots)}
            # A rank that goes ahead alone might wait for a message that is held up here.
            self._require(len(ready) >= (1 if self._loose_ends.are_none else len(ballots)))
            self._require(self._loose_ends.admit({r: h for r, h in halves.items() if r in ready}))
            if self._group.grid.ranks[self._group.me] in ready:
                return ballots

    def summed(self, tensor: Tensor, axes: Sequence[str]) -> Tensor:
        """An all-reduce of our own, which needs none of the user's groups."""
        ballots = self._vote({"sum": [tensor.shape, str(tensor.dtype)]})
        self._require(all(each == ballots[self._group.grid.ranks[0]] for each in ballots.values()))
        line, like = self._group.channel, (tensor.shape, tensor.dtype)
        if not line.is_root:
            line.send_tensor(tensor, 0)
            return line.receive_tensor(*like, 0).to(tensor.device)
        terms = [tensor.cpu(), *(line.receive_tensor(*like, m) for m in range(1, line.size))]
        totals = [
            torch.stack([terms[peer] for peer in self._group.grid.peers(member, axes)]).sum(0)
            for member in range(line.size)
        ]
        for member in range(1, line.size):
            line.send_tensor(totals[member], member)
        return totals[0].to(tensor.device)

    def finish(self, succeeded: bool) -> bool:
        """Whether every rank got to the end."""
        ballots = {}
        with suppress(AbandonedError):
            ballots = self._turn({"end": succeeded})
        self._loose_ends.tie_up()
        return bool(ballots) and all(each.get("end") for each in ballots.values())

    def _vote(self, ballot: dict[str, Any]) -> dict[int, Any]:
        self._require(not self._broken)
        return dict(
            zip(self._group.grid.ranks, self._group.channel.all_gather(ballot), strict=True)
        )

    def _require(self, agreed: bool) -> None:
        if not agreed:
            self._broken = True
            raise AbandonedError


def _is_message(ballot: dict[str, Any]) -> bool:
    return "call" in ballot and ballot["call"][0] in ("send", "recv")


def _half(ballot: dict[str, Any]) -> Half:
    op, group, dtype, shapes, *_ = ballot["call"]
    return Half(op, group, ballot["tag"], ballot["peer"], dtype, shapes[0])


def _is_met(rank: int, ballots: dict[int, Any]) -> bool:
    """Whether all the partners of this rank's call are at their side of it."""
    own = ballots[rank]
    if "call" not in own:
        return False
    op, *rest = own["call"]
    if not _is_message(own):
        return all(ballots.get(peer, {}).get("call") == own["call"] for peer in rest[-1])
    other, counterpart = ballots.get(own["peer"], {}), "recv" if op == "send" else "send"
    wanted = [[counterpart, *rest], rank, own["tag"]]
    return [other.get(key) for key in ("call", "peer", "tag")] == wanted


def _opens_ring(ballots: dict[int, Any]) -> bool:
    """All send, or all receive, and none blocks: their partners' calls come next."""
    kinds = {str([each["call"][0], *each["call"][2:4]]) for each in ballots.values()}  # and shapes
    peers = {each["peer"] for each in ballots.values()}
    return (
        len(kinds) == 1 and peers == set(ballots) and not any(b["blocks"] for b in ballots.values())
    )
