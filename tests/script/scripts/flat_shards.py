"""A tied language model under FullyShardedDataParallel, with accumulation and clipping."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--own-parameters", action="store_true")
parser.add_argument("--bfloat16", action="store_true")
parser.add_argument("--fault", default="")
args = parser.parse_args()

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 33), nn.Linear(33, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


torch.manual_seed(0)
tokens = torch.randint(50, (200, 9))
model = nn.Sequential(nn.Embedding(50, 16), Block(), Block(), nn.Linear(16, 50, bias=False))
model[3].weight = model[0].weight
model = FullyShardedDataParallel(
    model,
    auto_wrap_policy=ModuleWrapPolicy([Block]),
    device_id=torch.cuda.current_device(),
    use_orig_params=args.own_parameters,
    mixed_precision=MixedPrecision(torch.bfloat16, torch.float32) if args.bfloat16 else None,
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for number, batch in enumerate(DataLoader(tokens, 4, sampler=DistributedSampler(tokens)), 1):
    batch = batch.cuda()
    loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten()) / 2
    if args.fault == "averaged-twice":
        loss = loss / dist.get_world_size()
    loss.backward()
    if number % 2 == 0:
        if args.fault == "local-clip":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        else:
            model.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()
