"""BatchNorm across the ranks on a CPU, and rank by rank at one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce

from parcheck.hooks import patches, torch_private
from parcheck.hooks.patches import wrap


def synchronise_on_cpu() -> None:
    wrap(nn.SyncBatchNorm, "forward", _sync_batch_norm)
    torch_private.allow_sync_batch_norm_on_cpu()


def _sync_batch_norm(_: object, module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Stand in for torch's, which needs a GPU. At one rank too, so that both round alike."""
    if not module.training:
        return super(nn.SyncBatchNorm, module).forward(input)
    others, group = [0, *range(2, input.dim())], module.process_group or dist.group.WORLD

    def total(values: Tensor) -> Tensor:
        own = values.sum(others, keepdim=True)
        return all_reduce(own, group=group) if group else own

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
    if module.affine:
        output = output * module.weight.view(mean.shape) + module.bias.view(mean.shape)
    return output.to(input.dtype)


def normalise_by_rank(shares: Callable[[], list[int]]) -> None:
    """At one rank: normalise each rank's rows on their own, as BatchNorm does on several."""

    is_synchronised = False

    def around(original: patches.Original, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows = shares()
        if is_synchronised or len(rows) < 2 or len(input) % sum(rows):
            return original(input, *args, **kwargs)
        parts = input.split([count * len(input) // sum(rows) for count in rows])
        return torch.cat([original(part, *args, **kwargs) for part in parts])

    def together(original: patches.Original, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal is_synchronised
        is_synchronised = True
        try:
            return original(*args, **kwargs)
        finally:
            is_synchronised = False

    wrap(torch, "batch_norm", around)
    wrap(nn.SyncBatchNorm, "forward", together)
