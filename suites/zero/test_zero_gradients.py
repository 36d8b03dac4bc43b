"""When gradients travel, which of them exist, and what happens when they overflow."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from zero_case import (
    ADAM,
    DTYPES,
    MLP,
    SGD,
    WORLDS,
    both_stages,
    check_zero,
    with_zero,
)

from parcheck import assert_replicated, dist_test
from parcheck.kernels import LossScale

pytestmark = dist_test(world=WORLDS, dtype=DTYPES)

A_LAYER = 900  # bytes: about a layer a bucket, in any dtype


@pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "no_overlap"])
def test_buckets_leave_during_backward(ctx, overlap):
    oracle = MLP(ctx)
    model, zero = with_zero(oracle, SGD, stage=2, bucket_bytes=A_LAYER, overlap=overlap)
    sent_early = []
    model.first.weight.register_hook(lambda _: sent_early.append(model.last.weight.grad is None))
    check_zero(model, zero, oracle, SGD, oracle.batches(ctx))
    assert sent_early[-1] == overlap


@both_stages
def test_an_unused_layer_keeps_no_gradient(ctx, stage):
    oracle = MLP(ctx)
    model, zero = with_zero(oracle, SGD, stage=stage)
    seen = []
    unused = [*model.unused.parameters(), *(zero.shards[p] for p in model.unused.parameters())]
    zero.register_step_pre_hook(lambda *_: seen.extend(tensor.grad for tensor in unused))
    check_zero(model, zero, oracle, SGD, oracle.batches(ctx))
    assert seen and all(gradient is None for gradient in seen)
    assert not any(tensor in zero.state for tensor in unused)
    assert torch.equal(model.unused.weight, oracle.unused.weight), "weight decay reached it"


class Routed(MLP):
    """Only the rows whose first feature is 3 pass through the spare layer."""

    def forward(self, x):
        hidden = self.first(x).tanh()
        chosen = x[:, :1] == 3
        if chosen.any():
            hidden = torch.where(chosen, self.unused(hidden), hidden)
        return self.last(hidden)


@both_stages
def test_a_layer_that_one_rank_uses_in_one_step(ctx, stage):
    oracle = Routed(ctx)
    batches = oracle.batches(ctx, steps=3)
    batches[1][0][-4:, 0] = 3
    model, zero = with_zero(oracle, SGD, stage=stage, bucket_bytes=A_LAYER)
    check_zero(model, zero, oracle, SGD, batches)


class Looped(MLP):
    """Runs one layer twice. With one turn in a reentrant checkpoint, its gradient comes in two."""

    checkpointed = False

    def forward(self, x):
        hidden = self.first(x).tanh()
        for is_second in (False, True):
            if self.checkpointed and is_second:
                hidden = checkpoint(self.unused, hidden, use_reentrant=True)
            else:
                hidden = self.unused(hidden)
        return self.last(hidden)


def test_a_gradient_that_arrives_twice(ctx):
    oracle = Looped(ctx)
    model, zero = with_zero(oracle, SGD, stage=2, bucket_bytes=A_LAYER)
    model.checkpointed = True
    check_zero(model, zero, oracle, SGD, oracle.batches(ctx))


@both_stages
def test_an_overflow_in_one_shard_skips_the_step_everywhere(ctx, stage):
    oracle = MLP(ctx)
    model, zero = with_zero(oracle, ADAM, stage=stage, loss_scale=LossScale(256, growth_interval=2))
    before = [shard.clone() for shard in zero.shards.values()]

    # The last rank makes it, and only the first rank's shard receives it.
    spike = torch.zeros_like(model.first.weight)
    spike[0, 0] = math.inf if ctx.rank == ctx.world - 1 else 0
    zero.backward((model.first.weight * spike).sum())
    assert zero.shards[model.first.weight].grad.count_nonzero() == (ctx.rank == 0)
    zero.step()
    zero.zero_grad()

    assert_replicated(torch.tensor(zero.skipped))
    assert zero.skipped and zero.loss_scale.value == 128
    assert all(map(torch.equal, zero.shards.values(), before)) and not zero.state

    check_zero(model, zero, oracle, ADAM, oracle.batches(ctx, steps=3))
    assert not zero.skipped and zero.loss_scale.value == 256
