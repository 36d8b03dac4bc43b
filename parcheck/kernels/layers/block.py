"""A pre-norm transformer block for packed sequences, with tensor and sequence parallelism."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn

from parcheck.kernels.attention.local import Boundaries
from parcheck.kernels.collectives import Group, copy
from parcheck.kernels.layers.dropout import ParallelDropout
from parcheck.kernels.layers.linear import ColumnParallelLinear, Device, RowParallelLinear
from parcheck.kernels.layers.mha import ParallelMHA
from parcheck.kernels.precision import widened


class ParallelRMSNorm(nn.Module):
    """RMSNorm, computed in float32 and returned in its replicated weight's dtype.

    With `sequence_parallel` a rank sees only some tokens, so backward sums the weight's gradient.
    """

    def __init__(
        self,
        width: int,
        eps: float = 1e-6,
        *,
        sequence_parallel: bool = False,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__()
        self.eps, self.sequence_parallel, self.group = eps, sequence_parallel, group
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        x, weight = widened(x), widened(self.weight)
        if self.sequence_parallel:
            weight = copy(weight, self.group)
        return F.rms_norm(x, weight.shape, weight, self.eps).to(self.weight.dtype)


class TransformerBlock(nn.Module):
    """x + attention(norm(x)), then x + SwiGLU(norm(x)). Attention is causal, with full rotary.

    Weights start from normal(0, `init_std`). Given the block's `depth`, counted from 1, those that
    write to the residual stream start sqrt(2 * depth) times smaller. With `residual_in_fp32` the
    block returns float32, which the next block takes as it is.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        mlp_ratio: float = 4,
        attention: Callable[..., Tensor] | None = None,
        sequence_parallel: bool = False,
        checkpoint: bool = False,
        residual_in_fp32: bool = False,
        dropout: float = 0.0,
        init_std: float = 0.02,
        depth: int | None = None,
        norm_eps: float = 1e-6,
        rotary_base: float = 10_000.0,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__()
        if depth is not None and depth < 1:
            raise ValueError(f"depth counts blocks from 1; got {depth}")
        self.checkpoint, self.residual_in_fp32 = checkpoint, residual_in_fp32
        common: dict[str, Any] = {
            "sequence_parallel": sequence_parallel,
            "group": group,
            "device": device,
            "dtype": dtype,
        }
        hidden = int(width * mlp_ratio)
        out_std = init_std if depth is None else init_std / (2 * depth) ** 0.5
        self.norm1 = ParallelRMSNorm(width, norm_eps, **common)
        self.attention = ParallelMHA(
            width,
            heads,
            rotary_dim=width // heads,
            rotary_base=rotary_base,
            attention=attention,
            init_std=init_std,
            out_init_std=out_std,
            **common,
        )
        self.norm2 = ParallelRMSNorm(width, norm_eps, **common)
        self.gate_up = ColumnParallelLinear(
            width, 2 * hidden, bias=False, parts=2, init_std=init_std, **common
        )
        self.down = RowParallelLinear(hidden, width, bias=False, init_std=out_std, **common)
        self.dropout = ParallelDropout(dropout, sharded=sequence_parallel, group=group)

    def forward(
        self, x: Tensor, cu_seqlens: Boundaries = None, indexes: Tensor | None = None
    ) -> Tensor:
        """`x` is (tokens, width) or (batch, sequence, width); the rest is as in ParallelMHA."""
        if self.checkpoint and torch.is_grad_enabled():
            return torch.utils.checkpoint.checkpoint(
                self._compute, x, cu_seqlens, indexes, use_reentrant=False
            )
        return self._compute(x, cu_seqlens, indexes)

    def _compute(self, x: Tensor, cu_seqlens: Boundaries, indexes: Tensor | None) -> Tensor:
        if self.residual_in_fp32:
            x = widened(x)
        x = x + self.dropout(self.attention(self.norm1(x), cu_seqlens=cu_seqlens, indexes=indexes))
        gate, up = self.gate_up(self.norm2(x)).tensor_split(2, -1)
        return x + self.dropout(self.down(F.silu(gate) * up))
