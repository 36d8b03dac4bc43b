"""A mixture of experts whose tokens travel to the ranks that hold their experts, and back."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from parcheck import Partial, Replicate, Shard, check
from parcheck.kernels import all_reduce

pytestmark = pytest.mark.dist_test(world=[2, 4], dtype=["float32", "bfloat16"])

WIDTH, INNER, TOP = 32, 48, 2


def mixture(x, router, up, down):
    """Every expert on the tokens that picked it, and the balancing loss of Switch Transformer."""
    probabilities = (x @ router).float().softmax(-1)
    weights, picked = probabilities.topk(TOP)
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, slots = (picked == expert).nonzero(as_tuple=True)
        result = F.relu(x[tokens] @ up[expert]) @ down[expert]
        out = out.index_add(0, tokens, result * weights[tokens, slots, None].to(x.dtype))
    shares = F.one_hot(picked, len(up)).float().mean((0, 1))
    return out, len(up) * (shares * probabilities.mean(0)).sum()


class Exchange(torch.autograd.Function):
    """An all-to-all of rows, as many as each rank has for each other. Backward sends them home."""

    @staticmethod
    def forward(ctx, rows, sending, receiving):
        ctx.counts = receiving, sending
        arrived = rows.new_empty(sum(receiving), rows.size(1))
        dist.all_to_all_single(arrived, rows.contiguous(), receiving, sending)
        return arrived

    @staticmethod
    def backward(ctx, gradient):
        return Exchange.apply(gradient, *ctx.counts), None, None


def expert_parallel(x, router, up, down):
    world, experts = dist.get_world_size(), router.size(1)
    scores = (x @ router).float().softmax(-1)
    weights, picked = scores.topk(TOP)
    order = picked.flatten().argsort(stable=True)
    sent = picked.flatten().bincount(minlength=experts)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    sending, receiving = (counts.view(world, -1).sum(1).tolist() for counts in (sent, received))

    # They arrive by rank and then by expert. One matmul an expert needs them by expert.
    arrived = Exchange.apply(x[order // TOP], sending, receiving)
    owners = torch.arange(len(up), device=x.device).repeat(world).repeat_interleave(received)
    by_expert = owners.argsort(stable=True)
    groups = arrived[by_expert].split(received.view(world, -1).sum(0).tolist())
    results = torch.cat([F.relu(g @ u) @ d for g, u, d in zip(groups, up, down, strict=True)])
    home = Exchange.apply(results[by_expert.argsort()], receiving, sending)[order.argsort()]
    out = (home.view(len(x), TOP, -1) * weights[..., None].to(x.dtype)).sum(1)

    tokens = all_reduce(scores.new_tensor(len(x)))
    shares, mean = all_reduce(sent.float()) / (TOP * tokens), all_reduce(scores.sum(0)) / tokens
    return out, experts * shares @ mean


def check_experts(ctx, parallel=expert_parallel, tokens=128, router_bias=0):
    experts = 4 * ctx.world
    x, router = ctx.randn(tokens, WIDTH), ctx.randn(WIDTH, experts) / WIDTH**0.5
    x, router = x.detach() + router_bias, router.detach()
    up, down = ctx.randn(experts, WIDTH, INNER), ctx.randn(experts, INNER, WIDTH)
    check(
        parallel,
        mixture,
        (x.requires_grad_(), router.requires_grad_(), up, down),
        input_layouts=(Shard(0), Replicate(grad=Partial()), Shard(0), Shard(0)),
        output_layouts=(Shard(0), Replicate()),
    )


def test_experts(ctx):
    check_experts(ctx)


def test_experts_out_of_balance(ctx):
    """The tokens are so alike that some experts get none, and the ranks have unequal numbers."""
    check_experts(ctx, tokens=16 * ctx.world - 1, router_bias=3)
