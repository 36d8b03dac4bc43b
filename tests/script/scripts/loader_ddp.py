"""DDP with a DataLoader, padded batches, accumulation, clipping, dropout and a schedule."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="")
fault = parser.parse_args().fault

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
texts = [torch.randint(1, 50, (int(n),)) for n in torch.randint(4, 14, (96,))]


def collate(rows):
    tokens = pad_sequence([row[:-1] for row in rows], batch_first=True)
    labels = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=-100)
    return {"tokens": tokens, "labels": labels}


layers = nn.Embedding(50, 16, 0), nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 50)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
sampler = None if fault == "no-sampler" else DistributedSampler(texts)
loader = DataLoader(texts, batch_size=4, sampler=sampler, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2 * world)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))

print("a first batch:", next(iter(loader))["tokens"].shape)
for batch in loader:
    count = (batch["labels"] != -100).sum()
    if fault == "local-share":
        count = count / world
    elif fault != "local-count":
        dist.all_reduce(count)
        count = count / world
    logits = model(batch["tokens"])
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")
    (loss / count).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    for _ in range(world if fault == "schedule" else 1):
        schedule.step()
    if rank == 0:
        os.makedirs("out/new", exist_ok=True)
        torch.save(model.state_dict(), "out/checkpoint.pt")
        with open(Path(__file__).with_name("log.txt"), "a") as log:
            print(loss.item(), file=log)
    if fault == "eval" and rank == 0:
        model.eval()
    if fault == "barrier" and rank == 0:
        dist.barrier()
dist.destroy_process_group()
