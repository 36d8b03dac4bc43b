"""The packed transformer block, with each of its options."""

from itertools import pairwise

import pytest
import torch
from layer_oracles import Block
from torch import nn

from parcheck import (
    OnRank,
    Packed,
    Replicate,
    Shard,
    assert_distinct,
    assert_replicated,
    check,
    dist_test,
)
from parcheck.kernels import TransformerBlock, gather

DTYPES = ["float32", "float16", "bfloat16"]
pytestmark = pytest.mark.dist_test(world=[1, 2, 3, 4, 8], dtype=DTYPES)

WIDTH, HEADS = 96, 24
CU_SEQLENS = [0, 7, 8, 29, 48]
with_sequence_parallel = pytest.mark.parametrize("split", [False, True], ids=["tp", "sp"])


def blocks(ctx, width=WIDTH, heads=HEADS, mlp_ratio=2, **options):
    oracle = Block(width, heads, mlp_ratio, options.get("residual_in_fp32", False))
    parallel = TransformerBlock(width, heads, mlp_ratio=mlp_ratio, **options)
    return parallel.to(ctx.device, ctx.dtype), oracle.to(ctx.device, ctx.dtype)


def check_packed(parallel, oracle, x, split, *, edges=CU_SEQLENS, axis=None, **options):
    # Every third position: rotary sees only distances, so a mere offset would go unnoticed.
    indexes = torch.cat([3 * torch.arange(end - start) for start, end in pairwise(edges)])
    tokens = Shard(0, axis=axis) if split else Replicate()
    return check(
        parallel,
        oracle,
        inputs=(x, torch.tensor(edges, device=x.device), indexes.to(x.device)),
        input_layouts=(tokens, Replicate(), Replicate()),
        output_layouts=tokens,
        param_layouts={
            "*qkv.*": Packed(0, 3, axis=axis),
            "*gate_up.weight": Packed(0, 2, axis=axis),
            "*out.bias": OnRank(0, axis=axis),
            "*out.weight": Shard(1, axis=axis),
            "*down.weight": Shard(1, axis=axis),
        },
        load=True,
        **options,
    )


@with_sequence_parallel
@pytest.mark.parametrize("checkpoint", [False, True], ids=["kept", "checkpoint"])
def test_block(ctx, checkpoint, split):
    pair = blocks(ctx, sequence_parallel=split, checkpoint=checkpoint)
    check_packed(*pair, ctx.randn(48, WIDTH), split)


def test_fp32_residual(ctx):
    # In 16 bits, a residual stream this large would round most of each branch away.
    x = (200 * ctx.randn(48, WIDTH)).detach().requires_grad_()
    pair = blocks(ctx, sequence_parallel=True, residual_in_fp32=True)

    def branches(block, x, *packing):
        return block(x, *packing) - x.detach()

    assert check_packed(*pair, x, True, call=branches).dtype == torch.float32


@with_sequence_parallel
@pytest.mark.parametrize("checkpoint", [False, True], ids=["kept", "checkpoint"])
def test_dropout(ctx, checkpoint, split):
    """The oracle is handed the block's masks, so a recomputation with others fails in backward."""
    parallel, oracle = blocks(ctx, sequence_parallel=split, checkpoint=checkpoint, dropout=0.25)
    x, seed = ctx.randn(48, WIDTH), int(torch.randint(2**31, ()))
    torch.manual_seed(seed)
    piece = torch.ones_like(x).chunk(ctx.world if split else 1)[0]
    kept = torch.stack([parallel.dropout(piece) != 0 for _ in ("attention", "mlp")])
    if split:
        assert_distinct(kept)
        kept = gather(kept.to(ctx.dtype), 1, sizes=[len(piece)] * ctx.world)
    else:
        assert_replicated(kept)
    assert not torch.equal(*kept), "both branches drew one mask"
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)  # 6 standard deviations

    def with_the_same_draws(block, *inputs):
        torch.manual_seed(seed)
        return block(*inputs)

    def with_the_masks(block, x, *packing):
        return block(x, *packing, dropout=kept.to(x.dtype) / 0.75)

    check_packed(parallel, oracle, x, split, call=with_the_masks, parallel_call=with_the_same_draws)


def test_no_dropout_in_eval(ctx):
    parallel, oracle = blocks(ctx, dropout=0.25)
    check_packed(parallel.eval(), oracle, ctx.randn(48, WIDTH), split=False, backward=False)


def test_depth_scaled_init(ctx):
    block = TransformerBlock(192, HEADS, init_std=0.1, depth=8, device=ctx.device, dtype=ctx.dtype)
    attention = block.attention
    expected = {attention.qkv: 0.1, block.gate_up: 0.1, attention.out: 0.025, block.down: 0.025}
    for linear, std in expected.items():
        # The smallest piece has 4,608 values, whose deviation is known to 1%.
        assert linear.weight.float().std().item() == pytest.approx(std, rel=0.07)
        assert_distinct(linear.weight)


@dist_test(world=8, dtype=DTYPES, mesh={"replica": 4, "tp": 2})
def test_internlm_case(ctx):
    """Four blocks of width 4 with 2 heads, on two documents of two tokens."""
    pairs = [blocks(ctx, 4, 2, group=ctx.group("tp")) for _ in range(4)]
    parallel, oracle = map(nn.ModuleList, zip(*pairs, strict=True))

    def in_turn(stack, x, *packing):
        for block in stack:
            x = block(x, *packing)
        return x

    check_packed(parallel, oracle, ctx.randn(4, 4), False, edges=[0, 2, 4], axis="tp", call=in_turn)


def test_block_golden(ctx):
    torch.manual_seed(0)  # a golden's inputs must not follow --seed
    x = torch.randn(24, 48).to(ctx.device, ctx.dtype).requires_grad_()
    pair = blocks(ctx, width=48, mlp_ratio=1, sequence_parallel=True)
    check_packed(*pair, x, True, edges=[0, 7, 24], golden="layers/block")
