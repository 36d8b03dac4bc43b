"""Two stages on each rank, in torch's V-shaped schedule. The layers keep their names."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble

device = torch.device("cuda:" + os.environ["LOCAL_RANK"] if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, count = dist.get_rank(), 2 * dist.get_world_size()
order = [0, 2, 1, 3] if "swapped" in sys.argv and count == 4 else range(4)


def stage(number):
    torch.manual_seed(0)
    layers = {f"{at}": nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for at in range(4)}
    part = nn.Sequential()
    for at in order[number * 4 // count : (number + 1) * 4 // count]:
        part.add_module(f"{at}", layers["0" if "repeated" in sys.argv and number == 2 else f"{at}"])
    return PipelineStage(part.to(device), number, count, device)


stages = [stage(rank), stage(count - 1 - rank)]
schedule = ScheduleZBVZeroBubble(stages, 4, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD([w for each in stages for w in each.submod.parameters()], lr=0.1)
for x in torch.randn(6, 8, 6).to(device):
    if rank == 0:
        schedule.step(x, target=x.sin())
    else:
        schedule.step()
    optimizer.step()
    optimizer.zero_grad()
