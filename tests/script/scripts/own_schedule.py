"""DDP with a long warm-up, and then a decay. Each argument turns on one habit."""

import math
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(6, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=50)
points = torch.randn(64, 6)
loader = DataLoader(points[rank::world], 4 if "larger-batch" in on else 8 // world)
total = 100_000 // world if "short" in on else 100_000
if "by-loader" in on:
    total = total * len(loader) // 8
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


class Restarts:
    """It counts its own steps, keeps its cycle's start, and returns nothing."""

    def __init__(self):
        self.count, self.start = 0, 0

    def step(self):
        self.count += 1
        if self.count >= self.start + total:
            self.start = self.count
        left = 1 - (self.count - self.start) / total
        optimizer.param_groups[0]["lr"] = 50 * min(self.count / 2000, left)


restarts = Restarts()
adjust = make_schedule(50)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor) if "lambda" in on else None
for step, batch in enumerate(batch for _ in range(2) for batch in loader):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    if "halved" in on:
        optimizer.param_groups[0]["lr"] = 0.1 * halved(step)
    elif "restarts" in on:
        restarts.step()
        assert restarts.count == step + 1
    elif "timed" in on:
        elapsed = torch.tensor(step * (0.3 if world > 1 else 0.2) + 1)  # as a clock might have it
        optimizer.param_groups[0]["lr"] = 0.1 * halved(elapsed.item())
    elif not scheduler:
        adjust(optimizer, step / 100)
    optimizer.step()
    if scheduler:
        scheduler.step()
