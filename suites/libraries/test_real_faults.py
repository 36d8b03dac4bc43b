"""Faults in published code. A test fails if its fault is fixed, or is found to be another one."""

from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hugging_face_models import llama, logits
from library_case import DTYPES, need, tokens
from llama_plans import tensor_parallel

from parcheck import Mismatch, Shard, check, dist_test


def known_fault(reason):
    return pytest.mark.xfail(reason=reason, raises=Mismatch, strict=True)


@contextmanager
def failing(cause, *tensors):
    """Lets only that Mismatch through. Any other becomes a plain, unexpected AssertionError."""
    try:
        yield
    except Mismatch as mismatch:
        assert (mismatch.cause, mismatch.tensors) == (cause, tensors)
        raise


def attention(q, k, v):
    """On (batch, sequence, heads, head) tensors."""
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


@known_fault("ring-attention-pytorch 0.5.20 returns wrong gradients for k and v")
@dist_test(world=4, dtype="float32")
def test_ring_attention_pytorch(ctx):
    library = need("ring_attention_pytorch", "ring-attention-pytorch==0.5.20")
    ring = partial(library.ring_flash_attn, ring_reduce_col=True, bucket_size=8)
    qkv = {name: ctx.randn(2, 64, 2, 16) for name in "qkv"}
    with failing("wrong-backward", "gradient of k", "gradient of v"):
        check(ring, attention, qkv, input_layouts=Shard(1), output_layouts=Shard(1))


@known_fault("parallelize_module unties the embedding from the head")
@dist_test(world=2, dtype=DTYPES)
def test_tied_embeddings_under_parallelize_module(ctx):
    oracle = llama(ctx, tie_word_embeddings=True)
    model = tensor_parallel(oracle, ctx.mesh)
    halves = "gradient of model.embed_tokens.weight", "gradient of lm_head.weight"
    with failing("untied-weights", *halves):
        check(model, oracle, (tokens(ctx),), call=logits)


def tiled_loss(ctx, monkeypatch, length, **options):
    """Holds DeepSpeed's mean loss over 4 tiles to the mean over all the tokens."""
    monkeypatch.setenv("DS_ACCELERATOR", ctx.device.type)
    need("deepspeed", "deepspeed==0.20.4")
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

    def loss(head, x, labels):
        return F.cross_entropy(head(x).flatten(0, -2), labels.flatten())

    def tiled(head, x, labels):
        return TiledFusedLogitsLoss.apply(loss, head, x, labels, None, 4, [head.weight], "mean")

    oracle = torch.nn.Linear(8, 16, bias=False, device=ctx.device)
    inputs = ctx.randn(1, length, 8), ctx.randint(16, (1, length))
    check(deepcopy(oracle), oracle, inputs, call=loss, parallel_call=tiled, **options)


@known_fault("DeepSpeed 0.20.4's TiledFusedLogitsLoss ignores grad_output for the weights")
@dist_test(world=1)
def test_tiled_loss_under_another_grad_output(ctx, monkeypatch):
    with failing("wrong-backward", "gradient of weight"):
        tiled_loss(ctx, monkeypatch, 8)


@known_fault("DeepSpeed 0.20.4's TiledFusedLogitsLoss divides by more tiles than it makes")
@dist_test(world=1)
def test_tiled_loss_with_fewer_tiles_than_asked_for(ctx, monkeypatch):
    with failing("scaled", "gradient of input 0", "gradient of weight"):
        tiled_loss(ctx, monkeypatch, 6, grad_outputs=1.0)
