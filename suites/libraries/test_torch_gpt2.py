"""GPT-2 under DDP and ZeroRedundancyOptimizer."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from hugging_face_models import distilgpt2, gpt2, logits, next_token_loss
from library_case import ADAMW, DTYPES, tokens
from torch.nn.parallel import DistributedDataParallel

from parcheck import Shard, check, check_training, dist_test

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*is deprecated")  # in torch's own code


def check_ddp_and_zero_redundancy(ctx, oracle):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(deepcopy(oracle))
    first, *batches = (tokens(ctx, oracle.config.vocab_size) for _ in range(4))
    rows = {"input_layouts": Shard(0)}
    check(model, oracle, (first,), call=logits, output_layouts=Shard(0), grad_average=True, **rows)
    sharded = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, **ADAMW.keywords)
    optimizers = {"optimizer": ADAMW, "parallel_optimizer": sharded}
    check_training(model, oracle, batches, loss=next_token_loss, **optimizers, **rows)


@dist_test(world=2, dtype=DTYPES)
def test_gpt2(ctx):
    check_ddp_and_zero_redundancy(ctx, gpt2(ctx))


@dist_test(world=2, dtype="float32", timeout=900, fresh=True)  # fresh: gives the memory back
def test_distilgpt2_with_its_real_weights(ctx):
    check_ddp_and_zero_redundancy(ctx, distilgpt2(ctx))
