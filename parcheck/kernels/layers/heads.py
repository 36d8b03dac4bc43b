"""A model's last layer. `weight_scale` scales its weight's gradient, and nothing else."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from parcheck.kernels.collectives import Group, copy, place
from parcheck.kernels.layers.linear import ColumnParallelLinear, Device


class LMHead(ColumnParallelLinear):
    """Logits for this rank's piece of the vocabulary. Other options are the column layer's."""

    def __init__(
        self,
        width: int,
        vocabulary: int,
        bias: bool = False,
        *,
        weight_scale: float = 1.0,
        **options: Any,
    ):
        super().__init__(width, vocabulary, bias, **options)
        self.weight_scale = weight_scale

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x, _ScaleGradient.apply(self.weight, self.weight_scale))


class RewardHead(nn.Linear):
    """A linear layer too narrow to split. Every rank starts with the weights of the group's first.

    With `sequence_parallel` it scores this rank's tokens, and backward sums the gradients.
    """

    def __init__(
        self,
        width: int,
        outputs: int = 1,
        bias: bool = True,
        *,
        weight_scale: float = 1.0,
        sequence_parallel: bool = False,
        group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ):
        super().__init__(width, outputs, bias, device, dtype)
        self.weight_scale, self.sequence_parallel = weight_scale, sequence_parallel
        self.group = group
        if place(group)[1] > 1:
            for parameter in self.parameters():
                dist.broadcast(parameter.detach(), group=group, group_src=0)

    def forward(self, x: Tensor) -> Tensor:
        weight = _ScaleGradient.apply(self.weight, self.weight_scale)
        bias: Tensor | None = self.bias
        if self.sequence_parallel:
            weight = copy(weight, self.group)
            bias = bias if bias is None else copy(bias, self.group)
        return F.linear(x, weight, bias)


class _ScaleGradient(torch.autograd.Function):
    """Forward changes nothing, not even by a rounding; backward multiplies."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad if ctx.scale == 1 else grad * ctx.scale, None
