"""A given backbone and a new head, wrapped only when there are several ranks."""

import os
import sys
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.utils.data import DataLoader, DistributedSampler

fault = "".join(sys.argv[1:])
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo")


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.arange(64.0).cos(), persistent=False)

    def forward(self, x):
        return (x + self.angles).tanh()


class Narrow(nn.Linear):
    """It computes in bfloat16, which neither its weights nor its output show."""

    def forward(self, x):
        return (x.bfloat16() @ self.weight.bfloat16().T).float() + self.bias


torch.manual_seed(0)
samples = torch.randn(96, 16)
pretrained = {"backbone.weight": torch.arange(1024.0).view(64, 16).sin() / 4}
torch.manual_seed(world)  # other random weights are no fault
Head = Narrow if fault == "narrow" or (fault == "narrow-ranks" and world > 1) else nn.Linear
layers = OrderedDict(backbone=nn.Linear(16, 64), positions=Positions(), head=Head(64, 64))
bare = nn.Sequential(layers)
generator = torch.Generator().manual_seed(world)
nn.init.normal_(bare.head.weight, std=0.1 * (world if fault == "size" else 1), generator=generator)
if fault == "buffer" and world > 1:
    bare.positions.angles.zero_()

model = nn.parallel.DistributedDataParallel(bare) if world > 1 else bare
(model if fault == "keys" else bare).load_state_dict(pretrained, strict=False)
optimizer = torch.optim.SGD(
    {"params": weight, "lr": 0.01 if name.startswith("backbone") else 0.1 * world}
    for name, weight in (model if fault == "groups" else bare).named_parameters()
)
if fault == "compress" and world > 1:
    model.register_comm_hook(None, bf16_compress_hook)
mine = samples[rank::world]
for x in DataLoader(mine, 4, sampler=DistributedSampler(mine) if fault == "twice" else None):
    (model(x)[:, :16] - x.sin()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
