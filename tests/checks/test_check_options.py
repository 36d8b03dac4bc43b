"""Each option of check: correct code passes with it, and a fault beside it still fails."""

import copy as copying
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from toy_layers import LAYOUTS, Mlp, ShardedMlp, built

from parcheck import (
    Fixed,
    Mismatch,
    OnRank,
    Packed,
    Partial,
    Replicate,
    Select,
    Shard,
    check,
    dist_test,
)
from parcheck.checks import scope
from parcheck.kernels import all_gather, all_reduce, copy

pytestmark = pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")
three_ranks = dist_test(world=3, dtype=["float32", "bfloat16"])
two_by_two = dist_test(mesh={"dp": 2, "tp": 2})
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def failed(*args, **options):
    with pytest.raises(Mismatch) as caught:
        check(*args, **options)
    return caught.value


def recorded(ctx, field):
    """A field of each comparison so far, by name, on every rank."""
    found = [{each.name: getattr(each, field) for each in scope.current().comparisons}]
    dist.broadcast_object_list(found)
    return found[0]


@three_ranks
def test_weights_outputs_and_every_gradient_are_compared(ctx):
    parallel, oracle, x = built(ctx, ShardedMlp(3)), built(ctx, Mlp()), ctx.randn(5, 12)
    assert failed(parallel, oracle, (x,), param_layouts=LAYOUTS).tensors[0] == "weight up.weight"
    scope.current().comparisons.clear()
    state, before = torch.get_rng_state(), x.detach().clone()
    returned = check(parallel, oracle, (x,), param_layouts=LAYOUTS, load=True)
    names = [name for name, _ in oracle.named_parameters()]
    assert list(recorded(ctx, "verdict")) == [
        *(f"weight {name}" for name in names),
        "output",
        *(f"gradient of {name}" for name in ["input 0", *names]),
    ]
    assert returned.shape == (5, 12) and parallel.up.weight.grad is not None
    assert x.grad is None and x.equal(before) and oracle.up.weight.grad is None
    assert torch.get_rng_state().equal(state)


@three_ranks
def test_a_mismatch_says_which_tensor_rank_and_index(ctx):
    def wrong_on_rank_two(x):
        out = 2 * x
        out[1, 3] += ctx.rank == 2
        return out

    error = failed(wrong_on_rank_two, lambda x: 2 * x, (ctx.randn(6, 50),), **ROWS)
    assert error.tensors == ("output",)
    assert "at [5, 3] on rank 2" in str(error) and "limit" in str(error) and "rerun" in str(error)


@three_ranks
def test_one_wrong_replica_fails(ctx):
    error = failed(lambda x: x.sin() + (ctx.rank == 1), torch.sin, (ctx.randn(6, 5),))
    assert error.cause == "replicas-differ"


@three_ranks
def test_partial_inputs_and_outputs(ctx):
    x, w = ctx.randn(7, 12), ctx.randn(9, 12)
    check(all_reduce, lambda x: x, (x,), input_layouts=Partial())
    check(lambda x: all_reduce(x) / 3, lambda x: x, (x,), input_layouts=Partial("avg"))
    check(F.linear, F.linear, (x, w), input_layouts=Shard(1), output_layouts=Partial())
    check(torch.mean, torch.mean, (x,), input_layouts=Shard(1), output_layouts=Partial("avg"))
    failed(lambda x: 3 * x, lambda x: x, (x,), input_layouts=Partial(), backward=False)
    failed(torch.mean, torch.mean, (x,), input_layouts=Shard(1), output_layouts=Partial())


@three_ranks
def test_each_rank_may_feed_its_own_loss(ctx):
    def gathered(x):
        return all_gather(x, 0)

    x, own_loss = ctx.randn(6, 4), Replicate(grad=Partial())
    check(gathered, lambda x: x, (x,), input_layouts=Shard(0), output_layouts=own_loss)
    error = failed(gathered, lambda x: x, (x,), input_layouts=Shard(0))
    assert error.tensors == ("gradient of input 0",)


