"""Keeps a rerun from hanging: a rank enters a collective only when its partners will too.

A rerun may raise on one rank alone, or take another path than the first run. Either way all ranks
learn of it at the same vote, and give up together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.checks.reruns.loose_ends import Half, LooseEnds
from parcheck.watch.ops import Collective


class AbandonedError(Exception):
    """The ranks are no longer doing the same thing."""


class Lockstep:
    def __init__(self, group: Group):
        self._group = group
        self._broken = False
        self._loose_ends = LooseEnds()

    def gate(self, collective: Collective) -> Any:
        call = collective.call
        if len(call.ranks) == 1:
            return collective.run()
        ballots = self._vote(
            {
                "call": [call.op, call.group, call.dtype, call.shapes, call.reduce, call.ranks],
                "peer": call.peer,
                "tag": call.tag,
                "blocks": call.waiting == "blocking",
            }
        )
        if not call.is_p2p:
            self._require(_collectives_fit(ballots))
            return collective.run()
        self._require(_exchange_fits(ballots))
        self._require(self._loose_ends.admit({r: _half(each) for r, each in ballots.items()}))
        return self._loose_ends.start(collective)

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
        ballots = {} if self._broken else self._vote({"end": succeeded})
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


def _half(ballot: dict[str, Any]) -> Half:
    op, group, dtype, shapes, *_ = ballot["call"]
    return Half(op, group, ballot["tag"], ballot["peer"], dtype, shapes[0])


def _ops(ballots: dict[int, Any]) -> set[str]:
    return {ballot["call"][0] if "call" in ballot else "" for ballot in ballots.values()}


def _collectives_fit(ballots: dict[int, Any]) -> bool:
    return not _ops(ballots) & {"", "send", "recv"} and all(
        rank in ballots and ballots[rank]["call"] == ballot["call"]
        for ballot in ballots.values()
        for rank in ballot["call"][-1]
    )


def _exchange_fits(ballots: dict[int, Any]) -> bool:
    """Pairs that meet now, or a ring that does not block. In anything else a rank may wait."""
    ops = _ops(ballots)
    peers = {rank: ballot.get("peer") for rank, ballot in ballots.items()}
    if not ops <= {"send", "recv"} or set(peers.values()) != set(ballots):
        return False
    if len({str(ballot["call"][2:4]) for ballot in ballots.values()}) > 1:  # dtypes and shapes
        return False
    if len(ops) == 1:
        return not any(ballot["blocks"] for ballot in ballots.values())
    return all(
        peers[peer] == rank and ballots[peer]["call"][0] != ballots[rank]["call"][0]
        for rank, peer in peers.items()
    )
