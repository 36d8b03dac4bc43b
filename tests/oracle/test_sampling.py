"""Sampled tokens through the real checks: right code passes, and no wrong code does."""

from functools import partial

import pytest
import torch

from parcheck import Mismatch, Shard, check

pytestmark = pytest.mark.dist_test(world=2)

ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


@pytest.fixture(autouse=True)
def seeded_alike():
    torch.manual_seed(0)


def apart(ctx):
    torch.manual_seed(100 + ctx.rank)


@pytest.mark.parametrize("temperature", [1.1, -1])
def test_sampling_from_other_probabilities_fails(ctx, temperature):
    def sample(x, temperature=1):
        return torch.multinomial((x / temperature).float().softmax(-1), 1)

    with pytest.raises(Mismatch, match="probabilities") as caught:
        check(partial(sample, temperature=temperature), sample, ctx.randn(8, 64).bfloat16(), **ROWS)
    assert caught.value.cause == "wrong-draw"


def nucleus(x, mass):
    chances = x.float().softmax(-1)
    ranked, order = chances.sort(descending=True)
    beyond = (ranked.cumsum(-1) - ranked > mass).scatter(
        1, order, ranked.cumsum(-1) - ranked > mass
    )
    return torch.multinomial(chances.masked_fill(beyond, 0), 1)


def best_of(x, count):
    chances = x.float().softmax(-1)
    return torch.multinomial(chances * (chances >= chances.topk(count).values[:, -1:]), 1)


def all_but(x, banned):
    return torch.multinomial(x.softmax(-1).index_fill(1, x.new_tensor(banned).long(), 0), 1)


@pytest.mark.parametrize(
    ("sample", "right", "wrong", "width"),
    [(nucleus, 0.8, 0.9, 64), (best_of, 10, 11, 64), (all_but, [3, 7], [3], 50_000)],
)
def test_sampling_among_tokens_that_the_oracle_rules_out_fails(
    ctx, passes, sample, right, wrong, width
):
    apart(ctx)
    logits = ctx.randn(8, width).detach().bfloat16()
    passes(*[lambda x: sample(x, right)] * 2, logits, **ROWS)
    with pytest.raises(Mismatch, match="probabilities") as caught:
        check(lambda x: sample(x, wrong), lambda x: sample(x, right), logits, **ROWS)
    assert caught.value.cause == "wrong-draw"


def test_sampling_with_one_seed_for_every_token_fails(ctx):
    def tokens(x, before=lambda: None):
        return [before() or torch.multinomial((x * n).softmax(-1), 1) for n in (1, 2)]

    with pytest.raises(Mismatch, match="same numbers"):
        check(partial(tokens, before=partial(apart, ctx)), tokens, ctx.randn(8, 64), **ROWS)


def test_a_length_that_depends_on_the_samples(ctx, passes):
    def until_zero(logits):
        tokens = []
        while not tokens or tokens[-1]:
            tokens.append(int(torch.multinomial((logits / (1 + len(tokens))).softmax(-1), 1)))
        return torch.tensor(tokens)

    logits = ctx.randn(16).detach()
    logits[0] = logits.max() + 0.1
    passes(until_zero, until_zero, logits)
