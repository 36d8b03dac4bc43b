"""Every oracle gets a truth, and sees one device."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import get_world_size

from parcheck import Mismatch, Shard, UsageError, check, dist_test
from parcheck.kernels import all_reduce
from parcheck.oracle.precision import TensorFloat32

pytestmark = pytest.mark.dist_test(world=2, dtype="bfloat16")

ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
INNER = {"input_layouts": (Shard(1), Shard(0))}


@torch.library.custom_op("truth_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.bfloat16
    return x.sin()


sine.register_autograd(
    lambda ctx, gradient: gradient * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class NoFloat64Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.dtype != torch.float64
        return 3 * gradient


def only_bfloat16(x):
    assert x.dtype == torch.bfloat16
    return x.sin()


RUNGS = {
    "float64": torch.sin,
    "float64, but sine in bfloat16": lambda x: sine(3 * x) + x,
    "float32": NoFloat64Backward.apply,
    "the oracle itself, in bfloat16": only_bfloat16,
}


@pytest.mark.parametrize("rung", RUNGS)
def test_the_truth_steps_down_no_further_than_it_must(ctx, passes, rung):
    oracle, x = RUNGS[rung], ctx.randn(32, 32)
    passes(oracle, oracle, x, truth=rung, **ROWS)
    with pytest.raises(Mismatch):
        check(lambda x: 1.1 * oracle(x), oracle, x, **ROWS)


def test_a_declared_truth_is_not_left(ctx):
    with pytest.raises(UsageError, match="Leave truth= out"):
        check(torch.sin, only_bfloat16, ctx.randn(4), truth=torch.float32)


def test_an_oracle_that_does_not_fit_says_what_it_needed(ctx):
    def greedy(x):
        return x if x.dtype != torch.float64 else x.new_empty(1 << 50)

    with pytest.raises(UsageError, match=r"does not fit in memory.*asked for \d"):
        check(torch.clone, greedy, ctx.randn(4))


def test_compiled_on_both_sides(ctx, passes):
    compiled = torch.compile(
        lambda x, w: (x @ w).relu().float(), backend="aot_eager", fullgraph=True
    )
    passes(compiled, compiled, (ctx.randn(8, 16), ctx.randn(16, 32)))


def test_one_function_is_both_sides(ctx, passes):
    def product(x, w):
        y = x @ w + (1 if dist.get_rank() == 0 else 0)
        assert dist.is_initialized() == (get_world_size() > 1)
        return all_reduce(y) if dist.is_initialized() else y

    passes(product, product, (ctx.randn(8, 16), ctx.randn(16, 8)), **INNER)
    assert (dist.is_initialized(), get_world_size(), dist.get_rank()) == (True, 2, ctx.rank)


@dist_test(world=2, dtype="float32")
def test_tf32_is_named_and_can_be_declared(ctx, passes):
    def product(x, w, scale=1):
        with TensorFloat32():
            return all_reduce(x @ w) * scale

    inputs = ctx.randn(32, 64), ctx.randn(64, 32)
    passes(product, torch.matmul, inputs, compute_dtype="TF32", **INNER)
    with pytest.raises(Mismatch):
        check(lambda x, w: product(x, w, 1.01), torch.matmul, inputs, compute_dtype="tf32", **INNER)
    with pytest.raises(Mismatch, match='compute_dtype="tf32"') as caught:
        check(product, torch.matmul, inputs, **INNER)
    assert caught.value.cause == "precision"


@dist_test(world=2, dtype=["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("norm", [torch.nn.functional.rms_norm, torch.rms_norm], ids=["F", "torch"])
def test_the_default_eps_of_rms_norm_is_not_noise(ctx, norm, passes):
    quiet = ctx.randn(8, 64).detach() * 3e-4  # its mean square is about float32's eps

    def oracle(x):
        return norm(x, (64,))

    passes(oracle, oracle, (quiet,), **ROWS, backward=False)
    with pytest.raises(Mismatch):
        check(lambda x: norm(x, (64,), eps=1.6e-7), oracle, (quiet,), **ROWS, backward=False)
