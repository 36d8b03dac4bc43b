"""Ring and Ulysses attention at 131,072 tokens, where float64 scores would take a terabyte."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from parcheck import Shard, Zigzag, check
from parcheck.kernels import ring_attention, ulysses_attention

NEEDS_GPU = "attention over 131,072 tokens needs a GPU with 40 GiB"
if not torch.cuda.is_available():
    pytest.skip(NEEDS_GPU, allow_module_level=True)

pytestmark = pytest.mark.dist_test(world=2, dtype="bfloat16", timeout=300, fresh=True)

KERNELS = {
    "ring": (partial(ring_attention, layout="zigzag"), Zigzag(2)),
    "ulysses": (ulysses_attention, Shard(2)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_long_context(ctx, name):
    if ctx.device.type != "cuda" or torch.cuda.mem_get_info(ctx.device)[1] < 39 << 30:
        pytest.skip(NEEDS_GPU)
    kernel, layout = KERNELS[name]
    check(
        partial(kernel, causal=True),
        partial(F.scaled_dot_product_attention, is_causal=True),
        tuple(ctx.randn(1, 8, 131_072, 128) for _ in "qkv"),
        input_layouts=layout,
        output_layouts=layout,
    )
