"""Ulysses attention against torch's attention over the whole sequence."""

from functools import partial

import pytest
from attention_oracles import attention, fixed_inputs

from parcheck import Shard, check
from parcheck.kernels import ulysses_attention

pytestmark = pytest.mark.dist_test(
    world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"], overlap=True
)


def check_ulysses(inputs, *, golden=None, **options):
    check(
        partial(ulysses_attention, **options),
        oracle=partial(attention, **options),
        inputs=tuple(inputs),
        input_layouts=Shard(2),
        output_layouts=Shard(2),
        golden=golden,
    )


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_ulysses(ctx, causal):
    check_ulysses([ctx.randn(2, 24, 48, 16) for _ in "qkv"], causal=causal)


def test_packed_with_fewer_key_heads_than_ranks(ctx):
    q, k, v = (ctx.randn(2, heads, 48, 8) for heads in (24, 2, 2))
    check_ulysses((q, k, v), causal=True, cu_seqlens=[0, 1, 1, 19, 48])


def test_cross_attention(ctx):
    q, k, v = ctx.randn(2, 24, 24, 8), ctx.randn(2, 24, 48, 8), ctx.randn(2, 24, 48, 16)
    check_ulysses((q, k, v), scale=0.5)


def test_ulysses_golden(ctx):
    q, k, v = fixed_inputs(ctx, *[(2, heads, 24, 4) for heads in (24, 3, 3)])
    check_ulysses((q, k, v), causal=True, golden="attention/ulysses-causal")
