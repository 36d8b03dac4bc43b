"""Bring the ranks' shards to the root. Shards with the same bits travel once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid, Layout, Placement, as_layout, dtensor


@dataclass
class LocalShard:
    """This rank's side of one tensor."""

    subject: Subject
    tensor: Tensor | None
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
        shard = None if tensor is None else dtensor.local(tensor).detach()
        return cls(subject, shard if placement.held else None, placement, name)

    @classmethod
    def unplaced(cls, subject: Subject, tensor: Tensor | None, group: Group) -> LocalShard:
        """A shard whose layout the root must work out, unless it is a DTensor."""
        if tensor is not None and dtensor.is_dtensor(tensor):
            return cls.of(subject, tensor, as_layout(None), tensor.shape, group)
        return cls(subject, None if tensor is None else tensor.detach(), Placement(()), "")


def gather(
    group: Group, shards: Sequence[LocalShard], known: dict[str, Tensor] | None = None
) -> dict[Subject, Sharded]:
    """Bring snapshots of the tensors to the root. Other members get nothing.

    `known` carries shards from one call to the next, so that they do not travel again.
    """
    by_subject: dict[Subject, dict[int, LocalShard]] = defaultdict(dict)
    for member, theirs in enumerate(group.channel.collect(shards, list[LocalShard], known)):
        for shard in theirs:
            by_subject[shard.subject][member] = shard
    return {subject: _joined(group.grid, shards) for subject, shards in by_subject.items()}


def _joined(grid: Grid, shards: Mapping[int, LocalShard]) -> Sharded:
    """One tensor from the members that spoke of it."""
    holders = [shard for shard in shards.values() if shard.tensor is not None]
    first = (holders or list(shards.values()))[0]
    placements = [replace(first.placement, held=False)] * len(grid)
    tensors: list[Tensor | None] = [None] * len(grid)
    zeros: dict[tuple[int, ...], Tensor] = {}
    for member, shard in shards.items():
        placements[member], tensors[member] = shard.placement, shard.tensor
        if shard.zeros and shard.placement.held:
            shape = shard.placement.shape
            if shape not in zeros:
                dtype = shard.zeros if first.tensor is None else first.tensor.dtype
                zeros[shape] = torch.zeros(shape, dtype=dtype, device="cpu")
            tensors[member] = zeros[shape]
    return Sharded(first.subject, first.layout, grid, placements, tensors, is_none=not holders)


def scatter(group: Group, tensors: Mapping[Subject, Sharded]) -> dict[Subject, Tensor]:
    """Hand each member its own shards of the root's `tensors`."""
    held: list[dict[Subject, Tensor]] = [{} for _ in range(len(group.grid))]
    for subject, sharded in tensors.items():
        for own, shard in zip(held, sharded.shards, strict=True):
            if shard is not None:
                own[subject] = shard
    subjects = group.channel.broadcast([list(own) for own in held], list[list[Subject]])
    shards = group.channel.scatter([list(own.values()) for own in held])
    return dict(zip(subjects[group.me], shards, strict=True))
