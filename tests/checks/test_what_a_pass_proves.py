"""A check with little or no evidence is refused, weak or warned of: never a plain pass."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import tensor as dt
from toy_layers import Mlp, built, verdicts

from parcheck import (
    Fixed,
    HiddenBugWarning,
    Mismatch,
    Replicate,
    Shard,
    UsageError,
    assert_close,
    assert_distinct,
    assert_replicated,
    check,
    dist_test,
)

ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
sin = torch.sin


@dist_test
def test_no_evidence_is_refused(ctx):
    x, empty = ctx.randn(4, 6), ctx.randn(0, 6)
    for call in [
        lambda: check(lambda x: None, lambda x: None, x),
        lambda: check(sin, lambda x: None, x),
        lambda: check(torch.cos, sin, x, ignore="output"),
        lambda: check(torch.cos, sin, empty),
        lambda: check(lambda x: 0 * x, lambda x: x - x, x),
        lambda: check(lambda x: x - torch.inf, lambda x: 2 * x - torch.inf, x.detach()),
        lambda: assert_close(empty, empty),
    ]:
        with pytest.raises(UsageError, match="nothing to compare"):
            call()
    assert_close(0 * x, 0 * x)


@dist_test(world=2)
@pytest.mark.parametrize("claim", [assert_replicated, assert_distinct])
def test_a_claim_about_empty_tensors_is_weak(ctx, records, claim):
    claim(ctx.randn(0, 6))
    assert ctx.rank or verdicts("tensor") == ["weak"]


@dist_test
def test_an_oracle_with_hidden_state_is_refused(ctx):
    calls = itertools.count()
    with pytest.raises(UsageError, match="another result each time"):
        check(sin, lambda x: x.sin() * (1 + 1e-4 * next(calls)), ctx.randn(4, 6))


@dist_test
def test_ranks_that_call_differently_are_refused(ctx):
    x, mlp, odd = ctx.randn(4, 12), built(ctx, Mlp()), bool(ctx.rank)
    frozen = copy.deepcopy(mlp).requires_grad_(odd)
    for words, call in {
        "backward= differs": lambda: check(sin, sin, x, backward=odd),
        "ignore= differs": lambda: check(sin, sin, x, ignore=["output"] * odd),
        "input_layouts= differs": lambda: check(sin, sin, x, input_layouts=Shard(ctx.rank)),
        "input 0 differs .* requires_grad": lambda: check(sin, sin, x.detach().requires_grad_(odd)),
        "up.weight differs .* requires_grad": lambda: check(mlp, frozen, x),
        "the function differs": lambda: assert_replicated(x) if odd else check(sin, sin, x),
        "is sparse": lambda: check(sin, sin, x.detach().to_sparse()),
    }.items():
        with pytest.raises(UsageError, match=words):
            call()


@dist_test
def test_any_exception_on_the_root_reaches_every_rank(ctx):
    class Odd(dict):
        def keys(self):
            raise KeyError("planted")

        __iter__ = keys

    with pytest.raises((KeyError, RuntimeError), match="planted"):
        check(sin, lambda x: Odd(a=x), ctx.randn(4, 6), backward=False)
    check(lambda x: x.to_sparse(), lambda x: x.to_sparse_csr(), ctx.randn(4, 6).detach())


@dist_test(dtype=["float32", "bfloat16"])
def test_the_noise_has_a_ceiling(ctx, records):
    x = ctx.randn(32, 32)
    for rtol in (0.009, 0.05, 0.4):
        check(sin, sin, x, tolerance={"output": Fixed(rtol, 1e-6)})
    middle = "weak" if ctx.dtype == torch.float32 else "pass"
    assert ctx.rank or verdicts("output") == ["pass", middle, "weak"]


@dist_test
def test_a_cast_inside_the_oracle_raises_the_ceiling(ctx):
    def rounded(x):
        return x.bfloat16().exp().cumsum(0).float()

    check(rounded, rounded, ctx.randn(32, 32), tolerance=8)
    assert ctx.rank or verdicts("output") == ["pass"]


@dist_test
def test_inference_mode_has_no_gradients(ctx, records):
    x = ctx.randn(4, 6)
    with torch.inference_mode():
        check(sin, sin, x, backward=False)
        check(sin, sin, x)
    check(sin, sin, x, grad_outputs=0 * x)
    assert ctx.rank or verdicts("the backward pass") == ["weak", "weak"]


@dist_test
def test_dtypes_that_differ_by_rank_fail(ctx):
    with pytest.raises(Mismatch, match="float32 on rank 0, but float64 on rank 1") as caught:
        check(lambda x: x.double() if ctx.rank else x, torch.clone, ctx.randn(4, 6), **ROWS)
    assert caught.value.cause == "wrong-dtype"


@dist_test
def test_warnings(ctx):
    x, mlp = ctx.randn(4, 12), built(ctx, Mlp())
    mlp.idle = nn.Parameter(ctx.randn(3).detach())
    whole = x.detach().round()

    def sharded(x):
        return dt.DTensor.from_local(x, ctx.mesh, [dt.Shard(0)])

    for words, call in {
        "no input exercised idle:": lambda: check(copy.deepcopy(mlp), mlp, x),
        "is bfloat16, but the oracle's is float32": lambda: check(
            lambda x: x.bfloat16(), abs, whole.abs()
        ),
        "large integers": lambda: check(torch.clone, lambda x: x.long(), whole),
        r"declared Shard\(1\)": lambda: assert_close(sharded(x.chunk(2)[ctx.rank]), x, Shard(1)),
        r"declared Replicate\(\)": lambda: check(
            sharded, torch.clone, x, input_layouts=Shard(0), output_layouts=Replicate()
        ),
    }.items():
        with pytest.warns(HiddenBugWarning, match=words):
            call()
    with warnings.catch_warnings(action="error", category=HiddenBugWarning):
        check(sharded, torch.clone, x, input_layouts=Shard(0))
        check(sharded, torch.clone, x, input_layouts=Shard(0), output_layouts=Shard(-2))


@dist_test(mesh={"a": 2, "b": 2})
def test_strided_shards_and_masked_partials_are_read_as_torch_does(ctx):
    full = ctx.randn(4, 6, 2, 3).detach()
    can_flatten = torch.__version__ >= "2.13"  # a dim that is sharded, and not the first
    for dims in itertools.permutations(range(3), 2) if can_flatten else ():
        flat = dt.distribute_tensor(full, ctx.mesh, [dt.Shard(dim) for dim in dims]).view(-1, 3)
        assert_close(flat, flat.full_tensor())
    ids, mesh = ctx.randint(8, (6,)), ctx.mesh["b"]

    def lookup(table):
        table = dt.DTensor.from_local(table, mesh, [dt.Shard(0)])
        return F.embedding(dt.DTensor.from_local(ids, mesh, [dt.Replicate()]), table)

    table = ctx.randn(8, 4)
    found = check(lookup, lambda table: table[ids], table, input_layouts=Shard(0, axis="b"))
    assert found.full_tensor().equal(table[ids])
