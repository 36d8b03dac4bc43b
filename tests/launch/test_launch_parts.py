"""The parts of `launch` that need no process: devices, leases, links, output and warm pools."""

import math
import threading

import pytest

from parcheck import UsageError
from parcheck.launch import link, machine, output
from parcheck.launch.machine import GIB, Devices, Gpu
from parcheck.launch.messages import Ended, Result, unpack
from parcheck.launch.pools import Pools
from parcheck.launch.shared import GpuLease
from parcheck.results import Comparison


def on_gpus(count, gib=80):
    return Devices("cuda", (Gpu("H100", gib * GIB),) * count)


def test_ranks_look_like_separate_hosts_only_when_they_share_a_gpu():
    shared = [on_gpus(1).environment(rank, 2, [0]) for rank in range(2)]
    assert shared[0]["NCCL_HOSTID"] != shared[1]["NCCL_HOSTID"]
    assert "NCCL_HOSTID" not in on_gpus(2).environment(0, 2, [0, 1])


@pytest.mark.parametrize(
    "worlds, words", [([8], "ranks share 4 H100"), ([2, 4], "a GPU per rank of"), ([4, 8], "above")]
)
def test_the_header_says_whether_gpus_are_shared(worlds, words):
    assert words in on_gpus(4).describe(worlds)


def test_a_small_gpu_limits_the_world(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 64 * GIB)
    on_gpus(1, gib=8).require_room(5)
    with pytest.raises(UsageError, match="choose a world from 1 to 5"):
        on_gpus(1, gib=8).require_room(6)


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

    def _start(self, world, fresh):
        return IdlePool(world)

    def use(self, world):
        self.keep(pool := self.take(world))
        return pool


def test_pools_stay_warm_until_one_must_make_room():
    pools = RoomForTen(Devices("cpu"), {}, print)
    two, four = pools.use(2), pools.use(4)
    assert pools.use(2) is two
    pools.use(8)
    assert two.alive and not four.alive


def test_a_pool_that_lost_a_rank_while_idle_is_replaced():
    pools = RoomForTen(Devices("cpu"), {}, print)
    pool = pools.use(2)
    pool.news = [(0, Ended("was killed"))]
    assert pools.use(2) is not pool and not pool.alive
