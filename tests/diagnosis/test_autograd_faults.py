"""Faults in what autograd is told: a plain collective, and a grad_output that is ignored."""

import copy

import pytest
import torch
import torch.distributed as dist
from mismatches import assert_cause, failure, says
from torch import nn

from parcheck import Shard, check
from parcheck.core.claims import Claim

pytestmark = [
    pytest.mark.dist_test(world=2),
    pytest.mark.usefixtures("no_search_gives_up"),
    pytest.mark.filterwarnings("ignore:c10d.*autograd kernel"),
]
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def mix(x, others):
    return (x @ others.mT).tanh()


@pytest.mark.parametrize("is_leaf, keeps_own", [(True, False), (False, False), (True, True)])
def test_a_plain_gather_of_a_tensor_that_needs_a_gradient(ctx, is_leaf, keeps_own):
    def prepared(y):
        return y if is_leaf else y.sin()

    def parallel(x, y):
        pieces = [torch.empty_like(y) for _ in range(2)]
        dist.all_gather(pieces, prepared(y))
        if keeps_own:
            pieces[ctx.rank] = y
        return mix(x, torch.cat(pieces))

    inputs = ctx.randn(8, 6), ctx.randn(8, 6)
    mismatch = failure(check, parallel, lambda x, y: mix(x, prepared(y)), inputs, **ROWS)
    assert says(mismatch, Claim.PLAIN_COLLECTIVE(name="input 1", op="all_gather")), str(mismatch)


def test_a_plain_all_reduce_whose_sum_each_rank_uses_otherwise(ctx):
    def parallel(x):
        dist.all_reduce(total := x.square().sum(0))
        return x / total

    mismatch = failure(check, parallel, lambda x: x / x.square().sum(0), ctx.randn(8, 6), **ROWS)
    assert says(mismatch, Claim.PLAIN_COLLECTIVE(name="input 0", op="all_reduce")), str(mismatch)


def test_a_plain_collective_that_the_wrong_gradient_does_not_pass(ctx):
    def parallel(x, y):
        dist.all_reduce(total := x.sum(0))
        return total + y.sin() * y.detach()

    inputs, layouts = (ctx.randn(8, 6), ctx.randn(4, 6)), (Shard(0), None)
    oracle = lambda x, y: x.sum(0) + y.sin() * y  # noqa: E731
    mismatch = failure(check, parallel, oracle, inputs, input_layouts=layouts)
    assert mismatch.tensors == ("gradient of input 1",)
    assert not says(mismatch, Claim.PLAIN_COLLECTIVE)


class FusedLoss(torch.autograd.Function):
    """It takes its gradients in forward, and leaves the weight's in .grad."""

    @staticmethod
    def forward(saved, x, layer):
        with torch.enable_grad():
            own = x.detach().requires_grad_()
            (loss := layer(own).square().mean()).backward()
        saved.save_for_backward(own.grad)
        return loss.detach()

    @staticmethod
    def backward(saved, grad):
        return saved.saved_tensors[0] * grad, None


def test_a_weight_whose_gradient_is_taken_in_forward(ctx):
    oracle = nn.Linear(6, 8).to(ctx.device)
    calls = {
        "call": lambda layer, x: 3 * layer(x).square().mean(),
        "parallel_call": lambda layer, x: 3 * FusedLoss.apply(x, layer),
    }
    claim = Claim.IGNORES_GRAD_OUTPUT(function="FusedLoss", which="")
    pair = copy.deepcopy(oracle), oracle
    assert_cause("wrong-backward", claim, check, *pair, ctx.randn(4, 6), **calls)


class Both(torch.autograd.Function):
    @staticmethod
    def forward(saved, x, y, ignores):
        saved.save_for_backward(x, y)
        saved.ignores = ignores
        return x.sin(), x.exp() * y

    @staticmethod
    def backward(saved, first, second):
        x, y = saved.saved_tensors
        if saved.ignores:
            return first * x.cos(), None, None
        return first * x.cos() + second * x.exp() * y, second * x, None


@pytest.mark.parametrize("ignores", [True, False])
def test_the_gradient_of_a_second_output(ctx, ignores):
    def parallel(x, y):
        return sum(Both.apply(x, y, ignores))

    inputs = ctx.randn(8, 6), ctx.randn(8, 6)
    mismatch = failure(check, parallel, lambda x, y: x.sin() + x.exp() * y, inputs, **ROWS)
    claim = Claim.IGNORES_GRAD_OUTPUT(function="Both", which=" for its output 1")
    assert says(mismatch, claim if ignores else Claim.IGNORES_GRAD_OUTPUT) == ignores, str(mismatch)
