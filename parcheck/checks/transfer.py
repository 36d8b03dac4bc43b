"""Bring the ranks' pieces to the root. Pieces with the same bits travel once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from parcheck.channel import bytes_of
from parcheck.checks.group import Group
from parcheck.judge.case import Sharded, Subject, dtype_name
from parcheck.layouts import Layout, Placement, as_layout, dtensor
from parcheck.results import Kind

_BLOCK, _BLOCKS_AT_ONCE = 4096, 4096


@dataclass
class LocalShard:
    """This rank's side of one tensor."""

    subject: Subject
    piece: Tensor | None
    placement: Placement
    layout: str
    # For a gradient that is None: zeros stand in, in this dtype unless another rank has one.
    zeros: torch.dtype | None = None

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

    @classmethod
    def unplaced(cls, subject: Subject, tensor: Tensor | None, group: Group) -> LocalShard:
        """One whose layout the root must work out, unless it is a DTensor."""
        if tensor is not None and dtensor.is_dtensor(tensor):
            return cls.of(subject, tensor, as_layout(None), tensor.shape, group)
        return cls(subject, None if tensor is None else tensor.detach(), Placement(()), "")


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


def gather(
    group: Group, shards: Sequence[LocalShard], known: dict[str, Tensor] | None = None
) -> dict[Subject, Sharded]:
    """Snapshots of the tensors on the root, and nothing elsewhere.

    `known` has the pieces of an earlier call by their digests, and gets those of this one. They do
    not travel again.
    """
    offers = group.channel.gather([_offer(shard) for shard in shards])
    arrived = dict(known or {})
    senders: dict[str, tuple[int, int]] = {}  # the first member to offer a digest, and which offer
    for member, theirs in enumerate(offers):
        for index, offer in enumerate(theirs):
            if offer["digest"] and offer["digest"] not in arrived:
                senders.setdefault(offer["digest"], (member, index))
    for member, index in group.channel.broadcast(list(senders.values())):
        piece = shards[index].piece if member == group.me else None
        if not group.is_root:
            if piece is not None:
                group.channel.send_tensor(piece, 0)
        elif piece is not None:
            arrived[offers[member][index]["digest"]] = piece.clone()
        else:
            offer = offers[member][index]
            like = offer["shape"], getattr(torch, offer["dtype"])
            arrived[offer["digest"]] = group.channel.receive_tensor(*like, member)
    rows: dict[Subject, dict[int, Any]] = defaultdict(dict)
    for member, theirs in enumerate(offers):
        for offer in theirs:
            kind, of = offer["subject"]
            rows[Subject(Kind(kind), of)][member] = offer
    if known is not None:
        known.clear()
        known.update(
            (o["digest"], arrived[o["digest"]]) for each in offers for o in each if o["digest"]
        )
    return {subject: _sharded(group, subject, row, arrived) for subject, row in rows.items()}


def _sharded(
    group: Group, subject: Subject, row: dict[int, Any], arrived: Mapping[str, Tensor]
) -> Sharded:
    """`row` has the offer of each member that made one."""
    holders = [offer for offer in row.values() if offer["digest"]]
    first = (holders or list(row.values()))[0]
    nothing = replace(Placement.decode(first["placement"]), held=False)
    placements, pieces = [nothing] * len(group.grid), list[Tensor | None]([None] * len(group.grid))
    zeros: dict[tuple[int, ...], Tensor] = {}
    for member, offer in row.items():
        placements[member] = own = Placement.decode(offer["placement"])
        pieces[member] = arrived.get(offer["digest"])
        if offer["zeros"] and own.held:
            dtype = getattr(torch, first.get("dtype") or offer["zeros"])
            if own.shape not in zeros:
                zeros[own.shape] = torch.zeros(own.shape, dtype=dtype, device="cpu")
            pieces[member] = zeros[own.shape]
    return Sharded(subject, first["layout"], group.grid, placements, pieces, is_none=not holders)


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
        Subject(Kind(kind), of): channel.receive_tensor(shape, getattr(torch, dtype), 0)
        for kind, of, member, shape, dtype in outline
        if member == group.me
    }


def _offer(shard: LocalShard) -> dict[str, Any]:
    offer = {
        "subject": [shard.subject.kind, shard.subject.of],
        "placement": shard.placement.encode(),
        "layout": shard.layout,
        "zeros": dtype_name(shard.zeros),
        "digest": None,
    }
    if (piece := shard.piece) is None:
        return offer
    return offer | {"digest": digest(piece), "shape": piece.shape, "dtype": dtype_name(piece.dtype)}
