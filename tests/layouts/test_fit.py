"""A layout that nobody declared is found again from its shards."""

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from parcheck import Flat, Packed, Partial, Replicate, Shard, Striped, UsageError, Zigzag
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid
from parcheck.layouts.fit import candidates, fit, shapes_of
from parcheck.layouts.shards import split_partials
from parcheck.oracle.fitting import best_fit
from parcheck.results import Kind

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
GRIDS = [Grid.of(world=n) for n in (1, 2, 3, 4)] + [Grid.of(a=2, b=2), Grid.of(a=3, b=2)]


def placements_of(layout, shape, grid):
    try:
        return [layout.placement(shape, grid, member) for member in range(len(grid))]
    except UsageError:
        return None


@st.composite
def sharded_tensors(draw, partials=False):
    grid = draw(st.sampled_from(GRIDS))
    shape = draw(st.lists(st.sampled_from([1, 5, 12, 24]), min_size=1, max_size=2))
    layout = Replicate()
    for axis in draw(st.permutations(grid.wide_axes)):
        dim = draw(st.integers(0, len(shape) - 1))
        steps = [Replicate(axis=axis), Packed(dim, 3, axis=axis)]
        steps += [kind(dim, axis=axis) for kind in (Shard, Zigzag, Striped)]
        if len(grid.names) == 1:
            steps += [Flat(), Shard(dim, sizes=[0] * (len(grid) - 2) + [1, shape[dim] - 1])]
        if partials:
            steps += [Partial(axis=axis), Partial("avg", axis=axis)]
        layout &= draw(st.sampled_from(steps))
    placements = placements_of(layout, shape, grid)
    assume(placements is not None)
    full = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    shards = [split_partials(full, placement, seed=0).shard(placement) for placement in placements]
    return Sharded(Subject(Kind.BUFFER, "x"), "", grid, placements, shards), full


@quick
@given(sharded_tensors(partials=True))
def test_the_nearest_candidate_gives_the_tensor_back(situation):
    sharded, full = situation
    shapes = shapes_of(sharded.shards)
    options = candidates(sharded.grid, tuple(full.shape), shapes, partials=True)
    assert all(tuple(own.shape for own in each.placements) == shapes for each in options)
    assert len({each.placements for each in options}) == len(options)
    distances = [distance for distance, _ in fit(options, sharded.shards, full)]
    assert distances[0] < 1e-6 and distances == sorted(distances)


def test_plain_shards_are_found_along_three_axes():
    grid, full = Grid.of(a=2, b=2, c=2), torch.arange(32.0).view(8, 4)
    layout = Shard(0, axis="c") & Shard(0, axis="a") & Shard(1, axis="b")
    shards = [placement.take(full) for placement in placements_of(layout, full.shape, grid)]
    assert fit(candidates(grid, (8, 4), shapes_of(shards)), shards, full)[0][0] == 0


@quick
@given(sharded_tensors())
def test_rounding_does_not_change_where_elements_belong(situation):
    sharded, full = situation
    sharded.shards[:] = [shard.bfloat16() for shard in sharded.shards]
    assert best_fit(sharded, full).sharded.full().equal(full.bfloat16())


@quick
@given(sharded_tensors())
def test_values_written_elsewhere_do_not_pass_for_another_layout(situation):
    before, start = situation
    shapes = shapes_of(before.shards)
    for _, placements in candidates(before.grid, tuple(start.shape), shapes)[:6]:
        shards = [placement.take(start) for placement in placements]
        after = Sharded(before.subject, "", before.grid, before.placements, shards)
        found = best_fit(after, start, earlier=(before, start))
        assert found.sharded.full().equal(after.full())
