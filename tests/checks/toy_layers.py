"""A tensor-parallel MLP and its oracle, small enough to read."""

import torch
import torch.nn.functional as F
from torch import nn

from parcheck import Shard, randomize
from parcheck.checks import scope
from parcheck.kernels import all_reduce, copy

LAYOUTS = {"up.*": Shard(0), "down.weight": Shard(1)}


class Mlp(nn.Module):
    def __init__(self, hidden=24):
        super().__init__()
        self.up, self.down = nn.Linear(12, hidden), nn.Linear(hidden, 12, bias=False)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class ShardedMlp(Mlp):
    def __init__(self, world):
        super().__init__(24 // world)

    def forward(self, x):
        return all_reduce(super().forward(copy(x)))


def built(ctx, module):
    return randomize(module).to(ctx.device, ctx.dtype)


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def batches(ctx, count=3, rows=24):
    return [(ctx.randn(rows, 12).detach(), ctx.randn(rows, 12).detach()) for _ in range(count)]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.9)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-4)


def verdicts(name):
    """On the root, of the comparisons that this test has made under that name."""
    return [each.verdict for each in scope.current().comparisons if each.name == name]
