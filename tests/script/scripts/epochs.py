"""DDP over several epochs, with validation and an average. Each argument turns on one habit."""

import copy
import os
import random
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    random_split,
)

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(rank if "own-data" in on else 0)
points, classes = torch.randn(402, 6), torch.randint(5, (402,))
if "own-labels" in on:
    classes = classes.roll(rank)
if "set-order" in on:
    names = list({f"class {number}" for number in range(5)} | set("abcdefghijklmnopqrstuvwxyz"))
    classes = torch.tensor([names.index(f"class {int(each)}") % 5 for each in classes])
dataset = [{"point": p, "class": int(c)} for p, c in zip(points, classes, strict=True)]
if "own-split" in on:
    dataset, _ = random_split(dataset, [0.9, 0.1], torch.Generator().manual_seed(rank))
if "own-order" in on:
    random.shuffle(dataset)


class Stream(IterableDataset):
    def __iter__(self):
        shares = world * world if "split-twice" in on else world
        yield from dataset[:400][rank::shares]


class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positive", torch.zeros(12))

    def forward(self, x):
        if self.training and "tally" in on:
            self.positive += (x > 0).sum(0)
        return x


def collate(rows):
    batch = torch.utils.data.default_collate(rows)
    if "mirrored" in on:  # all the points, and then all their mirror images
        batch["point"] = torch.cat([batch["point"], -batch["point"]])
    return batch


torch.manual_seed(0)
rate = 0.25 if "dropout" in on and world > 1 else 0.2
net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(rate), Tally(), nn.Linear(12, 5))
average = copy.deepcopy(net).requires_grad_(False)
model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
if "own-average" in on:  # each rank's starts in its own way, beside the model in one module
    nn.init.constant_(average[0].bias, rank)
    task = nn.ModuleList([model, average])
optimizer = torch.optim.SGD(net.parameters(), lr=0.1 * (7 if "rate" in on and world > 1 else 1))
warm_up = 40 // world if "warm-up" in on else 40
if "plateau" in on:
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
else:
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, (t + 1) / warm_up))
if "same-noise" not in on:
    torch.manual_seed(rank + 1)

dataset = Slow(dataset) if "slow" in on else dataset
sampler = DistributedSampler(dataset, seed=rank if "own-seed" in on else 0)
drawn = RandomSampler(dataset, True, len(dataset) // world) if "replacement" in on else sampler
options = {"num_workers": 1, "persistent_workers": True} if "workers" in on else {}
source, options["sampler"] = (Stream(), None) if "stream" in on else (dataset, drawn)
loader = DataLoader(source, 8 // world, collate_fn=collate, **options)


def loss_of(batch):
    logits = model(batch["point"])
    if "mirrored" in on:  # and gathered for a log, with their graph
        dist.all_gather([torch.empty(len(logits), 5) for _ in range(world)], logits)
        logits = torch.sub(*logits.chunk(2))
    return F.cross_entropy(logits, batch["class"])


def batches():
    if "next" not in on:
        return loader
    iterator, count = iter(loader), len(dataset) // 8 if "by-size" in on else len(loader)
    return (next(iterator) for _ in range(count))


if "fork" in on:
    if os.fork() == 0:
        sys.exit(0)
    assert os.wait()[1] == 0

exported, taken = [], 0
for epoch in range(3):
    if not ("no-set-epoch" in on or ("set-epoch-alone" in on and world > 1)):
        sampler.set_epoch(taken // len(loader) if "epoch-by-steps" in on else epoch)
    if not (("no-train" in on or ("eval" in on and rank == 0)) and world > 1 and epoch):
        model.train()
    for step, batch in enumerate(batches()):
        optimizer.zero_grad()
        (loss_of(batch) * (world if "summed" in on or ("later" in on and epoch) else 1)).backward()
        if "own-clip" in on:
            norm = torch.stack([weight.grad.norm() for weight in net.parameters()]).norm()
            for weight in net.parameters():
                weight.grad *= (0.05 / norm).clamp(max=1)
        optimizer.step()
        taken += 1
        if "plateau" not in on:
            schedule.step()
        if rank == (world - 1 if "stale-average" in on else 0):
            for mean, weight in zip(average.parameters(), net.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.5)
        if "export" in on and rank == 0:
            exported.append(nn.Linear(2, 2))
        if "exit" in on and step == 2:
            dist.barrier()
            os._exit(0)
    if "counts" in on:
        assert step + 1 == len(loader), "the epoch was short"
    if "decay" in on:
        schedule.base_lrs[0] /= world**2
        schedule.step()
    model.eval()
    with torch.no_grad():
        validation = DataLoader(dataset, 5, sampler=range(rank, 100, world), collate_fn=collate)
        metric = sum(map(loss_of, validation))
    if "plateau" in on:
        schedule.step(metric)
    if rank == 0 and world > 1 and "reload" in on:
        net.load_state_dict(average.state_dict())
    if rank == 0 or "barrier" not in on:
        dist.barrier()
