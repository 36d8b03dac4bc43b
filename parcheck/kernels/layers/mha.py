"""Multi-head self-attention with the heads split over ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.kernels.attention.local import Boundaries, documents, local_attention
from parcheck.kernels.collectives import Group, place
from parcheck.kernels.layers.linear import ColumnParallelLinear, Device, RowParallelLinear
from parcheck.kernels.precision import widened


class ParallelMHA(nn.Module):
    """A fused column-parallel `qkv`, rotary embedding, attention and a row-parallel `out`.

    Rotary turns the first `rotary_dim` features of each head, pairing its two halves. `attention`
    replaces torch's, and is called as `attention(q, k, v, causal=..., cu_seqlens=...)`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        causal: bool = True,
        bias: bool = True,
        rotary_dim: int = 0,
        rotary_base: float = 10_000.0,
        attention: Callable[..., Tensor] | None = None,
        sequence_parallel: bool = False,
        init_std: float | None = None,
        out_init_std: float | None = None,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__()
        _, world = place(group)
        if width % heads:
            raise ValueError(f"a width of {width} cannot be split evenly into {heads} heads")
        if heads % world:
            raise ValueError(f"{heads} heads cannot be split evenly over {world} ranks")
        self.head = width // heads
        if rotary_dim % 2 or not 0 <= rotary_dim <= self.head:
            raise ValueError(f"rotary_dim must be even and at most {self.head}; got {rotary_dim}")
        self.causal, self.rotary_dim, self.rotary_base = causal, rotary_dim, rotary_base
        self.attention = attention or local_attention
        common: dict[str, Any] = {
            "sequence_parallel": sequence_parallel,
            "group": group,
            "device": device,
            "dtype": dtype,
        }
        self.qkv = ColumnParallelLinear(
            width, 3 * width, bias, parts=3, init_std=init_std, **common
        )
        self.out = RowParallelLinear(width, width, bias, init_std=out_init_std, **common)

    def forward(
        self,
        x: Tensor,
        seqlen: int | None = None,
        *,
        cu_seqlens: Boundaries = None,
        indexes: Tensor | None = None,
    ) -> Tensor:
        """`x` is (batch, sequence, width), or (tokens, width): one sequence, or rows of `seqlen`.

        `cu_seqlens` and the rotary positions `indexes` describe a sequence as attention sees it,
        after sequence parallelism has joined it. Positions default to 0, 1, ... in each document.
        """
        qkv = self.qkv(x)
        tokens = qkv.size(-2)
        seqlen = tokens if seqlen is None else seqlen
        if seqlen < 1 or tokens % seqlen:
            raise ValueError(f"{tokens} tokens are not a whole number of sequences of {seqlen}")
        heads = qkv.size(-1) // (3 * self.head)
        q, k, v = qkv.view(-1, seqlen, 3, heads, self.head).permute(2, 0, 3, 1, 4).unbind()
        if self.rotary_dim:
            angles = self._angles(self._positions(seqlen, cu_seqlens, indexes).to(x.device))
            q, k = _rotated(q, angles), _rotated(k, angles)
        attended = self.attention(q, k, v, causal=self.causal, cu_seqlens=cu_seqlens)
        return self.out(attended.transpose(1, 2).reshape(*qkv.shape[:-1], -1))

    def _positions(self, seqlen: int, cu_seqlens: Boundaries, indexes: Tensor | None) -> Tensor:
        if indexes is not None:
            if indexes.dim() not in (1, 2) or indexes.size(-1) != seqlen:
                raise ValueError(
                    f"indexes must be ({seqlen},) or (batch, {seqlen}), a position for each token "
                    f"that attention sees; got {tuple(indexes.shape)}"
                )
            return indexes
        if self.attention is not local_attention:
            # Counting from 0 on every piece of a split sequence would be silently wrong.
            raise ValueError("with another attention function, rotary needs the tokens' indexes")
        spans = [(0, seqlen)] if cu_seqlens is None else documents(cu_seqlens, seqlen)
        return torch.cat([torch.arange(end - start) for start, end in spans])

    def _angles(self, positions: Tensor) -> Tensor:
        # At position 100,000 a float32 angle is off by up to 0.004.
        steps = torch.arange(0, self.rotary_dim, 2, dtype=torch.float64, device=positions.device)
        return positions[..., None, :, None] * self.rotary_base ** (-steps / self.rotary_dim)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    half = angles.size(-1)
    turned, kept = x.split([2 * half, x.size(-1) - 2 * half], -1)
    a, b = widened(turned).chunk(2, -1)
    cos, sin = angles.cos().to(a.dtype), angles.sin().to(a.dtype)
    return torch.cat([(a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype), kept], -1)
