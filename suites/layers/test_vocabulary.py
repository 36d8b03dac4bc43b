"""Vocabulary-parallel embedding and cross-entropy."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_oracles import seeded_alike
from torch import nn

from parcheck import Replicate, Shard, check
from parcheck.kernels import VocabParallelEmbedding, vocab_parallel_cross_entropy

pytestmark = pytest.mark.dist_test(world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"])


def every_token(vocabulary, device):
    """(2, 48) ids in which each occurs, so the first and last of every rank's piece do."""
    return (torch.randperm(96) % vocabulary).view(2, 48).to(device)


# 13 is cut unevenly from world 2, and leaves a rank nothing at world 8.
@pytest.mark.parametrize(
    ("vocabulary", "padding_idx", "split"),
    [
        pytest.param(48, None, False, id="even"),
        pytest.param(13, -2, False, id="uneven-padding"),
        pytest.param(53, 30, True, id="sp-padding"),
    ],
)
def test_embedding(ctx, vocabulary, padding_idx, split):
    arguments, placement = (vocabulary, 16, padding_idx), {"device": ctx.device, "dtype": ctx.dtype}
    parallel, oracle = seeded_alike(
        lambda: VocabParallelEmbedding(*arguments, sequence_parallel=split, **placement),
        lambda: nn.Embedding(*arguments, **placement),
    )
    check(
        parallel,
        oracle,
        inputs=(every_token(vocabulary, ctx.device),),
        output_layouts=Shard(1) if split else Replicate(),
        param_layouts={"weight": Shard(0)},
    )


def cross_entropy(logits, target, **options):
    # Computed in float32, as training does, which keeps the noise and so the allowance small.
    loss = F.cross_entropy(logits.float().movedim(-1, 1), target, **options)
    return loss.to(logits.dtype)


def check_loss(ctx, size, *, shift=0, known=True, golden=None, **options):
    logits = (2 * torch.randn(2, 48, size) + shift).to(ctx.device, ctx.dtype).requires_grad_()
    target = every_token(size, ctx.device)
    target[0, 3:11] = options.get("ignore_index", -100)
    check(
        partial(vocab_parallel_cross_entropy, vocabulary=size if known else None, **options),
        oracle=partial(cross_entropy, **options),
        inputs=(logits, target),
        input_layouts=(Shard(2), Replicate()),
        golden=golden,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(ctx, reduction):
    check_loss(ctx, 48, reduction=reduction)


def test_cross_entropy_smoothed_over_an_uneven_vocabulary(ctx):
    # Negative logits, beside which a shorter piece padded with zeros would stand out.
    options = {"label_smoothing": 0.2, "ignore_index": 5, "reduction": "none"}
    check_loss(ctx, 13, shift=-4, known=False, **options)


def test_cross_entropy_of_logits_whose_exponentials_overflow(ctx):
    check_loss(ctx, 53, shift=100, reduction="none")


def test_cross_entropy_golden(ctx):
    torch.manual_seed(0)  # a golden's inputs must not follow --seed
    check_loss(ctx, 23, label_smoothing=0.1, golden="layers/cross-entropy")
