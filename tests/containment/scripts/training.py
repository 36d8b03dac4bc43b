"""A small DDP run, for scripts that are about something else."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(after_first_step=lambda: None, **loading):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = TensorDataset(torch.randn(64, 8), torch.randn(64, 4))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data), **loading)
    for step, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        if step == 0 and dist.get_rank() == 0:
            after_first_step()
        dist.barrier()
