"""Faults planted in tensors of random shapes, layouts, meshes and dtypes get their own names."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from mismatches import says

from parcheck.core.claims import Claim
from parcheck.diagnose import hypotheses, wording
from parcheck.diagnose.wrong_tensor import Clues, WrongTensor
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject
from parcheck.layouts import Grid, Layout, Packed, Partial, Replicate, Shard, Striped, Zigzag
from parcheck.layouts.shards import split_partials

pytestmark = pytest.mark.usefixtures("no_search_gives_up")
seeded = settings(
    max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
GRIDS = [Grid.of(world=n) for n in (2, 3, 4, 8)] + [Grid.of(dp=2, tp=2), Grid.of(dp=2, tp=3)]
CUTS = {
    "shard": Shard,
    "zigzag": Zigzag,
    "striped": Striped,
    "packed": lambda dim, axis: Packed(dim, 3, axis=axis),
}


def diagnose(case, clues=None):
    found = hypotheses.diagnose(WrongTensor(case, clues))
    return SimpleNamespace(
        cause=found.cause, words=wording.sentences(found.facts, case.sharded.grid)
    )


def is_at_a_boundary(found):
    return says(found.words, Claim.AT_EDGES) or says(found.words, Claim.AT_ENDS)


@dataclass
class Setting:
    grid: Grid
    axis: str
    dim: int
    cut: str
    dtype: torch.dtype
    truth: torch.Tensor
    generator: torch.Generator

    @property
    def count(self):
        return self.grid.size([self.axis])

    @property
    def layout(self):
        return CUTS[self.cut](self.dim, axis=self.axis)

    def draw(self, *shape):
        size = self.truth.square().mean().sqrt()
        return torch.randn(shape or self.truth.shape, generator=self.generator).double() * size

    def placements(self, layout: Layout, shape=None):
        shape = shape or self.truth.shape
        return [layout.placement(shape, self.grid, member) for member in range(len(self.grid))]

    def pieces(self, full, layout):
        placements = self.placements(layout, full.shape)
        dealt = split_partials(full, placements[0], seed=0)
        return [dealt.shard(placement).to(self.dtype) for placement in placements]

    def named(self, pieces, layout, kind="output", clues=None):
        baseline = Baseline(self.truth, self.dtype, len(self.grid))
        baseline.observe(self.truth.to(self.dtype))
        sharded = Sharded(
            Subject(kind, "x"), repr(layout), self.grid, self.placements(layout), pieces
        )
        case = Case.judged(sharded, baseline)
        assume(not case.measure.passes)
        return diagnose(case, clues)

    def named_whole(self, full, layout=None, **options):
        layout = layout or self.layout
        return self.named(self.pieces(full, layout), layout, **options)


@st.composite
def settings_(draw, least_dims=1, dtypes=(torch.float32, torch.float16, torch.bfloat16)):
    grid = draw(st.sampled_from(GRIDS))
    axis = draw(st.sampled_from(grid.names))
    shape = draw(st.lists(st.integers(4, 9), min_size=least_dims, max_size=4))
    dim = draw(st.integers(0, len(shape) - 1))
    shape[dim] = 6 * grid.size([axis]) * draw(st.integers(1, 2))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))
    scale = draw(st.sampled_from([0.01, 1, 30]))
    truth = torch.randn(shape, generator=generator, dtype=torch.float64) * scale
    cut, dtype = draw(st.sampled_from(list(CUTS))), draw(st.sampled_from(dtypes))
    return Setting(grid, axis, dim, cut, dtype, truth, generator)


@seeded
@given(settings_(), st.sampled_from(["sum", "avg"]), st.sampled_from(["output", "gradient"]))
def test_terms_that_were_never_reduced(s, op, kind):
    found = s.named(s.pieces(s.truth, Partial(op, axis=s.axis)), Replicate(), kind)
    assert found.cause == "missing-reduction"
    assert says(found.words, Claim.OWN_DATA) == (op == "avg")
    assert s.axis in found.words


@seeded
@given(settings_(), st.sampled_from([1, -1]))
def test_a_factor_that_is_an_axis_size(s, power):
    found = s.named_whole(s.truth * s.count**power)
    assert found.cause == "scaled"
    assert says(found.words, Claim.AXIS_SIZE(size=s.count)) == (s.count > 2)
    assert says(found.words, Claim.MAY_BE_TWO) == (s.count == 2) and s.axis in found.words


@seeded
@given(settings_(), st.sampled_from([0.37, 1.13, 5.0, -2.5]))
def test_any_other_factor(s, factor):
    found = s.named_whole(s.truth * factor)
    assert found.cause == "scaled" and says(found.words, Claim.TIMES_ANY)


@seeded
@given(settings_())
def test_averaged_gradients_point_to_grad_average(s):
    found = s.named_whole(s.truth / s.count, kind="gradient", clues=Clues(averaged=()))
    assert f"""grad_average={"True" if s.axis == "world" else f'"{s.axis}"'}""" in found.words


@seeded
@given(settings_(least_dims=2))
def test_a_bias_from_every_rank(s):
    bias = s.draw(s.truth.size(-1)) / 2
    found = s.named_whole(s.truth + (s.count - 1) * bias, clues=Clues(known={"out.bias": bias}))
    assert found.cause == "constant-offset"
    assert says(found.words, Claim.TIMES_KNOWN(count=s.count - 1, name="out.bias"))


@seeded
@given(settings_(), st.sampled_from(list(CUTS)), st.sampled_from(["output", "weight"]))
def test_pieces_cut_by_another_layout(s, cut, kind):
    other = replace(s, cut=cut).layout
    found = s.named(s.pieces(s.truth, other), s.layout, kind)
    assert found.cause == "permuted" and says(found.words, Claim.OTHER_LAYOUT)


@seeded
@given(settings_())
def test_pieces_joined_in_the_wrong_way(s):
    placements = s.placements(s.layout)
    joined = torch.cat([placements[m].take(s.truth) for m in s.grid.groups([s.axis])[0]], s.dim)
    assert s.named_whole(joined, Replicate()).cause == "permuted"


@seeded
@given(settings_(least_dims=2))
def test_rows_in_any_order(s):
    order = torch.randperm(s.truth.size(s.dim), generator=s.generator)
    assert s.named_whole(s.truth.index_select(s.dim, order)).cause == "permuted"


@seeded
@given(settings_(), st.integers(0, 7), st.sampled_from(["noise", "offset", "factor", "zeros"]))
def test_one_shard_is_wrong(s, position, how):
    placement = s.placements(s.layout)[s.grid.groups([s.axis])[0][position % s.count]]
    size = s.truth.std()
    spoilt = {
        "noise": s.draw(),
        "offset": s.truth + size,
        "factor": 2 * s.truth,
        "zeros": 0 * s.truth,
    }
    wrong = s.truth.clone()
    placement.put(wrong, placement.take(spoilt[how]))
    assume(s.truth.dim() > 1 or s.dtype == torch.float32)
    assert s.named_whole(wrong).cause == "some-ranks"


@seeded
@given(settings_(least_dims=2))
def test_rows_at_the_shard_boundaries(s):
    wrong, length = s.truth.clone(), s.truth.size(s.dim)
    for edge in range(length // s.count, length, length // s.count):
        wrong.select(s.dim, edge).add_(s.draw().select(s.dim, edge))
    found = s.named_whole(wrong, Shard(s.dim, axis=s.axis))
    assert found.cause == "some-rows" and says(found.words, Claim.AT_EDGES)


@seeded
@given(settings_(least_dims=2))
def test_rows_inside_a_shard(s):
    wrong = s.truth.clone()
    wrong.narrow(s.dim, 2, 2).mul_(-0.5)
    found = s.named_whole(wrong, Shard(s.dim, axis=s.axis))
    assert found.cause == "some-rows" and says(found.words, Claim.SOME_ROWS(rows="2, 3", dim=s.dim))
    assert not is_at_a_boundary(found)


@seeded
@given(settings_(), st.booleans())
def test_rows_dropped_by_integer_division(s, gathered):
    kept = s.truth
    s.truth = torch.cat([kept, s.draw().narrow(s.dim, 0, 1)], s.dim)
    layout = Replicate() if gathered else Shard(s.dim, axis=s.axis)
    found = s.named(s.pieces(kept, layout), layout)
    assert found.cause == "some-rows" and says(found.words, Claim.DROPPED_ROWS)


@seeded
@given(settings_())
def test_every_rank_has_the_first_shard(s):
    first = s.pieces(s.truth, s.layout)[0]
    assert s.named([first] * len(s.grid), s.layout).cause == "identical-shards"


@seeded
@given(settings_(), st.sampled_from(["output", "weight", "update"]))
def test_one_replica_strays(s, kind):
    pieces = s.pieces(s.truth, Replicate())
    pieces[-1] = (s.truth + s.draw()).to(s.dtype)
    found = s.named(pieces, Replicate(), kind)
    assert found.cause == "replicas-differ"
    assert says(found.words, Claim.RIGHT_AND_WRONG(wrong=f"rank {len(s.grid) - 1}"))


@seeded
@given(settings_(), st.sampled_from([torch.nan, torch.inf]))
def test_one_element_is_not_finite(s, value):
    wrong = s.truth.clone()
    wrong.view(-1)[-1] = value
    assert s.named_whole(wrong).cause == "non-finite"


@settings(seeded, max_examples=400)
@given(
    settings_(),
    st.floats(-6, 1),
    st.sampled_from(["added", "relative", "unrelated", "curved"]),
    st.booleans(),
)
def test_errors_with_no_pattern_stay_unexplained(s, exponent, how, whole):
    noise, size = s.draw() * 10**exponent, s.truth.std()
    wrong = {
        "added": s.truth + noise,
        "relative": s.truth * (1 + noise / size),
        "unrelated": s.draw(),
        "curved": (s.truth / size).sin() * size,
    }[how]
    assume(s.truth.numel() >= 24)
    assert s.named_whole(wrong, Replicate() if whole else None).cause == "unexplained"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor, cause", [(4, "scaled"), (1.3, "unexplained")])
def test_a_scalar_is_scaled_only_by_an_axis_size(dtype, factor, cause):
    truth = torch.tensor(0.731, dtype=torch.float64)
    s = Setting(Grid.of(world=4), "world", 0, "shard", dtype, truth, torch.Generator())
    pieces = [(truth * factor).to(dtype)] * 4
    placements = s.placements(Replicate())
    sharded = Sharded(Subject("loss", "loss"), "Replicate()", s.grid, placements, pieces)
    assert diagnose(Case.judged(sharded, Baseline(truth, dtype))).cause == cause


@pytest.mark.parametrize(
    "fault, cause",
    [
        (lambda t: t * 2, "scaled"),
        (lambda t: t + 5, "constant-offset"),
        (lambda t: t.roll(4, 0), "permuted"),
        (lambda t: t % 16, "identical-shards"),
    ],
)
def test_integers(fault, cause):
    truth, grid = torch.arange(32).view(8, 4), Grid.of(world=2)
    placements = [Shard(0).placement(truth.shape, grid, member) for member in range(2)]
    pieces = [placement.take(fault(truth)) for placement in placements]
    sharded = Sharded(Subject("tensor", "tensor"), "Shard(0)", grid, placements, pieces)
    assert diagnose(Case.judged(sharded, Baseline(truth, None))).cause == cause


def test_masked_scores_are_diagnosed_around_their_fills():
    scores = torch.randn(8, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    truth = scores.masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf)
    s = Setting(Grid.of(world=2), "world", 0, "shard", torch.float32, truth, torch.Generator())
    placements = s.placements(s.layout)
    pieces = [placement.take(truth * 2).float() for placement in placements]
    sharded = Sharded(Subject("output", "output"), "Shard(0)", s.grid, placements, pieces)
    assert diagnose(Case.judged(sharded, Baseline(truth, torch.float32))).cause == "scaled"


@pytest.mark.parametrize("fill", [-1e9, -3e4])
def test_a_finite_fill_does_not_hide_a_missing_reduction(fill):
    generator = torch.Generator().manual_seed(0)
    future, terms = torch.ones(32, 32).triu(1).bool(), torch.randn(2, 32, 32, generator=generator)
    truth = terms.double().sum(0).masked_fill(future, fill)
    s = Setting(Grid.of(world=2), "world", 0, "shard", torch.float32, truth, generator)
    pieces = [term.masked_fill(future, fill) for term in terms]
    sharded = Sharded(Subject("output", "x"), "", s.grid, s.placements(Replicate()), pieces)
    assert (
        diagnose(Case.judged(sharded, Baseline(truth, torch.float32))).cause == "missing-reduction"
    )


@pytest.mark.parametrize("first", [5, 10])
def test_rows_that_only_reach_a_boundary_do_not_lie_at_it(first):
    generator = torch.Generator().manual_seed(0)
    truth = torch.randn(16, 32, generator=generator, dtype=torch.float64)
    s = Setting(Grid.of(world=2), "world", 0, "shard", torch.float32, truth, generator)
    pieces = s.pieces(torch.cat([truth[:first], s.draw()[first:]]), s.layout)
    sharded = Sharded(Subject("output", "x"), "", s.grid, s.placements(s.layout), pieces)
    found = diagnose(Case.judged(sharded, Baseline(truth, torch.float32)))
    assert found.cause == "some-rows" and not is_at_a_boundary(found)
