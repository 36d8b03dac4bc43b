"""Ulysses attention: trade a piece of the sequence for a share of the heads, and back."""

from __future__ import annotations

from math import lcm

import torch
from torch import Tensor

from parcheck.kernels.agreement import require_equal_lengths
from parcheck.kernels.attention.local import (
    Boundaries,
    local_attention,
    require_attention_shapes,
    with_heads,
)
from parcheck.kernels.collectives import Group, all_to_all, place
from parcheck.kernels.precision import autocast_inputs


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    cu_seqlens: Boundaries = None,
    group: Group = None,
) -> Tensor:
    """As `ring_attention` with the contiguous layout. The query heads must divide by the ranks."""
    query, key, value = autocast_inputs(query, key, value)
    same_length = causal or cu_seqlens is not None
    require_attention_shapes(query, key, value, same_length=same_length, enable_gqa=enable_gqa)
    _, world = place(group)
    heads = query.size(1)
    if heads % world:
        raise ValueError(f"{heads} query heads cannot be split evenly over {world} ranks")
    require_equal_lengths(key.size(2), group)

    # Ranks whose queries share a key head each need a copy of it.
    key, value = (with_heads(tensor, lcm(key.size(1), world)) for tensor in (key, value))
    if query.shape[2:] == key.shape[2:] == value.shape[2:]:
        inputs = _by_head([query, key, value], world, group)
    else:
        inputs = [_by_head([tensor], world, group)[0] for tensor in (query, key, value)]
    out = local_attention(*inputs, causal=causal, scale=scale, cu_seqlens=cu_seqlens)
    return all_to_all(out, 2, 1, group, sizes=[heads // world] * world)


def _by_head(pieces: list[Tensor], world: int, group: Group) -> list[Tensor]:
    """This rank's heads of each tensor over the whole sequence, in one exchange."""
    by_rank = [piece.unflatten(1, (world, -1)) for piece in pieces]
    own = all_to_all(torch.cat(by_rank, 2), 1, 3, group, sizes=[pieces[0].size(2)] * world)
    return list(own.squeeze(1).split([tensor.size(2) for tensor in by_rank], 1))
