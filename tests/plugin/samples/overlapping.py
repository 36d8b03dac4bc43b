"""Tests at two worlds that can pass only if they overlap, and one that can only if it does not."""

import os
import time
from pathlib import Path

from parcheck import dist_test

pytestmark = dist_test(world=[1, 2], overlap=True, timeout=60)


def test_meets_the_other_world(ctx):
    Path(f"world{ctx.world}").touch()
    while not Path(f"world{3 - ctx.world}").exists():
        time.sleep(0.01)


def test_crashes_at_one_world(ctx):
    if ctx.world == 1:
        os._exit(3)


def test_slow(ctx):
    time.sleep(0.3 * ctx.world)
    Path(f"slow{ctx.world}").touch()


@dist_test(overlap=False)
def test_alone():
    assert Path("slow1").exists() and Path("slow2").exists()


def test_endless(ctx):
    Path(f"endless{ctx.world}").touch()
    time.sleep(600)
