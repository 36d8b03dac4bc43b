"""Greedy decoding by ranks that the script spawns, each with a part of the vocabulary."""

import sys

import torch
import torch.distributed as dist
from torch import nn

WORDS, WIDTH = 24, 16


class Model(nn.Module):
    def __init__(self, rank, world):
        super().__init__()
        self.embed, self.mix = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Parameter(torch.randn(WORDS, WIDTH).chunk(world)[rank].clone())
        self.past = 0

    def forward(self, tokens):
        self.past = self.past / 2 + self.embed(tokens).mean(1)
        return self.mix(self.past).tanh() @ self.head.T


@torch.no_grad()
def generate(rank, world, fault):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=world)
    torch.manual_seed(0)
    model, tokens = Model(rank, world), torch.randint(WORDS, (3, 5))
    for call in range(4):
        if fault == "cache" and rank == 1 and call == 2:
            model.past = 0
        logits = model(tokens)
        parts = [torch.empty_like(logits) for _ in range(world)]
        dist.all_gather(parts, logits)
        tokens = torch.cat(parts[::-1] if fault == "order" else parts, 1).argmax(1, keepdim=True)


if __name__ == "__main__":
    count = torch.cuda.device_count()
    torch.multiprocessing.spawn(generate, args=(count, "".join(sys.argv[1:])), nprocs=count)
