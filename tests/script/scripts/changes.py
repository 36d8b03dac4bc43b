"""One process, with no process group. Each argument is one change, right or wrong."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

on = set(sys.argv[1:])
device = "cuda" if torch.cuda.is_available() else "cpu"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        if "fused" in on:
            self.both = nn.Linear(12, 40, bias=False)
        else:
            self.gate, self.up = nn.Linear(12, 20, bias=False), nn.Linear(12, 20, bias=False)
        self.dropout, self.down = nn.Dropout(0.2), nn.Linear(20, 12)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1) if "fused" in on else (self.gate(x), self.up(x))
        if "tilted" in on:  # too little to move the loss
            gate = gate + 3e-5 * up
        if "swapped" in on:
            gate, up = up, gate
        return self.down(self.dropout(gate * gate.sigmoid() * up))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block, self.head = nn.Embedding(30, 12), Gated(), nn.Linear(12, 30)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if "miscompiled" in on and torch.compiler.is_compiling():
            x = x * 1.1
        if "recompute" in on:
            keeps = "other-masks" not in on
            return self.head(
                checkpoint(self.block, x, use_reentrant=True, preserve_rng_state=keeps)
            )
        return self.head(self.block(x))


def collate(rows):
    tokens = torch.stack(rows)
    labels = tokens[:, 1:].clone()
    labels[:, : 3 if "longer-prompt" in on else 2] = -100
    if "unequal" in on:
        labels[tokens[:, 1:] < 10] = -100
    return tokens[:, :-1], labels


texts = torch.arange(96 * 9).view(96, 9).pow(3).remainder(997).remainder(30)
texts = texts.flip(1) if "other-texts" in on else texts
torch.manual_seed(0)
model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
if "compiled-step" in on:
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
if "compile" in on:
    model = torch.compile(model, backend="aot_eager" if device == "cpu" else "inductor")
parts = 4 if "accumulate" in on else 1
for at, (tokens, labels) in enumerate(DataLoader(list(texts), 8 // parts, collate_fn=collate), 1):
    logits = model(tokens.to(device))
    loss = F.cross_entropy(logits.flatten(0, 1), labels.to(device).flatten())
    (loss if "undivided" in on else loss / parts).backward()
    if at % parts == 0:
        optimizer.step()
        optimizer.zero_grad()
