"""What the suites leave out: refusals, autocast, and how ring attention uses time and memory."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parcheck import Replicate, Shard, Zigzag, check
from parcheck import kernels as k
from parcheck.kernels import agreement
from parcheck.kernels.attention import blockwise, ring

pytestmark = pytest.mark.dist_test(world=4)


def qkv(heads=4, length=6, key_heads=None):
    return [torch.ones(2, h, length, 8) for h in (heads, key_heads or heads, key_heads or heads)]


REFUSALS = {
    "layout must be one of contiguous, zigzag, striped": lambda: k.ring_attention(
        *qkv(), layout="z"
    ),
    "8 equal chunks, and a sequence of 20": lambda: k.ring_attention(*qkv(4, 5), layout="zigzag"),
    "4 query heads cannot share 3": lambda: k.ring_attention(*qkv(key_heads=3)),
    "enable_gqa=False": lambda: k.ring_attention(*qkv(key_heads=2), enable_gqa=False),
    "rise from 0 to 24": lambda: k.ring_attention(*qkv(), cu_seqlens=[0, 2, 6]),
    "got .0, 9, 4, 24": lambda: k.ring_attention(*qkv(), cu_seqlens=torch.tensor([0, 9, 4, 24])),
    "batch, heads, sequence, head": lambda: k.ring_attention(*(t[0] for t in qkv())),
    "6 query heads cannot be split evenly over 4": lambda: k.ulysses_attention(*qkv(6)),
    "24 columns: 6 for each of 4": lambda: k.ring_av(*qkv()[:2]),
    "6 heads cannot be split evenly over 4": lambda: k.ParallelMHA(48, 6),
    "width of 50 cannot be split evenly into 4": lambda: k.TransformerBlock(50, 4),
    "7 tokens cannot be split evenly over 4": lambda: k.RowParallelLinear(
        8, 8, sequence_parallel=True
    )(torch.ones(7, 2)),
    "needs the tokens' indexes": lambda: k.TransformerBlock(16, 4, attention=k.ring_attention)(
        torch.ones(6, 16)
    ),
    "add up to 5": lambda: k.split(torch.ones(5), 0, sizes=[1, 1, 1, 1]),
    "holds 5 along dim 0": lambda: k.gather(torch.ones(5), 0, sizes=[1, 1, 1, 1]),
    "are the same dim": lambda: k.all_to_all(torch.ones(4, 4), 1, -1),
    "token 10 is outside a vocabulary of 10": lambda: k.VocabParallelEmbedding(10, 4)(
        torch.tensor([3, 10])
    ),
    "target -1 is outside a vocabulary of 8": lambda: k.vocab_parallel_cross_entropy(
        torch.ones(2, 2), torch.tensor([0, -1]), vocabulary=8
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_numbers(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


def test_a_rank_outside_the_group_is_refused(ctx):
    group = dist.new_group([1, 2, 3])
    if ctx.rank == 0:
        with pytest.raises(ValueError, match="rank 0 is not a member"):
            k.all_reduce(torch.ones(2), group)


def test_ring_attention_holds_nothing_the_size_of_all_the_keys(ctx):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.extend(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))
            return result

    pieces = [ctx.randn(2, 2, 64, 8) for _ in "qkv"]
    with Sizes():
        k.ring_attention(*pieces, cu_seqlens=[0, 100, 256]).sum().backward()
    assert max(sizes) == pieces[1].numel() + pieces[2].numel()


def test_the_next_block_travels_while_this_one_is_computed(ctx, monkeypatch):
    events = []

    def log(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: events.append(name) or real(*a))

    log(ring.Ring, "shift"), log(blockwise, "attend"), log(ring.Transfer, "wait")
    k.ring_attention(*(ctx.randn(2, 2, 8, 8) for _ in "qkv"))
    assert events == ["shift", "attend", "wait"] * 4


def test_documents_that_end_where_pieces_do(ctx):
    """No rank then needs another's keys."""
    check(
        partial(k.ring_attention, cu_seqlens=[0, 6, 12, 18, 24]),
        lambda *qkv: torch.cat(
            [F.scaled_dot_product_attention(*(t.chunk(4, 2)[i] for t in qkv)) for i in range(4)], 2
        ),
        tuple(ctx.randn(2, 2, 24, 8) for _ in "qkv"),
        input_layouts=Shard(2),
        output_layouts=Shard(2),
    )


def test_ring_attention_under_autocast(ctx):
    def cast(*qkv):
        with torch.autocast(ctx.device.type, torch.bfloat16):
            return k.ring_attention(*qkv, causal=True, layout="zigzag")

    out = check(
        cast,
        partial(F.scaled_dot_product_attention, is_causal=True),
        tuple(ctx.randn(2, 2, 48, 8) for _ in "qkv"),
        input_layouts=Zigzag(2),
        output_layouts=Zigzag(2),
        compute_dtype=torch.bfloat16,
    )
    assert out.dtype == torch.bfloat16


def test_ring_attention_in_inference_mode(ctx):
    pieces = [ctx.randn(2, 2, 8, 8) for _ in "qkv"]
    with torch.inference_mode():
        out = k.ring_attention(*(piece.clone() for piece in pieces))
    assert torch.equal(out, k.ring_attention(*pieces))


def test_cross_entropy_when_a_rank_s_logits_are_all_masked(ctx):
    """As when a vocabulary is padded to divide by the ranks."""
    logits = ctx.randn(20, 8).detach()
    logits[:, 6:] = -torch.inf
    check(
        k.vocab_parallel_cross_entropy,
        F.cross_entropy,
        (logits.requires_grad_(), ctx.randint(6, (20,))),
        input_layouts=(Shard(1), Replicate()),
    )


def test_tensors_with_no_elements(ctx):
    empty = ctx.randn(0, 2)
    out = k.reduce_scatter(k.all_reduce(k.all_gather(k.copy(empty), 1)), 1)
    out.sum().backward()
    assert out.shape == empty.grad.shape == (0, 2)


def test_a_rank_with_no_tokens_joins_the_gather(ctx, monkeypatch):
    """It cannot know that the others have none either, and they would wait for it."""
    layer = k.ColumnParallelLinear(8, 8, sequence_parallel=True, device=ctx.device)
    monkeypatch.setattr(dist, "all_gather", spy := Mock(wraps=dist.all_gather))
    assert layer(torch.ones(2, 0, 8, device=ctx.device)).shape == (2, 0, 2)
    spy.assert_called_once()


def test_a_groups_first_call_compares_lengths_and_seeds(ctx):
    group = dist.new_group()
    if ctx.rank == 0:
        agreement.require_equal_lengths(6, group)
        k.ColumnParallelLinear(4, 4, group=group)
    dist.barrier()
    if ctx.rank > 0:
        with pytest.raises(ValueError, match="holds 8 tokens and another rank 6"):
            k.ring_attention(*qkv(length=8), group=group)
        torch.manual_seed(100 + ctx.rank)
        with pytest.warns(UserWarning, match="seeded differently"):
            k.ColumnParallelLinear(4, 4, group=group)
