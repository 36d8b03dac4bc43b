"""A generator and a critic with BatchNorm: two optimizers, noise, and an average of the weights."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
torch.manual_seed(0)
images = TensorDataset(torch.randn(64, 1, 6, 6))
maker = nn.Sequential(nn.Linear(4, 36), nn.Tanh(), nn.Unflatten(1, (1, 6, 6))).cuda()
critic = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
critic = critic.append(nn.Linear(64, 1)).cuda()
if "sync" in sys.argv:
    critic = nn.SyncBatchNorm.convert_sync_batchnorm(critic)
average = copy.deepcopy(maker)
critic = nn.parallel.DistributedDataParallel(critic, device_ids=[0])
maker = nn.parallel.DistributedDataParallel(maker, device_ids=[0])
optimizers = [torch.optim.Adam(each.parameters(), lr=1e-2) for each in (critic, maker)]
torch.manual_seed(1 + dist.get_rank())


def learn(optimizer, *pairs):
    optimizer.zero_grad()
    for batch, label in pairs:
        scores = critic(batch)
        F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label)).backward()
    optimizer.step()


for (real,) in DataLoader(images, batch_size=4, sampler=DistributedSampler(images)):
    real = real.cuda(non_blocking=True)
    fake = maker(torch.randn(len(real), 4, device="cuda"))
    learn(optimizers[0], (real + 0.1 * torch.randn_like(real), 1.0), (fake.detach(), 0.0))
    learn(optimizers[1], (fake, 1.0))
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), maker.parameters(), strict=True):
            mean.lerp_(weight, 0.1)
