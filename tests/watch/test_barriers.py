"""Races on symmetric memory and behind flags. Pretended ranks run in turn, then the monitor."""

import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pretended_gpu import MAIN, SIDE, PretendedGpu

from parcheck import Mismatch
from parcheck.watch import log
from parcheck.watch.monitor import Monitor
from parcheck.watch.recording import launches, operations, symmetric

WORLD, LENGTH = 3, 1024
RANKS = tuple(range(WORLD))
BUFFERS, PADS = 1 << 40, 2 << 40  # where the tables of their addresses would be


class Rank(PretendedGpu):
    def __init__(self, rank):
        super().__init__(rank)
        self.buffers, self.pads = torch.zeros(2, WORLD, LENGTH)
        starts, pads = (tuple(t.data_ptr() for t in rows) for rows in (self.buffers, self.pads))
        tables, size = {BUFFERS: starts, PADS: pads}, 4 * LENGTH
        self.buffer = symmetric.SymmetricBuffer("one", RANKS, starts, size, pads, size, tables)
        # As torch's, each has a storage of its own.
        self.buffers = [torch.from_numpy(row.numpy()) for row in self.buffers]
        self.own, self.next = self.buffers[rank], self.buffers[(rank + 1) % WORLD]

    def barrier(self, on_host=False):
        self.guard.meet("barrier", RANKS, RANKS, on_host=on_host)

    def send(self, to):
        self.guard.meet(f"{self.rank} to {to}", [to], [], on_host=False)

    def receive(self, source):
        self.guard.meet(f"{source} to {self.rank}", [], [source], on_host=False)

    def launch(self, name, grid, *arguments, edit=lambda ttir: ttir):
        """The files hold what Triton 3.6 makes of the kernels that they are named after."""
        ttir = edit(Path(__file__).with_name("ttir").joinpath(f"{name}.ttir").read_text())
        kernel = SimpleNamespace(asm={"ttir": ttir}, src=SimpleNamespace(constants={}))
        operations.launched(f"one_shot_{name}", launches.uses_of(kernel, grid, arguments))


def finding(program):
    monitor = Monitor(None, WORLD)
    for number in RANKS:
        rank = Rank(number)
        symmetric._live["pretended"] = rank.buffer
        rank.guard.start()
        try:
            program(rank)
        finally:
            rank.guard.close()
            symmetric._live.clear()
        monitor.feed(number, b"".join([*rank.notes, log.encode("end", False)]))
    return monitor.finding()


def cause(program):
    return (found := finding(program)) and found.cause


@pytest.mark.parametrize("missing", [None, "before", "after"])
def test_a_buffer_needs_a_barrier_on_each_side_of_its_reads(missing):
    def program(rank):
        for step in range(2):
            rank.own.fill_(step)
            if missing != "before":
                rank.barrier()
            rank.next.sum()
            if missing != "after":
                rank.barrier()

    found = finding(program)
    assert bool(found) == bool(missing)
    if missing:
        here = r"at \S*test_barriers.py:\d+"
        lines = rf"no barrier between\n.*fill_\(\) writes it {here}\n.*sum\(\) reads it {here}"
        assert found.cause == "missing-barrier"
        assert re.search(lines, found.message)


@pytest.mark.parametrize("synchronizes", [True, False])
def test_a_barrier_of_the_hosts_covers_only_what_they_have_waited_for(synchronizes):
    def program(rank):
        rank.own.fill_(1)
        if synchronizes:
            rank.synchronize()
        rank.barrier(on_host=True)
        rank.next.sum()

    assert cause(program) == (None if synchronizes else "missing-barrier")


@pytest.mark.parametrize("overlap", [0, 1])
def test_ranks_may_share_a_buffer_but_no_element(overlap):
    def program(rank):
        rank.buffers[0][4 * rank.rank : 4 * rank.rank + 4 + overlap].fill_(1)

    assert cause(program) == ("missing-barrier" if overlap else None)


