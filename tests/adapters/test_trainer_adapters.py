"""The adapters beyond the library suite: other set-ups, faults that must show, and wrong calls."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

from parcheck import Mismatch, OnRank, Shard, UsageError, check_training, dist_test
from parcheck.adapters import DeepSpeedTrainer, PipelineTrainer

ADAMW = partial(torch.optim.AdamW, lr=0.02)


def four_layers(ctx):
    layers = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
    return nn.Sequential(*layers).to(ctx.device, ctx.dtype)


def loss(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1].float())


def train(ctx, trainer, oracle, **options):
    batches = [(ctx.randn(8, 8).detach(), ctx.randn(8, 8).detach()) for _ in range(2)]
    return check_training(trainer, oracle, batches, loss=loss, optimizer=ADAMW, **options)


def interleaved(ctx, oracle, clip=None, **options):
    stages = [
        pipelining.PipelineStage(deepcopy(oracle[n : n + 1]), n, 4, ctx.device)
        for n in (ctx.rank, ctx.rank + 2)
    ]
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_fn=F.mse_loss, **options)
    return PipelineTrainer(schedule, stages, ADAMW, clip=clip)


def clip_over_stages(parameters):
    squares = nn.utils.get_total_norm([p.grad for p in parameters]).square()
    dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(parameters, 0.01, squares.sqrt())
    return squares.sqrt()


@pytest.mark.filterwarnings("ignore:at world 2 alone")
@dist_test(world=2)
def test_two_stages_a_rank_clipped_together(ctx):
    oracle = four_layers(ctx)
    trainer = interleaved(ctx, oracle, clip_over_stages)
    assert train(ctx, trainer, oracle, loss_layout=OnRank(-1), clip=0.01)[0].norm > 0.01


@dist_test(world=2)
def test_a_pipelines_faults_show(ctx):
    oracle = four_layers(ctx)
    with pytest.raises(Mismatch) as summed:
        train(ctx, interleaved(ctx, oracle, scale_grads=False), oracle, loss_layout=OnRank(-1))
    assert "gradient of 0.0.weight" in summed.value.tensors

    by_own_norm = interleaved(ctx, oracle, partial(nn.utils.clip_grad_norm_, max_norm=0.01))
    with pytest.raises(Mismatch) as clipped:
        train(ctx, by_own_norm, oracle, loss_layout=OnRank(-1), clip=0.01)
    assert clipped.value.tensors == ("gradient norm",)


@dist_test(world=2)
def test_a_pipelines_wrong_calls(ctx):
    oracle = four_layers(ctx)
    trainer = interleaved(ctx, oracle)
    with pytest.raises(UsageError, match="leave out accumulate="):
        train(ctx, trainer, oracle, accumulate=2)
    with pytest.raises(UsageError, match=r"\(\*inputs, target\), not a Tensor"):
        trainer.backward([torch.ones(8, 8)])
    renamed = [pipelining.PipelineStage(nn.Linear(8, 8), n, 4, ctx.device) for n in (0, 2)]
    with pytest.raises(UsageError, match="each have a parameter called 'weight'"):
        PipelineTrainer(trainer.schedule, renamed, ADAMW)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@dist_test(world=2, fresh=True)
def test_deepspeed_set_ups(ctx, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", ctx.device.type)
    monkeypatch.setenv("LOCAL_RANK", str(ctx.device.index or 0))
    deepspeed = pytest.importorskip("deepspeed", reason="pip install deepspeed ninja")
    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
    # It asks for a CPU with fast float16, but torch computes it on any.
    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)

    def run(stage, dtype=torch.float32, clip=0.01, **config):
        oracle = four_layers(ctx).to(dtype)
        oracle[1][0].weight.requires_grad_(False)
        model = deepcopy(oracle)
        config = {"train_batch_size": 8, "gradient_clipping": 0.01, **config}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 4096}
        optimizer = ADAMW([p for p in model.parameters() if p.requires_grad])
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        batches = [tuple(ctx.randn(8, 8).detach().to(dtype) for _ in "xy") for _ in range(3)]
        options = {"loss": loss, "optimizer": ADAMW, "input_layouts": Shard(0), "clip": clip}
        return check_training(DeepSpeedTrainer(engine, loss), oracle, batches, **options)

    for stage in 0, 1, 2, 3:
        assert not any(step.skipped for step in run(stage))
    for stage in 1, 2, 3:  # at stage 0, release 0.20.3 takes out a loss scale that it never put in
        scaled = {"enabled": True, "initial_scale_power": 10}
        assert not any(step.skipped for step in run(stage, torch.float16, fp16=scaled))
    with pytest.raises(UsageError, match="pass clip=1e-09"):
        run(2, clip=None, gradient_clipping=1e-9)
    run(2, clip=None, gradient_clipping=1e3)  # which clips nothing
    with pytest.raises(UsageError, match="pass accumulate=2"):
        run(2, gradient_accumulation_steps=2)
    with pytest.raises(UsageError, match="not a tuple"):
        DeepSpeedTrainer((None, None, None, None), loss)