@three_ranks
def test_averaged_gradients_are_declared_and_never_inferred(ctx):
    oracle, x = built(ctx, Mlp()), ctx.randn(6, 12)
    parallel = DistributedDataParallel(copying.deepcopy(oracle))
    check(parallel, oracle, (x,), grad_average=True, **ROWS)
    assert "gradient of up.weight" in failed(parallel, oracle, (x,), **ROWS).tensors


@three_ranks
def test_gradients_summed_later(ctx):
    def add_up(module):
        for weight in module.parameters():
            dist.all_reduce(weight.grad)

    oracle, x = built(ctx, Mlp()), ctx.randn(6, 12)
    parallel = copying.deepcopy(oracle)
    check(parallel, oracle, (x,), param_layouts={"*": Replicate(grad=Partial())}, **ROWS)
    check(parallel, oracle, (x,), after_backward=add_up, **ROWS)
    failed(parallel, oracle, (x,), **ROWS)


@three_ranks
def test_dicts_dataclasses_numbers_and_absent_outputs(ctx):
    @dataclass
    class Result:
        hidden: torch.Tensor
        total: torch.Tensor | None
        labels: torch.Tensor
        width: int

    def oracle(x, power):
        return Result(x**power, x.sum(0), (x > 0).long(), x.size(1))

    def parallel(x, power, off=0):
        total = all_reduce(x.sum(0)) if x.requires_grad else None
        return Result(x**power, total, (x > 0).long(), x.size(1) + off)

    inputs = {"x": ctx.randn(6, 40), "power": 2}
    layouts = {
        "input_layouts": {"x": Shard(0)},
        "output_layouts": {"hidden": Shard(0), "labels": Shard(0)},
    }
    check(parallel, oracle, inputs, **layouts)
    assert failed(lambda **kw: parallel(**kw, off=1), oracle, inputs, **layouts).tensors == (
        "output width",
    )

    def last(x):
        return None if x is None else x.sin()

    check(last, torch.sin, (inputs["x"],), input_layouts=OnRank(-1), output_layouts=OnRank(-1))
    error = failed(
        last, torch.sin, (inputs["x"],), input_layouts=OnRank(-1), output_layouts=OnRank(0)
    )
    assert error.cause == "missing-tensor"


@three_ranks
def test_select_and_overwritten_inputs(ctx):
    mine = Select(lambda full: full.flip(0)[ctx.rank :: 3])
    check(torch.relu_, torch.relu, (ctx.randn(7, 5),), input_layouts=mine, output_layouts=mine)


@three_ranks
def test_a_missing_gradient_equals_zeros(ctx):
    x, unused = ctx.randn(4, 5), ctx.randn(3)
    check(lambda x, _: x.sin(), lambda x, y: x.sin() + 0 * y.sum(), (x, unused))
    assert failed(lambda x: x.detach().sin(), torch.sin, (x,)).tensors == ("gradient of input 0",)
    assert failed(torch.sin, lambda x: x.detach().sin(), (x,)).tensors == ("gradient of input 0",)
    check(lambda x: x.detach().sin(), torch.sin, (x,), backward=False)


@dist_test(world=3)
def test_call_names_and_grad_outputs(ctx):
    oracle, x = built(ctx, Mlp()), ctx.randn(5, 12)
    parallel = nn.ModuleDict({"inner": copying.deepcopy(oracle)})
    options = {"parallel_call": lambda module, x: module["inner"](x)}
    check(parallel, oracle, (x,), names=lambda name: name.removeprefix("inner."), **options)
    names = {f"inner.{name}": name for name, _ in oracle.named_parameters()}
    check(parallel, oracle, (x,), names=names, grad_outputs=2 * torch.ones_like(x), **options)
    expected = torch.autograd.grad(2 * oracle(x).sum(), oracle.down.weight)[0]
    torch.testing.assert_close(parallel["inner"].down.weight.grad, expected)


