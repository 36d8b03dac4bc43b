"""For torchrun with 3 or more processes."""

import os
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from parcheck import assert_close, dist_test


def exchange(ctx):
    total = torch.ones(3, device=ctx.device)
    dist.all_reduce(total)
    assert_close(total, [float(ctx.world)] * 3)


def test_ordinary():
    assert not [name for name in os.environ if "TORCHELASTIC" in name or name.endswith("RANK")]


@dist_test
def test_raise(ctx):
    print("from rank", ctx.rank)
    assert ctx.rank == 0
    exchange(ctx)


@dist_test
def test_mismatch(ctx):
    operation = (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[ctx.rank]
    dist.all_reduce(torch.ones(1, device=ctx.device), operation)


@dist_test(world=[2, 3, 16])
def test_joined(ctx):
    assert "torch.distributed.run" in psutil.Process().parent().cmdline()
    assert os.environ["WORLD_SIZE"] == str(ctx.world)
    exchange(ctx)


@dist_test(world=4)
def test_endless(ctx):
    exchange(ctx)
    Path(f"{ctx.rank}.running").touch()
    time.sleep(1000)
