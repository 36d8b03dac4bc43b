"""The autograd collectives. Each only changes a tensor's layout, so every oracle is a copy."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from parcheck import Partial, Replicate, Shard, check, kernels

pytestmark = pytest.mark.dist_test(world=[1, 2, 3, 4, 8], dtype=["float32", "float16", "bfloat16"])

CUTTING = ["gather", "split", "all_gather", "reduce_scatter", "all_to_all"]
SUMMING = ["copy", "all_reduce"]


def check_collective(name, x, dim=-1, *, sizes=None, group=None, view=torch.clone, golden=None):
    """`view` is applied before and after, so it shapes both the input and the gradient."""
    piece, next_dim = Shard(dim, sizes=sizes), (dim + 1) % x.dim()
    for_own_loss = Replicate(grad=Partial())
    cut = {"dim": dim, "sizes": sizes}
    recut = {"split_dim": next_dim, "gather_dim": dim, "sizes": sizes}
    before, after, arguments = {
        "gather": (piece, Replicate(), cut),
        "split": (Replicate(), piece, cut),
        "all_gather": (piece, for_own_loss, cut),
        "reduce_scatter": (Partial(), piece, cut),
        "all_to_all": (piece, Shard(next_dim), recut),
        "copy": (Replicate(), for_own_loss, {}),
        "all_reduce": (Partial(), Replicate(), {}),
    }[name]
    check(
        lambda x: view(getattr(kernels, name)(view(x), group=group, **arguments)),
        oracle=torch.clone,
        inputs=(x,),
        input_layouts=before,
        output_layouts=after,
        mesh=group,
        golden=golden,
    )


@pytest.mark.parametrize("dim", [0, 1, -1], ids=["first", "middle", "last"])
@pytest.mark.parametrize("name", CUTTING)
def test_every_dim(ctx, name, dim):
    sizes = [24 // ctx.world] * ctx.world
    check_collective(name, ctx.randn(24, 24, 24), dim, sizes=sizes)


@pytest.mark.parametrize("name", SUMMING)
def test_sum(ctx, name):
    check_collective(name, ctx.randn(24, 48))


@pytest.mark.parametrize("name", CUTTING)
def test_uneven_chunks(ctx, name):
    """5 is cut as 3 + 2, as 2 + 2 + 1, and at worlds 4 and 8 with empty pieces at the end."""
    check_collective(name, ctx.randn(13, 5, 11), dim=1)


@pytest.mark.parametrize("name", CUTTING)
def test_given_sizes(ctx, name):
    sizes = [3, 0, 7, 1, 2, 0, 5, 4][-ctx.world :] + [2] * (ctx.world - 8)
    check_collective(name, ctx.randn(13, sum(sizes), 11), dim=1, sizes=sizes)


def with_gaps(x):
    return torch.stack([x, torch.zeros_like(x)], dim=-1)[..., 0]


@pytest.mark.parametrize("name", CUTTING + SUMMING)
def test_not_contiguous(ctx, name):
    check_collective(name, ctx.randn(24, 48), view=with_gaps)


def test_gradient_penalty(ctx):
    """The gradient of a gradient passes through every collective, in both directions."""

    def through_all(x):
        x = kernels.all_to_all(kernels.split(x, 0).sin(), 1, 0)
        x = kernels.reduce_scatter(kernels.all_gather(x, 1).sin(), 0) / ctx.world
        return kernels.all_reduce(kernels.copy(kernels.gather(x, 0)).sin()) / ctx.world

    def slope(function, x):
        return torch.autograd.grad(function(x).square().sum(), x, create_graph=True)[0]

    check(
        partial(slope, through_all),
        partial(slope, lambda x: x.sin().sin().sin()),
        ctx.randn(24, 24),
    )


@pytest.fixture(scope="module")
def sub_groups():
    """This rank's group, under two ways to split the world."""
    ranks = list(range(dist.get_world_size()))
    splits = {
        "pairs": [ranks[first : first + 2] for first in ranks[::2]],
        "all_but_rank_0": [part for part in (ranks[:1], ranks[1:]) if part],
    }
    return {name: dist.new_subgroups_by_enumeration(parts)[0] for name, parts in splits.items()}


@pytest.mark.parametrize("groups", ["pairs", "all_but_rank_0"])
@pytest.mark.parametrize("name", CUTTING + SUMMING)
def test_sub_groups(ctx, sub_groups, name, groups):
    """At world 8 these are groups of 1, 2 and 7, of which InternLM's test has the first two."""
    group = sub_groups[groups]
    own_data = ctx.randn(ctx.world, 24, 28)[dist.get_global_rank(group, 0)]
    check_collective(name, own_data.detach().requires_grad_(), group=group)


@pytest.mark.parametrize("name", ["gather", "split", "all_to_all"])
def test_golden(ctx, name):
    torch.manual_seed(0)  # a golden's input must not follow --seed
    x = torch.randn(10, 25).to(ctx.device, ctx.dtype).requires_grad_()
    check_collective(name, x, golden=f"collectives/{name}")
