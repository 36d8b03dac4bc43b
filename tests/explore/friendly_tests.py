"""Tests whose inputs are too friendly for their faults. test_exploring.py explores them."""

import pytest
import torch
import torch.distributed as dist

from parcheck import Shard, check, dist_test
from parcheck.kernels import all_reduce

twins = pytest.mark.parametrize("bug", [True, False], ids=["hidden", "right"])


@twins
@dist_test
def test_mean(ctx, bug):
    def parallel(x):
        count = torch.tensor(float(len(x)), device=x.device)
        return all_reduce(x.sum(0)) / (count * ctx.world if bug else all_reduce(count))

    check(parallel, lambda x: x.mean(0), ctx.randn(24, 5), input_layouts=Shard(0))


@twins
@dist_test
def test_maximum(ctx, bug):
    def parallel(x):
        start = x.new_full((len(x), 1), 0 if bug else -torch.inf)
        largest = torch.cat([start, x], 1).amax(1)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest

    check(parallel, lambda x: x.amax(1), ctx.randn(5, 60).detach(), input_layouts=Shard(1))


@dist_test
def test_zero_is_due(ctx):
    def parallel(x):
        largest = x.amax(1)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.abs()

    x = ctx.randn(5, 60).detach()
    check(parallel, lambda x: x.amax(1).relu(), x, input_layouts=Shard(1))


@twins
@dist_test
def test_shift(ctx, bug):
    def parallel(x):
        everyones = [torch.empty_like(x) for _ in range(ctx.world)]
        dist.all_gather(everyones, x)
        return everyones[(ctx.rank + (1 if bug else -1)) % ctx.world]

    x = ctx.randn(ctx.world, 5).detach()
    check(parallel, lambda x: x.roll(1, 0), x, input_layouts=Shard(0), output_layouts=Shard(0))


@dist_test
def test_even_rows_only(ctx):
    def parallel(x):
        if len(x) != 12:
            raise ValueError("12 rows a rank, please")
        return x.sin()

    check(
        parallel,
        torch.sin,
        ctx.randn(12 * ctx.world, 1),
        input_layouts=Shard(0),
        output_layouts=Shard(0),
    )


@dist_test(world=3)
def test_always_wrong(ctx):
    check(lambda x: x.sum(0), lambda x: x.sum(0), ctx.randn(24, 40), input_layouts=Shard(0))


class Softmax(torch.autograd.Function):
    """As flash attention's, its backward subtracts two sums that agree but for their rounding."""

    @staticmethod
    def forward(saved, scores, values, cap):
        weights = scores.softmax(1)
        saved.save_for_backward(weights, values, out := weights @ values)
        saved.cap = cap
        return out

    @staticmethod
    def backward(saved, upstream):
        weights, values, out = saved.saved_tensors
        shift = (upstream * out).sum(1, keepdim=True).clamp(max=saved.cap)
        return weights * (upstream @ values.T - shift), None, None


@twins
@dist_test(world=1)
def test_saturated(ctx, bug):
    def parallel(query, keys):
        return Softmax.apply(query @ keys.T, keys, 50 if bug else torch.inf)

    def oracle(query, keys):
        return (query @ keys.T).softmax(1) @ keys

    check(parallel, oracle, (ctx.randn(4, 4), ctx.randn(4, 4).detach()))


@twins
@dist_test
def test_masked_shard(ctx, bug):
    def parallel(x, mask):
        scores = x + mask
        share = scores.exp().sum(1)
        mean = (scores.softmax(1) * x).sum(1)
        return all_reduce(share * (mean if bug else mean.nan_to_num(0))) / all_reduce(share)

    def oracle(x, mask):
        return ((x + mask).softmax(1) * x).sum(1)

    mask = torch.zeros(5, 12, device=ctx.device)
    mask[:, -2:] = -torch.inf
    check(parallel, oracle, (ctx.randn(5, 12).detach().abs(), mask), input_layouts=Shard(1))


@dist_test
def test_variance_by_moments(ctx):
    """It cancels on values far from zero, and the oracle's is NaN for one row."""

    def parallel(x):
        count = all_reduce(x.new_tensor(len(x)))
        mean, square = all_reduce(torch.stack([x.sum(0), x.square().sum(0)])) / count
        return (square - mean.square()) * count / (count - 1)

    check(parallel, lambda x: x.var(0), ctx.randn(24, 1).detach(), input_layouts=Shard(0))


@dist_test
def test_slightly_wrong(ctx):
    def parallel(x):
        return torch.where(x.abs() > 50, x * 1.001, x)

    check(parallel, torch.clone, ctx.randn(8, 6).detach())
