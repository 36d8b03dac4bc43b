"""The cure for parameters that start constant."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import nn

from parcheck.engines.names import unwrapped
from parcheck.errors import UsageError
from parcheck.layouts import dtensor
from parcheck.layouts.shards import seed_for

M = TypeVar("M", bound=nn.Module)


def randomize(module: M) -> M:
    """Redraw, in place, the parameters that start constant: zero biases and unit norm weights.

    Those hide a bias added twice or a weight cut wrongly. The new values lie around the old one
    and depend on the parameter's name alone, so they are the same on every rank and device.
    """
    for name, weight in module.named_parameters():
        if dtensor.is_dtensor(weight):
            raise UsageError(f"{name} is already sharded: call randomize before parallelising")
        values = weight.detach()
        if values.is_floating_point() and values.numel() and values.min() == values.max():
            generator = torch.Generator().manual_seed(seed_for("randomize", unwrapped(name)))
            draws = torch.randn(
                values.shape, generator=generator, device="cpu", dtype=torch.float64
            )
            fan_in = values[0].numel() if values.dim() > 1 else 1
            values.copy_(values.cpu().double() + draws * min(0.25, fan_in**-0.5))
    return module
