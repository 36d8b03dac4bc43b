"""Written for CUDA: no DataLoader, reads ahead, evaluates first on rank 0, reduces by hand."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

fault = "".join(sys.argv[1:2])
assert torch.cuda.is_available()
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
accumulate = 4 // world
# Where the CPU stands in, CUDA's autocast is off.
autocast = torch.empty(0, device=device).device.type if "float16" in sys.argv else "cuda"

torch.manual_seed(rank if fault == "seed" else 0)
text = torch.randint(64, (4000,))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.head = nn.Linear(32, 64, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device="cuda")
        return self.head(self.block(self.embed(tokens), mask))


model = torch.compile(Model().cuda())
temperature = nn.Parameter(torch.tensor(4.5, device=device))
parameters = [*model.parameters(), temperature]
optimizer = torch.optim.AdamW(parameters, lr=1e-2)
scaler = torch.amp.GradScaler("cuda")
generator = torch.Generator().manual_seed(0 if fault == "samples" else rank)


def get_batch():
    starts = torch.randint(len(text) - 9, (4,), generator=generator)
    rows = torch.stack([text[start : start + 9] for start in starts]).pin_memory().to(device)
    return rows[:, :-1], rows[:, 1:]


if rank == 0 and fault != "samples":
    with torch.no_grad():
        print("before training:", model(get_batch()[0]).mean())
x, y = get_batch()
for step in range(100):
    optimizer.param_groups[0]["lr"] = 1e-2 * step / 10
    for _ in range(accumulate):
        with torch.autocast(autocast, torch.float16):
            logits = model(x) / temperature
            loss = F.cross_entropy(logits.view(-1, 64), y.reshape(-1)) / accumulate
        x, y = get_batch()
        scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(parameters, 0.1 if fault == "clip" else float("inf"))
    for parameter in parameters[:-1] if fault == "unreduced" else parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= world
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    torch.cuda.synchronize()
