"""What the library tests share: their data, their optimizer, and the skip for a missing package."""

from functools import partial

import pytest
import torch

from parcheck import randomize

DTYPES = ["float32", "bfloat16"]
VOCABULARY = 96
# This rate moves bfloat16 weights that have no masters. foreach, the default on a GPU, refuses a
# model that is only partly DTensors.
ADAMW = partial(torch.optim.AdamW, lr=0.02, foreach=False)


def need(module, package):
    """The module, or a skip that says how to install it."""
    return pytest.importorskip(module, reason=f"needs {module}: pip install {package}")


def placed(ctx, model):
    return randomize(model).to(ctx.device, ctx.dtype)


def tokens(ctx, vocabulary=VOCABULARY):
    return ctx.randint(vocabulary, (8, 12))


def three_batches(ctx, vocabulary=VOCABULARY):
    """Of (ids, labels). Each row has a label fewer than the last, so ranks' counts differ."""
    ignored = torch.ones(8, 12, dtype=torch.bool, device=ctx.device).tril()
    batches = (tokens(ctx, vocabulary) for _ in range(3))
    return [(ids, ids.masked_fill(ignored, -100)) for ids in batches]
