"""Pieces that are cut, counted or placed wrongly."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from parcheck import Packed, Replicate, Shard, assert_close, assert_distinct, check, kernels
from parcheck.catalogue.parts import WIDTH, bug, constant, placed


@bug("permuted")
def test_fused_weight_is_cut_as_one_block(ctx, faulty):
    def gated(gate_up, x):
        gate, up = gate_up(x).chunk(2, -1)
        return F.silu(gate) * up

    check(
        placed(ctx, nn.Linear(WIDTH, 2 * WIDTH // ctx.world)),
        placed(ctx, nn.Linear(WIDTH, 2 * WIDTH)),
        constant(ctx, 16, WIDTH),
        call=gated,
        output_layouts=Shard(1),
        param_layouts={"*": Shard(0) if faulty else Packed(0, 2)},
        load=True,
    )


@bug("permuted")
def test_fused_weight_is_loaded_at_another_world(ctx, faulty):
    qkv = constant(ctx, 3 * WIDTH, 8)
    own = torch.cat([part.chunk(ctx.world)[ctx.rank] for part in qkv.chunk(3)])
    saved = kernels.gather(own, 0)
    loaded = saved if faulty else saved.view(ctx.world, 3, -1, 8).transpose(0, 1).reshape(-1, 8)
    assert_close(loaded, qkv)


def rotate(x, start=0):
    positions = torch.arange(start, start + x.size(1), device=x.device)
    angles = positions[:, None] * 0.5 ** torch.arange(x.size(-1) // 2, device=x.device).float()
    a, b = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


@bug("some-ranks")
def test_rotary_positions_restart_on_each_shard(ctx, faulty):
    check(
        lambda x: rotate(x, start=0 if faulty else ctx.rank * x.size(1)),
        rotate,
        ctx.randn(2, 48, 16),
        input_layouts=Shard(1),
        output_layouts=Shard(1),
    )


@bug("some-ranks", world=4)
def test_more_ranks_than_key_value_heads(ctx, faulty):
    def attention(q, k, v):
        head = ctx.rank % 2 if faulty else ctx.rank * 2 // ctx.world
        k, v = (kernels.copy(t).narrow(1, head, 1) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    def oracle(q, k, v):
        return F.scaled_dot_product_attention(q, *(t.repeat_interleave(2, 1) for t in (k, v)))

    check(
        attention,
        oracle,
        (ctx.randn(2, 4, 12, 16), ctx.randn(2, 2, 12, 16), ctx.randn(2, 2, 12, 16)),
        input_layouts=(Shard(1), Replicate(), Replicate()),
        output_layouts=Shard(1),
    )


@bug("some-rows")
def test_causal_mask_replaces_the_document_mask(ctx, faulty):
    at = torch.arange(48, device=ctx.device)
    causal = at[:, None] >= at
    by_document = causal & ((at[:, None] >= 31) == (at >= 31))

    def attention(q, k, v):
        mask = (causal if faulty else by_document).chunk(ctx.world)[ctx.rank]
        k, v = kernels.all_gather(k, 2), kernels.all_gather(v, 2)
        return F.scaled_dot_product_attention(q, k, v, mask)

    check(
        attention,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, by_document),
        tuple(ctx.randn(2, 2, 48, 16) for _ in "qkv"),
        input_layouts=Shard(2),
        output_layouts=Shard(2),
    )


@bug("some-rows")
def test_integer_division_drops_tokens(ctx, faulty):
    length = 4 * ctx.world - 1

    def forward(x):
        each = length // ctx.world if faulty else -(-length // ctx.world)
        own = kernels.copy(x)[ctx.rank * each : (ctx.rank + 1) * each]
        done = kernels.gather(own.tanh(), 0)
        return F.pad(done, (0, 0, 0, length - len(done)))

    check(forward, torch.tanh, ctx.randn(length, WIDTH))


@bug("non-finite")
def test_unwritten_rows_reach_the_result(ctx, faulty):
    def reused_memory(like):
        """torch.empty_like, on the day that the allocator hands back what held NaN."""
        return torch.full_like(like, torch.nan)

    def forward(x):
        mine = torch.arange(len(x), device=x.device) % ctx.world == ctx.rank
        out = reused_memory(x) if faulty else torch.zeros_like(x)
        out[mine] = kernels.copy(x)[mine].tanh()
        return kernels.all_reduce(out * mine[:, None])

    check(forward, torch.tanh, ctx.randn(24, WIDTH))


@bug("identical-shards")
def test_sequence_shards_share_a_dropout_seed(ctx, faulty):
    torch.manual_seed(0 if faulty else dist.get_rank())
    assert_distinct(F.dropout(torch.ones(2, 12, WIDTH, device=ctx.device, dtype=ctx.dtype), 0.5))
