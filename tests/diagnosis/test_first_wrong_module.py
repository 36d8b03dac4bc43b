"""A fault deep in a tensor-parallel model is traced to its module, and named there."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from mismatches import failure, says
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from parcheck import Packed, Shard, check, check_training, kernels, randomize
from parcheck.checks import scope
from parcheck.core.claims import Claim

pytestmark = [
    pytest.mark.dist_test(world=2, dtype=["float32", "bfloat16"]),
    pytest.mark.usefixtures("no_search_gives_up"),
]
WIDTH, HIDDEN = 16, 24
LAYOUTS = {"*.up.*": Packed(0, 2), "*.down.weight": Shard(1)}


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class WrongSlope(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: F.silu(x))
    backward = staticmethod(lambda ctx, grad: grad)


class Column(nn.Linear):
    fault = None

    def forward(self, x):
        return super().forward(x if self.fault == "no copy" else kernels.copy(x))


class Row(nn.Linear):
    fault = None

    def forward(self, x):
        terms = F.linear(x, self.weight)
        match self.fault:
            case "no all-reduce":
                return terms + self.bias
            case "bias first":
                return kernels.all_reduce(terms + self.bias)
            case "mean":
                return (kernels.all_reduce(terms) + self.bias) / 2
            case "doubled gradient":
                terms = Doubled.apply(terms)
        return kernels.all_reduce(terms) + self.bias


class Activation(nn.Module):
    fault = None

    def forward(self, x):
        return {None: F.silu, "relu": F.relu, "wrong slope": WrongSlope.apply}[self.fault](x)


class Block(nn.Module):
    fault = None

    def __init__(self, world):
        super().__init__()
        column, row = (Column, Row) if world > 1 else (nn.Linear, nn.Linear)
        self.norm = nn.LayerNorm(WIDTH)
        self.up = column(WIDTH, 2 * HIDDEN // world)
        self.act = Activation()
        self.down = row(HIDDEN // world, WIDTH)

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        hidden = self.act(gate) + up if self.fault == "sum" else self.act(gate) * up
        return x + self.down(hidden)


def models(ctx, module=None, fault=None):
    parallel, oracle = (
        randomize(nn.Sequential(*(Block(world) for _ in range(3)))).to(ctx.device, ctx.dtype)
        for world in (ctx.world, 1)
    )
    if module:
        parallel.get_submodule(module).fault = fault
    return parallel, oracle


def assert_found(ctx, mismatch, cause, module):
    assert mismatch.cause == cause, mismatch
    assert module in str(mismatch).partition("\n  module ")[2].partition("\n  also")[0], mismatch
    if ctx.rank == 0:
        named = [c.evidence.first_module for c in scope.current().comparisons if c.evidence]
        assert list(filter(None, named)) == [module], mismatch


FAULTS = [
    ("1.down", "no all-reduce", "missing-reduction"),
    ("1.down", "bias first", "constant-offset"),
    ("1.down", "mean", "scaled"),
    ("1.act", "relu", "unexplained"),
    ("1", "sum", "unexplained"),
    ("1.up", "no copy", "missing-reduction"),
    ("1.down", "doubled gradient", "scaled"),
    ("1.act", "wrong slope", "wrong-backward"),
]


@pytest.mark.parametrize("module, fault, cause", FAULTS)
def test_check_names_the_module(ctx, module, fault, cause):
    options = {"param_layouts": LAYOUTS, "load": True}
    mismatch = failure(check, *models(ctx, module, fault), ctx.randn(2, 12, WIDTH), **options)
    assert_found(ctx, mismatch, cause, module)


@pytest.mark.dist_test(dtype="float32")
@pytest.mark.parametrize("module, fault, cause", FAULTS)
def test_training_names_the_module(ctx, module, fault, cause):
    mismatch = failure(
        check_training,
        *models(ctx, module, fault),
        [ctx.randn(2, 12, WIDTH, requires_grad=False)] * 2,
        loss=lambda model, x: model(x).square().mean(),
        optimizer=partial(torch.optim.SGD, lr=0.5),
        param_layouts=LAYOUTS,
        load=True,
    )
    assert_found(ctx, mismatch, cause, module)


def test_what_follows_is_folded(ctx):
    options = {"param_layouts": LAYOUTS, "load": True}
    mismatch = failure(check, *models(ctx, "0.act", "relu"), ctx.randn(2, 12, WIDTH), **options)
    assert "gradients are wrong too" in str(mismatch)
    assert "gradient of 1.up" not in str(mismatch) and "gradient of 1.up.weight" in mismatch.tensors


def test_a_fused_weight_cut_as_one_block_in_every_layer(ctx):
    options = {"param_layouts": LAYOUTS | {"*.up.*": Shard(0)}, "load": True}
    mismatch = failure(check, *models(ctx), ctx.randn(2, 12, WIDTH), **options)
    assert mismatch.cause == "permuted" and says(mismatch, Claim.MISREAD(layout="Packed(0, 2)"))


def test_through_checkpointing(ctx):
    def recomputed(model, x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    options = {"param_layouts": LAYOUTS, "load": True, "parallel_call": recomputed}
    pair = models(ctx, "1.act", "wrong slope")
    assert_found(
        ctx, failure(check, *pair, ctx.randn(2, 12, WIDTH), **options), "wrong-backward", "1.act"
    )


def test_an_unknown_layout_is_not_blamed(ctx):
    """The hidden units are dealt out in an order of their own, which later layers undo."""
    oracle = randomize(nn.Sequential(Block(1), Block(1))).to(ctx.device, ctx.dtype)
    parallel = copy.deepcopy(oracle)
    order = torch.randperm(2 * HIDDEN, device=ctx.device)
    up = parallel[0].up
    up.forward = lambda x: F.linear(x, up.weight, up.bias)[..., order]
    parallel[0].forward = lambda x: x + finish(up(parallel[0].norm(x))[..., order.argsort()])
    parallel[1].act.fault = "relu"

    def finish(both):
        gate, value = both.chunk(2, -1)
        return parallel[0].down(parallel[0].act(gate) * value)

    assert_found(
        ctx, failure(check, parallel, oracle, ctx.randn(2, 12, WIDTH)), "unexplained", "1.act"
    )


def plain_mlp(ctx):
    layers = nn.Linear(WIDTH, HIDDEN), Activation(), nn.Linear(HIDDEN, WIDTH), nn.Tanh()
    return nn.Sequential(*layers).to(ctx.device, ctx.dtype)


def test_under_dtensor(ctx):
    oracle = plain_mlp(ctx)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallel = parallelize_module(copy.deepcopy(oracle), ctx.mesh, plan)
    parallel[1].fault = "relu"
    assert_found(ctx, failure(check, parallel, oracle, ctx.randn(8, WIDTH)), "unexplained", "1")


ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def test_under_ddp(ctx):
    oracle = plain_mlp(ctx)
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(oracle))
    parallel.module[1].fault = "relu"
    mismatch = failure(check, parallel, oracle, ctx.randn(8, WIDTH), grad_average=True, **ROWS)
    assert_found(ctx, mismatch, "unexplained", "1")
    parallel.module[1].fault = None  # and its reducer still works
    check(parallel, oracle, ctx.randn(8, WIDTH), grad_average=True, **ROWS)


def test_fsdp_runs_once_more_and_its_convention_is_named(ctx):
    oracle = plain_mlp(ctx)
    parallel = fully_shard(copy.deepcopy(oracle), mesh=ctx.mesh)
    calls = []
    parallel.register_forward_hook(lambda *_: calls.append(1))
    mismatch = failure(check, parallel, oracle, ctx.randn(8, WIDTH), **ROWS)
    assert mismatch.cause == "scaled"
    assert says(mismatch, Claim.SAY_AVERAGED(options="grad_average=True"))
    assert len(calls) == (2 if ctx.device.type == "cpu" else 1)  # no rerun in place on a GPU
