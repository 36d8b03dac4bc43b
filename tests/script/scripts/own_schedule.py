"""DDP with a long warm-up, and then a decay. Each argument turns on one habit."""

import math
import sys

import torch
import torch.distributed as dist
from torch import nn

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(6, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=50)
points = torch.randn(8, 8, 6)
total = 100_000 // world if "short" in on else 100_000
if "rounded" in on:
    total += world


def factor(step, warm_up=2000):
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (total - warm_up))) / 2


def make_schedule(peak):
    def adjust(optimizer, epochs):
        rate = torch.tensor(peak * factor(round(epochs * 100)), dtype=torch.float64)
        if "broadcast" in on:
            dist.broadcast(rate, 0)
        optimizer.param_groups[0]["lr"] = rate.item()
        return rate.item()

    return adjust


def halved(step):
    return 0.5 ** (step // (total // 4))


adjust = make_schedule(50)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor) if "lambda" in on else None
for step, batch in enumerate(points):
    optimizer.zero_grad()
    model(batch[rank::world]).square().mean().backward()
    if "halved" in on:
        optimizer.param_groups[0]["lr"] = 0.1 * halved(step)
    elif not scheduler:
        adjust(optimizer, step / 100)
    optimizer.step()
    if scheduler:
        scheduler.step()
