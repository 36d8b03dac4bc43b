"""Single-device attention, in plain torch, and inputs for goldens."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# The flash kernel, as in flash-attention's test, and two for the wider dtypes. cuDNN's would be
# compiled for each shape, which takes longer than the check.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fixed_inputs(ctx, *shapes):
    """The same values under any --seed, as a golden needs."""
    torch.manual_seed(0)
    return tuple(torch.randn(shape).to(ctx.device, ctx.dtype).requires_grad_() for shape in shapes)


@sdpa_kernel(KERNELS)
def attention(q, k, v, *, causal=False, scale=None, cu_seqlens=None):
    k, v = (t.repeat_interleave(q.size(1) // t.size(1), dim=1) for t in (k, v))
    if cu_seqlens is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
    position = torch.arange(q.size(2), device=q.device)
    document = torch.bucketize(position, position.new_tensor(cu_seqlens), right=True)
    mask = document[:, None] == document
    return F.scaled_dot_product_attention(q, k, v, mask.tril() if causal else mask, scale=scale)


class MHA(nn.Module):
    """Causal self-attention on (batch x sequence, width), with rotary on half of each head."""

    def __init__(self, width, head, **placement):
        super().__init__()
        self.head = head
        self.qkv = nn.Linear(width, 3 * width, **placement)
        self.out = nn.Linear(width, width, **placement)

    def forward(self, x, seqlen):
        q, k, v = (
            t.unflatten(0, (-1, seqlen)).unflatten(2, (-1, self.head)).transpose(1, 2)
            for t in self.qkv(x).chunk(3, dim=1)
        )
        out = attention(self.rotate(q), self.rotate(k), v, causal=True)
        return self.out(out.transpose(1, 2).reshape(x.shape))

    def rotate(self, x):
        pairs = self.head // 4
        exact = {"dtype": torch.float64, "device": x.device}
        speeds = 1e4 ** (-torch.arange(pairs, **exact) / pairs)
        angles = torch.outer(torch.arange(x.size(2), **exact), speeds)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        real, imaginary, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin, rest], -1)
