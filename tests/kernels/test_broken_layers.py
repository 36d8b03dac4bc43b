"""Break each layer, and see the bundled suite's own test fail in every dtype."""

import pytest

from parcheck import Mismatch
from parcheck.kernels import (
    ColumnParallelLinear,
    LMHead,
    ParallelDropout,
    ParallelMHA,
    ParallelRMSNorm,
    RewardHead,
    RowParallelLinear,
    TransformerBlock,
    VocabParallelEmbedding,
    vocab_parallel_cross_entropy,
)
from parcheck.kernels.layers import vocabulary

DTYPES = ["float32", "float16", "bfloat16"]
pytestmark = [pytest.mark.dist_test(world=4, dtype=DTYPES), pytest.mark.usefixtures("no_search")]

BLOCK = "test_block", "test_block", False, True
LM_HEAD = "test_heads", "test_lm_head", 32, 53, 3.0, True, True
REWARD_HEAD = "test_heads", "test_reward_head_starts_from_rank_0", 32, 6, 3.0, True
EMBEDDING = "test_vocabulary", "test_embedding", 13, -2, False
SMOOTHED = "test_vocabulary", "test_cross_entropy_smoothed_over_an_uneven_vocabulary"

IDENTITY = TransformerBlock.forward, "return self._compute(x, cu_seqlens, indexes)", "return 1 * x"
UPSTREAM_GRADIENT = (
    TransformerBlock.forward,
    "return self._compute(x, cu_seqlens, indexes)",
    "return self._compute(x.detach(), cu_seqlens, indexes) + (x - x.detach())",
)

# name: (function, old source, new source, the suite's test, a tensor that must be wrong)
BREAKAGES = {
    "column: input gradient not summed": (
        ColumnParallelLinear.project, "copy(x, self.group)", "x",
        ("test_linear", "test_column", 48, False), "gradient of input 0",
    ),
    "row: bias on every rank": (
        RowParallelLinear.__init__, "else None", "else whole.bias.detach()",
        ("test_linear", "test_row", 13, True), "output",
    ),
    "block: the identity": (*IDENTITY, BLOCK, "output"),
    "block: its gradient is the upstream one": (*UPSTREAM_GRADIENT, BLOCK, "gradient of input 0"),
    "block: norm gradient not summed": (
        ParallelRMSNorm.forward, "copy(weight, self.group)", "weight",
        BLOCK, "gradient of norm1.weight",
    ),
    "block: documents ignored": (
        ParallelMHA.forward, "cu_seqlens=cu_seqlens)", "cu_seqlens=None)",
        BLOCK, "output",
    ),
    "block: indexes ignored": (
        TransformerBlock._compute, "indexes=indexes", "indexes=None",
        BLOCK, "output",
    ),
    "block: gate and up swapped": (
        TransformerBlock._compute, "gate, up =", "up, gate =",
        BLOCK, "output",
    ),
    "dropout: another mask on recomputation": (
        TransformerBlock.forward, "use_reentrant=False",
        "use_reentrant=False, preserve_rng_state=False",
        ("test_block", "test_dropout", True, True), "gradient of input 0",
    ),
    "lm head: weight_scale ignored": (
        LMHead.forward, "self.weight_scale", "1",
        LM_HEAD, "gradient of weight",
    ),
    "lm head: weight_scale changes the forward": (
        LMHead.forward, "_ScaleGradient.apply(self.weight, self.weight_scale)",
        "self.weight * self.weight_scale",
        LM_HEAD, "output",
    ),
    "lm head: right only when not sharded": (
        ColumnParallelLinear.project, "x = all_gather(", "x = gather(",
        LM_HEAD, "gradient of input 0",
    ),
    "reward head: not broadcast": (
        RewardHead.__init__, "> 1", "> 99",
        REWARD_HEAD, "weight weight",
    ),
    "reward head: weight gradient not summed": (
        RewardHead.forward, "copy(weight, self.group)", "weight",
        REWARD_HEAD, "gradient of weight",
    ),
    "embedding: the padding row learns": (
        VocabParallelEmbedding.forward, ", self.padding_row", "",
        EMBEDDING, "gradient of weight",
    ),
    "embedding: each rank's first row is dropped": (
        vocabulary._own_rows, "ids >= first", "ids > first",
        EMBEDDING, "output",
    ),
    "loss: ignored tokens counted in the mean": (
        vocab_parallel_cross_entropy, "counted.sum()", "counted.numel()",
        ("test_vocabulary", "test_cross_entropy", "mean"), "output",
    ),
    "loss: smoothed over the local vocabulary": (
        vocabulary._CrossEntropy.backward, "/ ctx.vocabulary", "/ logits.size(-1)",
        SMOOTHED, "gradient of input 0",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BREAKAGES)
def test_the_suite_fails(ctx, mutate, suite, name):
    function, old, new, (module, test, *arguments), wrong = BREAKAGES[name]
    mutate(function, old, new)
    with pytest.raises(Mismatch) as caught:
        getattr(suite(f"layers/{module}"), test)(ctx, *arguments)
    assert wrong in caught.value.tensors


@pytest.mark.parametrize(
    ("stream", "split", "cause"),
    [("0", True, "identical-shards"), ("place(group)[0]", False, "replicas-differ")],
)
def test_dropout_seeded_wrongly_fails(ctx, mutate, suite, stream, split, cause):
    mutate(ParallelDropout.__init__, "place(group)[0] if sharded else 0", stream)
    with pytest.raises(Mismatch) as caught:
        suite("layers/test_block").test_dropout(ctx, False, split)
    assert caught.value.cause == cause


def test_unscaled_init_fails(ctx, mutate, suite):
    mutate(TransformerBlock.__init__, "(2 * depth)", "depth")
    with pytest.raises(AssertionError, match=r"0\.025"):
        suite("layers/test_block").test_depth_scaled_init(ctx)


@pytest.mark.dist_test(world=4, dtype=DTYPES[1:])
def test_a_residual_rounded_to_16_bits_fails(ctx, mutate, suite):
    mutate(
        TransformerBlock._compute,
        "gate, up =",
        "x = x.to(self.down.weight.dtype).float(); gate, up =",
    )
    with pytest.raises(Mismatch):
        suite("layers/test_block").test_fp32_residual(ctx)


@pytest.mark.dist_test(world=8, dtype=DTYPES, mesh={"replica": 4, "tp": 2})
@pytest.mark.parametrize("hole", [IDENTITY, UPSTREAM_GRADIENT], ids=["identity", "upstream"])
def test_what_internlm_passes_fails_at_its_own_size(ctx, mutate, suite, hole):
    mutate(*hole)
    with pytest.raises(Mismatch):
        suite("layers/test_block").test_internlm_case(ctx)
