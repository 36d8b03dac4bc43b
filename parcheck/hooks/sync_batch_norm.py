"""SyncBatchNorm on a CPU, where torch has none."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcheck.hooks import torch_private
from parcheck.hooks.patches import wrap


def synchronise_on_cpu() -> None:
    wrap(nn.SyncBatchNorm, "forward", _sync_batch_norm)
    torch_private.allow_sync_batch_norm_on_cpu()


def _sync_batch_norm(_: object, module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Stand in for torch's, which needs a GPU. At one rank too, so that both round alike."""
    if not module.training:
        return super(nn.SyncBatchNorm, module).forward(input)
    others = [0, *range(2, input.dim())]

    def total(values: Tensor) -> Tensor:
        own = values.sum(others, keepdim=True)
        return _Sum.apply(own, module.process_group) if dist.is_initialized() else own

    wide = input.double()
    count = total(torch.ones_like(wide))
    mean = total(wide) / count
    variance = total((wide - mean).square()) / count
    if module.running_mean is not None and module.running_var is not None:
        seen = module.num_batches_tracked.add_(1)  # type: ignore[union-attr]
        share = 1 / float(seen) if module.momentum is None else module.momentum
        unbiased = variance * count / (count - 1)
        for running, now in ((module.running_mean, mean), (module.running_var, unbiased)):
            running.lerp_(now.detach().flatten().to(running.dtype), share)
    output = (wide - mean) / (variance + module.eps).sqrt()
    if module.weight is not None:
        output = output * module.weight.view(mean.shape)
    if module.bias is not None:
        output = output + module.bias.view(mean.shape)
    return output.to(input.dtype)


class _Sum(torch.autograd.Function):
    """Forward adds up the ranks' tensors, and backward their gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad_output, ctx.group), None
