"""Cut a full tensor into a rank's piece, and put the ranks' pieces together again."""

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
class Terms:
    """A full tensor as random terms. They are rounded, so they stand for a slightly other value."""

    full: Tensor
    terms: list[Tensor]
    weight: float = 1.0

    @property
    def is_split(self) -> bool:
        return len(self.terms) > 1 or self.weight != 1

    def piece(self, placement: Placement) -> Tensor | None:
        if not placement.held:
            return None
        return placement.take(self.terms[placement.term]).clone()

    def total(self, exact: bool) -> Tensor:
        """What the terms add up to, without rounding or in their own dtype."""
        total = reduce(torch.add, map(widened, self.terms) if exact else self.terms)
        return total if self.weight == 1 else (total * self.weight).to(total.dtype)


def split_terms(full: Tensor, placement: Placement, seed: int) -> Terms:
    """The same on every rank. Unequal terms keep a wrong reduction from looking right."""
    full, count = full.detach(), placement.terms
    if count == 1 and placement.weight == 1:
        return Terms(full, [full])
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randn(count, *full.shape, generator=generator, device="cpu", dtype=torch.float32)
    draws = draws.to(full.device)
    if not is_inexact(full):
        others = (4 * draws[1:]).to(full.dtype)
        first = (full * round(1 / placement.weight) - others.sum(0)).to(full.dtype)
        return Terms(full, [first, *others], placement.weight)
    total = widened(full) / placement.weight
    size = total.abs().nan_to_num(0, 0, 0).square().mean().sqrt()
    terms = total / count + (draws - draws.mean(0)) * size / max(count, 2)
    return Terms(full, list(terms.to(full.dtype)), placement.weight)


def versions(
    placements: Sequence[Placement], pieces: Sequence[Tensor | None]
) -> Iterator[list[int]]:
    """Sets of members that each make up the full tensor, and among them show every element held.

    Replicas that are one object count once, so there is one version unless some differ.
    """
    holders = defaultdict(list)
    for member, placement in enumerate(placements):
        if placement.held and pieces[member] is not None:
            holders[placement].append(member)
    seen = set()
    for copy in range(max(map(len, holders.values()), default=0)):
        members = [twins[copy % len(twins)] for twins in holders.values()]
        if (key := tuple(id(pieces[member]) for member in members)) not in seen:
            seen.add(key)
            yield members
            if _overlap([placements[member] for member in members]):  # the last piece put wins
                yield from (members[at:] + members[:at] for at in range(1, len(members)))


def _overlap(placements: Sequence[Placement]) -> bool:
    if not any(placement.irregular for placement in placements):
        return False
    positions = torch.cat(
        [placement.positions().flatten() for placement in placements if placement.term == 0]
    )
    positions = positions[positions >= 0]
    return len(positions.unique()) < len(positions)


def assemble(
    placements: Sequence[Placement], pieces: Sequence[Tensor | None], members: list[int]
) -> Tensor:
    """The full tensor that these members hold. Terms are added in float64; gaps are zero."""
    held = [(placements[m], piece) for m in members if (piece := pieces[m]) is not None]
    first, like = held[0]
    if len(held) == 1 and not first.cuts and first.weight == 1:
        return like
    dtype = reduce(torch.promote_types, {piece.dtype for _, piece in held})
    total: Tensor | None = None
    for term in sorted({placement.term for placement, _ in held}):
        full = like.new_zeros(first.full_shape, dtype=dtype)
        for placement, piece in held:
            if placement.term == term:
                placement.put(full, piece)
        total = full if total is None else widened(total) + full
    assert total is not None
    return total if math.isclose(first.weight, 1) else widened(total) * first.weight
