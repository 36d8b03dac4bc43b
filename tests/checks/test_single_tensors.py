import pytest
import torch

from parcheck import (
    Fixed,
    Mismatch,
    Partial,
    PerRank,
    Shard,
    UsageError,
    assert_close,
    assert_distinct,
    assert_replicated,
    dist_test,
    randomize,
)


def cause_of(function, *args, **options):
    with pytest.raises(Mismatch) as caught:
        function(*args, **options)
    return caught.value.cause


@dist_test(world=3, dtype=["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_assert_close_is_relative_to_the_tensors_scale(ctx, scale):
    a, b = ctx.randn(20, 96).detach() * scale / 10, ctx.randn(96, 30).detach()
    term = a.chunk(3, 1)[ctx.rank] @ b.chunk(3)[ctx.rank]
    assert assert_close(term, a @ b, Partial()) is term
    cause_of(assert_close, 1.04 * term, a @ b, Partial())
    cause_of(assert_close, 0 * term, a @ b, Partial())


@dist_test(world=3, dtype=["float32", "bfloat16"])
def test_assert_close_takes_a_nested_list(ctx):
    own = torch.tensor([ctx.rank / 10, 1], dtype=ctx.dtype, device=ctx.device)
    assert_close(own, [[0, 1], [0.1, 1], [0.2, 1]], PerRank())
    assert_close(own[1:], [1, 1, 1], Shard(0))
    cause_of(assert_close, own, [[0, 1], [0.2, 1], [0.1, 1]], PerRank())
    cause_of(assert_close, own.long(), [0, 2])
    cause_of(assert_close, own[1:].long(), [1.4])
    assert_close(own[1:], [1.001], tolerance=Fixed(atol=0.002))
    assert cause_of(assert_close, own, [1, 1, 1], Shard(0)) == "wrong-shape"
    with pytest.raises(UsageError, match="nested list"):
        assert_close(own, [[1], [1, 2]])


@dist_test(world=3)
def test_assert_close_looks_at_every_ranks_expectation(ctx):
    with pytest.raises(UsageError, match="differs between ranks"):
        assert_close(torch.ones(4), torch.ones(4) + ctx.rank)
    nan = torch.full((2,), torch.nan)
    assert cause_of(assert_close, nan, nan) == "non-finite"


@dist_test(mesh={"dp": 2, "tp": 2})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_replicated_and_distinct_along_an_axis(ctx, dtype):
    by_dp = torch.tensor([1, ctx.rank // 2], device=ctx.device).to(dtype)
    assert_replicated(by_dp, "tp")
    assert_distinct(by_dp, "dp")
    assert cause_of(assert_replicated, by_dp, "dp") == "replicas-differ"
    assert cause_of(assert_replicated, by_dp) == "replicas-differ"
    assert cause_of(assert_distinct, by_dp, "tp") == "identical-shards"
    assert cause_of(assert_distinct, by_dp) == "identical-shards"


@dist_test(world=3)
def test_replicated_means_to_the_last_bit_and_never_nan(ctx):
    large = ctx.randn(300, 301).detach()
    assert_replicated(large)
    if ctx.rank == 2:
        large[299, 300] = large[299, 300].nextafter(large.new_tensor(9))
    assert cause_of(assert_replicated, large) == "replicas-differ"
    assert_replicated(torch.zeros(2) * (1 - ctx.rank))
    assert cause_of(assert_replicated, torch.tensor([torch.nan])) == "non-finite"
    assert cause_of(assert_distinct, torch.tensor([torch.nan, ctx.rank])) == "non-finite"


def test_randomize_redraws_only_constant_parameters_and_leaves_the_rng():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    linear, state = model[0].weight.clone(), torch.get_rng_state()
    assert randomize(model) is model
    assert model[0].weight.equal(linear) and torch.get_rng_state().equal(state)
    assert len(model[1].weight.unique()) == len(model[1].bias.unique()) == 8
    assert abs(model[1].weight.mean() - 1) < 0.4
