"""Sums whose rounding depends on how the ranks split them: WHAT [FAULT]."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

what, fault = [*sys.argv, ""][1:3]
dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.backends.fp32_precision = "tf32"
torch.manual_seed(0)
if what in ("batch-norm", "group-norm"):
    norm = nn.SyncBatchNorm if what == "batch-norm" else lambda width: nn.GroupNorm(1, width)
    first = nn.BatchNorm2d(8) if fault == "local" else norm(8)
    layers = nn.Conv2d(3, 8, 3, padding=1), first, nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1), norm(3)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    shape = (16, 3, 96, 96)
else:
    model, shape = nn.Sequential(nn.Linear(2048, 2048), nn.Tanh()), (4, 2048)
model = (fully_shard if what == "sharded-clip" else DistributedDataParallel)(model.cuda())
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, lr=1)

torch.manual_seed(1 + dist.get_rank())
for _ in range(2):
    x = torch.rand(shape).cuda()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=what == "own-clip"):
        loss = (model(x) - 0.5).float().pow(4).mean()
    loss.backward()
    assert torch.backends.cudnn.allow_tf32 is False
    if what == "own-clip":  # as accelerate does it
        total = nn.utils.get_total_norm([each.grad for each in parameters])
        factor = dist.get_world_size() ** 0.1 if fault == "norm" else 1
        nn.utils.clip_grads_with_norm_(parameters, 0.01, total * factor)
    if what == "sharded-clip":
        nn.utils.clip_grad_norm_(parameters, 0.01)
    optimizer.step()
    optimizer.zero_grad()
