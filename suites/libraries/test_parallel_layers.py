"""megatron-core's and fairscale's embedding, column and row layers: shards as plain tensors."""

import pytest
import torch
import torch.nn.functional as F
from library_case import ADAMW, DTYPES, VOCABULARY, need, three_batches, tokens
from torch import nn

from parcheck import Shard, check, check_training, dist_test

WIDTH, HIDDEN = 32, 48


class Layers(nn.Module):
    def __init__(self, embedding, column, row):
        super().__init__()
        self.embedding, self.column, self.row = embedding, column, row

    def forward(self, ids):
        return output_of(self.row(F.gelu(output_of(self.column(self.embedding(ids))))))


def output_of(result):
    """Megatron's linear layers return (output, bias)."""
    return result[0] if isinstance(result, tuple) else result


def plain(ctx):
    layers = (
        nn.Embedding(VOCABULARY, WIDTH),
        nn.Linear(WIDTH, HIDDEN),
        nn.Linear(HIDDEN, VOCABULARY),
    )
    return Layers(*layers).to(ctx.device, ctx.dtype)


def loss(model, batch):
    ids, labels = batch
    return F.cross_entropy(model(ids).float().flatten(0, 1), labels.flatten())


@pytest.fixture
def megatron(ctx, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # or it warns
    core = need("megatron.core", "megatron-core")
    core.parallel_state.initialize_model_parallel(tensor_model_parallel_size=ctx.world)
    config = core.ModelParallelConfig(use_cpu_initialization=True, params_dtype=ctx.dtype)
    group = core.parallel_state.get_tensor_model_parallel_group()
    common = {"config": config, "init_method": nn.init.normal_, "tp_group": group}
    layers = core.tensor_parallel
    yield Layers(
        layers.VocabParallelEmbedding(VOCABULARY, WIDTH, **common),
        layers.ColumnParallelLinear(WIDTH, HIDDEN, **common),
        layers.RowParallelLinear(
            HIDDEN, VOCABULARY, bias=True, input_is_parallel=True, skip_bias_add=False, **common
        ),
    ).to(ctx.device)
    core.parallel_state.destroy_model_parallel()


@pytest.fixture
def fairscale(ctx):
    layers = need("fairscale.nn.model_parallel", "fairscale")
    layers.initialize_model_parallel(ctx.world)
    yield Layers(
        layers.VocabParallelEmbedding(VOCABULARY, WIDTH),
        layers.ColumnParallelLinear(WIDTH, HIDDEN, gather_output=False),
        layers.RowParallelLinear(HIDDEN, VOCABULARY, input_is_parallel=True),
    ).to(ctx.device, ctx.dtype)
    layers.destroy_model_parallel()


@pytest.mark.filterwarnings("ignore:.*tp_group is None")  # in Megatron's own code
@dist_test(world=2, dtype=DTYPES)
def test_megatron_layers(ctx, megatron):
    oracle = plain(ctx)
    layouts = {"embedding.weight": Shard(0), "column.*": Shard(0), "row.weight": Shard(1)}
    check(megatron, oracle, (tokens(ctx),), param_layouts=layouts, load=True)
    batches = three_batches(ctx)
    check_training(megatron, oracle, batches, loss=loss, optimizer=ADAMW, param_layouts=layouts)


@dist_test(world=2, dtype=DTYPES)
def test_fairscale_layers(ctx, fairscale):
    oracle = plain(ctx)
    with torch.no_grad():  # as a checkpoint converter would
        for ours, whole in zip(fairscale.parameters(), oracle.parameters(), strict=True):
            cut = [dim for dim, size in enumerate(ours.shape) if size != whole.shape[dim]]
            ours.copy_(whole.chunk(ctx.world, cut[0])[ctx.rank] if cut else whole)
    # No layouts are declared: they are worked out from the values.
    check(fairscale, oracle, (tokens(ctx),))
    check_training(fairscale, oracle, three_batches(ctx), loss=loss, optimizer=ADAMW)
