import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parcheck import (
    Flat,
    OnRank,
    Packed,
    Partial,
    PerRank,
    Replicate,
    Select,
    Shard,
    Striped,
    UsageError,
    Zigzag,
    codec,
)
from parcheck.layouts import Grid, Placement, as_layout, trees
from parcheck.layouts.kinds import full_shape
from parcheck.layouts.shards import assemble, split_partials, versions
from parcheck.layouts.spans import find_spans

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def pieces_of(layout, full, grid):
    placements = [layout.placement(full.shape, grid, member) for member in range(len(grid))]
    return placements, [
        split_partials(full, placement, seed=0).shard(placement) for placement in placements
    ]


def listed(layout, full, **axes):
    pieces = pieces_of(layout, torch.tensor(full), Grid.of(**axes))[1]
    return [None if piece is None else piece.tolist() for piece in pieces]


@st.composite
def situations(draw):
    grid = Grid.of(a=draw(st.integers(1, 4)), b=draw(st.integers(1, 3)), c=draw(st.integers(1, 2)))
    shape = draw(st.lists(st.sampled_from([0, 1, 5, 7, 24, 48]), min_size=1, max_size=3))
    layout = Replicate()
    for axis in draw(st.permutations(["a", "b", "c"])):
        dim = draw(st.integers(-len(shape), len(shape) - 1))
        steps = [kind(axis=axis) for kind in (Replicate, Partial, Flat, PerRank)]
        steps += [kind(dim, axis=axis) for kind in (Shard, Zigzag, Striped)]
        steps += [Packed(dim, 3, axis=axis), OnRank(-1, axis=axis), Partial("avg", axis=axis)]
        longer = layout & draw(st.sampled_from(steps))
        try:
            for member in range(len(grid)):
                longer.placement(shape, grid, member)
        except UsageError:
            continue
        layout = longer
    return layout, torch.randn(shape, generator=torch.Generator().manual_seed(1)), grid


@quick
@given(situations())
def test_pieces_make_up_what_was_dealt(situation):
    layout, full, grid = situation
    placements, pieces = pieces_of(layout, full, grid)
    exact = split_partials(full, placements[0], seed=0).total(exact=True)
    torch.testing.assert_close(exact, full.double(), atol=1e-5, rtol=0, check_dtype=False)
    for members in versions(placements, pieces):
        torch.testing.assert_close(assemble(placements, pieces, members).double(), exact.double())
    assert all(p is None or p.shape == s.shape for s, p in zip(placements, pieces, strict=True))
    assert codec.decode(list[Placement], codec.to_plain(placements)) == placements


@quick
@given(situations(), st.randoms())
def test_a_change_to_any_held_element_shows_in_some_version(situation, rng):
    layout, full, grid = situation
    placements, pieces = pieces_of(layout, full, grid)
    member = rng.randrange(len(grid))
    real = (placements[member].positions() >= 0).nonzero()
    if pieces[member] is None or not len(real):
        return
    pieces[member][tuple(rng.choice(real))] += 100
    errors = [
        (assemble(placements, pieces, m) - full).abs().max() for m in versions(placements, pieces)
    ]
    assert max(errors) > 1


@quick
@given(st.integers(0, 30), st.integers(1, 9))
def test_shard_is_torch_chunk(length, world):
    chunks = [chunk.tolist() for chunk in torch.arange(length).chunk(world)]
    expected = chunks + [[]] * (world - len(chunks))
    assert listed(Shard(0), list(range(length)), world=world) == expected


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Zigzag(0), [[0, 1, 6, 7], [2, 3, 4, 5]]),
        (Striped(0), [[0, 2, 4, 6], [1, 3, 5, 7]]),
        (Packed(0, 2), [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (Packed(0, [6, 2]), [[0, 1, 2, 6], [3, 4, 5, 7]]),
        (Shard(-1, sizes=[1, 7]), [[0], [1, 2, 3, 4, 5, 6, 7]]),
        (OnRank(-1), [None, list(range(8))]),
        (Select(lambda t: t.flip(0)[:2]), [[7, 6], [7, 6]]),
    ],
    ids=repr,
)
def test_what_each_of_two_ranks_holds(layout, expected):
    assert listed(layout, list(range(8)), world=2) == expected


