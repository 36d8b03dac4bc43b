"""The 64 cells of flash-attention's test: groups of 1 to 8 ranks, inside a world of 8."""

import pytest
import torch
import torch.distributed as dist
from mha_case import check_mha

NEEDS_GPU = "the 64 full-size MHA cells need a GPU"
if not torch.cuda.is_available():
    pytest.skip(NEEDS_GPU, allow_module_level=True)

pytestmark = pytest.mark.dist_test(world=8, dtype=["float16", "bfloat16"], overlap=True)

GROUP_SIZES = [1, 2, 4, 8]


@pytest.fixture(scope="module")
def first_ranks():
    """Made once for all the cells, because NCCL is slow to connect a group."""
    smaller = {size: dist.new_group(list(range(size))) for size in GROUP_SIZES[:-1]}
    return {**smaller, 8: dist.group.WORLD}


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tp", "sp"])
@pytest.mark.parametrize("head", [64, 128], ids="head{}".format)
@pytest.mark.parametrize("width", [1024, 4096], ids="width{}".format)
@pytest.mark.parametrize("ranks", GROUP_SIZES, ids="group{}".format)
def test_mha_full_size(ctx, first_ranks, ranks, width, head, sequence_parallel):
    if ctx.device.type != "cuda":
        pytest.skip(NEEDS_GPU)
    if ctx.rank >= ranks:
        return
    check_mha(
        ctx,
        width=width,
        head=head,
        seqlen=1024,
        sequence_parallel=sequence_parallel,
        group=first_ranks[ranks],
    )
