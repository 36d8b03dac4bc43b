"""A small DDP loop, and what scripts do that is hard to follow. Each argument turns one on."""

import os
import random
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

on = set(sys.argv[1:])
if "spawn" in on:
    torch.multiprocessing.spawn(print, nprocs=2)
if "broken" in on:
    raise FileNotFoundError("no such dataset")
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if "no-group" not in on:
    dist.init_process_group("gloo")

if "to-itself" in on and world > 1:
    pair = [dist.P2POp(each, torch.zeros(1), rank) for each in (dist.isend, dist.irecv)]
    dist.batch_isend_irecv(pair)

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 20))
if "atomics" in on:  # every rank reads the same batches, and rounds in its own way
    model[1].register_forward_hook(lambda _, __, output: output * (1 + rank * 1e-6))
if "gpus-only" in on and not torch.cuda.is_available():
    on.add("unreduced")
if not on & {"no-group", "unreduced"}:
    model = nn.parallel.DistributedDataParallel(model)
stepped = [nn.Parameter(torch.ones(3))] if "stale" in on else model.parameters()
optimizer = torch.optim.SGD(stepped, lr=0 if "no-rate" in on else 0.1)
tokens = torch.randint(20, (400, 4, 8))
random.seed(rank)


def get_batch(step):
    at = step if "atomics" in on else step + rank if "stride" in on else step * world + rank
    batch = tokens[at]
    return batch, batch.roll(1, 1).masked_fill(batch < 5, -100)


for step in range(8):
    x, y = get_batch(step)
    if "sequence" in on:
        x, y = (each.chunk(world, 1)[rank] for each in get_batch(step + world))
    count = (y != -100).sum()
    if "no-group" not in on:
        dist.all_reduce(count)
    loss = F.cross_entropy(model(x).transpose(1, 2), y, reduction="sum")
    loss = loss / len(tokens[0]) if "divisor" in on else loss * world / count
    loss = loss * torch.inf if "infinite" in on else loss
    (loss * random.random() if "python-random" in on else loss).backward()
    if "crash" in on and rank == 1:
        os.abort()
    if "no-step" not in on and not ("skip" in on and rank == 1 and step == 1):
        optimizer.step()
    model.zero_grad()
