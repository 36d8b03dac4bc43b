"""The Triton kernels beside their oracles. Each runs twice, since its buffer is used again."""

import pytest
import torch

from parcheck import Replicate, Shard, check

if not torch.cuda.is_available():
    pytest.skip("Triton kernels need a GPU", allow_module_level=True)

import torch.distributed._symmetric_memory as symmetric
from fused_kernels import all_gather_matmul, one_shot_all_reduce

pytestmark = pytest.mark.dist_test(world=[2, 3, 4], dtype=["float32", "bfloat16"], backend="nccl")


@pytest.mark.parametrize("length", [100, 5000])
def test_one_shot_all_reduce(ctx, length):
    buffer = symmetric.empty(length, dtype=ctx.dtype, device=ctx.device)

    def parallel(x, y):
        return one_shot_all_reduce(x[0], buffer), one_shot_all_reduce(y[0], buffer)

    terms = ctx.randn(ctx.world, length), ctx.randn(ctx.world, length)
    check(
        parallel, lambda x, y: (x.sum(0), y.sum(0)), terms, input_layouts=Shard(0), backward=False
    )


def test_all_gather_matmul(ctx):
    rows, inner = 40, 72  # a rank's; neither is a multiple of the tile
    buffer = symmetric.empty(rows, inner, dtype=ctx.dtype, device=ctx.device)
    copier = torch.cuda.Stream()

    def parallel(x, y, weight):
        return [all_gather_matmul(shard, weight, buffer, copier) for shard in (x, y)]

    x, y = (ctx.randn(ctx.world * rows, inner) for _ in range(2))
    check(
        parallel,
        lambda x, y, weight: [x @ weight, y @ weight],
        (x, y, ctx.randn(inner, 50)),
        input_layouts=(Shard(0), Shard(0), Replicate()),
        backward=False,
    )
