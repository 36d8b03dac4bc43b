"""Code that looks suspect and is right, so it must pass."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from parcheck import (
    OnRank,
    Partial,
    Replicate,
    Shard,
    StepInfo,
    assert_close,
    check,
    check_training,
    kernels,
)
from parcheck.catalogue.parts import WIDTH, constant, placed, sound
from parcheck.catalogue.training import DataParallel, batches, squares


@sound()
def test_row_parallel_bias_on_rank_0_only(ctx):
    oracle = placed(ctx, nn.Linear(WIDTH, 12))
    check(
        placed(ctx, nn.Linear(WIDTH // ctx.world, 12, bias=ctx.rank == 0)),
        oracle,
        ctx.randn(16, WIDTH),
        parallel_call=lambda linear, x: kernels.all_reduce(linear(x)),
        input_layouts=Shard(1),
        param_layouts={"weight": Shard(1), "bias": OnRank(0)},
        load=True,
    )


@sound()
def test_gradient_declared_partial_and_summed_later(ctx):
    oracle = placed(ctx, nn.LayerNorm(WIDTH))
    check(
        copy.deepcopy(oracle),
        oracle,
        ctx.randn(2, 24, WIDTH),
        input_layouts=Shard(1),
        output_layouts=Shard(1),
        param_layouts={"*": Replicate(grad=Partial())},
    )


@sound()
def test_all_reduce_against_reduce_scatter(ctx):
    own = constant(ctx, ctx.world, 48, WIDTH)[ctx.rank]
    assert_close(kernels.reduce_scatter(own, 0), kernels.all_reduce(own), Shard(0))


@sound()
def test_float32_master_weights(ctx):
    class WithMasters(DataParallel):
        def __init__(self, model):
            super().__init__(model)
            self.masters = {name: t.float().clone() for name, t in model.state_dict().items()}

        def step(self):
            for name, gradient in self.grads().items():
                self.masters[name] -= 1e-3 * gradient.float()
            self.model.load_state_dict(self.masters)
            self.model.zero_grad()
            return StepInfo()

        def params(self):
            return self.masters

    oracle = placed(ctx, nn.Linear(WIDTH, WIDTH))
    check_training(
        WithMasters(copy.deepcopy(oracle)),
        oracle,
        batches(ctx),
        loss=squares,
        optimizer=partial(torch.optim.SGD, lr=1e-3),
        input_layouts=Shard(0),
    )


@sound()
def test_gradient_that_is_zero_in_exact_arithmetic(ctx):
    def attention(q, k, v, key_bias):  # softmax ignores what is added to every key
        return F.scaled_dot_product_attention(q, k + key_bias, v)

    inputs = *(ctx.randn(2, 24, 8, 16) for _ in "qkv"), ctx.randn(16)
    heads = [Shard(1)] * 3
    layouts = *heads, Replicate(grad=Partial())
    check(attention, attention, inputs, input_layouts=layouts, output_layouts=Shard(1))
