import os

import pytest

from parcheck import dist_test


def only_on_rank_one():
    return 1


@dist_test
@pytest.mark.parametrize("number", range(3))
def test_good(ctx, number):
    print(f"rank {ctx.rank} speaks")
    if ctx.rank == 1:
        only_on_rank_one()


@dist_test
@pytest.mark.parametrize("number", range(2))
def test_bad(ctx, number):
    secret = 40 + ctx.rank
    assert secret == 0


@dist_test(timeout=1)
def test_breakpoint(ctx):
    secret = 50 + ctx.rank
    if "STOP" in os.environ:
        breakpoint()
    assert secret
