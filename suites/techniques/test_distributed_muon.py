"""Muon, which orthogonalizes each update in bfloat16, against torch's on one device."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from parcheck import Shard, check_training

if not hasattr(torch.optim, "Muon"):
    pytest.skip("torch has Muon from 2.9 on", allow_module_level=True)

pytestmark = pytest.mark.dist_test(world=[2, 3], dtype="float32")

RATE, MOMENTUM, DECAY = 0.02, 0.95, 0.1


def orthogonalized(matrix):
    """Five steps of the quintic Newton-Schulz iteration, on the side where the Gram is smaller."""
    is_tall = matrix.size(0) > matrix.size(1)
    x = (matrix.T if is_tall else matrix).bfloat16()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


class DistributedMuon(torch.optim.Optimizer):
    """Each matrix belongs to one rank, which keeps its momentum, steps it and broadcasts it."""

    def __init__(self, params, lr=RATE):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for number, weight in enumerate(group["params"]):
            owner = number % dist.get_world_size()
            if owner == dist.get_rank():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                update = orthogonalized(weight.grad.lerp(momentum, MOMENTUM))
                aspect = max(1, weight.size(0) / weight.size(1)) ** 0.5
                weight.mul_(1 - group["lr"] * DECAY).sub_(update, alpha=group["lr"] * aspect)
            dist.broadcast(weight, owner)


def check_muon(ctx, shard, parallel_optimizer):
    widths = (32, 64), (64, 48), (48, 32)
    layers = [part for sizes in widths for part in (nn.Linear(*sizes, bias=False), nn.GELU())]
    oracle = nn.Sequential(*layers[:-1]).to(ctx.device)
    check_training(
        shard(deepcopy(oracle)),
        oracle,
        [ctx.randn(2, 96 * ctx.world, 32).detach().float() for _ in range(3)],
        loss=lambda model, pair: (model(pair[0]) - pair[1]).square().mean(),
        optimizer=partial(torch.optim.Muon, lr=RATE, momentum=MOMENTUM, weight_decay=DECAY),
        parallel_optimizer=parallel_optimizer,
        input_layouts=Shard(1),
    )


def test_each_matrix_on_its_own_rank(ctx):
    check_muon(ctx, DistributedDataParallel, DistributedMuon)


def test_torch_muon_on_shards(ctx):
    check_muon(ctx, partial(fully_shard, mesh=ctx.mesh), None)
