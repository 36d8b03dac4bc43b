"""Faults of sequence and pipeline parallelism. Each docstring names its report."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fresh_parts import ROWS, data, placed, positions, twins
from torch import nn

from parcheck import OnRank, Shard, check, kernels
from parcheck.catalogue.parts import passed_on

SEQUENCE = {"input_layouts": Shard(1), "output_layouts": Shard(1)}


def qkv(ctx):
    return [data(ctx, 4, 16, 8) for _ in "qkv"]


def windowed(q, k, v, window=None):
    at = torch.arange(q.size(1), device=q.device)
    back = at[:, None] - at
    return F.scaled_dot_product_attention(q, k, v, (back >= 0) & (back < (window or len(at))))


@twins
def test_labels_rolled_within_each_shard(ctx, bug):
    """verl-project/verl#4250: the labels are shifted after the sequence has been split."""

    def parallel(logits, ids):
        whole = ids if bug else kernels.gather(ids, 1)  # fault
        labels = whole.roll(-1, 1) if bug else whole.roll(-1, 1).chunk(2, 1)[ctx.rank]
        return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]

    def oracle(logits, ids):
        return logits.log_softmax(-1).gather(-1, ids.roll(-1, 1)[..., None])[..., 0]

    check(parallel, oracle, (ctx.randn(4, 16, 24), ctx.randint(24, (4, 16))), **SEQUENCE)


def ring(ctx, q, k, v, bias_of):
    """`bias_of(rows, columns)` takes the blocks' first positions."""
    out, lse = torch.zeros_like(q), torch.full_like(q[..., :1], -torch.inf)
    for step in range(ctx.world):
        source = (ctx.rank - step) % ctx.world
        if source <= ctx.rank:
            scores = q @ k.mT / 8**0.5 + bias_of(8 * ctx.rank, 8 * source)
            merged = torch.logaddexp(lse, scores.logsumexp(-1, keepdim=True))
            out, lse = out * (lse - merged).exp() + (scores - merged).exp() @ v, merged
        k, v = passed_on(k), passed_on(v)
    return out


@twins
def test_ring_ignores_the_window(ctx, bug):
    """PrimeIntellect-ai/prime-rl#2828: the ring reads the window under a name that is not set."""
    layer = type("Layer", (), {"sliding_window": 5})

    def bias_of(row, column):
        window = getattr(layer, "window_size_left" if bug else "sliding_window", 16)  # fault
        back = positions(ctx, 8, row)[:, None] - positions(ctx, 8, column)
        return torch.where((back >= 0) & (back < window), 0.0, -1e9)

    check(lambda *x: ring(ctx, *x, bias_of), lambda *x: windowed(*x, 5), qkv(ctx), **SEQUENCE)


@twins
def test_alibi_without_the_chunks_offsets(ctx, bug):
    """NVIDIA/TransformerEngine#1046: the kernel is not told where a chunk lies."""

    def bias_of(row, column):
        back = positions(ctx, 8, row)[:, None] - positions(ctx, 8, column)
        distance = (back - (row - column) if bug else back).abs()  # fault
        return torch.where(back >= 0, -0.25 * distance, -1e9)

    def oracle(q, k, v):
        back = positions(ctx, 16)[:, None] - positions(ctx, 16)
        return F.scaled_dot_product_attention(
            q, k, v, torch.where(back >= 0, -0.25 * back, -1e9).to(q)
        )

    check(lambda *x: ring(ctx, *x, bias_of), oracle, qkv(ctx), **SEQUENCE)


@twins
def test_window_judged_by_the_local_length(ctx, bug):
    """PrimeIntellect-ai/prime-rl#2418: Ulysses drops a window that is longer than one shard."""

    def parallel(q, k, v):
        window = 10 if k.size(1) * (1 if bug else ctx.world) > 10 else None  # fault
        q, k, v = (kernels.all_to_all(each, 0, 1) for each in (q, k, v))
        return kernels.all_to_all(windowed(q, k, v, window), 1, 0)

    check(parallel, lambda *x: windowed(*x, 10), qkv(ctx), **SEQUENCE)


