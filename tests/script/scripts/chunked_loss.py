"""A loss in chunks, which reaches the model's body in a last backward pass, and a faint branch."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


class Faint(nn.Module):
    """So small that the loss, and even its sum with the input, hides a wrong result."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1e-8 * torch.randn(8, 8))

    def forward(self, x):
        rolled = x.roll(world - 1, 0).detach() @ self.weight
        if "rolled-gradient" in sys.argv:
            return (x @ self.weight).detach() + (rolled - rolled.detach())
        return rolled if "rolled" in sys.argv else x.detach() @ self.weight


class Bend(nn.Module):
    def forward(self, x):
        slope = x if "slope" in sys.argv and world > 1 else x.tanh()
        return x.tanh().detach() + (slope - slope.detach())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.bend = nn.Linear(8, 8), Bend()
        self.faint, self.head = Faint(), nn.Linear(8, 5)
        self.last = nn.Tanh()

    def forward(self, x):
        x = self.bend(self.first(x))
        x = x + self.faint(x)
        return self.last(x) if "buried" in sys.argv else x  # which matches, whatever faint gives


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in zip(torch.randn(6, 8, 4, 8), torch.randint(5, (6, 8, 4)), strict=True):
    hidden = model(x.chunk(world)[rank])
    cut = hidden.detach().requires_grad_()
    for part, labels in zip(cut.chunk(2, 1), y.chunk(world)[rank].chunk(2, 1), strict=True):
        (F.cross_entropy(model.head(part).flatten(0, 1), labels.flatten()) / 2).backward()
    hidden.backward(cut.grad)
    for weight in model.parameters():
        dist.all_reduce(weight.grad.div_(world))
    optimizer.step()
    optimizer.zero_grad()
