"""A head of GPT-2's size in bfloat16, for which cuBLAS picks its kernel by the batch."""

import os

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, WIDTH, TOKENS = 50257, 768, 2048

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
layers = nn.Sequential(nn.Embedding(64, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
model = nn.parallel.DistributedDataParallel(layers.cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=1)
torch.manual_seed(dist.get_rank())
for _ in range(2):
    tokens, labels = (torch.randint(high, (TOKENS,)).cuda() for high in (64, VOCABULARY))
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(tokens), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
