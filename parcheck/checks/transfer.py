"""Bring the ranks' pieces to the root. Pieces with the same bits travel once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from parcheck.channel import bytes_of
from parcheck.checks.group import Group
from parcheck.judge.case import Sharded, Subject, dtype_name
from parcheck.layouts import Layout, Placement, dtensor

_BLOCK, _BLOCKS_AT_ONCE = 4096, 4096


@dataclass
class LocalShard:
    """This rank's side of one tensor."""

    subject: Subject
    piece: Tensor | None
    placement: Placement
    layout: str

    @classmethod
    def of(
        cls,
        subject: Subject,
        tensor: Tensor | None,
        layout: Layout,
        shape: Sequence[int],
        group: Group,
    ) -> LocalShard:
        placement, name = dtensor.place(tensor, layout, shape, group.grid, group.me)
        piece = None if tensor is None else dtensor.local(tensor).detach()
        return cls(subject, piece if placement.held else None, placement, name)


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


def gather(group: Group, shards: Sequence[LocalShard]) -> dict[Subject, Sharded]:
    """Snapshots of the tensors on the root, and nothing elsewhere. All list the same subjects."""
    offers = group.channel.gather([_offer(shard) for shard in shards])
    # For each tensor, the first member to offer each digest sends it.
    senders = [
        {
            offer["digest"]: member
            for member, offer in reversed(list(enumerate(row)))
            if offer["digest"]
        }
        for row in zip(*offers, strict=True)
    ]
    wanted = group.channel.broadcast([sorted(row.values()) for row in senders])
    if not group.is_root:
        for shard, members in zip(shards, wanted, strict=True):
            if group.me in members and shard.piece is not None:
                group.channel.send_tensor(shard.piece, 0)
        return {}
    gathered = {}
    for shard, row, sender in zip(shards, zip(*offers, strict=True), senders, strict=True):
        arrived = {key: _fetch(group, shard, row[m], m) for key, m in sender.items()}
        pieces = [arrived.get(offer["digest"]) for offer in row]
        layout = next((offer["layout"] for offer in row if offer["digest"]), shard.layout)
        placements = [Placement.decode(offer["placement"]) for offer in row]
        gathered[shard.subject] = Sharded(shard.subject, layout, group.grid, placements, pieces)
    return gathered


def scatter(group: Group, tensors: Mapping[Subject, Sharded]) -> dict[Subject, Tensor]:
    """Each member's own pieces of the root's `tensors`."""
    channel = group.channel
    pieces = [
        (subject, member, piece)
        for subject, sharded in tensors.items()
        for member, piece in enumerate(sharded.pieces)
        if piece is not None
    ]
    outline = channel.broadcast(
        [[s.kind, s.of, m, p.shape, dtype_name(p.dtype)] for s, m, p in pieces]
    )
    for _, member, piece in pieces:
        if member:
            channel.send_tensor(piece, member)
    if group.is_root:
        return {subject: piece for subject, member, piece in pieces if not member}
    return {
        Subject(kind, of): channel.receive_tensor(shape, getattr(torch, dtype), 0)
        for kind, of, member, shape, dtype in outline
        if member == group.me
    }


def _offer(shard: LocalShard) -> dict[str, Any]:
    offer = {"placement": shard.placement.encode(), "layout": shard.layout, "digest": None}
    if shard.piece is None:
        return offer
    piece = shard.piece
    return offer | {"digest": digest(piece), "shape": piece.shape, "dtype": dtype_name(piece.dtype)}


def _fetch(group: Group, shard: LocalShard, offer: dict[str, Any], member: int) -> Tensor:
    if member == group.me and shard.piece is not None:
        return shard.piece.clone()
    return group.channel.receive_tensor(offer["shape"], getattr(torch, offer["dtype"]), member)
