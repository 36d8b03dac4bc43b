"""One small GPT twice: made of the parallel kernels, and in plain torch with the same names."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from parcheck import kernels

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS = 47, 32, 4, 64, 2


class ParallelGPT(nn.Module):
    """`ring` splits the sequence for attention; `tp` splits the layers, and the sequence again."""

    def __init__(self, tp, ring):
        super().__init__()
        self.tp = tp
        split = {"group": tp, "sequence_parallel": True}
        attention = partial(kernels.ring_attention, layout="zigzag", group=ring)
        self.embedding = kernels.VocabParallelEmbedding(VOCABULARY, WIDTH, **split)
        self.blocks = nn.ModuleList(
            kernels.TransformerBlock(
                WIDTH, HEADS, mlp_ratio=HIDDEN / WIDTH, attention=attention, **split
            )
            for _ in range(LAYERS)
        )
        self.norm = kernels.ParallelRMSNorm(WIDTH, **split)
        self.head = kernels.LMHead(WIDTH, VOCABULARY, **split)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, positions, targets):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, indexes=positions)
        logits = self.head(self.norm(x)).float()
        losses = kernels.vocab_parallel_cross_entropy(
            logits, targets, reduction="none", vocabulary=VOCABULARY, group=self.tp
        )
        # The ranks' losses are averaged, so each divides by their mean number of positions.
        everyones = kernels.all_reduce(torch.tensor(losses.numel(), device=losses.device))
        return losses.sum() / (everyones / dist.get_world_size())


class PlainGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(PlainBlock() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=WIDTH**-0.5)

    def forward(self, tokens, positions, targets):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, positions)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.float().transpose(1, 2), targets, reduction="none").mean()


class PlainBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.RMSNorm(WIDTH, eps=1e-6)
        self.attention = nn.ModuleDict(
            {"qkv": nn.Linear(WIDTH, 3 * WIDTH), "out": nn.Linear(WIDTH, WIDTH)}
        )
        self.norm2 = nn.RMSNorm(WIDTH, eps=1e-6)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x, positions):
        qkv = self.attention.qkv(self.norm1(x))
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotated(q, positions), rotated(k, positions)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def rotated(x, positions):
    """Each head's two halves are a complex number, turned by an angle that grows with position."""
    half = x.shape[-1] // 2
    speeds = 10_000 ** -(torch.arange(half, device=x.device).float() / half)
    angles = positions[:, None, :, None] * speeds
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)
