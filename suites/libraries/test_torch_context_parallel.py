"""torch's own ring attention."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from library_case import DTYPES
from torch.nn.attention import SDPBackend, sdpa_kernel

from parcheck import Zigzag, check, dist_test

# The ring runs on the fused kernels; the float64 truth needs the plain one.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dist_test(world=4, dtype=DTYPES)
def test_context_parallel(ctx):
    if ctx.device.type != "cuda":
        pytest.skip("context_parallel has no causal attention for the CPU: use --device cuda")
    from torch.distributed.tensor.experimental import context_parallel

    qkv = tuple(ctx.randn(2, 4, 512, 64) for _ in range(3))
    oracle = partial(F.scaled_dot_product_attention, is_causal=True)  # before it is replaced
    positions = torch.arange(512, device=ctx.device)
    # Backward has to run inside the context too, so the whole check does.
    with sdpa_kernel(KERNELS), context_parallel(ctx.mesh, buffers=[positions], buffer_seq_dims=[0]):
        ring = partial(F.scaled_dot_product_attention, is_causal=True)
        check(ring, oracle, qkv, input_layouts=Zigzag(2), output_layouts=Zigzag(2))
