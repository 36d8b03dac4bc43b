"""Bring the ranks' pieces to the root. Pieces with the same bits travel once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from parcheck.channel import bytes_of
from parcheck.checks.team import Team
from parcheck.judge.case import Spread, Subject, dtype_name
from parcheck.layouts import Layout, Seat, dtensor

_BLOCK, _BLOCKS_AT_ONCE = 4096, 4096


@dataclass
class Held:
    """This rank's side of one tensor."""

    subject: Subject
    piece: Tensor | None
    seat: Seat
    layout: str

    @classmethod
    def of(
        cls,
        subject: Subject,
        tensor: Tensor | None,
        layout: Layout,
        shape: Sequence[int],
        team: Team,
    ) -> Held:
        seat, name = dtensor.place(tensor, layout, shape, team.grid, team.me)
        piece = None if tensor is None else dtensor.local(tensor).detach()
        return cls(subject, piece if seat.held else None, seat, name)


def digest(tensor: Tensor) -> str:
    """Equal for tensors of the same shape, dtype and bits."""
    data = bytes_of(tensor)
    if data.device.type != "cpu" and len(data) > 16 * _BLOCK:
        data = bytes_of(_fold(data))
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(data.cpu().numpy())}"  # type: ignore[arg-type]


def _fold(data: Tensor) -> Tensor:
    """A random linear hash of each block, so that a GPU tensor need not be copied to the host."""
    sums = []
    for part in data.split(4 * _BLOCK * _BLOCKS_AT_ONCE):
        words = F.pad(part, (0, -len(part) % (4 * _BLOCK))).view(torch.int32).view(-1, _BLOCK)
        sums.append((words * _multipliers(data.device)).sum(1))
    return torch.cat(sums)


@cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_BLOCK,), generator=generator, device="cpu") * 2 + 1).to(device)


def collect(team: Team, tensors: Sequence[Held]) -> list[Spread]:
    """Snapshots of the tensors on the root, and nothing elsewhere. All list the same subjects."""
    offers = team.line.gather([_offer(held) for held in tensors])
    # For each tensor, the first member to offer each digest sends it.
    senders = [
        {
            offer["digest"]: member
            for member, offer in reversed(list(enumerate(row)))
            if offer["digest"]
        }
        for row in zip(*offers, strict=True)
    ]
    wanted = team.line.broadcast([sorted(row.values()) for row in senders])
    if not team.is_root:
        for held, members in zip(tensors, wanted, strict=True):
            if team.me in members and held.piece is not None:
                team.line.send_tensor(held.piece, 0)
        return []
    spreads = []
    for held, row, sender in zip(tensors, zip(*offers, strict=True), senders, strict=True):
        arrived = {key: _fetch(team, held, row[m], m) for key, m in sender.items()}
        pieces = [arrived.get(offer["digest"]) for offer in row]
        layout = next((offer["layout"] for offer in row if offer["digest"]), held.layout)
        seats = [Seat.decode(offer["seat"]) for offer in row]
        spreads.append(Spread(held.subject, layout, team.grid, seats, pieces))
    return spreads


def _offer(held: Held) -> dict[str, Any]:
    offer = {"seat": held.seat.encode(), "layout": held.layout, "digest": None}
    if held.piece is None:
        return offer
    piece = held.piece
    return offer | {"digest": digest(piece), "shape": piece.shape, "dtype": dtype_name(piece.dtype)}


def _fetch(team: Team, held: Held, offer: dict[str, Any], member: int) -> Tensor:
    if member == team.me and held.piece is not None:
        return held.piece.clone()
    return team.line.receive_tensor(offer["shape"], getattr(torch, offer["dtype"]), member)
