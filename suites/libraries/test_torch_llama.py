"""Hugging Face models under DTensor, FSDP2, torch.compile and torch.distributed.checkpoint."""

from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hugging_face_models import llama, logits, mixtral, next_token_loss
from library_case import ADAMW, DTYPES, three_batches, tokens
from llama_plans import fsdp, tensor_parallel
from torch.distributed.fsdp import MixedPrecisionPolicy

from parcheck import Mismatch, Shard, check, check_training, dist_test

TRAINING = {"loss": next_token_loss, "optimizer": ADAMW}
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0), "grad_average": True}


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tensor", "sequence"])
@dist_test(world=2, dtype=DTYPES)
def test_llama_tensor_parallel(ctx, sequence_parallel):
    oracle = llama(ctx)
    model = tensor_parallel(oracle, ctx.mesh, sequence_parallel)
    check(model, oracle, (tokens(ctx),), call=logits)
    check_training(model, oracle, three_batches(ctx), **TRAINING)


@dist_test(world=2, dtype="bfloat16")
def test_attention_matters_to_this_llama(ctx):
    """With the default initialization a doubled softmax scale would be lost in the rounding."""
    oracle = llama(ctx)
    model = deepcopy(oracle)
    for layer in model.model.layers:
        layer.self_attn.scaling *= 1.2
    with pytest.raises(Mismatch):
        check(model, oracle, (tokens(ctx),), call=logits, backward=False)


@dist_test(world=2, dtype=DTYPES)
def test_llama_fsdp(ctx):
    oracle = llama(ctx)
    model = fsdp(deepcopy(oracle), ctx.mesh)
    check(model, oracle, (tokens(ctx),), call=logits, **ROWS)
    batches = three_batches(ctx)
    check_training(model, oracle, batches, input_layouts=Shard(0), clip=0.5, **TRAINING)


@dist_test(world=2, dtype="float32")
def test_llama_fsdp_mixed_precision(ctx):
    oracle, half = llama(ctx), torch.bfloat16
    policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32)
    model = fsdp(deepcopy(oracle), ctx.mesh, mp_policy=policy)
    check(model, oracle, (tokens(ctx),), call=logits, compute_dtype=half, **ROWS)
    batches = three_batches(ctx)
    check_training(model, oracle, batches, input_layouts=Shard(0), compute_dtype=half, **TRAINING)


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* view")  # nothing writes to the logits
@dist_test(mesh={"dp": 2, "tp": 2}, dtype=DTYPES)
def test_llama_fsdp_and_tensor_parallel(ctx):
    oracle, rows = llama(ctx), Shard(0, axis="dp")
    model = fsdp(tensor_parallel(oracle, ctx.mesh["tp"], sequence_parallel=True), ctx.mesh["dp"])
    layouts = {"input_layouts": rows, "output_layouts": rows, "grad_average": "dp"}
    check(model, oracle, (tokens(ctx),), call=logits, **layouts)
    check_training(model, oracle, three_batches(ctx), input_layouts=rows, **TRAINING)


@dist_test(world=2, dtype=DTYPES)
def test_mixtral_fsdp(ctx):
    oracle = mixtral(ctx)
    model = fsdp(deepcopy(oracle), ctx.mesh)
    check(model, oracle, (tokens(ctx),), call=logits, **ROWS)
    check_training(model, oracle, three_batches(ctx), input_layouts=Shard(0), **TRAINING)


@dist_test(world=2, dtype=DTYPES)
def test_llama_compiled(ctx):
    oracle = llama(ctx)
    model = tensor_parallel(oracle, ctx.mesh)
    for layer in model.model.layers:
        layer.mlp.compile(backend="aot_eager", fullgraph=True)
    check(model, oracle, (tokens(ctx),), call=logits)
    check_training(model, oracle, three_batches(ctx), **TRAINING)


@dist_test(world=2, dtype=DTYPES)
def test_checkpoint_saved_under_fsdp_loads_under_tensor_parallel(ctx, tmp_path):
    oracle = llama(ctx)
    dcp.save(fsdp(deepcopy(oracle), ctx.mesh).state_dict(), checkpoint_id=tmp_path)
    model = tensor_parallel(llama(ctx), ctx.mesh)  # with other weights
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    check(model, oracle, (tokens(ctx),), call=logits)
    check_training(model, oracle, three_batches(ctx), **TRAINING)