@dist_test(world=3)
def test_tolerance_and_ignore_are_applied_and_recorded(ctx, records):
    def rough(x):
        return x.sin(), 1.001 * x.cos()

    def oracle(x):
        return x.sin(), x.cos()

    x = ctx.randn(30, 20)
    failed(rough, oracle, (x,))
    failed(rough, oracle, (x,), tolerance=100)
    check(rough, oracle, (x,), tolerance={"output 1": Fixed(rtol=2e-3), "input 0": 1e6})
    assert recorded(ctx, "tolerance")["output 1"] == "Fixed(rtol=0.002, atol=0.0)"
    check(rough, oracle, (x,), ignore="output 1")
    assert recorded(ctx, "verdict")["output 1"] == "ignored"


@dist_test(world=3)
def test_a_check_that_cannot_fail_is_not_a_pass(ctx):
    x = ctx.randn(8, 8)
    assert failed(torch.sin, torch.sin, (x,), tolerance=Fixed(atol=100)).cause == "blind"
    check(torch.sin, torch.sin, (x,), tolerance={"gradient*": Fixed(atol=100)})
    assert recorded(ctx, "verdict") == {"output": "pass", "gradient of input 0": "blind"}
    scope.current().comparisons.clear()


@dist_test(world=3)
def test_casts_inside_the_oracle_do_not_hide_its_noise(ctx):
    table = ctx.randn(300, 300).detach()

    def oracle(x):
        return torch.utils.checkpoint.checkpoint(
            lambda x: x.float() @ table, x, use_reentrant=False
        )

    check(oracle, oracle, (ctx.randn(20, 300),))
    assert recorded(ctx, "error")["output"] > 0 and torch.get_default_dtype() == torch.float32


@dist_test(world=3, dtype="bfloat16")
def test_truth_for_an_oracle_that_cannot_run_in_float64(ctx):
    def oracle(x):
        assert x.dtype != torch.float64
        return x.sin()

    x = ctx.randn(20, 30)
    for truth in (torch.float32, torch.sin):
        check(torch.sin, oracle, (x,), truth=truth)
        failed(lambda x: 1.05 * x.sin(), oracle, (x,), truth=truth)


@dist_test(world=3, dtype="bfloat16")
def test_sensitive_inputs_do_not_excuse_an_error(ctx):
    x = ctx.randn(64, 64).detach() + 100  # one rounding of these moves the result by 15%
    failed(lambda x: 1.1 * F.layer_norm(x, [64]), lambda x: F.layer_norm(x, [64]), (x,))


@dist_test(world=3, dtype=["float16", "bfloat16"])
def test_large_logits_excuse_unfused_attention_and_not_a_wrong_scale(ctx):
    def unfused(q, k, v, scale=1.0):
        return (q @ k.mT * (scale / 8)).softmax(-1) @ v

    for _ in range(6):
        qkv = tuple((3 * ctx.randn(1, 6, 48, 64)).detach().requires_grad_() for _ in range(3))
        check(unfused, F.scaled_dot_product_attention, qkv)
    failed(lambda *qkv: unfused(*qkv, scale=1.05), F.scaled_dot_product_attention, qkv)


@dist_test(world=4)
def test_float32_sums_pass_beside_an_oracle_that_adds_in_float64(ctx):
    def scan(x):
        own = x.cumsum(0)
        return own + all_gather(own[-1:], 0)[: ctx.rank].sum(0)

    rows = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    for _ in range(10):
        check(scan, lambda x: x.cumsum(0), (ctx.randn(480, 8),), **rows)


@dist_test(world=3, dtype=["float32", "float16", "bfloat16"])
def test_scalars_pass_at_every_seed(ctx):
    for _ in range(25):
        x = ctx.randn(48)
        check(lambda x: all_reduce(x.sum()), torch.sum, (x,), input_layouts=Shard(0))
    scope.current().comparisons.clear()  # a sum that is nearly zero by chance is blind


