"""The model, the data and the comparison that the ZeRO tests share."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from parcheck import Flat, Shard, assert_replicated, check_training
from parcheck.adapters import ZeroTrainer
from parcheck.kernels import ZeroOptimizer

WORLDS = [1, 2, 3, 4, 8]
DTYPES = ["float32", "float16", "bfloat16"]
SGD = partial(torch.optim.SGD, lr=0.2, momentum=0.9, weight_decay=0.1)
ADAM = partial(torch.optim.Adam, lr=0.02)
both_stages = pytest.mark.parametrize("stage", [1, 2], ids=["stage1", "stage2"])


class MLP(nn.Module):
    """No size divides by a world, so every shard is padded, and a bias is shorter than world 8."""

    def __init__(self, ctx, sizes=(13, 29, 7)):
        super().__init__()
        self.first = nn.Linear(sizes[0], sizes[1])
        self.unused = nn.Linear(sizes[1], sizes[1])
        self.last = nn.Linear(sizes[1], sizes[2])
        self.to(ctx.device, ctx.dtype)

    def forward(self, x):
        return self.last(self.first(x).tanh())

    def batches(self, ctx, steps=2, rows=48):
        widths = self.first.in_features, self.last.out_features
        return [tuple(ctx.randn(rows, width).detach() for width in widths) for _ in range(steps)]


def squared_error(model, batch):
    x, target = batch
    return (model(x) - target).float().square().mean(0).sum() / target.shape[1] ** 0.5


def own_rows(ctx, batch):
    return tuple(tensor.chunk(ctx.world)[ctx.rank] for tensor in batch)


def with_zero(model, optimizer, **options):
    """A copy of the model, and its ZeRO optimizer."""
    model = deepcopy(model)
    return model, ZeroOptimizer(model.parameters(), optimizer, **options)


def check_zero(model, zero, oracle, optimizer, batches, loss=squared_error, clip=None, **options):
    check_training(
        ZeroTrainer(model, zero, loss, clip=clip),
        oracle,
        batches,
        loss=loss,
        optimizer=optimizer,
        input_layouts=Shard(0),
        param_layouts=Flat(),
        clip=clip,
        **options,
    )
    assert_gathered(model, zero, options.get("mesh"))


def assert_gathered(model, zero, group=None):
    """Every rank's model holds the weights of which the optimizer has the shards."""
    assert_replicated(nn.utils.parameters_to_vector(model.parameters()).detach(), mesh=group)
    for parameter, shard in zero.shards.items():
        assert torch.equal(shard.to(parameter.dtype), own_shard(parameter, group))


def own_shard(whole, group=None):
    world = dist.get_world_size(group)
    return F.pad(whole.flatten(), (0, -whole.numel() % world)).chunk(world)[dist.get_rank(group)]
