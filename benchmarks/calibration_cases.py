"""Correct parallel computations, with the ranks simulated in one process.

Terms are added one by one in the test's dtype, as a ring all-reduce adds them. Autograd does the
same for the gradient of whatever the ranks share.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Problem:
    kernel: str
    world: int
    dtype: torch.dtype
    scale: float
    parallel: Callable
    oracle: Callable
    inputs: tuple
    quiet: torch.Tensor | None = None  # the output's elements that louder ones might hide
    is_masked: bool = False


def all_reduce(terms):
    return reduce(torch.add, terms)


def split(world, *pairs):
    return zip(*(tensor.tensor_split(world, dim) for tensor, dim in pairs), strict=True)


def row_parallel_linear(world, size, randn, pick):
    inner, width = world * size(1, 16), size(1, 96)

    def parallel(x, w, b):
        return all_reduce(F.linear(*piece) for piece in split(world, (x, 1), (w, 1))) + b

    return (
        parallel,
        F.linear,
        (randn(size(1, 96), inner), randn(width, inner, weight=True), randn(width)),
    )


def tensor_parallel_mlp(world, size, randn, pick):
    width, hidden, act = (
        size(2, 96),
        world * size(1, 16),
        pick([F.gelu, F.silu, F.relu, torch.tanh]),
    )

    def oracle(x, up, bias, down):
        return F.linear(act(F.linear(x, up, bias)), down)

    def parallel(x, up, bias, down):
        return all_reduce(
            oracle(x, *piece) for piece in split(world, (up, 0), (bias, 0), (down, 1))
        )

    weights = randn(hidden, width, weight=True), randn(hidden), randn(width, hidden, weight=True)
    return parallel, oracle, (randn(size(1, 96), width), *weights)


def data_parallel_loss(world, size, randn, pick):
    rows, width, hidden = world * size(1, 12), size(2, 64), size(4, 64)

    def oracle(x, target, first, gain, second):
        hidden_states = F.layer_norm(F.gelu(F.linear(x, first)), gain.shape, 1 + gain)
        return (F.linear(hidden_states, second) - target).square().mean()

    def parallel(x, target, *weights):
        return (
            all_reduce(oracle(*piece, *weights) for piece in split(world, (x, 0), (target, 0)))
            / world
        )

    out = size(1, 48)
    weights = (
        randn(hidden, width, weight=True),
        randn(hidden, weight=True),
        randn(out, hidden, weight=True),
    )
    return parallel, oracle, (randn(rows, width), randn(rows, out), *weights)


def sequence_parallel_norm(world, size, randn, pick):
    def oracle(x, gain):
        normed = x.float() * x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        return normed.to(x.dtype) * gain

    def parallel(x, gain):
        return torch.cat([oracle(piece, gain) for (piece,) in split(world, (x, 0))])

    width = size(2, 1200)
    return parallel, oracle, (randn(world * size(1, 6), width), randn(width))


def _attention(world, size, randn, pick, heads, length):
    causal = pick([False, True])
    shape = (heads, length, 8 * size(1, 8))

    def oracle(q, k, v):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]

    def scores(q, k):
        product = q @ k.mT / math.sqrt(q.size(-1))
        future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
        return product.masked_fill(future & causal, -1e4)

    return oracle, scores, tuple(randn(*shape) for _ in range(3))


def ring_attention(world, size, randn, pick):
    oracle, scores, inputs = _attention(
        world, size, randn, pick, size(1, 3), world * size(1, max(1, 96 // world))
    )

    def parallel(q, k, v):
        """Blocks in float32, each rounded as a fused kernel's are, and merged by log-sum-exp."""
        pieces = list(split(world, (scores(q.float(), k.float()), 2), (v, 1)))
        blocks = [s.softmax(-1).to(v.dtype) @ values for s, values in pieces]
        shares = torch.stack([s.logsumexp(-1) for s, _ in pieces]).softmax(0)
        return (torch.stack(blocks).float() * shares[..., None]).sum(0).to(q.dtype)

    return parallel, oracle, inputs


def unfused_attention(world, size, randn, pick):
    """Correct, but less accurate than its fused oracle."""
    oracle, scores, inputs = _attention(world, size, randn, pick, min(world, 8), size(1, 48))
    return (lambda q, k, v: scores(q, k).softmax(-1) @ v), oracle, inputs


def vocabulary_parallel_loss(world, size, randn, pick):
    rows, vocabulary = size(1, 48), world * size(2, 24)
    reduction = pick(["mean", "none"])

    def oracle(logits, labels):
        return F.cross_entropy(logits, labels, reduction=reduction)

    def parallel(logits, labels):
        shifted = logits.float() - logits.detach().amax(1, keepdim=True)
        total = all_reduce(piece.exp().sum(1) for (piece,) in split(world, (shifted, 1)))
        losses = total.log() - shifted.gather(1, labels[:, None])[:, 0]
        return (losses.mean() if reduction == "mean" else losses).to(logits.dtype)

    logits = randn(rows, vocabulary)
    return parallel, oracle, (logits, torch.randint(vocabulary, (rows,)).to(logits.device))


