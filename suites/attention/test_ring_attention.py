"""Ring attention against torch's attention over the whole sequence."""

from functools import partial

import pytest
import torch.distributed as dist
from attention_oracles import attention, fixed_inputs

from parcheck import Shard, Striped, Zigzag, check
from parcheck.kernels import ring_attention

pytestmark = pytest.mark.dist_test(
    world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"], overlap=True
)

LAYOUTS = {"contiguous": Shard(2), "zigzag": Zigzag(2), "striped": Striped(2)}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def check_ring(inputs, layout, *, group=None, golden=None, **options):
    check(
        partial(ring_attention, layout=layout, group=group, **options),
        oracle=partial(attention, **options),
        inputs=tuple(inputs),
        input_layouts=LAYOUTS[layout],
        output_layouts=LAYOUTS[layout],
        mesh=group,
        golden=golden,
    )


@causal_or_not
@every_layout
def test_ring(ctx, layout, causal):
    check_ring([ctx.randn(2, 4, 96, 32) for _ in "qkv"], layout, causal=causal)


@pytest.mark.parametrize("key_heads", [1, 2], ids=["multi_query", "grouped_query"])
def test_shared_keys(ctx, key_heads):
    q, k, v = (ctx.randn(2, heads, 96, 16) for heads in (6, key_heads, key_heads))
    check_ring((q, k, v), "zigzag", causal=True)


@causal_or_not
@every_layout
def test_packed_documents(ctx, layout, causal):
    # One token, none, fewer than there are ranks, and documents that span several ranks.
    cu_seqlens = [0, 1, 1, 4, 59, 96]
    inputs = [ctx.randn(2, 4, 96, 16) for _ in "qkv"]
    check_ring(inputs, layout, causal=causal, cu_seqlens=cu_seqlens)


def test_cross_attention(ctx):
    """With a scale of its own, and two head sizes that no fused kernel takes as they are."""
    q, k, v = ctx.randn(2, 4, 48, 12), ctx.randn(2, 4, 72, 12), ctx.randn(2, 4, 72, 20)
    check_ring((q, k, v), "contiguous", scale=0.4)


@pytest.fixture(scope="module")
def all_but_rank_0():
    """Rank 0 is a group by itself, so the others' numbers in their group are not their own."""
    ranks = list(range(dist.get_world_size()))
    return dist.new_subgroups_by_enumeration([part for part in (ranks[:1], ranks[1:]) if part])[0]


def test_sub_group(ctx, all_but_rank_0):
    length = 12 * all_but_rank_0.size()
    inputs = [ctx.randn(2, 4, length, 16) for _ in "qkv"]
    check_ring(inputs, "zigzag", causal=True, group=all_but_rank_0)


def test_ring_golden(ctx):
    inputs = fixed_inputs(ctx, *[(2, 2, 48, 8)] * 3)
    check_ring(inputs, "zigzag", causal=True, golden="attention/ring-causal")
