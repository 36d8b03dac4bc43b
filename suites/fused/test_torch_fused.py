"""torch's own operations on symmetric memory, beside their oracles."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

from parcheck import Replicate, Shard, check

pytestmark = pytest.mark.dist_test(world=[2, 4], dtype=["float32", "bfloat16"], backend="nccl")
fused = torch.ops.symm_mem


@pytest.mark.parametrize("return_input", [True, False], ids=["with_input", "product_only"])
def test_all_gather_matmul(ctx, return_input):
    def parallel(x, weight):
        world = dist.group.WORLD.group_name
        return fused.fused_all_gather_matmul(x, [weight], 0, world, return_A=return_input)[1][0]

    inputs = ctx.randn(32 * ctx.world, 128), ctx.randn(128, 16 * ctx.world)
    layouts = {"input_layouts": (Shard(0), Shard(1)), "output_layouts": Shard(1)}
    check(parallel, torch.matmul, inputs, backward=False, **layouts)


def test_matmul_reduce_scatter(ctx):
    def parallel(x, weight):
        return fused.fused_matmul_reduce_scatter(x, weight, "sum", 0, dist.group.WORLD.group_name)

    inputs = ctx.randn(32 * ctx.world, 32 * ctx.world), ctx.randn(32 * ctx.world, 64)
    layouts = {"input_layouts": (Shard(1), Shard(0)), "output_layouts": Shard(0)}
    check(parallel, torch.matmul, inputs, backward=False, **layouts)


@pytest.mark.parametrize(
    "name", ["one_shot_all_reduce", "two_shot_all_reduce_", "multimem_all_reduce_"]
)
def test_all_reduce(ctx, name):
    """Ranks that share a GPU skip the last, which needs multicast."""
    buffer = symmetric.empty(64, 64, dtype=ctx.dtype, device=ctx.device)
    symmetric.rendezvous(buffer, dist.group.WORLD)

    def parallel(x):
        return getattr(fused, name)(buffer.copy_(x[0]), "sum", dist.group.WORLD.group_name).clone()

    terms = ctx.randn(ctx.world, 64, 64)
    layouts = {"input_layouts": Shard(0), "output_layouts": Replicate()}
    check(parallel, lambda x: x.sum(0), (terms,), backward=False, **layouts)
