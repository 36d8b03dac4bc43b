"""ZeRO-1 and ZeRO-2 take the steps that one device takes."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from zero_case import (
    ADAM,
    DTYPES,
    MLP,
    SGD,
    WORLDS,
    assert_gathered,
    both_stages,
    check_zero,
    own_rows,
    squared_error,
    with_zero,
)

from parcheck import Flat, Replicate, Shard, assert_close, check, dist_test
from parcheck.kernels import LossScale, ZeroOptimizer, all_reduce

pytestmark = dist_test(world=WORLDS, dtype=DTYPES)
masters_or_not = pytest.mark.parametrize("masters", [True, False], ids=["masters", "no_masters"])

COLOSSAL_SIZES = (123, 253, 512)


@both_stages
def test_adam_with_a_loss_scale(ctx, stage):
    oracle = MLP(ctx, COLOSSAL_SIZES)
    model, zero = with_zero(oracle, ADAM, stage=stage, loss_scale=LossScale(128))
    check_zero(model, zero, oracle, ADAM, oracle.batches(ctx, rows=32 * ctx.world))


@both_stages
@masters_or_not
def test_sgd(ctx, stage, masters):
    oracle = MLP(ctx)
    model, zero = with_zero(oracle, SGD, stage=stage, master_weights=masters)
    assert {s.dtype for s in zero.shards.values()} == {torch.float32 if masters else ctx.dtype}
    check_zero(model, zero, oracle, SGD, oracle.batches(ctx, steps=3))


def test_parameter_groups_and_a_schedule(ctx):
    def groups(parameters):
        weights, biases = [], []
        for parameter in parameters:
            (weights if parameter.dim() > 1 else biases).append(parameter)
        return [{"params": weights, "weight_decay": 0.5}, {"params": biases, "lr": 0.1}]

    def scheduled(optimizer):
        torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.5)  # sets the first rate
        return optimizer

    adamw = partial(torch.optim.AdamW, lr=0.02, amsgrad=True)
    oracle = MLP(ctx)
    model = deepcopy(oracle)
    zero = scheduled(ZeroOptimizer(groups(model.parameters()), adamw, stage=2))
    check_zero(model, zero, oracle, lambda p: scheduled(adamw(groups(p))), oracle.batches(ctx))


@both_stages
def test_accumulation_and_clipping(ctx, stage):
    oracle = MLP(ctx)
    model, zero = with_zero(oracle, SGD, stage=stage, loss_scale=LossScale(128))
    check_zero(model, zero, oracle, SGD, oracle.batches(ctx), accumulate=2, clip=0.5)


def test_ranks_start_from_the_first_ranks_weights(ctx):
    oracle = MLP(ctx)
    model = deepcopy(oracle)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(ctx.rank)
    model, zero = with_zero(model, SGD)
    check_zero(model, zero, oracle, SGD, oracle.batches(ctx))


def test_stage_1_against_stage_2(ctx):
    start = MLP(ctx, COLOSSAL_SIZES)
    # The stages add in different orders. A large eps keeps Adam from magnifying that near zero.
    adam = partial(ADAM, eps=0.1)
    (one, zero1), (two, zero2) = (
        with_zero(start, adam, stage=stage, loss_scale=LossScale(128)) for stage in (1, 2)
    )
    batch = own_rows(ctx, start.batches(ctx, rows=32 * ctx.world)[0])
    for model, zero in (one, zero1), (two, zero2):
        zero.backward(squared_error(model, batch))
        zero.step()
        assert_gathered(model, zero)

    for whole, sharded in zip(one.parameters(), two.parameters(), strict=True):
        assert sharded.grad is None
        assert_close(sharded.detach(), whole.detach())
        if whole.grad is not None:
            assert_close(zero2.shards[sharded].grad.to(ctx.dtype), whole.grad / 128, Flat())


@masters_or_not
def test_stage_1_against_ddp(ctx, masters):
    sgd = partial(torch.optim.SGD, lr=1.0)
    start = MLP(ctx, COLOSSAL_SIZES)
    model, zero = with_zero(start, sgd, master_weights=masters)
    assert all(map(torch.equal, model.parameters(), start.parameters()))
    for batch in model.batches(ctx, rows=32 * ctx.world):
        # From the same weights each step, so that roundings do not add up.
        twin = deepcopy(model)
        twin.unused.requires_grad_(False)
        ddp = DistributedDataParallel(twin, init_sync=False)
        squared_error(ddp, own_rows(ctx, batch)).backward()
        sgd(ddp.parameters()).step()

        zero.zero_grad()
        zero.backward(squared_error(model, own_rows(ctx, batch)))
        zero.step()

        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(ours.detach(), theirs.detach())
            if theirs.grad is None:
                assert ours.grad is None
            else:
                assert_close(ours.grad, theirs.grad)


def test_golden_updates(ctx):
    torch.manual_seed(0)
    start = MLP(ctx)
    x, target = (torch.randn(48, width).to(ctx.device, ctx.dtype) for width in (13, 7))
    weights = {name: weight.detach() for name, weight in start.named_parameters()}

    @torch.enable_grad()
    def updates(x, target, weights, sharded):
        model = deepcopy(start).to(x.dtype)
        model.load_state_dict(weights)
        build = partial(ZeroOptimizer, optimizer=SGD, stage=2) if sharded else SGD
        optimizer = build(model.parameters())
        backward = optimizer.backward if sharded else torch.Tensor.backward
        rows = torch.tensor(len(x), device=x.device)
        mean_rows = all_reduce(rows) / ctx.world if sharded else rows  # as ZeRO averages over ranks
        for _ in range(2):
            optimizer.zero_grad()
            errors = (model(x) - target).float().square()
            backward(errors.sum() / mean_rows / target.size(1) ** 0.5)
            optimizer.step()
        trained = model.state_dict()
        return {name: trained[name] - weights[name] for name in weights if "unused" not in name}

    check(
        partial(updates, sharded=True),
        partial(updates, sharded=False),
        (x, target, weights),
        input_layouts=(Shard(0), Shard(0), Replicate()),
        backward=False,
        golden="zero/two-steps",
    )
