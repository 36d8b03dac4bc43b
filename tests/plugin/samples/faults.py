"""Every way for a test to end badly, each followed by a test that must pass."""

import ctypes
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from parcheck import HiddenBugWarning, Mismatch, dist_test
from parcheck.checks import scope
from parcheck.results import Comparison

pytestmark = dist_test(world=2)


def explode():
    raise ValueError("boom")


ENDINGS = {
    "raise": explode,
    "segfault": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit0": lambda: os._exit(0),
    "exit3": lambda: os._exit(3),
    "sys_exit": lambda: sys.exit(0),
    "skip": lambda: pytest.skip("only here"),
}


def exchange(ctx):
    total = torch.ones(1, device=ctx.device)
    dist.all_reduce(total)
    assert total.item() == ctx.world


@pytest.mark.parametrize("step", ["fault", "next"])
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_ending(ctx, ending, moment, step):
    if moment == "after":
        exchange(ctx)
    if ctx.rank == 1 and step == "fault":
        print("last words")
        ENDINGS[ending]()
    if moment == "before":
        exchange(ctx)


def nap():
    time.sleep(1000)


@dist_test(timeout=1)
def test_timeout(ctx):
    if ctx.rank == 0:
        nap()
    sum(range(10**15))  # holds the GIL


def test_deadlock(ctx):
    dist.recv(torch.ones(1, device=ctx.device), 1 - ctx.rank)


def test_raise_while_a_peer_sleeps(ctx):
    explode() if ctx.rank == 1 else nap()


def test_raise_and_destroy(ctx):
    try:
        explode() if ctx.rank == 1 else exchange(ctx)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("step", ["fault", "next"])
def test_all_raise(ctx, step):
    Path(f"pid-{step}-{ctx.rank}").write_text(str(os.getpid()))
    exchange(ctx)
    if step == "fault":
        assert [ctx.rank] == [7]


@pytest.mark.parametrize("step", ["fault", "next"])
def test_raise_with_a_collective_in_flight(ctx, step):
    if step == "fault":
        if ctx.rank == 0:
            dist.all_reduce(torch.full((1,), 100.0, device=ctx.device), async_op=True)
        explode()
    exchange(ctx)


@pytest.fixture
def bad_setup(ctx):
    if ctx.rank == 1:
        explode()


@pytest.fixture
def bad_teardown(ctx):
    yield
    if ctx.rank == 1:
        explode()


def test_setup(ctx, bad_setup):
    exchange(ctx)


def test_teardown(bad_teardown): ...


def search(seconds=600):
    failed = [Comparison("output", "output", "fail")] if dist.get_rank() == 0 else []
    return scope.current().searching(Mismatch("output is wrong", "scale"), failed, seconds)


@pytest.mark.parametrize("trouble", ["raise", "segfault", "deadlock", "hang"])
def test_search_that_goes_wrong(ctx, trouble):
    with search(0.5 if trouble == "hang" else 600):
        exchange(ctx)
        if trouble == "deadlock":
            test_deadlock(ctx)
        if ctx.rank == 1:
            ENDINGS.get(trouble, nap)()
        exchange(ctx)


def test_crash_after_a_search(ctx):
    with pytest.raises(Mismatch), search():
        raise Mismatch("as it should")
    exchange(ctx)
    os._exit(1)


def test_search_is_off():
    assert not scope.current().search


def test_strict_about_weak():
    scope.current().comparisons.append(Comparison("cache", "buffer", "weak", note="no pair"))


@pytest.mark.parametrize(
    "filtered", ["no", pytest.param("yes", marks=pytest.mark.filterwarnings("ignore:all ones"))]
)
def test_strict_about_warning(filtered):
    warnings.warn("all ones", HiddenBugWarning, stacklevel=1)


def test_fork_server_dies(ctx):
    if ctx.rank == 0:
        os.kill(os.getppid(), signal.SIGKILL)
    nap()


def test_last(ctx):
    exchange(ctx)
