"""Wrong updates, parameters and state get a cause that is true of them, and no other's."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mismatches import assert_cause, says
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import LambdaLR

from parcheck import Shard, check, check_training, kernels
from parcheck.catalogue.parts import sum_gradients
from parcheck.core.claims import Claim

pytestmark = [pytest.mark.dist_test(world=2), pytest.mark.usefixtures("no_search_gives_up")]
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
ADAMW = partial(AdamW, lr=1e-3, weight_decay=0.1)


assert_only = partial(assert_cause, never=Claim.ALSO_WITH)  # no other guess fits as well


def average(module):
    for weight in module.parameters():
        if weight.grad is not None:
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()


def train(ctx, oracle=None, change=lambda model: None, **options):
    oracle = (oracle or nn.Linear(8, 12)).to(ctx.device)
    change(parallel := copy.deepcopy(oracle))
    defaults = {
        "loss": lambda model, x: (model(x) - 1).square().mean(),
        "optimizer": ADAMW,
        "input_layouts": Shard(0),
        "after_backward": average,
    }
    batches = [ctx.randn(12, 8, requires_grad=False) for _ in range(4)]
    check_training(parallel, oracle, batches, **defaults | options)


MOMENTUM = partial(SGD, lr=0.1, momentum=0.9)
SETTINGS = [
    (ADAMW, {"lr": 3e-3}, Claim.RATE(rate=0.003, own=0.001)),
    (ADAMW, {"weight_decay": 0.01}, Claim.SETTING(value=0.01, own=0.1)),
    (ADAMW, {"betas": (0.9, 0.98)}, Claim.SETTING(name="betas", value=(0.9, 0.98))),
    (ADAMW, {"betas": (0.85, 0.95)}, Claim.SETTING(name="betas", value=(0.85, 0.95))),
    (ADAMW, {"eps": 3e-6}, Claim.SETTING(name="eps", value=3e-06, own=1e-08)),
    (MOMENTUM, {"momentum": 0.0}, Claim.SETTING(name="momentum", value=0.0, own=0.9)),
    (MOMENTUM, {"nesterov": True}, Claim.SETTING(name="nesterov", value=True)),
    (MOMENTUM, {"lr": 0.2}, Claim.RATE(rate=0.2, own=0.1)),
]


def test_one_setting_differs(ctx):
    for optimizer, other, claim in SETTINGS:
        pair = {"optimizer": optimizer, "parallel_optimizer": partial(optimizer, **other)}
        assert_cause("wrong-update", claim, train, ctx, **pair)


def test_decay_that_is_not_decoupled(ctx):
    coupled = partial(Adam, **ADAMW.keywords)
    assert_only(
        "wrong-update",
        Claim.SETTING(name="decoupled weight decay"),
        train,
        ctx,
        parallel_optimizer=coupled,
    )


def test_a_schedule_that_runs_ahead(ctx):
    def warm_up(optimizer, speed=1):
        return LambdaLR(optimizer, lambda step: (1 + speed * step) / 50)

    schedules = {"scheduler": warm_up, "parallel_scheduler": partial(warm_up, speed=3)}
    assert_only("wrong-update", Claim.SCHEDULE_AT(position=4, step=2), train, ctx, **schedules)


def test_state_that_a_resume_loses(ctx):
    def resume(keys, model, optimizer):
        for state in optimizer.state.values():
            for key in keys:
                state[key].zero_()
        return model, optimizer

    for keys, claim in [
        (["step"], Claim.COUNT_LOST),
        (["exp_avg", "exp_avg_sq"], Claim.MOMENTS_LOST),
        (["exp_avg_sq"], Claim.MOMENT_LOST(key="exp_avg_sq")),
        (["step", "exp_avg", "exp_avg_sq"], Claim.STATE_LOST),
    ]:
        assert_only("wrong-update", claim, train, ctx, resume=partial(resume, keys))


def test_a_resume_that_restores_nothing_of_the_optimizer(ctx):
    def resume(model, optimizer):
        return model, ADAMW(model.parameters())

    def decay(optimizer):
        return LambdaLR(optimizer, lambda step: 0.5**step)

    mismatch = assert_only(
        "wrong-update", Claim.STATE_LOST, train, ctx, resume=resume, scheduler=decay
    )
    assert says(mismatch, Claim.RATE(rate=0.001, own=0.00025))


class Idle(nn.Linear):
    """Its bias has a gradient of zero, or none at all."""

    skips = False

    def forward(self, x):
        return x @ self.weight.T + (0 if self.skips else 0 * self.bias)


def test_none_where_the_oracle_has_zero(ctx):
    skip = lambda model: setattr(model, "skips", True)  # noqa: E731
    assert_only("wrong-update", Claim.NONE_FOR_ZERO, train, ctx, Idle(8, 12), skip)


class Orthogonal(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            u, _, v = torch.linalg.svd(weight.grad, full_matrices=False)
            weight -= 0.1 * u @ v


def test_a_matrix_optimizer_on_shards(ctx):
    assert_only(
        "local-statistic",
        Claim.STEP_ON_SHARDS,
        check_training,
        nn.Linear(8, 3, bias=False).to(ctx.device),
        nn.Linear(8, 6, bias=False).to(ctx.device),
        [ctx.randn(12, 8, requires_grad=False)] * 2,
        loss=lambda model, x: model(x).square().mean(),
        parallel_loss=lambda model, x: kernels.gather(model(x), 1).square().mean(),
        optimizer=Orthogonal,
        param_layouts=Shard(0),
        load=True,
    )


def test_frozen_on_one_side(ctx):
    freeze = lambda model: model.bias.requires_grad_(False)  # noqa: E731
    assert_only(
        "frozen-parameter",
        Claim.FROZEN_ON_RANKS(name="bias", members="ranks 0, 1"),
        train,
        ctx,
        None,
        freeze,
    )
    freeze(oracle := nn.Linear(8, 12))
    assert_only(
        "frozen-parameter", Claim.FROZEN_IN_ORACLE, train, ctx, oracle, nn.Module.requires_grad_
    )


@pytest.mark.parametrize("alike", [True, False])
def test_tied_on_the_ranks_only(ctx, alike):
    oracle = nn.Sequential(
        first := nn.Linear(8, 8), copy.deepcopy(first) if alike else nn.Linear(8, 8)
    )
    tie = lambda model: setattr(model[1], "weight", model[0].weight)  # noqa: E731
    assert_only("tied-weights", Claim.TIED(names="0.weight and 1.weight"), train, ctx, oracle, tie)


def test_batch_statistics_are_not_put_down_to_unequal_counts(ctx):
    oracle = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 12))
    assert_only(
        "local-statistic",
        Claim.BATCH_STATISTICS(module=2, kind="BatchNorm1d"),
        train,
        ctx,
        oracle,
        never=Claim.UNEQUAL,
    )


def test_counts_are_called_unequal_only_if_they_are(ctx):
    def loss(model, x):
        return model(x).square().mean().sqrt()

    assert_only("local-statistic", Claim.SPANS_SHARDS, train, ctx, loss=loss, never=Claim.UNEQUAL)


class Tracking(nn.Linear):
    rate, is_reduced = 0.1, False

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("typical", torch.ones(8))

    def forward(self, x):
        mean = x.detach().mean(0)
        mean = kernels.all_reduce(mean) / dist.get_world_size() if self.is_reduced else mean
        self.typical.lerp_(mean, self.rate)
        return super().forward(x)


def test_a_buffer_that_does_not_keep_up(ctx):
    for rate, is_reduced, cause, claim in [
        (0.0, True, "stale-state", Claim.BUFFER_UNMOVED),
        (0.1, False, "local-statistic", Claim.LOCAL_BATCH(whose="that rank's")),
        (0.25, True, "scaled", Claim.MOVED_TIMES(factor="2.5 times")),
    ]:
        parallel = copy.deepcopy(oracle := Tracking().to(ctx.device))
        parallel.rate, parallel.is_reduced = rate, is_reduced
        arguments = check, parallel, oracle, ctx.randn(12, 8)
        assert_only(cause, claim, *arguments, after_backward=sum_gradients, **ROWS)


def test_a_cache_that_is_written_in_a_copy(ctx):
    def decode(x, cache):
        cache[:, 0] = x
        return cache.sum(1)

    inputs = [ctx.randn(*shape, requires_grad=False) for shape in [(4, 6), (4, 3, 6)]]
    arguments = check, lambda x, cache: decode(x, cache.clone()), decode, inputs
    assert_only("stale-state", Claim.INPUT_UNMOVED, *arguments, **ROWS)


def test_a_step_that_only_made_the_state_is_counted(ctx):
    def prepared(weights):
        optimizer = ADAMW(weights)
        for weight in weights:
            moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.ones(()), **moments}
        return optimizer

    assert_only("wrong-update", Claim.COUNT_OFF(by="+1"), train, ctx, parallel_optimizer=prepared)


def test_a_step_that_is_nearly_right_is_not_put_down_to_the_rate(ctx):
    nearly = partial(ADAMW, lr=0.999e-3)
    assert_only("scaled", Claim.TIMES_ANY, train, ctx, never=Claim.RATE, parallel_optimizer=nearly)


def test_a_constant_buffer_that_differs(ctx):
    oracle = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).to(ctx.device).eval()
    (parallel := copy.deepcopy(oracle))[1].running_var.uniform_(
        generator=torch.Generator(ctx.device).manual_seed(0)
    )
    assert_only(
        "wrong-buffer",
        Claim.OTHER_BUFFERS(names="1.running_var"),
        check,
        parallel,
        oracle,
        ctx.randn(12, 8),
    )


def test_a_buffer_that_was_never_filled_is_pointed_out(ctx):
    oracle = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(ctx.device).eval()
    (parallel := copy.deepcopy(oracle))[1].running_var.fill_(-1 - ctx.rank)
    claim = Claim.BUFFERS_DIFFER(names="1.running_var")
    assert_only("non-finite", claim, check, parallel, oracle, ctx.randn(12, 8))


def test_a_weight_under_another_layers_name(ctx):
    oracle = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(ctx.device)
    parallel = nn.Sequential(*(copy.deepcopy(oracle[0]) for _ in oracle))
    assert_only(
        "permuted", Claim.ANOTHER_WEIGHT(name="0.weight"), check, parallel, oracle, ctx.randn(4, 8)
    )
