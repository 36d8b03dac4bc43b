"""Causes that take another run of the oracle or of the ranks, in cases unlike the catalogue's."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from mismatches import assert_cause, failure
from torch import nn

from parcheck import Partial, Shard, check, check_training, kernels
from parcheck.core.claims import Claim

pytestmark = [pytest.mark.dist_test(world=3), pytest.mark.usefixtures("no_search_gives_up")]
both_dtypes = pytest.mark.dist_test(dtype=["float32", "bfloat16"])
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


@both_dtypes
@pytest.mark.parametrize("f", [partial(torch.softmax, dim=0), lambda x: x - x.mean(0)])
def test_a_statistic_of_one_shard(ctx, f):
    assert_cause("local-statistic", Claim.SHARD_ALONE, check, f, f, ctx.randn(12, 8), **ROWS)


@both_dtypes
def test_batch_norm_that_is_not_synchronised(ctx):
    oracle = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).to(ctx.device, ctx.dtype)
    pair = copy.deepcopy(oracle), oracle
    assert_cause(
        "local-statistic", Claim.OUTPUT_FIRST(module="1"), check, *pair, ctx.randn(24, 8), **ROWS
    )


@both_dtypes
def test_a_convolution_without_its_halo(ctx):
    def conv(x):
        return F.conv1d(x, weight.to(x), padding=1)

    weight = ctx.randn(4, 4, 3, requires_grad=False)
    along = {"input_layouts": Shard(2), "output_layouts": Shard(2)}
    assert_cause("some-rows", Claim.AT_EDGES, check, conv, conv, ctx.randn(2, 4, 24), **along)


@both_dtypes
@pytest.mark.parametrize("reduced", [True, False])
def test_a_mean_of_means_over_uneven_shards(ctx, reduced):
    def mean(x):
        return x.square().mean()

    parallel = (lambda x: kernels.all_reduce(mean(x)) / ctx.world) if reduced else mean
    layouts = {"input_layouts": Shard(0, sizes=[1, 2, 9])}
    layouts["output_layouts"] = None if reduced else Partial("avg")
    assert_cause(
        "local-statistic", Claim.MEAN_OF_MEANS, check, parallel, mean, ctx.randn(12, 4), **layouts
    )


@both_dtypes
def test_a_slice_in_place_of_a_reduce_scatter(ctx):
    assert_cause(
        "missing-reduction",
        Claim.SLICE_OF_TERM,
        check,
        lambda x, w: F.linear(x, w).chunk(ctx.world)[ctx.rank],
        F.linear,
        (ctx.randn(6, 12), ctx.randn(8, 12)),
        input_layouts=Shard(1),
        output_layouts=Shard(0),
    )


@both_dtypes
def test_a_gather_with_only_the_own_piece_in_the_graph(ctx):
    def loss(z, others):
        return (z @ others.T).logsumexp(-1).sum()

    def parallel(encoder, x):
        z = encoder(x)
        pieces = [torch.empty_like(z) for _ in range(ctx.world)]
        dist.all_gather(pieces, z.detach())
        pieces[ctx.rank] = z
        return loss(z, torch.cat(pieces))

    def summed(module):
        for weight in module.parameters():
            dist.all_reduce(weight.grad)

    oracle = nn.Linear(8, 8).to(ctx.device, ctx.dtype)
    assert_cause(
        "missing-reduction",
        Claim.SUM_IN_BACKWARD(function="the torch.cat of the gathered pieces"),
        check,
        copy.deepcopy(oracle),
        oracle,
        ctx.randn(12, 8),
        call=lambda encoder, x: loss(encoder(x), encoder(x)),
        parallel_call=parallel,
        input_layouts=Shard(0),
        output_layouts=Partial(),
        after_backward=summed,
    )


def test_a_cast_inside_a_backward(ctx):
    class Coarse(torch.autograd.Function):
        forward = staticmethod(lambda saved, x: x * 1.7)
        backward = staticmethod(lambda saved, grad: grad.half().float() * 1.7)

    assert_cause(
        "precision", Claim.ONE_CAST, check, Coarse.apply, lambda x: x * 1.7, ctx.randn(12, 8)
    )


def test_noise_as_small_as_a_rounding_is_not_called_precision(ctx):
    x, noise = ctx.randn(12, 8), ctx.randn(12, 8, requires_grad=False)
    assert_cause("unexplained", None, check, lambda x: x * (1 + 2e-3 * noise), torch.clone, x)


@pytest.mark.dist_test(dtype="bfloat16")
def test_a_long_sum_in_16_bits(ctx):
    x = ctx.randn(1500, 16).detach().abs()
    assert_cause("precision", Claim.LOSES_MORE, check, lambda x: sum(x), lambda x: x.sum(0), x)


@pytest.mark.dist_test(dtype="bfloat16")
def test_a_routing_choice_that_a_rounding_tips(ctx):
    def route(scores, x):
        return x * (1 + scores.topk(1).indices)

    def oracle(x):
        return route(x[:, :2].float() + 64, x)

    x = ctx.randn(96, 16)
    assert_cause("precision", None, check, lambda x: route(x[:, :2] + 64, x), oracle, x, **ROWS)


def average(module):
    for weight in module.parameters():
        dist.all_reduce(weight.grad)
        weight.grad /= dist.get_world_size()


def train(ctx, change=lambda model: None, **options):
    oracle = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6)).to(ctx.device, ctx.dtype)
    change(parallel := copy.deepcopy(oracle))
    defaults = {
        "loss": lambda model, x: (model(x) - 1).square().mean(),
        "optimizer": partial(torch.optim.SGD, lr=0.5),
        "input_layouts": Shard(0),
        "after_backward": average,
    }
    batches = [(1 + step) * ctx.randn(12, 8, requires_grad=False) for step in range(3)]
    check_training(parallel, oracle, batches, **defaults | options)


class Lazy(torch.optim.SGD):
    def step(self):
        pass


class Partly(torch.optim.SGD):
    """As ZeRO without its gather."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            own = weight.detach().view(-1).chunk(dist.get_world_size())[dist.get_rank()]
            own -= 0.5 * weight.grad.view(-1).chunk(dist.get_world_size())[dist.get_rank()]


