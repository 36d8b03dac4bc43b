"""Column- and row-parallel linears against the nn.Linear that the same seed gives."""

import pytest
from layer_oracles import seeded_alike
from torch import nn

from parcheck import OnRank, Packed, Replicate, Shard, check
from parcheck.kernels import ColumnParallelLinear, RowParallelLinear

pytestmark = pytest.mark.dist_test(world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"])

with_sequence_parallel = pytest.mark.parametrize("split", [False, True], ids=["tp", "sp"])
# 13 is cut unevenly from world 2, and leaves a rank nothing at world 8.
any_features = pytest.mark.parametrize("features", [48, 13], ids=["even", "uneven"])


def linears(ctx, kernel, *sizes, **options):
    placement = {"device": ctx.device, "dtype": ctx.dtype}
    return seeded_alike(
        lambda: kernel(*sizes, **options, **placement), lambda: nn.Linear(*sizes, **placement)
    )


@with_sequence_parallel
@any_features
def test_column(ctx, features, split):
    check(
        *linears(ctx, ColumnParallelLinear, 32, features, sequence_parallel=split),
        inputs=(ctx.randn(2, 24, 32),),
        input_layouts=Shard(1) if split else Replicate(),
        output_layouts=Shard(2),
        param_layouts={"*": Shard(0)},
    )


def test_fused_column_with_gathered_output(ctx):
    check(
        *linears(ctx, ColumnParallelLinear, 32, 3 * 13, parts=3, gather_output=True),
        inputs=(ctx.randn(2, 24, 32),),
        param_layouts={"*": Packed(0, 3)},
    )


@with_sequence_parallel
@any_features
def test_row(ctx, features, split):
    check(
        *linears(ctx, RowParallelLinear, features, 32, sequence_parallel=split),
        inputs=(ctx.randn(2, 24, features),),
        input_layouts=Shard(2),
        output_layouts=Shard(1) if split else Replicate(),
        param_layouts={"weight": Shard(1), "bias": OnRank(0)},
    )
