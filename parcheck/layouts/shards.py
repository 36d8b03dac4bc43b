"""Cut a full tensor into a rank's shard, and put the ranks' shards together again."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import xxhash
from torch import Tensor

from parcheck.layouts.placement import Placement
from parcheck.layouts.strides import strided_like


def seed_for(*words: object) -> int:
    """Derive a seed for a generator of our own, so that the user's random state is not touched."""
    return xxhash.xxh32_intdigest(repr(words).encode())


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the widest dtype of its kind. It may be the same tensor."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


@dataclass
class Partials:
    """A full tensor as random partials. They are rounded, so their sum is slightly off."""

    full: Tensor
    partials: list[Tensor]
    weight: float = 1.0

    @property
    def is_split(self) -> bool:
        return len(self.partials) > 1 or self.weight != 1

    def shard(self, placement: Placement) -> Tensor | None:
        if not placement.held:
            return None
        return strided_like(placement.take(self.partials[placement.partial]), self.full)

    def total(self, exact: bool) -> Tensor:
        """What the partials add up to, without rounding or in their own dtype."""
        total = reduce(torch.add, map(widened, self.partials) if exact else self.partials)
        return total if self.weight == 1 else (total * self.weight).to(total.dtype)


def split_partials(full: Tensor, placement: Placement, seed: int) -> Partials:
    """Split a tensor alike on all ranks. Unequal partials keep a wrong sum from looking right."""
    full, count = full.detach(), placement.partials
    if count == 1 and placement.weight == 1:
        return Partials(full, [full])
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randn(count, *full.shape, generator=generator, device="cpu", dtype=torch.float32)
    draws = draws.to(full.device)
    if not is_inexact(full):
        others = (4 * draws[1:]).to(full.dtype)
        first = (full * round(1 / placement.weight) - others.sum(0)).to(full.dtype)
        return Partials(full, [first, *others], placement.weight)
    total = widened(full) / placement.weight
    size = total.abs().nan_to_num(0, 0, 0).square().mean().sqrt()
    partials = total / count + (draws - draws.mean(0)) * size / max(count, 2)
    return Partials(full, list(partials.to(full.dtype)), placement.weight)


def versions(
    placements: Sequence[Placement], shards: Sequence[Tensor | None]
) -> Iterator[list[int]]:
    """Sets of members that each make up the full tensor, and among them show every element held.

    Replicas that are one object count once, so there is one version unless some differ.
    """
    holders = defaultdict(list)
    for member, placement in enumerate(placements):
        if placement.held and shards[member] is not None:
            holders[placement].append(member)
    seen = set()
    for copy in range(max(map(len, holders.values()), default=0)):
        members = [twins[copy % len(twins)] for twins in holders.values()]
        if (key := tuple(id(shards[member]) for member in members)) not in seen:
            seen.add(key)
            yield members
            if _overlap([placements[member] for member in members]):  # the last shard put wins
                yield from (members[at:] + members[:at] for at in range(1, len(members)))


def _overlap(placements: Sequence[Placement]) -> bool:
    if not any(placement.irregular for placement in placements):
        return False
    positions = torch.cat(
        [placement.positions().flatten() for placement in placements if placement.partial == 0]
    )
    positions = positions[positions >= 0]
    return len(positions.unique()) < len(positions)


def assemble(
    placements: Sequence[Placement], shards: Sequence[Tensor | None], members: list[int]
) -> Tensor:
    """The full tensor that these members hold. Partials add up in float64; gaps are zero."""
    held = [(placements[m], shard) for m in members if (shard := shards[m]) is not None]
    first, like = held[0]
    if len(held) == 1 and not first.cuts and first.weight == 1:
        return like
    dtype = reduce(torch.promote_types, {shard.dtype for _, shard in held})
    total: Tensor | None = None
    for index in sorted({placement.partial for placement, _ in held}):
        full = like.new_zeros(first.full_shape, dtype=dtype)
        for placement, shard in held:
            if placement.partial == index:
                placement.put(full, shard)
        total = full if total is None else widened(total) + full
    assert total is not None
    return total if math.isclose(first.weight, 1) else widened(total) * first.weight
