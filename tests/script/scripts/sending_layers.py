"""A pipeline whose sends are part of the model, and whose first stage is on the last rank."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.send(x, 0)
        return x.sum()

    @staticmethod
    def backward(ctx, _):
        dist.recv(gradient := torch.empty(4, 6), 0)
        return gradient


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4 // world))

    def forward(self, x, y):
        if rank < world - 1:
            dist.recv(x := torch.empty(4, 6), 1)
            x.requires_grad_().register_hook(lambda gradient: dist.send(gradient, 1))
        for layer in self.layers:
            x = layer(x).tanh()
        return Send.apply(x) if rank else (x - y).square().mean()


model = Stage()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 4, 6, generator=torch.Generator().manual_seed(0)):
    model(x, x.sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
