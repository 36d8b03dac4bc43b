"""The language-model head and the reward head, with their weights' gradients scaled."""

import pytest
import torch
from layer_oracles import Head, seeded_alike

from parcheck import Replicate, Shard, check
from parcheck.kernels import LMHead, RewardHead

pytestmark = pytest.mark.dist_test(world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"])


@pytest.mark.parametrize(
    ("width", "vocabulary", "weight_scale", "split", "gather_output"),
    [
        pytest.param(4, 4, 1.0, False, True, id="internlm"),
        pytest.param(32, 48, 0.25, False, False, id="tp"),
        pytest.param(32, 53, 3.0, True, True, id="sp"),
    ],
)
def test_lm_head(ctx, width, vocabulary, weight_scale, split, gather_output):
    common = {"weight_scale": weight_scale, "device": ctx.device, "dtype": ctx.dtype}
    parallel, oracle = seeded_alike(
        lambda: LMHead(
            width, vocabulary, sequence_parallel=split, gather_output=gather_output, **common
        ),
        lambda: Head(width, vocabulary, bias=False, **common),
    )
    check(
        parallel,
        oracle,
        inputs=(ctx.randn(2, 24, width),),
        input_layouts=Shard(1) if split else Replicate(),
        output_layouts=Replicate() if gather_output else Shard(2),
        param_layouts={"weight": Shard(0)},
    )


@pytest.mark.parametrize(
    ("width", "outputs", "weight_scale", "split"),
    [pytest.param(4, 4, 0.25, False, id="internlm"), pytest.param(32, 6, 3.0, True, id="sp")],
)
def test_reward_head_starts_from_rank_0(ctx, width, outputs, weight_scale, split):
    common = {"weight_scale": weight_scale, "device": ctx.device, "dtype": ctx.dtype}
    x, seed = ctx.randn(2, 24, width), int(torch.randint(2**31, ()))
    torch.manual_seed(seed + ctx.rank)
    parallel = RewardHead(width, outputs, sequence_parallel=split, **common)
    torch.manual_seed(seed)
    tokens = Shard(1) if split else Replicate()
    check(
        parallel, Head(width, outputs, **common), (x,), input_layouts=tokens, output_layouts=tokens
    )
