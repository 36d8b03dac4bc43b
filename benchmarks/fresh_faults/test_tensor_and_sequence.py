"""Faults of tensor and sequence parallelism. Each docstring names its report."""

import copy
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import data, placed, positions, sum_gradients, twins
from torch import nn

from parcheck import Packed, Replicate, Shard, check, kernels

SEQUENCE = {"input_layouts": Shard(1), "output_layouts": Shard(1)}


@twins
def test_fused_projection_gathered_rank_by_rank(ctx, bug):
    """ndif-team/nnsight#719: gathering a fused QKV gives q0 k0 v0 q1 k1 v1, read as q, k, v."""

    def whole(local, parts):
        joined = kernels.gather(local, -1)
        by_rank = joined.unflatten(-1, (ctx.world, parts, -1))
        return joined if bug else by_rank.transpose(-3, -2).flatten(-3)  # fault

    check(
        placed(ctx, nn.Linear(16, 12)),
        placed(ctx, nn.Linear(16, 24)),
        data(ctx, 10, 16),
        call=lambda qkv, x: qkv(x).chunk(3, -1),
        parallel_call=lambda qkv, x: whole(qkv(x), 3).chunk(3, -1),
        param_layouts=Packed(0, 3),
        load=True,
        backward=False,
    )


@twins
def test_row_bias_added_on_every_rank(ctx, bug):
    """Wenyueh/MinivLLM#80: each rank adds the row layer's bias before the all-reduce."""

    class RowLinear(nn.Linear):
        def forward(self, x):
            bias = self.bias if bug or ctx.rank == 0 else None  # fault
            result = F.linear(x, self.weight, bias)
            dist.all_reduce(result)
            return result

    check(
        placed(ctx, RowLinear(8, 12)),
        placed(ctx, nn.Linear(16, 12)),
        data(ctx, 10, 16),
        input_layouts=Shard(1),
        param_layouts={"weight": Shard(1), "bias": Replicate()},
        load=True,
        backward=False,
    )


def vocabulary_entropy(logits):
    largest = logits.max(-1, keepdim=True).values
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    weights = (logits - largest).exp()
    sums = torch.stack([weights.sum(-1), (weights * logits).sum(-1)])
    dist.all_reduce(sums)
    return largest[:, 0] + sums[0].log() - sums[1] / sums[0]


def entropy(logits):
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


@twins
def test_cross_entropy_overwrites_float32_logits(ctx, bug):
    """NVIDIA/Megatron-LM#1594: `.float()` makes no copy, so the loss works in the logits."""

    def cross_entropy(logits, labels):
        work = logits.float() if bug else logits.float().clone()  # fault
        largest = work.max(-1, keepdim=True).values
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        work -= largest
        hot = labels[:, None] == positions(ctx, work.size(1), ctx.rank * work.size(1))
        picked = (work * hot).sum(-1)
        total = work.exp_().sum(-1)
        dist.all_reduce(picked)
        dist.all_reduce(total)
        return total.log() - picked

    def parallel(hidden, weight, labels):
        logits = hidden @ weight.T
        return cross_entropy(logits, labels), vocabulary_entropy(logits)

    def oracle(hidden, weight, labels):
        logits = hidden @ weight.T
        return F.cross_entropy(logits, labels, reduction="none"), entropy(logits)

    inputs = data(ctx, 12, 8), data(ctx, 20, 8), ctx.randint(20, (12,))
    check(parallel, oracle, inputs, input_layouts=(None, Shard(0), None))


@twins
def test_entropy_chunked_along_the_vocabulary(ctx, bug):
    """verl-project/verl#6446: with packed tokens, the dimension that is chunked is the words'."""

    def chunked_entropy(logits, size=8):
        result = logits.new_zeros(len(logits))
        dim = 1 if bug else 0  # fault
        for start in range(0, logits.size(dim), size):
            part = vocabulary_entropy(logits.narrow(dim, start, size))
            result[slice(None) if dim else slice(start, start + size)] = part
        return result

    check(chunked_entropy, entropy, data(ctx, 24, 32), input_layouts=Shard(1))


