"""Ring QK and ring AV. At world 4 the first two have the shapes of ColossalAI's test."""

import pytest
import torch
from attention_oracles import fixed_inputs

from parcheck import Shard, check
from parcheck.kernels import ring_av, ring_qk

pytestmark = pytest.mark.dist_test(
    world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"], overlap=True
)

BY_SEQUENCE = {"input_layouts": Shard(-2), "output_layouts": Shard(-2)}


def test_qk(ctx):
    q, k = (ctx.randn(4 * 4, 8 * ctx.world, 32) for _ in range(2))
    check(ring_qk, lambda q, k: q @ k.mT, (q, k), **BY_SEQUENCE)


def test_av(ctx):
    length = 4 * ctx.world
    scores, v = ctx.randn(4 * 4, length, length), ctx.randn(4 * 4, length, 32)
    check(ring_av, torch.matmul, (scores, v), **BY_SEQUENCE)


def test_qk_then_av_golden(ctx):
    q, k, v = fixed_inputs(ctx, (2, 2, 24, 4), (2, 2, 48, 4), (2, 2, 48, 6))
    check(
        lambda q, k, v: ring_av(ring_qk(q, k).softmax(-1), v),
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
        (q, k, v),
        golden="attention/ring-qk-av",
        **BY_SEQUENCE,
    )
