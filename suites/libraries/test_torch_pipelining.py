"""A language model cut into stages by torch.distributed.pipelining."""

from copy import deepcopy

import pytest
import torch.nn.functional as F
from library_case import ADAMW, DTYPES, VOCABULARY, placed, tokens
from torch import nn

from parcheck import OnRank, check_training, dist_test
from parcheck.adapters import PipelineTrainer


def language_model(ctx):
    blocks = (nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", batch_first=True) for _ in "ab")
    return placed(
        ctx, nn.Sequential(nn.Embedding(VOCABULARY, 32), *blocks, nn.Linear(32, VOCABULARY))
    )


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("name", ["GPipe", "1F1B"])
@dist_test(world=4, dtype=DTYPES)
def test_pipeline(ctx, name):
    from torch.distributed import pipelining

    oracle = language_model(ctx)
    layer = deepcopy(oracle[ctx.rank : ctx.rank + 1])  # a slice keeps the whole model's names
    stage = pipelining.PipelineStage(layer, ctx.rank, ctx.world, ctx.device)
    schedule = getattr(pipelining, f"Schedule{name}")(stage, 4, loss_fn=cross_entropy)
    trainer = PipelineTrainer(schedule, stage, ADAMW)
    batches = [(tokens(ctx), tokens(ctx)) for _ in range(3)]
    check_training(trainer, oracle, batches, loss=loss, optimizer=ADAMW, loss_layout=OnRank(-1))
