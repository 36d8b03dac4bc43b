"""Optimizers that draw, that round to 16 bits, or that keep state which no update shows."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from parcheck import Fixed, Mismatch, Shard, UsageError, check_training

pytestmark = pytest.mark.dist_test(world=2)


def train(ctx, optimizer, parallel=None, wrap=DistributedDataParallel, rows=64, **options):
    torch.manual_seed(0)
    layers = nn.Linear(24, 32, bias=False), nn.GELU(), nn.Linear(32, 24, bias=False)
    oracle = nn.Sequential(*layers).to(ctx.device)
    check_training(
        wrap(deepcopy(oracle)),
        oracle,
        [ctx.randn(rows, 24).detach() for _ in range(3)],
        loss=lambda model, x: (model(x) - x.flip(1)).square().mean(),
        optimizer=optimizer,
        parallel_optimizer=parallel,
        input_layouts=Shard(0),
        **options,
    )


class Descent(torch.optim.Optimizer):
    """Steps along `direction(weight, state)`."""

    def __init__(self, direction, weights, lr=0.05):
        super().__init__(weights, {"lr": lr})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            weight.sub_(self.direction(weight, self.state[weight]), alpha=group["lr"])


def langevin(weight, state):
    return weight.grad + 0.1 * torch.randn_like(weight)


def sketched(weight, state, generator=None):
    sketch = torch.randn(weight.size(1), 6, generator=generator).to(weight)
    return weight.grad @ sketch @ sketch.T


def with_a_kept_generator(weight, state):
    seeded = torch.Generator().manual_seed(weight.size(0))
    return sketched(weight, state, state.setdefault("generator", seeded))


@pytest.mark.parametrize("direction", [langevin, sketched, with_a_kept_generator])
def test_an_optimizers_draws_are_replayed(ctx, verdicts, direction):
    train(ctx, partial(Descent, direction))
    assert verdicts() <= {"pass"}
    with pytest.raises(Mismatch):
        train(ctx, partial(Descent, direction), partial(Descent, direction, lr=0.0501))


def test_a_draw_as_the_optimizer_is_built(ctx, verdicts):
    def build(weights):
        gains = torch.rand(5).sum()
        return Descent(lambda weight, _: weight.grad * gains, weights)

    train(ctx, build)
    assert verdicts() <= {"pass"}


WRONG_DRAWS = {
    "each rank its own": (lambda w, s: torch.seed() and langevin(w, s), "draws other numbers"),
    "the same in each step": (lambda w, s: torch.manual_seed(1) and langevin(w, s), "same numbers"),
    "none": (lambda w, s: w.grad, "draw nothing"),
}


@pytest.mark.parametrize("name", WRONG_DRAWS)
def test_an_optimizers_wrong_draw_is_named(ctx, name):
    direction, words = WRONG_DRAWS[name]
    with pytest.raises(Mismatch, match=words.replace(" ", r"\s+")):
        train(ctx, partial(Descent, langevin), partial(Descent, direction))


def test_a_draw_that_cannot_be_replayed_is_refused(ctx):
    with pytest.raises(UsageError, match="optimizer draws random numbers"):
        train(ctx, partial(Descent, lambda w, _: w.grad[torch.randperm(len(w))]))


def orthogonal(weight, state, is_fused=True):
    x = weight.grad.bfloat16()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        if is_fused:
            x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        else:
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


@pytest.mark.parametrize("rows", [4, 64], ids=["of low rank", "of full rank"])
def test_a_step_in_bfloat16_hides_no_wrong_rate(ctx, verdicts, rows):
    muon = partial(Descent, orthogonal)
    train(ctx, muon, rows=rows)
    assert verdicts() <= {"pass"}
    for rate in (0.049, 0.051):
        with pytest.raises(Mismatch):
            train(ctx, muon, partial(muon, lr=rate), rows=rows)


def test_other_roundings_pass_unless_equal_bits_are_asked_for(ctx):
    muon, other = (
        partial(Descent, orthogonal),
        partial(Descent, partial(orthogonal, is_fused=False)),
    )
    bits = {"tolerance": {"update of *": Fixed(0, 0)}}
    train(ctx, muon, other)
    train(ctx, muon, **bits)
    with pytest.raises(Mismatch):
        train(ctx, muon, other, **bits)


def averaging(decay, weight, state, scale=1):
    state.setdefault("average", weight.clone()).lerp_(weight, 1 - decay)
    momentum = state.setdefault("momentum", torch.zeros_like(weight))
    return momentum.mul_(0.9).add_(weight.grad, alpha=scale) / scale


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_state_that_no_update_shows_is_compared(ctx, verdicts, wrap):
    def with_decay(decay, **options):
        return partial(Descent, partial(averaging, decay, **options))

    wrap = partial(wrap, mesh=ctx.mesh) if wrap is fully_shard else wrap
    train(ctx, with_decay(0.99), with_decay(0.99, scale=4), wrap)  # momentum in other units
    assert verdicts() <= {"pass"}
    with pytest.raises(Mismatch) as caught:
        train(ctx, with_decay(0.99), with_decay(0.999), wrap)
    assert caught.value.tensors == ("average of 0.weight", "average of 2.weight")
    train(ctx, with_decay(0.99), with_decay(0.999), wrap, ignore="average of *")


def test_an_average_that_the_ranks_do_not_show_is_weak(ctx, verdicts):
    asgd = partial(torch.optim.ASGD, lr=0.05, lambd=0, t0=0)
    train(ctx, asgd, partial(torch.optim.SGD, lr=0.05))
    assert verdicts() == {"pass", "weak"} or ctx.rank
    with pytest.raises(Mismatch, match="ax of"):
        train(ctx, asgd, partial(asgd, t0=100))
