"""ZeRO on flat buffers. Each argument turns on a way of stepping, or a fault."""

import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 3))
weights = list(model.parameters())
sizes = [weight.numel() for weight in weights]
share = -(-sum(sizes) // world)
flat, flat_gradients = torch.zeros(share * world), torch.zeros(share * world)
for weight, values, gradient in zip(
    weights, flat[: sum(sizes)].split(sizes), flat_gradients[: sum(sizes)].split(sizes), strict=True
):
    weight.data, weight.main_grad = values.view_as(weight).copy_(weight.data), gradient


def accumulate(weight):
    weight.main_grad += weight.grad.flatten()
    weight.grad = None


for weight in weights:
    weight.register_post_accumulate_grad_hook(accumulate)
own = flat[rank * share : (rank + 1) * share]
own = nn.Parameter(own.clone() if "masters" in on else own)


class ByHand:
    """Adam or SGD. It is no Optimizer."""

    def __init__(self):
        self.mean, self.square, self.count = torch.zeros(share), torch.zeros(share), 0

    def step(self):
        if "sgd" in on:
            own.data -= 0.1 * (own.grad + 0.01 * own.data)
            return
        self.mean.lerp_(own.grad, 0.1)
        self.square.lerp_(own.grad.square(), 0.01)
        own.data -= (
            (0.01 * world if "rate" in on else 0.01)
            * self.count
            * self.mean
            / (self.square.sqrt() + 1e-8)
        )
        self.count += 1


optimizer = ByHand() if "by-hand" in on else torch.optim.AdamW([own], lr=0.01)
torch.manual_seed(rank + 1)
points = torch.randn(64, 7)
batches = iter(torch.utils.data.DataLoader(points, 4) if "loader" in on else points.split(4))
for _ in range(8):
    for x in itertools.islice(batches, 2):
        (F.mse_loss(model(x), x[:, :3].sin()) / 2).backward()
    own.grad = torch.empty(share)
    dist.reduce_scatter_tensor(own.grad, flat_gradients / (1 if "summed" in on else world))
    if "unreduced" in on:
        own.grad = flat_gradients[rank * share : (rank + 1) * share].clone()
    square = own.grad.square().sum()
    if "local-norm" not in on:
        dist.all_reduce(square)
    own.grad *= (0.3 / square.sqrt()).clamp(max=1)
    optimizer.step()
    dist.all_gather_into_tensor(flat, own.detach().clone())
    flat_gradients.zero_()
