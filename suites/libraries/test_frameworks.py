"""Models as frameworks load and wrap them: from_pretrained, generate, accelerate and Fabric."""

from copy import deepcopy

import pytest
import torch.distributed as dist
from hugging_face_models import Llama, llama, logits
from library_case import ADAMW, need, placed, tokens
from torch import nn

from parcheck import Shard, check, check_training, dist_test


@pytest.fixture
def loaded(ctx, tmp_path):
    """One checkpoint, loaded under its own tensor-parallel plan and on one device."""
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.distributed import DistributedConfig

    llama(ctx).save_pretrained(tmp_path, is_main_process=ctx.rank == 0)
    dist.barrier()
    parallel = Llama.from_pretrained(
        tmp_path, distributed_config=DistributedConfig(tp_size=ctx.world)
    )
    return parallel, Llama.from_pretrained(tmp_path).to(ctx.device)


@dist_test(world=2)
def test_from_pretrained_with_tensor_parallelism(ctx, loaded):
    check(*(model.train() for model in loaded), (tokens(ctx),), call=logits)


@dist_test(world=2)
def test_generate(ctx, loaded):
    def generate(model, prompt):
        options = {"do_sample": False, "use_cache": True, "return_dict_in_generate": True}
        result = model.generate(prompt, max_new_tokens=4, output_logits=True, **options)
        return result.sequences, result.logits

    check(*loaded, (tokens(ctx),), call=generate, backward=False)


def train(ctx, model, oracle, **options):
    check_training(
        model,
        oracle,
        [ctx.randn(8, 16).detach() for _ in range(3)],
        loss=lambda model, x: model(x).square().mean(),
        optimizer=ADAMW,
        input_layouts=Shard(0),
        **options,
    )


def mlp(ctx):
    return placed(ctx, nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)))


@dist_test(world=2, fresh=True)  # accelerate keeps its state in the process
def test_accelerate(ctx):
    accelerator = need("accelerate", "accelerate").Accelerator(cpu=ctx.device.type == "cpu")
    oracle = mlp(ctx)
    model = deepcopy(oracle)
    model, optimizer = accelerator.prepare(model, ADAMW(model.parameters()))
    train(ctx, model, oracle, parallel_optimizer=lambda _: optimizer)


@dist_test(world=2, fresh=True)
def test_fabric(ctx):
    fabric = need("lightning.fabric", "lightning")
    strategy = fabric.strategies.DDPStrategy(parallel_devices=[ctx.device] * ctx.world)
    runner = fabric.Fabric(accelerator=ctx.device.type, devices=ctx.world, strategy=strategy)
    runner.launch()
    oracle = mlp(ctx)
    model = deepcopy(oracle)
    model, optimizer = runner.setup(model, ADAMW(model.parameters()))
    train(ctx, model, oracle, parallel_optimizer=lambda _: optimizer)