events = st.tuples(st.sampled_from(["read", "write", "barrier", "message"]), st.permutations(RANKS))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(events, max_size=8))
def test_the_clocks_agree_with_a_search_of_the_graph(script):
    known, accesses, expected = [set() for _ in RANKS], [], False
    for kind, (one, other, _) in script:
        if kind == "barrier":
            known = [set().union(*known) for _ in RANKS]
        elif kind == "message":
            known[other] |= known[one]
        else:
            unseen = (then for number, then in enumerate(accesses) if number not in known[one])
            expected |= any("write" in (kind, then) for then in unseen)
            known[one].add(len(accesses))
            accesses.append(kind)

    def program(rank):
        rank.buffers[1].sum()  # a rank that uses no buffer logs nothing
        for kind, (one, other, _) in script:
            if kind == "barrier":
                rank.barrier()
            elif rank.rank == one:
                actions = {"read": rank.buffers[0].sum, "write": rank.buffers[0].zero_}
                actions.get(kind, lambda other=other: rank.send(other))()
            elif rank.rank == other and kind == "message":
                rank.receive(one)

    assert bool(finding(program)) == expected


def without_barrier(number):
    """Take out one of the kernel's barriers, each of which lies between two `gpu.barrier`."""

    def edit(ttir):
        parts = re.split(r" *gpu\.barrier.*\n", ttir)
        return "".join(part for place, part in enumerate(parts) if place != 2 * number + 1)

    return edit


@pytest.mark.parametrize("missing", [None, 0, 1])
def test_barriers_inside_a_kernel_count(missing):
    def program(rank):
        x, out = torch.ones(LENGTH), torch.empty(LENGTH)
        edit = str if missing is None else without_barrier(missing)
        for _ in range(2):
            rank.launch(
                "sum_of_peers", (4, 1, 1), x, out, BUFFERS, PADS, LENGTH, rank.rank, edit=edit
            )

    assert cause(program) == (None if missing is None else "missing-barrier")


@pytest.mark.parametrize("order", ["right", "early flag", "no wait"])
@pytest.mark.parametrize("kernel_first", [False, True])
def test_a_flag_orders_what_was_done_before_it_was_set(order, kernel_first):
    def program(rank):
        a, b, out, flags = (
            torch.empty(WORLD, 8, 8),
            torch.ones(8, 8),
            torch.empty(24, 8),
            torch.zeros(3),
        )
        rank.wait(SIDE, MAIN)

        def matmul():
            spins = str if order != "no wait" else lambda ttir: ttir.replace("scf.while", "unknown")
            rank.launch(
                "matmul_as_rows_arrive", (WORLD, 1, 1), a, b, out, flags, 8, 8, 8, edit=spins
            )

        if kernel_first:
            matmul()
        with rank.on(SIDE):
            for source in RANKS:
                for target in (flags, a) if order == "early flag" else (a, flags):
                    target[source].fill_(1)
        if not kernel_first:
            matmul()
        a.sum()

    with pytest.raises(Mismatch, match="may be") if order == "no wait" else nullcontext():
        assert cause(program) == (None if order == "right" else "stream-race")


@pytest.mark.parametrize("signals_first", [False, True])
def test_a_kernel_may_spin_on_a_signal_that_the_host_puts(signals_first):
    def program(rank):
        steps = [rank.next.zero_, lambda: rank.send((rank.rank + 1) % WORLD)]
        for step in reversed(steps) if signals_first else steps:
            step()
        b, out, pad = torch.ones(8, 8), torch.empty(8, 8), rank.pads[rank.rank].numpy()
        rank.launch(
            "matmul_as_rows_arrive", (1, 1, 1), rank.own, b, out, torch.from_numpy(pad), 8, 8, 8
        )

    assert cause(program) == ("missing-barrier" if signals_first else None)


@pytest.mark.parametrize("second", [0, 300])
def test_kernels_that_are_given_one_tensor_race_only_for_the_same_elements(second):
    def program(rank):
        x, out = torch.ones(600), torch.empty(600)
        rank.wait(SIDE, MAIN)
        with rank.on(SIDE):
            rank.launch("twice", (3, 1, 1), x, out, 0, 300)
        rank.launch("twice", (3, 1, 1), x, out, second, 300)

    with nullcontext() if second else pytest.raises(Mismatch, match=r"twice\(\) writes"):
        assert cause(program) is None


def test_a_test_that_is_too_long_to_follow_says_so(monkeypatch):
    monkeypatch.setattr("parcheck.watch.guards.sharing.MOMENTS_KEPT", 1)
    rank = Rank(0)
    monkeypatch.setitem(symmetric._live, "pretended", rank.buffer)
    rank.guard.start()
    rank.own.zero_()
    rank.guard.close()
    assert rank.notes == [log.encode("blind", log.TOO_MANY_MOMENTS)]
