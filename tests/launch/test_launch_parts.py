"""The parts of `launch` that need no process: leases, links, output and warm pools."""

import math
import threading

import pytest

from parcheck.launch import link, output
from parcheck.launch.devices import Devices
from parcheck.launch.messages import DefaultGroup, Ended, Result, unpack
from parcheck.launch.pools import PoolKind, Pools
from parcheck.launch.shared import GpuLease
from parcheck.results import Comparison


def test_workers_never_hold_the_same_gpu(tmp_path):
    first, second, third = (GpuLease(4, tmp_path) for _ in range(3))
    assert (first.try_for(2), second.try_for(2), third.try_for(1)) == ([0, 1], [2, 3], None)
    got = []
    waiting = threading.Thread(target=lambda: got.append(second.wait_for(8)))
    waiting.start()
    first.release()
    waiting.join(600)
    assert got == [[0, 1, 2, 3]] and first.try_for(1) is None
    second.release()


def test_a_link_carries_long_and_odd_messages_then_says_that_it_closed():
    ours, theirs = map(link.Link, link.pair())
    endless = Comparison("x", "output", "fail", error=math.inf)
    messages = [Result(stdout="\n\udc80é" * 300_000, comparisons=[endless]), Ended("short")]
    sender = threading.Thread(target=lambda: [*map(theirs.send, messages), theirs.close()])
    sender.start()
    assert [ours.receive() for _ in range(3)] == [*messages, None]
    sender.join()
    ours.close()


@pytest.mark.parametrize("name", ["os:system", "parcheck.results:Cell"])
def test_only_messages_come_off_a_link(name):
    with pytest.raises(ValueError, match="not one of parcheck's messages"):
        unpack(f'["{name}", {{}}]'.encode())


def test_long_output_keeps_its_end(tmp_path):
    files = output.OutputFiles(tmp_path, 0)
    (tmp_path / "rank0.stdout").write_bytes(b"x" * output.MOST_OUTPUT + b"\xff end")
    text = files.take("stdout")
    assert text.startswith("[the first 5 bytes are left out]") and text.endswith("\ufffd end")
    assert files.take("stdout") == ""


class IdlePool:
    def __init__(self, world):
        self.world, self.alive, self.news = world, True, []

    def events(self, seconds):
        return self.news

    def kill(self):
        self.alive = False

    def reap(self): ...

    def stop(self):
        return []


class RoomForTen(Pools):
    def room(self):
        return 10

    def _start(self, kind, fresh):
        return IdlePool(kind.world)

    def use(self, *kind):
        self.keep(PoolKind(*kind), pool := self.take(PoolKind(*kind)))
        return pool


def test_pools_stay_warm_until_one_must_make_room():
    pools = RoomForTen(Devices("cpu"), {}, print)
    two, four = pools.use(2), pools.use(4)
    assert pools.use(2, DefaultGroup(eager=True)) is not two and pools.use(2) is two
    pools.use(8)
    assert two.alive and not four.alive


def test_a_pool_that_lost_a_rank_while_idle_is_replaced():
    pools = RoomForTen(Devices("cpu"), {}, print)
    pool = pools.use(2)
    pool.news = [(0, Ended("was killed"))]
    assert pools.use(2) is not pool and not pool.alive


def test_a_stack_leaves_out_the_threads_that_are_idle():
    def thread(*files):
        frames = "".join(f'  File "{file}", line 1 in run\n' for file in files)
        return f"Thread 0x1 (most recent call first):\n{frames}\n"

    feeder = thread("/lib/multiprocessing/queues.py", "/lib/threading.py")
    pinner = thread("/lib/selectors.py", "/lib/torch/utils/data/_utils/pin_memory.py")
    own = thread("/lib/multiprocessing/queues.py", "/my/prefetch.py", "/lib/threading.py")
    stack = output.readable_stack(feeder + pinner + own + own + thread("/my/train.py"))
    main, other = stack.split("another thread:")
    assert "train.py" in main and "prefetch.py" in other
