"""A sharded GPT-2 has the bits of one built the ordinary way, at any world and in any layout."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from parcheck import Shard, assert_close, dist_test, golden
from parcheck.kernels import build_sharded, reshard

modeling = pytest.importorskip(
    "transformers.models.gpt2.modeling_gpt2",
    reason="needs transformers: pip install 'transformers>=5'",
)
pytestmark = dist_test(world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"])


def gpt2(**sizes):
    """A function that builds a small GPT-2."""
    # At most worlds the 1,401 rows split unevenly, and the 9 positions leave empty shards.
    sizes = {"vocab_size": 1401, "n_positions": 9, "n_embd": 48, "n_layer": 1} | sizes
    config = modeling.GPT2Config(n_head=2, bos_token_id=0, eos_token_id=0, **sizes)
    return partial(modeling.GPT2LMHeadModel, config)


def both_ways(ctx, build, dim):
    """The model built sharded and built whole, from one state of the generator."""
    with torch.random.fork_rng(devices=[]):
        sharded = build_sharded(build, dim, device=ctx.device, dtype=ctx.dtype)
        after = torch.get_rng_state()
    whole = build().to(ctx.device, ctx.dtype)
    assert torch.equal(after, torch.get_rng_state()), "what is drawn next would differ"
    return sharded, whole


def piece(ctx, whole, dim):
    if dim is None:
        return whole
    chunks = whole.chunk(ctx.world, dim)
    return chunks[ctx.rank] if ctx.rank < len(chunks) else whole.narrow(dim, 0, 0)


def assert_same_bits(ctx, sharded, whole, dim):
    ours, theirs = dict(sharded.named_parameters()), dict(whole.named_parameters())
    assert list(ours) == list(theirs), "other parameters are tied"
    for name, parameter in ours.items():
        expected = piece(ctx, theirs[name], dim)
        assert type(parameter) is nn.Parameter and parameter.dtype == ctx.dtype, name
        assert torch.equal(parameter, expected), f"{name} differs from replicated init"
        assert parameter.untyped_storage().nbytes() == expected.nbytes, f"{name} keeps more"


@pytest.mark.parametrize("dim", [0, -1])
def test_gpt2_has_the_bits_of_replicated_init(ctx, dim):
    sharded, whole = both_ways(ctx, gpt2(), dim)
    assert sharded.lm_head.weight is sharded.transformer.wte.weight
    assert_same_bits(ctx, sharded, whole, dim)


class Handmade(nn.Module):
    """Initialisers that GPT-2 does not use. The last two need their whole tensor."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(50, 30) * 0.02)
        self.padded = nn.Embedding(50, 30, padding_idx=27)
        self.linear = nn.Linear(30, 50)
        self.orthogonal = nn.Parameter(nn.init.orthogonal_(torch.empty(30, 30)))
        self.register_buffer("mask", torch.ones(30, 30).tril())


def test_other_initialisers(ctx):
    sharded, whole = both_ways(ctx, Handmade, -1)
    assert_same_bits(ctx, sharded, whole, -1)
    assert torch.equal(sharded.mask, whole.mask)


def test_golden_embedding(ctx):
    torch.manual_seed(0)
    model = build_sharded(Handmade, device=ctx.device, dtype=ctx.dtype)
    golden("init/embedding", model.padded.weight, Shard(0))


def test_gpt2_resharded_and_replicated_again_runs(ctx):
    sharded, whole = both_ways(ctx, gpt2(), 0)
    for dim in -1, None:
        for parameter in sharded.parameters():
            reshard(parameter, dim)
        assert_same_bits(ctx, sharded, whole, dim)
    tokens = ctx.randint(1401, (2, 9))
    assert_close(sharded.eval()(tokens).logits, whole.eval()(tokens).logits)


def test_a_parameter_and_its_gradient_move_between_any_two_layouts(ctx):
    whole, gradient = (ctx.randn(9, 2, 24).detach() for _ in range(2))
    parameter = nn.Parameter(whole.clone())
    parameter.grad = gradient.clone()
    # A tour that takes each of the 12 moves once.
    for dim in 0, 1, 2, None, 1, 0, 2, 1, None, 2, 0, None:
        reshard(parameter, dim)
        assert torch.equal(parameter, piece(ctx, whole, dim)), f"on the way to dim {dim}"
        assert torch.equal(parameter.grad, piece(ctx, gradient, dim)), f"on the way to dim {dim}"


@dist_test(world=[1, 2, 3, 4, 8], dtype=["float32"])
def test_a_rank_allocates_only_its_shard(ctx):
    build = gpt2(vocab_size=12_000, n_embd=96)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as record:
        model = build_sharded(build)
    largest = max(event.self_cpu_memory_usage for event in record.events())
    assert model.transformer.wte.weight.shape == (12_000 // ctx.world, 96)
    assert largest == model.transformer.wte.weight.nbytes
