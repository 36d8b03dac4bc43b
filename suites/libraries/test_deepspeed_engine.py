"""GPT-2 under DeepSpeed's ZeRO stages, with accumulation and clipping."""

from copy import deepcopy

import pytest
import torch
from hugging_face_models import gpt2, next_token_loss
from library_case import ADAMW, DTYPES, need, three_batches

from parcheck import Shard, check_training, dist_test
from parcheck.adapters import DeepSpeedTrainer


@pytest.fixture
def deepspeed(ctx, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", ctx.device.type)
    monkeypatch.setenv("LOCAL_RANK", str(ctx.device.index or 0))  # ranks may share a GPU
    deepspeed = need("deepspeed", "deepspeed ninja")
    # On the CPU it would compile its own all-reduce for a minute, and then go round gloo with it.
    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
    return deepspeed


@pytest.mark.filterwarnings("ignore:`torch.*is deprecated")  # in DeepSpeed's own code
@pytest.mark.parametrize("stage", [1, 2, 3], ids="stage{}".format)
@dist_test(world=2, dtype=DTYPES, fresh=True)
def test_deepspeed_zero(ctx, deepspeed, stage):
    oracle = gpt2(ctx)
    torch.manual_seed(ctx.rank)  # each rank's dropout is its own
    config = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 4096}
    config["bf16"] = {"enabled": ctx.dtype == torch.bfloat16}
    model = deepcopy(oracle)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=ADAMW(model.parameters()), config=config
    )
    trainer = DeepSpeedTrainer(engine, next_token_loss)
    step = {"loss": next_token_loss, "optimizer": ADAMW, "accumulate": 2, "clip": 0.5}
    check_training(trainer, oracle, three_batches(ctx), input_layouts=Shard(0), **step)