@two_by_two
def test_dtensors_under_fsdp_and_tensor_parallelism(ctx):
    oracle, x = built(ctx, Mlp()), ctx.randn(6, 12)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallel = parallelize_module(copying.deepcopy(oracle), ctx.mesh["tp"], plan)
    fully_shard(parallel, mesh=ctx.mesh["dp"])
    rows = dict.fromkeys(ROWS, Shard(0, axis="dp"))
    check(parallel, oracle, (x,), backward=False, **rows)
    check(parallel, oracle, (x,), grad_average="dp", **rows)
    failed(parallel, oracle, (x,), **rows)


@dist_test(world=3)
def test_mixed_precision_is_judged_by_the_compute_dtype(ctx):
    oracle, x = built(ctx, Mlp()), ctx.randn(6, 12)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    parallel = fully_shard(copying.deepcopy(oracle), mesh=ctx.mesh, mp_policy=policy)
    check(parallel, oracle, (x,), grad_average=True, compute_dtype=torch.bfloat16, **ROWS)
    failed(parallel, oracle, (x,), grad_average=True, **ROWS)


@two_by_two
def test_every_kind_of_mesh(ctx):
    def product(x, w):
        return F.linear(copy(x, ctx.group("tp")), copy(w, ctx.group("dp")))

    inputs, groups = (ctx.randn(6, 5), ctx.randn(8, 5)), {a: ctx.group(a) for a in ("tp", "dp")}
    layouts = {
        "input_layouts": [Shard(0, axis="dp"), Shard(0, axis="tp")],
        "output_layouts": Shard(0, axis="dp") & Shard(1, axis="tp"),
    }
    for mesh in (None, ctx.mesh, groups):
        check(product, F.linear, inputs, mesh=mesh, **layouts)
    for mesh in (ctx.mesh["tp"], ctx.group("tp")):
        if ctx.rank >= 2:  # a group without rank 0, while the others do nothing
            check(torch.sin, torch.sin, inputs[:1], mesh=mesh, **ROWS)


@dist_test(world=3)
def test_untied_weights_fail_with_or_without_backward(ctx):
    oracle = built(ctx, nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
    oracle[1].weight = oracle[0].weight
    parallel, x = copying.deepcopy(oracle), ctx.randn(4, 6)
    check(parallel, oracle, (x,))
    parallel[1].weight = nn.Parameter(parallel[0].weight.detach().clone())
    assert failed(parallel, oracle, (x,)).cause == "untied-weights"
    assert failed(parallel, oracle, (x,), backward=False).cause == "untied-weights"


@three_ranks
@pytest.mark.parametrize(
    ("layout", "shown"),
    [
        (Shard(1), "Shard(1)"),
        (Packed(0, 3), "Packed(0, 3)"),
        (Packed(0, [12, 3, 3]), "Packed(0, (12, 3, 3))"),
        (Shard(0, sizes=[1, 7, 10]), "Shard(0, sizes=(1, 7, 10))"),
        (OnRank(2), "OnRank(2)"),
        (Select(lambda w: w.chunk(2)[dist.get_rank() // 2]), "dim 0 by rank: 0:9, 0:9, 9:18"),
    ],
    ids=["split", "packed", "grouped", "uneven", "one_rank", "repeated"],
)
def test_layouts_are_inferred_from_the_values(ctx, layout, shown):
    from parcheck.layouts import Grid

    oracle, parallel = built(ctx, nn.Linear(6, 18, bias=False)), nn.Module()
    placement = layout.placement([18, 6], Grid.of(world=3), ctx.rank)
    parallel.weight = (
        nn.Parameter(placement.take(oracle.weight.detach()).clone()) if placement.held else None
    )

    def squares(module):
        return None if module.weight is None else module.weight.square()

    check(parallel, oracle, call=squares, output_layouts=layout)
    assert recorded(ctx, "layout")["weight weight"] == f"{shown}, inferred"