def test_flat_pads_with_zeros_and_per_rank_drops_a_dimension():
    assert listed(Flat(), [[1, 2], [3, 4]], world=3) == [[1, 2], [3, 4], [0, 0]]
    assert listed(PerRank(), [[1, 2], [3, 4]], world=2) == [[1, 2], [3, 4]]


def test_axes_apply_in_the_order_written():
    values = list(range(4))
    assert listed(Shard(0, axis=("b", "a")), values, a=2, b=2) == [[0], [2], [1], [3]]
    assert listed(Shard(0, axis="a") & Shard(0, axis="b"), values, a=2, b=2) == [[0], [1], [2], [3]]
    assert listed(Shard(0, axis="b"), values, a=2, b=2) == [[0, 1], [2, 3], [0, 1], [2, 3]]


def test_terms_differ_and_integer_terms_are_exact():
    terms = listed(Partial(), [10, 20, 30, 40], world=3)
    assert len(set(map(tuple, terms))) == 3
    assert list(map(sum, zip(*terms, strict=True))) == [10, 20, 30, 40]


def test_overlapping_selections_are_all_seen():
    grid, full = Grid.of(world=3), torch.zeros(5)
    placements = [Select(lambda t, r=r: t[r : r + 3]).placement([5], grid, r) for r in range(3)]
    pieces = [placement.take(full).clone() for placement in placements]
    pieces[1][1] = 1.0  # an element that both neighbours hold too
    assert any(
        assemble(placements, pieces, members).any() for members in versions(placements, pieces)
    )


def test_gradient_layouts():
    grid = Grid.of(dp=2, tp=4)

    def placement(layout):
        return layout.gradient().placement([8], grid, 5)

    assert placement(Shard(0, axis="tp")).shape == (2,)
    assert placement(Partial(axis="tp")) == Placement((8,))
    assert placement(Partial("avg", axis="tp")) == Placement((8,), weight=4)
    assert placement(Replicate(axis="tp", grad=Partial())) == Placement((8,), partial=1, partials=4)


def test_torch_placements_are_layouts():
    from torch.distributed import tensor

    theirs = [tensor.Shard(1), tensor.Replicate(), tensor.Partial("avg")]
    assert list(map(as_layout, theirs)) == [Shard(1), Replicate(), Partial("avg")]


def test_full_shape_from_pieces():
    layout = PerRank(axis="a") & Shard(1, axis="b")
    assert full_shape(layout, Grid.of(a=2, b=2), [(3, 4), (3, 1), (3, 4), (3, 1)]) == (2, 3, 5)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (Shard(0), "needs axis="),
        (Shard(0, axis="pp"), "no axis 'pp'"),
        (Shard(2, axis="tp"), r"shape \[10, 4\]"),
        (Zigzag(0, axis="tp"), "length of 10 into 4"),
        (Packed(0, 3, axis="tp"), "length of 10 into 3"),
        (Shard(0, sizes=[3, 3], axis="tp"), "add up"),
        (Shard(0, sizes=[10], axis="tp"), "1 sizes for 2 ranks"),
        (PerRank(axis="tp"), "first dimension of 2"),
        (OnRank(2, axis="tp"), "axis of 2 ranks"),
        (Shard(0, axis="tp") & Shard(1, axis="tp"), "twice"),
        (Select(lambda t: t[:2] + t[2:4]), "only pick"),
    ],
    ids=repr,
)
def test_a_layout_that_does_not_fit_names_the_numbers(layout, words):
    with pytest.raises(UsageError, match=words):
        layout.placement([10, 4], Grid.of(dp=2, tp=2), 0)


def test_a_sequence_of_layouts_matches_values_not_axes():
    with pytest.raises(UsageError, match="never mesh axes"):
        trees.broadcast([Shard(0), Shard(1)], (torch.ones(2),), "input_layouts")
    found = trees.broadcast({"a": Shard(0)}, {"a": (1, 2), "b": 3}, "input_layouts")
    assert found == {("a", "0"): Shard(0), ("a", "1"): Shard(0), ("b",): as_layout(None)}


def test_spans_are_found_from_values():
    full = torch.randn(12, 3)
    assert find_spans(full, torch.cat([full[4:8], full[9:10]])) == (0, ((4, 4), (9, 1)))
    assert find_spans(full, full[:4] + 1) is None
    assert find_spans(torch.zeros(12), torch.zeros(4)) is None
