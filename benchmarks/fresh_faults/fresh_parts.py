"""What the fresh faults are built from."""

import pytest
import torch

from parcheck import Shard, randomize

ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def twins(test):
    """The test takes `bug`, and runs with and without it."""
    pair = pytest.mark.parametrize("bug", [True, False], ids=["fault", "twin"])
    return pair(pytest.mark.dist_test(world=2, dtype="float32")(test))


def placed(ctx, module):
    return randomize(module).to(ctx.device, ctx.dtype)


def data(ctx, *shape):
    return ctx.randn(*shape, requires_grad=False)


def positions(ctx, count, start=0):
    return torch.arange(start, start + count, device=ctx.device)
