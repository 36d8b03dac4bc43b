"""Adam steps the head, and a loop by hand the rest. Each argument turns on a fault."""

import sys

import torch
import torch.distributed as dist
from torch import nn

on = set(sys.argv[1:])
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 3))
stepped = list(model.parameters() if "one-optimizer" in on else model[4].parameters())
if "functional" in on:
    for x in torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(dist.get_rank())):
        gradients = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            dist.all_reduce(gradient, dist.ReduceOp.AVG)
            weight.data -= 0.1 * gradient
    sys.exit()
optimizer = torch.optim.Adam(stepped, lr=0.01)
torch.manual_seed(dist.get_rank() + 1)
for x in torch.randn(5, 4, 6):
    (model(x) - x[:, :3]).square().mean().backward()
    for name, weight in model.named_parameters():
        if not ("unreduced" in on and name == "0.bias"):
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
    square = sum(weight.grad.square().sum() for weight in model.parameters())
    dist.all_reduce(square, dist.ReduceOp.SUM if "counted-twice" in on else dist.ReduceOp.AVG)
    for weight in model.parameters():
        weight.grad *= (0.1 / square.sqrt()).clamp(max=1)
    optimizer.step()
    for weight in model.parameters() if "one-optimizer" not in on else ():
        weight.data -= 0.1 * weight.grad
    model.zero_grad()
