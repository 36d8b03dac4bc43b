"""Break each collective, and see the bundled suite's own test fail in every dtype."""

import pytest

from parcheck import Mismatch
from parcheck.kernels import collectives as c

pytestmark = pytest.mark.dist_test(world=4, dtype=["float32", "float16", "bfloat16"])

GRADIENT = "gradient of input 0"

# name: (function, old source, new source, the suite's test, the tensor that must be wrong)
BREAKAGES = {
    # InternLM's test gives every rank the same input, so it passes these two.
    "gather: pieces in reverse order": (
        c._join, "zip(pieces,", "zip(pieces[::-1],",
        ("test_every_dim", "gather", -1), "output",
    ),
    "gather: every rank keeps the first piece of the gradient": (
        c._keep_own, "[dist.get_rank(group)]", "[0]",
        ("test_every_dim", "gather", 0), GRADIENT,
    ),
    "gather: the padding is kept, not the piece": (
        c._padded, "[piece, piece.new_zeros(_resized(piece, dim, missing))]",
        "[piece.new_zeros(_resized(piece, dim, missing)), piece]",
        ("test_uneven_chunks", "gather"), "output",
    ),
    "split: backward sums": (
        c.split, "_join(t, *cut)", "_sum(_join(t, *cut), group)",
        ("test_every_dim", "split", 1), GRADIENT,
    ),
    "copy: backward does not sum": (
        c.copy, "partial(_sum, group=group)", "_unchanged",
        ("test_sum", "copy"), GRADIENT,
    ),
    "all_reduce: backward sums too": (
        c.all_reduce, "_unchanged", "partial(_sum, group=group)",
        ("test_sum", "all_reduce"), GRADIENT,
    ),
    "all_gather: backward slices without summing": (
        c.all_gather, "_sum_own", "_keep_own",
        ("test_given_sizes", "all_gather"), GRADIENT,
    ),
    "reduce_scatter: averages": (
        c._sum_own, "    own = sizes[", "    total /= len(sizes); own = sizes[",
        ("test_every_dim", "reduce_scatter", 0), "output",
    ),
    "all_to_all: parts in reverse order": (
        c._recut, "in parts]", "in parts][::-1]",
        ("test_every_dim", "all_to_all", 1), "output",
    ),
    "all_reduce: a strided view read as if dense": (
        c._sum, "_dense_copy(tensor)", "tensor.as_strided(tensor.shape, (48, 1)).clone()",
        ("test_not_contiguous", "all_reduce"), "output",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BREAKAGES)
def test_the_suite_fails(ctx, mutate, suite, name):
    function, old, new, (test, *arguments), wrong = BREAKAGES[name]
    mutate(function, old, new)
    with pytest.raises(Mismatch) as caught:
        getattr(suite("collectives/test_gather_scatter"), test)(ctx, *arguments)
    assert wrong in caught.value.tensors


def test_a_global_rank_used_inside_a_sub_group_fails(ctx, mutate, suite):
    mutate(c._keep_own, "dist.get_rank(group)", "dist.get_rank() % len(sizes)")
    group, _ = c.dist.new_subgroups_by_enumeration([[0], [1, 2, 3]])
    test = suite("collectives/test_gather_scatter").test_sub_groups
    if ctx.rank > 0:
        with pytest.raises(Mismatch):
            test(ctx, {"rest": group}, "split", "rest")
