"""Single-device layers, in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn


def seeded_alike(*builders):
    """Build each from the same random state, so that the check also compares how they start."""
    seed = int(torch.randint(2**31, ()))
    built = []
    for build in builders:
        torch.manual_seed(seed)
        built.append(build())
    return built


class Attention(nn.Module):
    """Causal within each document, with rotary over the whole head."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, cu_seqlens, indexes):
        q, k, v = self.qkv(x).view(1, len(x), 3 * self.heads, -1).transpose(1, 2).chunk(3, dim=1)
        document = torch.repeat_interleave(cu_seqlens.diff())
        mask = (document[:, None] == document).tril()
        out = F.scaled_dot_product_attention(rotary(q, indexes), rotary(k, indexes), v, mask)
        return self.out(out[0].transpose(0, 1).flatten(1))


def rotary(x, indexes):
    pairs = x.size(-1) // 2
    angles = indexes[:, None] / 1e4 ** (torch.arange(pairs, device=x.device).double() / pairs)
    cos, sin = (wave.to(x.dtype).repeat(1, 2) for wave in (angles.cos(), angles.sin()))
    return x * cos + torch.cat([-x[..., pairs:], x[..., :pairs]], dim=-1) * sin


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(0.5 + torch.rand(width))

    def forward(self, x):
        x = x.float()
        normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (normed * self.weight).to(self.weight.dtype)


class Block(nn.Module):
    """Its weights make each branch about as large as the residual stream: far from the identity."""

    def __init__(self, width, heads, mlp_ratio, residual_in_fp32=False):
        super().__init__()
        self.residual_in_fp32 = residual_in_fp32
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.attention = Attention(width, heads)
        self.gate_up = nn.Linear(width, 2 * mlp_ratio * width, bias=False)
        self.down = nn.Linear(mlp_ratio * width, width, bias=False)
        for linear in (self.attention.qkv, self.attention.out, self.gate_up, self.down):
            nn.init.normal_(linear.weight, std=linear.in_features**-0.5)

    def forward(self, x, cu_seqlens, indexes, dropout=(1, 1)):
        """`dropout` holds what each of the two branches is multiplied by."""
        x = x.float() if self.residual_in_fp32 else x
        x = x + dropout[0] * self.attention(self.norm1(x), cu_seqlens, indexes)
        gate, up = self.gate_up(self.norm2(x)).chunk(2, dim=-1)
        return x + dropout[1] * self.down(F.silu(gate) * up)


class Head(nn.Linear):
    def __init__(self, *sizes, weight_scale, **options):
        super().__init__(*sizes, **options)
        self.weight_scale = weight_scale

    def forward(self, x):
        fixed = self.weight.detach()
        return F.linear(x, fixed + self.weight_scale * (self.weight - fixed), self.bias)