@twins
def test_recurrent_state_restarts(ctx, bug):
    """huggingface/accelerate#4177: each rank starts a linear attention's state from zero."""

    def oracle(q, k, v):
        return torch.einsum("htc,htcd->htd", q, (k[..., None] * v[..., None, :]).cumsum(1))

    def parallel(q, k, v):
        states = (k[..., None] * v[..., None, :]).cumsum(1)
        earlier = kernels.all_gather(states[:, -1:], 1)[:, : ctx.rank].sum(1, keepdim=True)
        states = states if bug else states + earlier  # fault
        return torch.einsum("htc,htcd->htd", q, states)

    check(parallel, oracle, qkv(ctx), **SEQUENCE)


@twins
def test_joint_tokens_under_the_causal_mask(ctx, bug):
    """vllm-project/vllm-omni#4767: the causal mask is laid over the prefix that all should see."""
    prefix = data(ctx, 4, 3, 8)

    def attend(q, k, v, first, shift):
        k, v = (torch.cat([prefix.to(each), each], 1) for each in (k, v))
        mask = positions(ctx, q.size(1), first + shift)[:, None] >= positions(ctx, k.size(1))
        return F.scaled_dot_product_attention(q, k, v, mask)

    def parallel(q, k, v):
        k, v = kernels.all_gather(k, 1), kernels.all_gather(v, 1)
        return attend(q, k, v, 8 * ctx.rank, 0 if bug else 3)  # fault

    check(parallel, lambda *x: attend(*x, 0, 3), qkv(ctx), **SEQUENCE)


def four_layers(ctx):
    return placed(
        ctx, nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
    )


def two_stages(ctx, layers, x):
    if ctx.rank:
        dist.recv(x := torch.empty_like(x), 0)
    for layer in layers:
        x = layer(x)
    if not ctx.rank:
        dist.send(x.detach(), 1)
    return x if ctx.rank else None


def stage_of(ctx, oracle, offset):
    layers = {str(2 * ctx.rank + n): copy.deepcopy(oracle[offset + n]) for n in range(2)}
    return nn.ModuleDict(layers)


@twins
def test_every_stage_gets_the_first_layers(ctx, bug):
    """huggingface/transformers#24381: a converter forgets each stage's offset."""
    oracle = four_layers(ctx)
    stage = stage_of(ctx, oracle, 0 if bug else 2 * ctx.rank)  # fault
    options = {"output_layouts": OnRank(-1), "backward": False}
    check(
        stage,
        oracle,
        data(ctx, 6, 8),
        parallel_call=lambda s, x: two_stages(ctx, s.values(), x),
        **options,
    )


@twins
def test_each_stage_misses_its_last_layer(ctx, bug):
    """oldcpple/MoLink#13: a stage's range of layers ends one too soon."""

    def forward(stage, x):
        return two_stages(ctx, list(stage.values())[: 1 if bug else 2], x)  # fault

    oracle, options = four_layers(ctx), {"output_layouts": OnRank(-1), "backward": False}
    check(
        stage_of(ctx, oracle, 2 * ctx.rank),
        oracle,
        data(ctx, 6, 8),
        parallel_call=forward,
        **options,
    )


class ScaledNorm(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)
        self.register_buffer("scale", torch.tensor(depth**-0.5), persistent=False)

    def forward(self, x):
        return x + self.linear(self.norm(x) * self.scale)  # fault


@twins
def test_buffer_lost_to_meta_initialisation(ctx, bug):
    """allenai/OLMo-core#698: `to_empty` wipes a buffer that only the constructor fills."""
    oracle = placed(ctx, nn.Sequential(ScaledNorm(2), ScaledNorm(3)))
    parallel = copy.deepcopy(oracle)
    for buffer in parallel.buffers() if bug else ():
        buffer.zero_()  # what fresh memory usually holds
    check(parallel, oracle, data(ctx, 12, 8), backward=False, **ROWS)
