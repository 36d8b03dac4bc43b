"""Faults in published code. A test fails if its fault is fixed, or is found to be another one."""

from contextlib import contextmanager
from functools import partial

import pytest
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
