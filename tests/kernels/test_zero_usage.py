"""ZeroOptimizer as its user meets it: other optimizers, odd models, checkpoints and wrong calls."""

import gc
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from parcheck import dist_test
from parcheck.kernels import LossScale, ZeroOptimizer, copy

ADAM = partial(torch.optim.Adam, lr=0.01)
ELEMENTWISE = ["ASGD", "Adadelta", "Adagrad", "AdamW", "Adamax", "NAdam", "RMSprop", "Rprop", "SGD"]


class Odd(nn.Module):
    """A scalar, an empty, a frozen, a tied and a non-contiguous parameter."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.transposed = nn.Parameter(torch.randn(3, 5).T)
        self.double()

    def forward(self, x):
        hidden = self.second(self.first(self.frozen(x)).tanh())
        return (hidden @ self.transposed * self.gain).square().mean()


def step_both(ctx, model, zero, oracle, plain):
    x = torch.randn(6, 5, dtype=torch.float64)
    zero.zero_grad()
    zero.backward(model(x.chunk(ctx.world)[ctx.rank]))
    zero.step()
    plain.zero_grad()
    oracle(x).backward()
    plain.step()
    torch.testing.assert_close(model.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("name", ELEMENTWISE)
@dist_test(world=3)
def test_any_elementwise_optimizer_trains_and_trades_state_with_the_plain_one(ctx, name):
    build = partial(getattr(torch.optim, name), lr=0.01)
    oracle = Odd()
    model = deepcopy(oracle)
    zero, plain = ZeroOptimizer(model.parameters(), build, stage=2), build(oracle.parameters())
    for _ in range(2):
        step_both(ctx, model, zero, oracle, plain)

    ours, theirs = zero.state_dict(), deepcopy(plain.state_dict())
    zero, plain = ZeroOptimizer(model.parameters(), build), build(oracle.parameters())
    zero.load_state_dict(theirs)
    plain.load_state_dict(ours)
    step_both(ctx, model, zero, oracle, plain)


@dist_test(world=2)
def test_a_schedule_reaches_the_shards_after_a_load(ctx):
    oracle = Odd()
    model = deepcopy(oracle)
    zero, plain = ZeroOptimizer(model.named_parameters(), ADAM), ADAM(oracle.parameters())
    zero.load_state_dict(zero.state_dict())
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (zero, plain)]
    for _ in range(3):
        step_both(ctx, model, zero, oracle, plain)
        for schedule in schedules:
            schedule.step()


@dist_test(world=2)
def test_weights_loaded_after_the_optimizer_was_built_are_kept(ctx):
    model, oracle = Odd(), Odd()
    zero = ZeroOptimizer(model.parameters(), ADAM)
    model.load_state_dict(oracle.state_dict())
    step_both(ctx, model, zero, oracle, ADAM(oracle.parameters()))


@dist_test(world=2)
def test_masters_add_up_steps_that_bfloat16_would_swallow(ctx):
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    gain = nn.Parameter(torch.ones(3))  # another dtype, so another bucket
    zero = ZeroOptimizer([weight, gain], partial(torch.optim.SGD, lr=2**-10))
    for _ in range(16):
        zero.zero_grad()
        zero.backward(weight.sum() + gain.sum())
        zero.step()
    assert weight.tolist() == gain.tolist() == [1 - 2**-6] * 3


@dist_test(mesh={"dp": 1, "tp": 2})
def test_an_overflow_reaches_the_rest_of_the_model(ctx):
    weight = nn.Parameter(torch.ones(3))
    groups = {"group": ctx.group("dp"), "model_group": ctx.group("tp")}
    zero = ZeroOptimizer([weight], ADAM, loss_scale=LossScale(2), **groups)
    for expected_scale in 1, 1:  # it stops at its minimum
        zero.zero_grad()
        zero.backward(weight.sum() * (torch.inf if ctx.rank else 1))
        zero.step()
        assert zero.skipped and zero.loss_scale.value == expected_scale
    assert weight.tolist() == [1, 1, 1]


@dist_test(world=1)
def test_a_discarded_optimizer_lets_go_of_the_model(ctx):
    model = nn.Linear(3, 3)
    shard = weakref.ref(ZeroOptimizer(model.parameters(), ADAM, stage=2).shards[model.weight])
    gc.collect()
    model(torch.ones(3)).sum().backward()
    assert shard() is None and model.weight.grad is not None


@dist_test(world=1)
def test_wrong_calls_name_their_cause(ctx):
    model = nn.Linear(3, 3)
    build = partial(ZeroOptimizer, list(model.parameters()))
    with pytest.raises(ValueError, match="stage must be 1 or 2, not 3"):
        build(ADAM, stage=3)
    with pytest.raises(TypeError, match="must build one"):
        build(ADAM(model.parameters()))
    with pytest.raises(ValueError, match="Adafactor is not element-wise"):
        build(torch.optim.Adafactor)
    with pytest.raises(ValueError, match="value=0"):
        LossScale(0)

    zero = build(ADAM)
    with pytest.raises(ValueError, match="pass every group"):
        zero.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    model(torch.ones(3)).sum().backward()
    with pytest.raises(RuntimeError, match=r"call optimizer.backward\(loss\)"):
        zero.step()

    zero.backward(model(torch.ones(3)).sum())
    zero.step()
    other = ZeroOptimizer(nn.Linear(4, 3).parameters(), ADAM)
    with pytest.raises(ValueError, match=r"shape \(3, 3\) for parameter 0, which has \(3, 4\)"):
        other.load_state_dict(zero.state_dict())

    table = nn.Embedding(4, 2, sparse=True)
    with pytest.raises(ValueError, match="sparse=False"):
        ZeroOptimizer(table.parameters(), ADAM).backward(table(torch.tensor([1])).sum())


@dist_test(world=2)
def test_ranks_that_use_different_layers_around_a_collective(ctx):
    """The first rank could send a bucket before the model's own all-reduce, and the other not."""
    model = nn.ModuleList(nn.Linear(5, 5) for _ in range(3)).to(ctx.device)
    zero = ZeroOptimizer(model.parameters(), ADAM, bucket_bytes=8)
    for _ in range(2):
        zero.zero_grad()
        hidden = copy(model[0](torch.ones(5, device=ctx.device)))
        zero.backward(model[2 - ctx.rank](hidden).sum())
        assert all((layer.bias.grad == 0.5).all() for layer in model[1:])