def data_parallel_embedding(world, size, randn, pick):
    def parallel(tokens, table):
        return torch.cat([F.embedding(piece, table) for (piece,) in split(world, (tokens, 0))])

    table = randn(size(2, 96), size(1, 64))
    return (
        parallel,
        F.embedding,
        (torch.randint(len(table), (world * size(1, 16),)).to(table.device), table),
    )


def dot_product(world, size, randn, pick):
    def oracle(a, b):
        return (a * b).sum(-1)

    def parallel(a, b):
        return all_reduce(oracle(*piece) for piece in split(world, (a, -1), (b, -1)))

    shape = (*pick([(), (), (2,), (5,)]), world * size(1, 64))
    return parallel, oracle, (randn(*shape), randn(*shape))


def masked_scores(world, size, randn, pick):
    """Scores summed over the ranks, under a mask of any value and any share, filled or added."""
    length, inner = size(2, 64), world * size(1, 16)
    fill = pick([-100.0, -1e4, 1e4, -1e9, -math.inf, "least", "half"])
    is_added, share = pick([False, True]), pick([None, None, 0.02, 0.5, 0.95])
    q, k = randn(length, inner), randn(length, inner, weight=True)
    hidden = torch.ones(length, length).triu(1) > 0
    hidden = (hidden if share is None else torch.rand(length, length) < share).to(q.device)

    def masked(scores):
        least = torch.finfo(scores.dtype).min
        value = {"least": least, "half": least / 2}.get(fill, fill)
        value = value if math.isinf(value) else max(value, least)
        mask = torch.zeros_like(scores).masked_fill(hidden, value)
        return scores + mask if is_added else scores.masked_fill(hidden, value)

    def parallel(q, k):
        return masked(all_reduce(a @ b.T for a, b in split(world, (q, 1), (k, 1))))

    return parallel, lambda q, k: masked(q @ k.T), (q, k), ~hidden, True


def _gains(count, loud, pick):
    """One gain for each channel or row: a few loud, a quiet half, a quiet few, or of all sizes."""
    kind = pick(["outliers", "half", "few", "spread"])
    if kind == "spread":
        return loud ** -torch.rand(count)
    if kind == "half":
        return torch.where(torch.arange(count) < count / 2, 1, 1 / loud)
    chosen = torch.rand(count) < 0.05
    return torch.where(chosen, *((loud**0.5, loud**-0.5) if kind == "outliers" else (1 / loud, 1)))


def _scaled(kernel, axis):
    """The kernel with a gain on each row or column of its output, and so of its gradients."""

    def build(world, size, randn, pick):
        parallel, oracle, inputs = kernel(world, size, randn, pick)
        with torch.no_grad():
            like = oracle(*inputs)
        gains = _gains(like.size(axis), pick([30.0, 1e3, 1e4]), pick).to(like)
        gains = gains if axis == -1 else gains[:, None]
        quiet = gains <= 2 * gains.min()
        return (lambda *x: parallel(*x) * gains), (lambda *x: oracle(*x) * gains), inputs, quiet

    build.__name__ = f"{kernel.__name__} with uneven {'channels' if axis == -1 else 'rows'}"
    return build


KERNELS = (
    row_parallel_linear,
    tensor_parallel_mlp,
    data_parallel_loss,
    sequence_parallel_norm,
    ring_attention,
    unfused_attention,
    vocabulary_parallel_loss,
    data_parallel_embedding,
    dot_product,
)
UNEVEN = (
    *[masked_scores] * 3,
    *(
        _scaled(kernel, axis)
        for kernel in (row_parallel_linear, tensor_parallel_mlp, ring_attention)
        for axis in (-1, -2)
    ),
)


def problem(seed: int, device: str) -> Problem:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kernel, dtype = rng.choice(KERNELS), rng.choice(DTYPES)
    if seed % 10 < 2:  # a fifth of the even seeds, and of the odd
        kernel = random.Random(-seed - 1).choice(UNEVEN)
    world = rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 8, 64])
    scale = rng.choice([0.05, 0.3, 1.0, 1.0, 1.0, 3.0])
    tiny = rng.random() < 0.25

    def size(low, high):
        return min(high, low + rng.randrange(3)) if tiny else rng.randint(max(low, high // 4), high)

    def randn(*shape, weight=False):
        values = torch.randn(shape) * (shape[-1] ** -0.5 if weight else scale)
        return values.to(device, dtype).requires_grad_()

    return Problem(kernel.__name__, world, dtype, scale, *kernel(world, size, randn, rng.choice))
