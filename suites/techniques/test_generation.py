"""Tensor-parallel generation with a KV cache, against an oracle that reads the whole text anew."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from parcheck import Replicate, Shard, check
from parcheck.kernels import all_reduce, gather

pytestmark = pytest.mark.dist_test(world=[2, 4], dtype=["float32", "bfloat16"])

WIDTH, HEAD, VOCABULARY, NEW_TOKENS = 96, 4, 264, 8  # 24 heads, to fit every world
LAYOUTS = {
    **dict.fromkeys(["text", "embedding", "positions"], Replicate()),
    **dict.fromkeys(["query", "key", "value", "unembedding"], Shard(1)),
    "out": Shard(0),
}


def heads(x):
    return x.unflatten(2, (-1, HEAD)).transpose(1, 2)


def generate(pick, text, embedding, positions, query, key, value, out, unembedding):
    for _ in range(NEW_TOKENS):
        x = embedding[text] + positions[: text.size(1)]
        q, k, v = (heads(x @ weight) for weight in (query, key, value))
        x = (
            x
            + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            @ out
        )
        text = torch.cat([text, pick(x[:, -1] @ unembedding)], 1)
    return text


def generate_in_parallel(pick, text, embedding, positions, query, key, value, out, unembedding):
    """Each rank caches the keys and values of its own heads, and has its share of the logits."""
    length = text.size(1) + NEW_TOKENS
    keys, values = query.new_empty(2, len(text), query.size(1) // HEAD, length, HEAD)
    cached = 0
    while (end := text.size(1)) < length:
        x = embedding[text[:, cached:]] + positions[cached:end]
        keys[:, :, cached:end], values[:, :, cached:end] = heads(x @ key), heads(x @ value)
        last = x[:, -1:]
        seen = F.scaled_dot_product_attention(
            heads(last @ query), keys[:, :, :end], values[:, :, :end]
        )
        x = last[:, 0] + all_reduce(seen.flatten(1) @ out)
        text, cached = torch.cat([text, pick(x @ unembedding)], 1), end
    return text


def greedy(logits):
    return logits.argmax(-1, keepdim=True)


def greedy_over_shards(logits):
    """Only each rank's best logit travels."""
    best, tokens = logits.max(-1, keepdim=True)
    tokens = gather(tokens + dist.get_rank() * logits.size(1), 1)
    return tokens.gather(1, gather(best, 1).argmax(-1, keepdim=True))


def sample(logits):
    best = logits.float().topk(20)
    return best.indices.gather(1, torch.multinomial((best.values / 0.8).softmax(-1), 1))


def sample_on_rank_0(logits):
    logits = gather(logits, 1)
    tokens = sample(logits) if dist.get_rank() == 0 else torch.empty_like(greedy(logits))
    dist.broadcast(tokens, 0)
    return tokens


def check_generation(ctx, parallel_pick, pick, parallel=generate_in_parallel):
    shapes = dict.fromkeys(["query", "key", "value", "out"], (WIDTH, WIDTH))
    inputs = {name: ctx.randn(*shape) / WIDTH**0.5 for name, shape in shapes.items()}
    inputs["unembedding"] = ctx.randn(WIDTH, VOCABULARY) / WIDTH**0.5
    inputs["embedding"], inputs["positions"] = ctx.randn(VOCABULARY, WIDTH), ctx.randn(32, WIDTH)
    check(
        lambda **given: parallel(parallel_pick, **given),
        lambda **given: generate(pick, **given),
        {"text": ctx.randint(VOCABULARY, (8, 6))} | {n: w.detach() for n, w in inputs.items()},
        input_layouts=LAYOUTS,
    )


def test_greedy(ctx):
    check_generation(ctx, greedy_over_shards, greedy)


def test_top_k_sampling(ctx):
    check_generation(ctx, sample_on_rank_0, sample)
