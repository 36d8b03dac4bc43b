"""Linear layers cut by output features (column-parallel) or by input features (row-parallel).

Features are cut as by torch.chunk, so they need not divide by the ranks. With `sequence_parallel`
the activations outside a column-row pair are split evenly along dim -2, and not replicated.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parcheck.kernels.agreement import require_equal_lengths, warn_of_unequal_seeds
from parcheck.kernels.collectives import (
    Group,
    all_gather,
    all_reduce,
    chunk_sizes,
    copy,
    gather,
    place,
    reduce_scatter,
)

Device = torch.device | str | int | None


class ColumnParallelLinear(nn.Module):
    """Gives this rank's output features, or with `gather_output` all of them.

    With `parts`, the output is that many fused projections (QKV is 3) and each is cut by itself.
    It starts as its piece of the nn.Linear that the same seed gives, or of normal(0, `init_std`).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        parts: int = 1,
        gather_output: bool = False,
        sequence_parallel: bool = False,
        init_std: float | None = None,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__()
        if parts < 1 or out_features % parts:
            raise ValueError(f"{out_features} output features are not {parts} equal parts")
        rank, world = place(group)
        self.parts, self.sizes = parts, chunk_sizes(out_features // parts, world)
        self.gather_output, self.sequence_parallel = gather_output, sequence_parallel
        self.group = group

        def own_rows(whole: Tensor) -> nn.Parameter:
            pieces = [part.split(self.sizes)[rank] for part in whole.detach().chunk(parts)]
            return nn.Parameter(torch.cat(pieces))

        warn_of_unequal_seeds(group)
        whole = _whole_linear(in_features, out_features, bias, init_std, device, dtype)
        self.weight = own_rows(whole.weight)
        self.bias = own_rows(whole.bias) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x, self.weight)

    def project(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.sequence_parallel:
            require_equal_lengths(x.size(-2), self.group)
            x = all_gather(x, -2, self.group, sizes=[x.size(-2)] * len(self.sizes))
        else:
            x = copy(x, self.group)
        y = F.linear(x, weight, self.bias)
        if not self.gather_output:
            return y
        by_part = y.unflatten(-1, (self.parts, y.size(-1) // self.parts))
        return gather(by_part, -1, self.group, sizes=self.sizes).flatten(-2)


class RowParallelLinear(nn.Module):
    """Takes this rank's input features and sums the ranks' products.

    Only rank 0 has the bias, so that the sum holds it once. It starts as the column layer does.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = False,
        init_std: float | None = None,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__()
        rank, world = place(group)
        self.sequence_parallel, self.group = sequence_parallel, group
        warn_of_unequal_seeds(group)
        whole = _whole_linear(in_features, out_features, bias, init_std, device, dtype)
        own = whole.weight.detach().split(chunk_sizes(in_features, world), 1)[rank]
        self.weight = nn.Parameter(own.clone(memory_format=torch.contiguous_format))
        self.bias = whole.bias if rank == 0 else None

    def forward(self, x: Tensor) -> Tensor:
        return sum_over_ranks(
            F.linear(x, self.weight, self.bias), self.sequence_parallel, self.group
        )


def sum_over_ranks(term: Tensor, sequence_parallel: bool, group: Group) -> Tensor:
    """The sum of the ranks' terms: all of it, or this rank's piece of the sequence."""
    if not sequence_parallel:
        return all_reduce(term, group)
    _, world = place(group)
    if term.size(-2) % world:
        raise ValueError(f"{term.size(-2)} tokens cannot be split evenly over {world} ranks")
    return reduce_scatter(term, -2, group)


def _whole_linear(
    inputs: int,
    outputs: int,
    bias: bool,
    std: float | None,
    device: Device,
    dtype: torch.dtype | None,
) -> nn.Linear:
    # Ranks seeded alike that drew only their own pieces would all draw the same piece.
    whole = nn.Linear(inputs, outputs, bias, device, dtype)
    if std is not None:
        nn.init.normal_(whole.weight, std=std)
        if bias:
            nn.init.zeros_(whole.bias)
    return whole