def each_by_itself(weights, largest):
    for weight in weights:
        nn.utils.clip_grad_norm_([weight], largest)


ADAM = partial(torch.optim.Adam, lr=0.05)
TRAINING = {
    "never synchronised": ("missing-reduction", Claim.OWN_DATA, {"after_backward": None}),
    "never steps": ("wrong-update", Claim.UNCHANGED, {"parallel_optimizer": Lazy}),
    "never gathers": ("wrong-update", Claim.PARTLY_UNCHANGED, {"parallel_optimizer": Partly}),
    "another optimizer": ("wrong-update", Claim.ANOTHER_STEP, {"parallel_optimizer": ADAM}),
    "never clips": ("clipping", Claim.UNCLIPPED, {"clip": 0.1, "parallel_clip": lambda *_: None}),
    "never clips, adam": (
        "clipping",
        Claim.UNCLIPPED,
        {"clip": 0.1, "parallel_clip": lambda *_: None, "optimizer": ADAM},
    ),
    "clips each tensor": (
        "clipping",
        Claim.EACH_CLIPPED,
        {"clip": 0.1, "parallel_clip": each_by_itself},
    ),
    "summed": (
        "scaled",
        Claim.AXIS_SIZE(size=3, axes="the world"),
        {"after_backward": lambda m: [dist.all_reduce(w.grad) for w in m.parameters()]},
    ),
}


@pytest.mark.parametrize("fault", TRAINING)
def test_training(ctx, fault):
    cause, claim, options = TRAINING[fault]
    assert_cause(cause, claim, train, ctx, **options)


def test_gradients_that_are_never_cleared(ctx):
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            pass

    def change(model):
        model.zero_grad = lambda: None

    options = {"parallel_optimizer": partial(Keeping, lr=0.5)}
    assert_cause("accumulation", Claim.NOT_CLEARED, train, ctx, change, **options)


def test_one_layer_runs_on_the_last_steps_weights(ctx):
    def change(model):
        layer, history = model[2], []

        def forward(x):
            history.append([weight.detach().clone() for weight in layer.parameters()])
            pairs = zip(layer.parameters(), history[-2:][0], strict=True)
            return F.linear(x, *(new + (old - new).detach() for new, old in pairs))

        layer.forward = forward

    assert_cause("wrong-update", Claim.STALE(part=" of 2"), train, ctx, change)


def test_cancellation_is_not_called_16_bits(ctx):
    x = ctx.randn(12, 8)
    assert_cause("unexplained", Claim.NO_FIT, check, lambda x: (x + 4096) - 4096, torch.clone, x)


def test_the_first_ranks_halo_is_at_a_boundary(ctx):
    def shifted(x):
        whole = kernels.all_gather(x, 0).roll(1, 0)
        return whole.chunk(ctx.world)[ctx.rank]

    oracle = lambda x: F.pad(x, (0, 0, 1, -1))  # noqa: E731
    assert_cause("some-rows", Claim.AT_ENDS, check, shifted, oracle, ctx.randn(24, 8), **ROWS)


def test_gradients_that_neither_side_has_are_not_listed_as_matching(ctx):
    inputs = ctx.randn(12, 8), ctx.randn(12, 8)
    words = str(failure(check, lambda x, _: x.sin(), lambda x, _: x.tanh(), inputs))
    assert "gradient of input 0" in words and "gradient of input 1" not in words


def test_a_tolerance_below_1_is_explained(ctx):
    mismatch = failure(check, torch.sin, torch.tanh, ctx.randn(12, 8), tolerance=1e-3)
    assert "Fixed(rtol=0.001)" in str(mismatch)
