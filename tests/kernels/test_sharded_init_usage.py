"""Sharded init under constructors that do odd things, and its wrong calls."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from parcheck import dist_test
from parcheck.kernels import build_sharded, reshard
from parcheck.kernels.sharded_init.recipe import CHUNK, InitStep, Piece, Recipe


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(99, 30, padding_idx=40), nn.Linear(30, 99)
        self.head.weight = self.embedding.weight
        self.truncated = nn.Parameter(nn.init.trunc_normal_(torch.empty(30, 30)))
        self.replaced = nn.Linear(30, 39).requires_grad_(False)
        self.replaced.weight.data = torch.randn(39, 30).tanh()
        self.replaced.weight.data[:, 3] = 1
        self.seeded = nn.Parameter(torch.empty(30, 30))
        nn.init.normal_(self.seeded, generator=torch.Generator().manual_seed(1))
        self.scalar = nn.Parameter(torch.tensor(2.0))
        self.recurrent = nn.LSTM(21, 21)
        layer = nn.TransformerEncoderLayer(30, 2, 60)
        self.copies = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.register_buffer("running", torch.zeros(300))
        self.attribute = torch.ones(300) * 2


@pytest.mark.parametrize("build", [Awkward, lambda: Awkward().bfloat16()], ids=["as_is", "cast"])
@pytest.mark.parametrize("dim", [0, -1])
@dist_test(world=3)
def test_any_constructor_gives_the_bits_of_replicated_init(ctx, build, dim):
    with torch.random.fork_rng(devices=[]):
        whole = build()
    sharded = build_sharded(build, dim)
    assert sharded.head.weight is sharded.embedding.weight
    for (name, ours), theirs in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours, theirs.chunk(3, dim)[ctx.rank] if theirs.dim() else theirs), name
        assert ours.requires_grad == theirs.requires_grad
    assert type(sharded.running) is type(sharded.attribute) is torch.Tensor
    assert torch.equal(sharded.attribute, whole.attribute)


@dist_test(world=2)
def test_a_dim_for_each_name(ctx):
    model = build_sharded(lambda: nn.Linear(40, 30), {"weight": 1}.get)
    assert (model.weight.shape, model.bias.shape) == ((30, 20), (30,))
    assert model.weight.sharding == ((30, 40), 1)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    numel=st.builds(
        lambda chunks, rest: chunks * CHUNK + rest, st.integers(1, 2), st.integers(-17, 33)
    ),
    draw=st.sampled_from([torch.Tensor.normal_, torch.Tensor.uniform_]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_chunks_give_the_bits_of_one_call_whatever_is_left_over(numel, draw, dtype):
    generator = torch.Generator().manual_seed(numel)
    recipe = Recipe(numel, dtype, [InitStep(0, numel, draw, generator.get_state())])
    whole = draw(torch.empty(numel, dtype=dtype), generator=generator)
    assert torch.equal(recipe.make(Piece(period=3, offset=1, width=1)), whole[1::3])


@dist_test(world=2)
def test_wrong_calls_name_their_cause(ctx):
    with pytest.raises(ValueError, match=r"shape \(30,\) on dim 1"):
        build_sharded(lambda: nn.Linear(40, 30), 1)
    with pytest.raises(NotImplementedError, match="out-of-place"):
        build_sharded(lambda: torch.empty(40, 30).t_())
    weight = build_sharded(lambda: nn.Linear(40, 30)).weight
    alone, _ = torch.distributed.new_subgroups(1)
    with pytest.raises(ValueError, match=r"shape \(30, 40\), not \(15, 40\)"):
        reshard(weight, 1, alone)
