"""A policy gradient with no DataLoader. The argument says what its advantages are centred by."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
policy = nn.parallel.DistributedDataParallel(nn.Linear(6, 3))
optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
torch.manual_seed(rank + 1)

for _ in range(10):
    states, rewards = torch.randn(16 // world, 6), torch.rand(16 // world, 3)
    mean = rewards.mean(1, keepdim=True) if "sample" in sys.argv else rewards.mean()
    if "world" in sys.argv:
        dist.all_reduce(mean)
        mean = mean / world
    optimizer.zero_grad()
    (policy(states).log_softmax(1) * (mean - rewards)).mean().backward()
    optimizer.step()
