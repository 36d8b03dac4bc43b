"""A tensor-parallel MLP whose matmuls take fp8: e4m3 in the forward pass, and e5m2 gradients."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from parcheck import Replicate, Shard, check
from parcheck.kernels import all_reduce, copy

pytestmark = pytest.mark.dist_test(world=[2, 4], dtype=["float32", "bfloat16"])

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantized(x, dtype):
    """The values that fp8 can hold once the largest is scaled to the dtype's largest."""
    step = x.detach().abs().max().float() / torch.finfo(dtype).max
    return ((x.detach().float() / step).to(dtype).float() * step).to(x.dtype)


def linear(x, weight):
    y = (x + (quantized(x, E4M3) - x.detach())) @ (
        weight + (quantized(weight, E4M3) - weight.detach())
    )
    y.register_hook(lambda gradient: quantized(gradient, E5M2))
    return y


def mlp(x, up, down):
    return linear(F.gelu(linear(x, up)), down)


def to_fp8(x, dtype):
    """All ranks scale by the largest value of the whole tensor, as one device would."""
    largest = x.abs().max().float()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    scale = torch.finfo(dtype).max / largest
    return (x.float() * scale).to(dtype), 1 / scale


def product(a, a_scale, b, b_scale, dtype):
    return (a.float() @ b.float() * (a_scale * b_scale)).to(dtype)


class Float8Matmul(torch.autograd.Function):
    """Only the fp8 copies of its operands are kept for backward."""

    @staticmethod
    def forward(ctx, x, weight):
        operands = *to_fp8(x, E4M3), *to_fp8(weight, E4M3)
        ctx.save_for_backward(*operands)
        return product(*operands, x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        narrow = to_fp8(gradient, E5M2)
        return (
            product(*narrow, weight.T, weight_scale, gradient.dtype),
            product(x.T, x_scale, *narrow, gradient.dtype),
        )


def parallel_mlp(x, up, down):
    return all_reduce(Float8Matmul.apply(F.gelu(Float8Matmul.apply(copy(x), up)), down))


def check_mlp(ctx, parallel=parallel_mlp):
    up = (ctx.randn(64, 192) / 8).detach().requires_grad_()
    inputs = ctx.randn(96, 64), up, ctx.randn(192, 64)
    check(parallel, mlp, inputs, input_layouts=(Replicate(), Shard(1), Shard(0)))


def test_fp8_mlp(ctx):
    check_mlp(ctx)
