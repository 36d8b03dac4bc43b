"""Sums that are missing, done twice, divided wrongly, or done in too few bits."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from parcheck import Partial, Shard, check, kernels
from parcheck.catalogue.parts import WIDTH, bug, constant, passed_on, placed, sum_gradients


@bug("missing-reduction")
def test_norm_weight_sees_one_sequence_shard(ctx, faulty):
    oracle = placed(ctx, nn.RMSNorm(WIDTH, eps=1e-5))
    check(
        copy.deepcopy(oracle),
        oracle,
        ctx.randn(2, 24, WIDTH),
        input_layouts=Shard(1),
        output_layouts=Shard(1),
        after_backward=None if faulty else sum_gradients,
    )


class Experts(nn.Module):
    def __init__(self, held, count):
        super().__init__()
        self.router = nn.Linear(WIDTH, count, bias=False)
        self.experts = nn.Parameter(torch.randn(held, WIDTH, WIDTH) / WIDTH**0.5)

    def mix(self, x, shares):
        return torch.einsum("te,ted->td", shares, torch.einsum("tc,ecd->ted", x, self.experts))

    def forward(self, x):
        return self.mix(x, self.router(x).softmax(-1))


@bug("missing-reduction")
def test_router_gradient_covers_local_experts(ctx, faulty):
    def forward(moe, x):
        shares = moe.router(x).softmax(-1)
        shares = shares if faulty else kernels.copy(shares)
        return kernels.all_reduce(moe.mix(x, shares.chunk(ctx.world, -1)[ctx.rank]))

    count = 2 * ctx.world
    check(
        placed(ctx, Experts(2, count)),
        placed(ctx, Experts(count, count)),
        constant(ctx, 16, WIDTH),
        parallel_call=forward,
        param_layouts={"experts": Shard(0)},
        load=True,
    )


@bug("missing-reduction")
def test_gather_backward_slices_without_summing(ctx, faulty):
    gather = kernels.gather if faulty else kernels.all_gather
    check(
        lambda z: (z @ gather(z, 0).T / WIDTH).logsumexp(-1),
        lambda z: (z @ z.T / WIDTH).logsumexp(-1),
        ctx.randn(24, WIDTH),
        input_layouts=Shard(0),
        output_layouts=Shard(0),
    )


class Tied(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(16, width), nn.Linear(width, 16, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.embedding(ids).tanh())


@bug("untied-weights")
def test_sharding_unties_embedding_and_head(ctx, faulty):
    model = placed(ctx, Tied(WIDTH // ctx.world))
    if faulty:
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    check(
        model,
        placed(ctx, Tied(WIDTH)),
        ctx.randint(16, (2, 12)),
        output_layouts=Partial(),
        param_layouts={"*": Shard(1)},
        load=True,
    )


@bug("constant-offset")
def test_every_rank_adds_the_bias(ctx, faulty):
    def row_parallel(x, weight, bias):
        if faulty:
            return kernels.all_reduce(F.linear(x, weight, bias))
        return kernels.all_reduce(F.linear(x, weight)) + bias

    inputs = {"x": ctx.randn(16, WIDTH), "weight": ctx.randn(12, WIDTH), "bias": ctx.randn(12)}
    check(
        row_parallel,
        lambda x, weight, bias: F.linear(x, weight, bias),
        inputs,
        input_layouts={"x": Shard(1), "weight": Shard(1)},
    )


@bug("scaled", mesh={"dp": 2, "ep": 2})
def test_expert_gradients_averaged_over_their_own_group(ctx, faulty):
    def forward(expert, x):
        everyone = kernels.all_gather(x, 0, ctx.group("ep"))
        return kernels.all_to_all(expert(everyone), 0, 1, ctx.group("ep"))

    tokens = Shard(0, axis=("dp", "ep"))
    check(
        placed(ctx, nn.Linear(WIDTH, WIDTH // 2)),
        placed(ctx, nn.Linear(WIDTH, WIDTH)),
        ctx.randn(16, WIDTH),
        parallel_call=forward,
        input_layouts=tokens,
        output_layouts=tokens,
        param_layouts={"*": Shard(0, axis="ep")},
        load=True,
        grad_average=("dp", "ep"),
        after_backward=partial(sum_gradients, group=ctx.group("dp"), divisor=2 if faulty else 4),
    )


@bug("scaled", mesh={"dp": 2, "cp": 3})
def test_loss_multiplier_and_divisor_assume_different_axes(ctx, faulty):
    oracle = placed(ctx, nn.Linear(WIDTH, WIDTH))
    multiplier = ctx.group("dp" if faulty else "cp").size()
    tokens = Shard(0, axis="dp") & Shard(1, axis="cp")
    check(
        copy.deepcopy(oracle),
        oracle,
        ctx.randn(4, 12, WIDTH),
        input_layouts=tokens,
        output_layouts=tokens,
        grad_average="dp",
        after_backward=partial(sum_gradients, divisor=ctx.world / multiplier),
    )


class Branch(nn.Module):
    def __init__(self, hidden, finish=lambda y: y):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH, bias=False)
        self.finish = finish

    def forward(self, x):
        return self.finish(self.down(self.up(x).tanh()))


class TwoBranches(nn.Module):
    def __init__(self, routed, shared, finish=lambda y: y):
        super().__init__()
        self.routed, self.shared, self.finish = routed, shared, finish

    def forward(self, x):
        return self.finish(self.routed(x) + self.shared(x))


@bug("scaled")
def test_one_branch_is_reduced_twice(ctx, faulty):
    hidden = 2 * WIDTH // ctx.world
    shared = Branch(hidden, kernels.all_reduce) if faulty else Branch(hidden)
    check(
        placed(
            ctx, nn.Sequential(TwoBranches(Branch(hidden), shared, kernels.all_reduce), nn.Tanh())
        ),
        placed(ctx, nn.Sequential(TwoBranches(Branch(2 * WIDTH), Branch(2 * WIDTH)), nn.Tanh())),
        constant(ctx, 16, WIDTH),
        param_layouts={"*.up.*": Shard(0), "*.down.*": Shard(1)},
        load=True,
    )


@bug("wrong-backward")
def test_row_parallel_backward_gathers_the_wrong_tensor(ctx, faulty):
    class RowParallel(torch.autograd.Function):
        @staticmethod
        def forward(saved, x, weight):
            saved.save_for_backward(weight)
            return kernels.reduce_scatter(x @ weight.T, 0)

        @staticmethod
        def backward(saved, grad):
            (weight,) = saved.saved_tensors
            if faulty:
                return kernels.gather(grad @ weight, 0), None
            return kernels.gather(grad, 0) @ weight, None

    inputs = ctx.randn(24, WIDTH), constant(ctx, 12, WIDTH)
    check(RowParallel.apply, F.linear, inputs, input_layouts=Shard(1), output_layouts=Shard(0))


@bug("wrong-backward")
def test_ring_backward_reads_the_first_block(ctx, faulty):
    def round_the_ring(x, k, v, stuck):
        total, block = 0, torch.stack([k, v])
        for _ in range(ctx.world):
            first, second = (k, v) if stuck else block
            total, block = total + (x @ first.mT).float() @ second.float(), passed_on(block)
        return total.to(x.dtype)

    class LinearAttention(torch.autograd.Function):
        @staticmethod
        def forward(saved, q, k, v):
            saved.save_for_backward(k, v)
            return round_the_ring(q, k, v, stuck=False)

        @staticmethod
        def backward(saved, grad):
            k, v = saved.saved_tensors
            return round_the_ring(grad, v, k, stuck=faulty), None, None

    check(
        LinearAttention.apply,
        lambda q, k, v: q @ k.mT @ v,
        (ctx.randn(2, 24, 8), constant(ctx, 2, 24, 8), constant(ctx, 2, 24, 8)),
        input_layouts=Shard(1),
        output_layouts=Shard(1),
    )


@bug("precision", world=8)
def test_ring_blocks_are_rounded_before_merging(ctx, faulty):
    def attention(q, k, v):
        outs, sums = [], []
        blocks = (kernels.all_gather(t, 1).float().chunk(ctx.world, 1) for t in (k, v))
        for keys, values in zip(*blocks, strict=True):
            scores = q.float() @ keys.mT / 4
            out = scores.softmax(-1) @ values
            outs.append(out.bfloat16().float() if faulty else out)
            sums.append(scores.logsumexp(-1, keepdim=True))
        return (torch.stack(outs) * torch.stack(sums).softmax(0)).sum(0).to(q.dtype)

    inputs = tuple(ctx.randn(2, 64, 16) for _ in "qkv")
    oracle = F.scaled_dot_product_attention
    check(attention, oracle, inputs, input_layouts=Shard(1), output_layouts=Shard(1))


@bug("precision")
def test_reduction_is_done_in_bfloat16(ctx, faulty):
    def matmul(x, weight):
        terms = x.float() @ weight.float().T
        return kernels.all_reduce(terms.bfloat16() if faulty else terms).to(x.dtype)

    check(matmul, F.linear, (ctx.randn(16, WIDTH), ctx.randn(12, WIDTH)), input_layouts=Shard(1))
