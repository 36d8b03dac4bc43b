"""Ring attention: exact attention over a split sequence, one block of keys at a time."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from parcheck.kernels.agreement import require_equal_lengths
from parcheck.kernels.attention.local import (
    Boundaries,
    documents,
    require_attention_shapes,
    without_cudnn,
)
from parcheck.kernels.attention.ring import Bundle, Ring, Transfer
from parcheck.kernels.attention.tile_kernel import attend
from parcheck.kernels.attention.tiles import LAYOUTS, Tile, Tiling
from parcheck.kernels.collectives import Group
from parcheck.kernels.precision import autocast_inputs, widened


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    cu_seqlens: Boundaries = None,
    layout: str = "contiguous",
    group: Group = None,
) -> Tensor:
    """scaled_dot_product_attention on (batch, heads, piece, head) pieces of one length.

    `layout` says which tokens a rank holds: "contiguous", "zigzag" (chunks r and 2W-1-r) or
    "striped" (every W-th). `cu_seqlens` are the boundaries of packed documents in the whole
    sequence, the same for every row of the batch.
    """
    query, key, value = autocast_inputs(query, key, value)
    same_length = causal or cu_seqlens is not None
    require_attention_shapes(query, key, value, same_length=same_length, enable_gqa=enable_gqa)
    ring, length = Ring(group), query.size(2)
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")
    if layout == "zigzag" and length % 2:
        raise ValueError(
            f"zigzag over {ring.size} ranks needs {2 * ring.size} equal chunks, "
            f"and a sequence of {length * ring.size} ({length} a rank) has none"
        )
    require_equal_lengths(key.size(2), group)
    packed = None if cu_seqlens is None else documents(cu_seqlens, length * ring.size)
    tiling = Tiling(ring.size, length, key.size(2), layout, causal, packed)
    scale = query.size(3) ** -0.5 if scale is None else scale

    head = value.size(3)
    if query.is_cuda:  # its fused kernels take heads in multiples of 8
        query, key, value = map(_aligned, (query, key, value))
    kernel_choice = without_cudnn() if packed else nullcontext()
    with torch.autocast(query.device.type, enabled=False), kernel_choice:
        out = _RingAttention.apply(query, key, value, ring, tiling, scale)
    return out if out.size(3) == head else out[..., :head]


class _RingAttention(torch.autograd.Function):
    """Forward passes keys and values round the ring, and merges each block's result in float32.

    Backward passes them round again. Each block's gradients go straight back to its home, as the
    kernel gave them: a running sum sent round the ring would need float32, and twice the bytes.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring, tiling: Tiling, scale: float
    ) -> Tensor:
        ctx.ring, ctx.tiling, ctx.backwards = ring, tiling, {}
        for source, block in ring.circulate((k, v), tiling.reach):
            tiles = tiling.tiles(ring.rank, source)
            results = [attend(*_cut(tile, q, block), tile.causal, scale) for tile in tiles]
            ctx.backwards[source] = [backward for _, _, backward in results]
            if source == ring.rank:  # these tiles cover every row
                out, lse = _joined([result[:2] for result in results])
                lse_dtype = lse.dtype
                continue
            # lse is small, and in float64 its error does not grow with the ring.
            out, lse = widened(out), lse.double()
            for tile, (tile_out, tile_lse, _) in zip(tiles, results, strict=True):
                _merge(out[:, :, tile.rows], lse[:, :, tile.rows], tile_out, tile_lse)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse.to(lse_dtype))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        ring, tiling = ctx.ring, ctx.tiling
        homecoming = None
        for step, (source, block) in enumerate(ring.circulate((k, v), tiling.reach)):
            tiles = tiling.tiles(ring.rank, source)
            shares = [
                backward(grad[:, :, t.rows], *_cut(t, q, block), *_rows(t, out, lse))
                for t, backward in zip(tiles, ctx.backwards[source], strict=True)
            ]
            if source == ring.rank:  # these tiles cover every row and column
                dq, dk, dv = _joined(shares)
                continue
            dq, dk, dv = map(widened, (dq, dk, dv))
            if homecoming:
                _add_arrivals(*homecoming, dk, dv)
            # The rank as far ahead as `source` is behind has just used our keys.
            theirs = tiling.tiles(ring.ahead(step), ring.rank)
            shapes = [(*t.shape[:2], sum(_widths(theirs)), t.size(3)) for t in (k, v)]
            into = Bundle.empty(k, shapes) if theirs else None
            dk_dv = Bundle.of(_joined([share[1:] for share in shares])) if shares else None
            homecoming = ring.queue(dk_dv, into, hops=-step), theirs
            for tile, share in zip(tiles, shares, strict=True):
                dq[:, :, tile.rows].add_(share[0])
        if homecoming:
            ring.shift(None, None)  # no block is left for the last one to travel with
            _add_arrivals(*homecoming, dk, dv)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None, None


def _merge(out: Tensor, lse: Tensor, tile_out: Tensor, tile_lse: Tensor) -> None:
    """Fold the attention over some more keys into `out` and `lse`, in place."""
    weight = torch.sigmoid(tile_lse - lse).unsqueeze(-1)
    out.lerp_(tile_out.to(out.dtype), weight.to(out.dtype))
    lse.copy_(torch.logaddexp(lse, tile_lse.to(lse.dtype)))


def _add_arrivals(transfer: Transfer, tiles: list[Tile], dk: Tensor, dv: Tensor) -> None:
    for total, arrived in zip((dk, dv), transfer.wait(), strict=False):
        for tile, share in zip(tiles, arrived.split(_widths(tiles), 2), strict=True):
            total[:, :, tile.columns].add_(share)


def _cut(tile: Tile, query: Tensor, block: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    key, value = block
    return query[:, :, tile.rows], key[:, :, tile.columns], value[:, :, tile.columns]


def _rows(tile: Tile, *tensors: Tensor) -> list[Tensor]:
    return [tensor[:, :, tile.rows] for tensor in tensors]


def _widths(tiles: list[Tile]) -> list[int]:
    return [tile.columns.stop - tile.columns.start for tile in tiles]


def _joined(per_tile: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    if len(per_tile) == 1:
        return per_tile[0]
    return [torch.cat(parts, 2) for parts in zip(*per_tile, strict=True)]


def _aligned(tensor: Tensor) -> Tensor:
    missing = -tensor.size(3) % 8
    return F.pad(tensor, (0, missing)) if missing else tensor
