"""Each habit that hides bugs earns one warning, and good practice none."""

import copy
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parcheck import (
    HiddenBugWarning,
    Shard,
    Zigzag,
    assert_replicated,
    check,
    check_training,
    dist_test,
    randomize,
)
from parcheck.kernels import ring_attention

ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def warned(function, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **options)
    ours = [each for each in caught if each.category is HiddenBugWarning]
    assert all(each.filename == __file__ for each in ours)
    return [str(each.message) for each in ours]


def assert_one(messages, words):
    assert len(messages) == 1 and words in messages[0], messages


@dist_test
def test_constant_parameters(ctx):
    oracle, x = nn.LayerNorm(8).to(ctx.device), ctx.randn(4, 8)
    assert_one(warned(check, copy.deepcopy(oracle), oracle, x), "(weight, bias)")
    randomize(oracle)
    assert not warned(check, copy.deepcopy(oracle), oracle, x)


@dist_test
def test_batch_of_one(ctx):
    assert_one(warned(check, torch.tanh, torch.tanh, ctx.randn(1, 8)), "batch size 1")
    assert not warned(check, torch.mul, torch.mul, (ctx.randn(2, 8), ctx.randn(1, 8)))


@dist_test
def test_same_input_on_every_rank(ctx):
    x = ctx.randn(2, 8).detach()
    assert_one(warned(check, torch.tanh, torch.tanh, x.repeat(2, 1), **ROWS), "same input")
    assert not warned(check, torch.mul, torch.mul, (x, torch.ones_like(x)), **ROWS)


def attend(ctx):
    check(
        partial(ring_attention, causal=True, layout="zigzag"),
        oracle=partial(F.scaled_dot_product_attention, is_causal=True),
        inputs=tuple(ctx.randn(2, 2, 24, 8) for _ in "qkv"),
        input_layouts=Zigzag(2),
        output_layouts=Zigzag(2),
    )


@dist_test(world=2)
def test_a_ring_at_world_2_alone(ctx):
    assert_one(warned(attend, ctx), "world 2 alone")


@dist_test(world=[2, 3])
def test_a_ring_at_two_worlds(ctx):
    assert not warned(attend, ctx)


def train(ctx, steps=2, masked=(3, 0), **options):
    def loss(model, batch):
        logits = model(batch[0]).flatten(0, 1)
        return F.cross_entropy(logits, batch[1].flatten(), reduction="sum") / batch[1].numel()

    batches = [
        (ctx.randn(2, 6, 8, requires_grad=False), ctx.randint(50, (2, 6))) for _ in range(steps)
    ]
    for _, labels in batches:
        for row, count in zip(labels, masked, strict=True):
            row[:count] = -100
    oracle = nn.Linear(8, 50).to(ctx.device)
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(oracle))
    defaults = {"optimizer": partial(torch.optim.SGD, lr=0.1), "input_layouts": Shard(0)}
    check_training(parallel, oracle, batches, loss=loss, **defaults | options)


@dist_test
@pytest.mark.parametrize(
    "habit, words",
    [
        ({"steps": 1}, "single step"),
        ({"clip": 100.0}, "clipping never fired"),
        ({"masked": (2, 2)}, "equal token counts"),
        ({"input_layouts": None}, "same input"),
    ],
)
def test_training_habits(ctx, habit, words):
    assert_one(warned(train, ctx, **habit), words)


@dist_test
def test_good_training_practice(ctx):
    assert not warned(train, ctx, clip=0.01)


@dist_test
@pytest.mark.filterwarnings("error::parcheck.HiddenBugWarning")
def test_as_an_error_it_is_raised_on_every_rank(ctx):
    with pytest.raises(HiddenBugWarning):
        check(torch.tanh, torch.tanh, ctx.randn(1, 8))
    check(torch.tanh, torch.tanh, ctx.randn(2, 8))


def broadcast_weights(ctx):
    weights = torch.randn(4, device=ctx.device)
    torch.distributed.broadcast(weights, 0)
    return warned(assert_replicated, weights)


@dist_test
def test_a_broadcast_of_what_every_rank_has_drawn(ctx):
    assert_one(broadcast_weights(ctx), 'rng="per_rank"')


@dist_test(rng="per_rank")
def test_a_broadcast_of_one_ranks_draw(ctx):
    assert not broadcast_weights(ctx)


@dist_test
def test_a_broadcast_with_no_draw(ctx):
    torch.distributed.broadcast(own := torch.full((4,), float(ctx.rank), device=ctx.device), 0)
    assert not warned(assert_replicated, own)


@dist_test(dtype=["float32", "bfloat16"])
def test_weights_too_small_for_attention_to_show(ctx):
    for spread in (0.02, 64**-0.5):
        oracle = nn.Linear(64, 64, bias=False).to(ctx.device, ctx.dtype)
        oracle.config = SimpleNamespace(hidden_size=64, num_attention_heads=4)
        nn.init.normal_(oracle.weight, std=spread)
        messages = warned(check, copy.deepcopy(oracle), oracle, ctx.randn(4, 64))
        assert len(messages) == (spread == 0.02 and ctx.dtype == torch.bfloat16), messages