@twins(world=4, dtype="bfloat16")
def test_row_shard_crosses_a_quantisation_group(ctx, bug):
    """vllm-project/vllm#42030: the kernel assumes that a row shard starts where a group does."""
    group_size = 16

    def matmul(x, codes, scales, groups):
        return x @ (codes.to(x.dtype) * scales[groups])

    def parallel(x, codes, scales):
        start, rows = ctx.rank * len(codes), positions(ctx, len(codes))
        start = start // group_size * group_size if bug else start  # fault
        return kernels.all_reduce(matmul(x, codes, scales, (start + rows) // group_size))

    def oracle(x, codes, scales):
        return matmul(x, codes, scales, positions(ctx, len(codes)) // group_size)

    inputs = data(ctx, 10, 96), ctx.randint(16, (96, 12)) - 8, data(ctx, 6, 12).abs() / 20 + 0.01
    check(parallel, oracle, inputs, input_layouts=(Shard(1), Shard(0), Replicate()))


@twins(world=4, dtype="bfloat16")
def test_fused_reduce_scatter_averages(ctx, bug):
    """vllm-project/vllm#33088: the fused matmul and reduce-scatter is asked for a mean."""

    def matmul_reduce_scatter(x, weight, reduction):
        own = kernels.reduce_scatter(x @ weight.T, 0)
        return own / ctx.world if reduction == "avg" else own

    def parallel(x, weight, residual):
        branch = matmul_reduce_scatter(x, weight, "avg" if bug else "sum")  # fault
        return F.rms_norm(residual + branch, (16,), eps=1e-6)

    def oracle(x, weight, residual):
        return F.rms_norm(residual + x @ weight.T, (16,), eps=1e-6)

    inputs = data(ctx, 12, 32), data(ctx, 16, 32) / 6, data(ctx, 12, 16)
    layouts = Shard(1), Shard(1), Shard(0)
    check(parallel, oracle, inputs, input_layouts=layouts, output_layouts=Shard(0))


def linear_attention(q, k, v, position_ids=None):
    """Over (heads, tokens, head). A document starts where the position is 0."""
    seen = torch.ones(q.size(1), q.size(1), dtype=torch.bool, device=q.device).tril()
    if position_ids is not None:
        documents = (position_ids == 0).cumsum(0)
        seen = seen & (documents[:, None] == documents)
    return (q @ k.mT * seen) @ v


@twins
def test_document_boundaries_never_arrive(ctx, bug):
    """hiyouga/LlamaFactory#10787: no positions are passed on, so state crosses documents."""

    def attention_with_cp(q, k, v, **kwargs):
        position_ids = kwargs.get("position_ids")
        if position_ids is not None:
            position_ids = kernels.gather(position_ids, 0)
        q, k, v = (kernels.all_to_all(each, 0, 1) for each in (q, k, v))
        return kernels.all_to_all(linear_attention(q, k, v, position_ids), 1, 0)

    def layer(q, k, v, position_ids):
        extras = {} if bug else {"position_ids": position_ids}  # fault
        return attention_with_cp(q, k, v, **extras)

    packed = torch.cat([positions(ctx, length) for length in (5, 7, 4)])
    inputs = *(ctx.randn(4, 16, 8) for _ in range(3)), packed
    layouts = Shard(1), Shard(1), Shard(1), Shard(0)
    check(layer, linear_attention, inputs, input_layouts=layouts, output_layouts=Shard(1))


class ShortConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv1d(8, 8, 4, groups=8), nn.Linear(8, 8)

    def history(self, x):
        return torch.zeros_like(x[:, :3])

    def forward(self, x):
        padded = torch.cat([self.history(x), x], 1)
        return self.out(F.silu(self.conv(padded.mT).mT))


@twins
def test_convolution_restarts_at_each_shard(ctx, bug):
    """PrimeIntellect-ai/prime-rl#3003: the causal convolution gets no tail from the rank before."""

    class Parallel(ShortConvolution):
        def previous_tail(self, x):
            tails = kernels.all_gather(x[None, :, -3:], 0)
            return F.pad(tails, (0, 0, 0, 0, 0, 0, 1, 0))[ctx.rank]

        def history(self, x):
            return super().history(x) if bug else self.previous_tail(x)  # fault

    pair = placed(ctx, Parallel()), placed(ctx, ShortConvolution())
    check(*pair, ctx.randn(2, 24, 8), after_backward=sum_gradients, load=True, **SEQUENCE)


@twins(world=4)
def test_prefix_length_from_the_padded_count(ctx, bug):
    """sgl-project/sglang#23415: the cached prefix is the total less the padded new tokens."""

    def attend(q, k, v, first):
        seen = positions(ctx, q.size(1), first)[:, None] >= positions(ctx, k.size(1))
        return F.scaled_dot_product_attention(q, k, v, seen)

    def parallel(q, k, v):
        new = q.size(1)
        padded = F.pad(q, (0, 0, 0, -new % ctx.world))
        prefix = max(k.size(1) - (padded.size(1) if bug else new), 0)  # fault
        own = padded.chunk(ctx.world, 1)[ctx.rank]
        return kernels.gather(attend(own, k, v, prefix + ctx.rank * own.size(1)), 1)[:, :new]

    inputs = data(ctx, 2, 14, 8), data(ctx, 2, 19, 8), data(ctx, 2, 19, 8)
    check(parallel, lambda q, k, v: attend(q, k, v, k.size(1) - q.size(1)), inputs)


@twins
def test_heads_padded_without_their_ratio(ctx, bug):
    """vllm-project/vllm-omni#5716: query and key heads are padded apart, and pair up wrongly."""

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], enable_gqa=True)[0]

    def scatter_heads(x, count):
        return kernels.all_to_all(F.pad(x, (0, 0, 0, 0, 0, count - len(x))), 0, 1)

    def ulysses(q, k, v):
        def rounded(count):
            return math.ceil(count / ctx.world) * ctx.world

        keys = rounded(len(k))
        queries = rounded(len(q)) if bug else keys * (len(q) // len(k))  # fault
        out = attend(scatter_heads(q, queries), scatter_heads(k, keys), scatter_heads(v, keys))
        return kernels.all_to_all(out, 1, 0)[: len(q)]

    inputs = ctx.randn(12, 10, 8), ctx.randn(3, 10, 8), ctx.randn(3, 10, 8)
    check(ulysses, attend, inputs, **SEQUENCE)


@twins
def test_gradient_reduced_into_a_copy(ctx, bug):
    """pytorch/pytorch#120582: a strided output buffer is copied, and the result thrown away."""

    def reduce_scatter(buffer, pieces):
        buffer = buffer.contiguous()
        total = torch.stack(pieces)
        dist.all_reduce(total)
        return buffer.copy_(total[ctx.rank])

    class AllGather(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            pieces = [torch.empty_like(x) for _ in range(ctx.world)]
            dist.all_gather(pieces, x)
            return tuple(pieces)

        @staticmethod
        def backward(_, *grads):
            buffer = torch.zeros_like(grads[ctx.rank])
            result = reduce_scatter(buffer, grads)
            return buffer if bug else result  # fault

    def attend(qkv, x, gather=lambda piece: [piece]):
        q, k, v = (each.contiguous() for each in qkv(x).chunk(3, -1))
        keys, values = torch.cat([piece.mT for piece in gather(k)], 2), torch.cat(gather(v), 1)
        return (q @ keys / 3).softmax(-1) @ values

    oracle = placed(ctx, nn.Linear(8, 24, bias=False))
    check(
        copy.deepcopy(oracle),
        oracle,
        ctx.randn(2, 12, 8),
        call=attend,
        parallel_call=lambda qkv, x: attend(qkv, x, AllGather.apply),
        after_backward=sum_gradients,
        **SEQUENCE,
    )
