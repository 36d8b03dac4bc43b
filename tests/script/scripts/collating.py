"""DDP with a collator whose batches must be handed over. Each argument turns on one habit."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

on = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
pairs = zip(torch.randn(128, 6), torch.randint(5, (128,)).tolist(), strict=True)
dataset = [{"point": point, "label": label} for point, label in pairs]


@dataclass
class Record:
    point: torch.Tensor
    label: int


kind = SimpleNamespace if "objects" in on else Record if "records" in on else dict
dataset = [kind(**sample) for sample in dataset]
own_generator = torch.Generator().manual_seed(rank)


class Stream(IterableDataset):
    def __iter__(self):
        yield from dataset[rank::world]


def collate(samples):
    samples = samples if kind is dict else [{"x": s.point, "y": s.label} for s in samples]
    points, labels = torch.utils.data.default_collate(samples).values()
    rows = len(points)
    if "centred" in on:
        points = points - points.mean(0)
    if "own-labels" in on:
        labels = (labels + rank) % 5
    noise = torch.zeros(rows, 6)
    if "own-generator" in on:
        noise = torch.randn(rows, 6, generator=own_generator)
    elif kind is dict:
        noise = torch.randn(rows, 6) * (world if "louder" in on else 1)
    if "flipped" in on:
        points = points * (torch.randint(2, (rows, 1)) * 2 - 1)
    if "mixup" in on:
        points = points.lerp(points[torch.randperm(rows)], 0.3)
    weights = torch.ones(rows)
    if "counted" in on:
        dist.all_reduce(count := (labels > 0).sum())
        weights = (labels > 0) * rows * world / count
    return (
        points,
        noise + points,
        labels,
        torch.arange(rows) + ("indexed" not in on) * rank * rows,
        weights,
    )


model = nn.parallel.DistributedDataParallel(nn.Linear(6, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(rank + 1)
source = (Stream(), 4) if "stream" in on else (dataset, 4, None, DistributedSampler(dataset))
for points, noisy, labels, rows, weights in DataLoader(*source, collate_fn=collate):
    optimizer.zero_grad()
    logits = model(points + noisy)
    losses = F.cross_entropy(logits[rows] if "indexed" in on else logits, labels, reduction="none")
    (losses * weights).mean().backward()
    optimizer.step()
