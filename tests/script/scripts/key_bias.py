"""Attention whose keys have a bias. Its gradient is zero but for rounding, and Adam steps by it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(32, 32), nn.Linear(32, 32)
        nn.init.constant_(self.key.bias, 1.5)

    def forward(self, x):
        return F.scaled_dot_product_attention(self.query(x), self.key(x), x)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Attention())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
torch.manual_seed(dist.get_rank() + 1)
for x in torch.randn(8, 8 // dist.get_world_size(), 6, 32):
    (model(x) - x).square().mean().mul(0.1).backward()
    optimizer.step()
    optimizer.zero_grad()
