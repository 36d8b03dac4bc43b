"""A whole GPT trains under tensor, sequence and ring parallelism and ZeRO-2 as on one device."""

from functools import partial

import torch
import torch.distributed as dist
from gpt_models import VOCABULARY, ParallelGPT, PlainGPT

from parcheck import (
    Flat,
    OnRank,
    Packed,
    Partial,
    Replicate,
    Shard,
    Zigzag,
    assert_replicated,
    check,
    check_training,
    dist_test,
    randomize,
)
from parcheck.adapters import ZeroTrainer
from parcheck.kernels import LossScale, ZeroOptimizer

DTYPES = ["float32", "float16", "bfloat16"]
DATA = ("dp", "ring")  # the ranks that hold the same weights and see different tokens
TOKENS = Shard(0, axis="dp") & Zigzag(1, axis="ring")
WEIGHTS = {
    "embedding.weight": Shard(0, axis="tp"),
    "head.weight": Shard(0, axis="tp"),
    "*.qkv.*": Packed(0, 3, axis="tp"),
    "*.gate_up.weight": Packed(0, 2, axis="tp"),
    "*.out.weight": Shard(1, axis="tp"),
    "*.out.bias": OnRank(0, axis="tp"),
    "*.down.weight": Shard(1, axis="tp"),
    "*norm*": Replicate(),
}


def batch(ctx, rows=4, length=48):
    text = torch.randint(VOCABULARY, (rows, length + 1)).to(ctx.device)
    positions = torch.arange(length, device=ctx.device).repeat(rows, 1)
    ignored = positions < 3 * torch.arange(rows, device=ctx.device).unsqueeze(1)
    return text[:, :-1], positions, text[:, 1:].masked_fill(ignored, -100)


def loss(gpt, tokens):
    return gpt(*tokens)


def checked_models(ctx, **options):
    """Both models with one set of weights, once a pass without ZeRO has been found right."""
    oracle, tokens = randomize(PlainGPT()).to(ctx.device, ctx.dtype), batch(ctx)
    model = ParallelGPT(ctx.group("tp"), ctx.group("ring")).to(ctx.device, ctx.dtype)
    summed_later = Replicate(axis=DATA, grad=Partial(axis=DATA))
    check(
        model,
        oracle,
        tokens,
        input_layouts=TOKENS,
        output_layouts=Partial("avg", axis=DATA),
        param_layouts={name: layout & summed_later for name, layout in WEIGHTS.items()},
        load=True,
        **options,
    )
    model.zero_grad()
    return model, oracle


def train(ctx, steps):
    model, oracle = checked_models(ctx)
    data_group, _ = dist.new_subgroups_by_enumeration(ctx.mesh.mesh.flatten(0, 1).T.tolist())
    adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    zero = ZeroOptimizer(
        model.parameters(),
        adamw,
        stage=2,
        group=data_group,
        model_group=ctx.group("tp"),
        loss_scale=LossScale(1024),
        bucket_bytes=2**14,
    )
    norms = [parameter for name, parameter in model.named_parameters() if "norm" in name]
    check_training(
        ZeroTrainer(model, zero, loss, clip=0.25, replicated=norms),
        oracle,
        [batch(ctx) for _ in range(steps)],
        loss=loss,
        optimizer=adamw,
        clip=0.25,
        input_layouts=TOKENS,
        param_layouts={name: layout & Flat(axis=DATA) for name, layout in WEIGHTS.items()},
    )
    # The next step would have shown whether the last one's weights reached the model.
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert_replicated(weights, mesh=data_group)
    for parameter, shard in zero.shards.items():
        own = parameter.flatten()[data_group.rank() * len(shard) :][: len(shard)]
        assert torch.equal(own, shard[: len(own)].to(ctx.dtype))


@dist_test(mesh={"dp": 2, "ring": 2, "tp": 2}, dtype=DTYPES, timeout=300)
def test_five_steps_with_every_parallelism(ctx):
    train(ctx, steps=5)


@dist_test(world=[1, 2, 3, 4, 8], mesh={"dp": 1, "ring": -1, "tp": 1}, dtype=DTYPES)
def test_a_ring_of_any_length_under_zero(ctx):
    train(ctx, steps=2)


@dist_test(mesh={"dp": 1, "ring": 2, "tp": 2}, dtype=DTYPES)
def test_golden_gradients(ctx):
    torch.manual_seed(0)
    checked_models(ctx, golden="model/gpt")
