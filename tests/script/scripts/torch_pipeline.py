"""Two stages on each rank, in torch's V-shaped schedule. They are made of one list of layers."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
layers = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)]
if world == 1:
    parts = [nn.Sequential(*layers)]
else:
    numbers = [rank, 2 * world - 1 - rank]
    parts = [nn.Sequential(layers[number]) for number in numbers]
    stages = [
        PipelineStage(*pair, 4, torch.device("cpu")) for pair in zip(parts, numbers, strict=True)
    ]
    schedule = ScheduleZBVZeroBubble(stages, 4, loss_fn=F.mse_loss)
del layers
optimizer = torch.optim.SGD([weight for part in parts for weight in part.parameters()], lr=0.1)
for x in torch.randn(6, 8, 6):
    if world == 1:
        F.mse_loss(parts[0](x), x.sin()).backward()
    elif rank == 0:
        schedule.step(x, target=x.sin())
    else:
        schedule.step()
    optimizer.step()
    optimizer.zero_grad()
