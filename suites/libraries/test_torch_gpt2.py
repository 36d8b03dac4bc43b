"""GPT-2 under DDP and ZeroRedundancyOptimizer."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from hugging_face_models import distilgpt2, gpt2, logits, next_token_loss
from library_case import ADAMW, DTYPES, three_batches, tokens
from torch.nn.parallel import DistributedDataParallel as DDP

from parcheck import Shard, check, check_training, dist_test

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*is deprecated")  # in torch's own code
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0), "grad_average": True}


def train_with_zero_redundancy(model, oracle, batches):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    sharded = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, **ADAMW.keywords)
    step = {"loss": next_token_loss, "optimizer": ADAMW, "parallel_optimizer": sharded}
    check_training(model, oracle, batches, input_layouts=Shard(0), **step)


@dist_test(world=2, dtype=DTYPES)
def test_gpt2(ctx):
    oracle = gpt2(ctx)
    model = DDP(deepcopy(oracle))
    torch.manual_seed(ctx.rank)  # each rank's dropout is its own
    check(model, oracle, (tokens(ctx),), call=logits, **ROWS)
    train_with_zero_redundancy(model, oracle, three_batches(ctx))


@dist_test(world=2, dtype="float32", timeout=600, fresh=True)  # fresh: to give the memory back
def test_distilgpt2_with_its_real_weights(ctx):
    oracle = distilgpt2(ctx)
    check(DDP(deepcopy(oracle)), oracle, (ctx.randint(50_257, (4, 8)),), call=logits, **ROWS)
    # Steps of all 82M weights take a minute and 10 GiB: train a block and the first tokens.
    del oracle.transformer.h[1:]
    oracle.resize_token_embeddings(1024)
    train_with_zero_redundancy(DDP(deepcopy(oracle)), oracle, three_batches(ctx, 1024))
