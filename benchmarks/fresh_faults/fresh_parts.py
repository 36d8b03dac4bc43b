"""What the fresh faults are built from."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from parcheck import Shard, StepInfo, Trainer, randomize

ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
ADAMW = partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.1)
SGD = partial(torch.optim.SGD, lr=0.1)


def twins(test=None, *, world=2, dtype="float32", **options):
    """The test takes `bug`, and runs with and without it."""
    if test is None:
        return partial(twins, world=world, dtype=dtype, **options)
    pair = pytest.mark.parametrize("bug", [True, False], ids=["fault", "twin"])
    return pair(pytest.mark.dist_test(world=world, dtype=dtype, **options)(test))


def placed(ctx, module):
    return randomize(module).to(ctx.device, ctx.dtype)


def data(ctx, *shape):
    return ctx.randn(*shape, requires_grad=False)


def positions(ctx, count, start=0):
    return torch.arange(start, start + count, device=ctx.device)


def mlp(ctx):
    return placed(ctx, nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6)))


def batches(ctx, count=3):
    return [(data(ctx, 16, 8), data(ctx, 16, 6)) for _ in range(count)]


def regression(model, batch):
    x, target = batch
    return nn.functional.mse_loss(model(x), target)


TRAINING = {"loss": regression, "optimizer": ADAMW, "input_layouts": Shard(0)}


def average_gradients(module):
    for weight in module.parameters():
        dist.all_reduce(weight.grad.div_(dist.get_world_size()))


class Engine(Trainer):
    """Trains a model, or a stage whose parameters keep the whole model's names, with SGD."""

    def __init__(self, model):
        self.model, self.optimizer = model, SGD(model.parameters())

    def params(self):
        return dict(self.model.named_parameters())

    def grads(self):
        return {name: weight.grad for name, weight in self.params().items()}

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        return StepInfo()
