"""TiledFusedLogitsLoss in DeepSpeed 0.20.4, in one process. Every ratio should be 1."""

import torch
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss


def plain(head, x, labels):
    return F.cross_entropy(head(x).flatten(0, -2), labels.flatten())


def tiled(head, x, labels):
    return TiledFusedLogitsLoss.apply(plain, head, x, labels, None, 4, [head.weight], "mean")


def run(loss, tokens, scale):
    torch.manual_seed(0)
    head, x = torch.nn.Linear(8, 16), torch.randn(1, tokens, 8, requires_grad=True)
    value = loss(head, x, torch.randint(16, (1, tokens)))
    (scale * value).backward()
    return torch.stack([value.detach(), x.grad.norm(), head.weight.grad.norm()])


for tokens, scale in [(8, 1.0), (8, 0.5), (6, 1.0)]:
    value, x, weight = run(tiled, tokens, scale) / run(plain, tokens, scale)
    print(f"{tokens} tokens x {scale}: loss x {value:.2f}, input x {x:.2f}, weight x {weight:.2f}")
