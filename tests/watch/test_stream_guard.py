"""The stream guard on a pretended GPU: real operations on the CPU, and CUDA's reports by hand."""

import functools
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pretended_gpu import MAIN, SIDE, PretendedGpu
from torch.utils.data import DataLoader

from parcheck import Mismatch
from parcheck.hooks import patches, torch_private
from parcheck.watch.guards.races import HOST, Access, Memory, StreamOrder
from parcheck.watch.guards.regions import AddressRange
from parcheck.watch.guards.streams import TELLING_NAMES
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective
from parcheck.watch.recording import launches, operations, reach

HERE = r"at \S*test_stream_guard.py:\d+"


@pytest.fixture
def gpu():
    gpu = PretendedGpu()
    gpu.guard.start()
    yield gpu
    gpu.guard.close()


@contextmanager
def races(is_wrong, pattern):
    if not is_wrong:
        yield
        return
    with pytest.raises(Mismatch, match=re.compile(pattern, re.S)) as raised:
        yield
    assert raised.value.cause == "stream-race"


twins = pytest.mark.parametrize("wrong", [True, False], ids=["wrong", "right"])


@twins
def test_a_side_stream_must_wait_for_its_input(gpu, wrong):
    y = torch.ones(4, 4) @ torch.ones(4, 4)
    if not wrong:
        gpu.wait(SIDE, MAIN)
    both = rf"side stream 1 reads .*matmul\(\) writes it {HERE}.*tanh\(\) reads it {HERE}"
    with races(wrong, both), gpu.on(SIDE):
        y.t()[1:].tanh()


@twins
def test_an_event_covers_only_what_came_before_it(gpu, wrong):
    x = torch.ones(4)
    gpu.wait(SIDE, MAIN)
    gpu.report("record", "read", SIDE)
    with gpu.on(SIDE):
        x.sum()
    if not wrong:
        gpu.report("record", "read", SIDE)
    gpu.report("wait_event", "read", MAIN)
    with races(wrong, "the default stream writes what side stream 1 may be reading"):
        x.zero_()


@twins
def test_streams_may_share_a_tensor_but_no_element(gpu, wrong):
    out = torch.zeros(4, 8)
    gpu.report("wait_device")
    with gpu.on(SIDE):
        out[:, 4:].fill_(1)
        torch.empty_like(out).new_zeros(2).type_as(out)
    with races(wrong, "fill_"):
        out[:, : 5 if wrong else 4].fill_(2)


@twins
def test_the_host_must_wait_for_a_copy(gpu, wrong):
    with operations.unobserved():
        gpu.pinned.append(host := torch.zeros(4))
    host.copy_(torch.ones(4), non_blocking=True)
    gpu.report("wait_stream", SIDE if wrong else MAIN)
    with races(wrong, r"the host reads .*copy_\(\).*tolist\(\)"):
        host.tolist()


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
def test_freed_memory_is_reused_in_its_own_streams_order(gpu, remedy):
    x = torch.ones(4)
    gpu.wait(SIDE, MAIN)
    with gpu.on(SIDE):
        x.sum()
    gpu.report("free", x.data_ptr())
    if remedy == "record_stream":
        gpu.held_back.add(x.data_ptr())
    elif remedy == "wait":
        gpu.wait(MAIN, SIDE)
    other = torch.empty(4)  # the allocator need not pick the same block
    gpu.report("allocate", other.data_ptr())
    with races(remedy is None, "reuses freed memory.*record_stream"):
        other.zero_()


class Pretended(Collective):
    is_async = property(lambda self: self.call.waiting == "async")


@pytest.mark.parametrize("order", ["event", "host", "none"])
def test_a_call_is_queued_behind_those_that_its_stream_has_waited_for(gpu, order):
    def all_reduce(number, group):
        call = Call("all_reduce", group, (0, 1), stream=gpu.stream, communicator="group")
        with gpu.guard.collective(Pretended(*[None] * 5, call, None, True, [], [], None)):
            before = gpu.guard.calls_before()
            gpu.guard.number_call(number)
        return before

    assert all_reduce(0, "a") == all_reduce(1, "a") == []
    if order == "event":
        gpu.wait(SIDE, MAIN)
    if order == "host":
        gpu.synchronize()
    all_reduce(2, "a")
    with gpu.on(SIDE):
        assert all_reduce(3, "b") == [1] * (order == "event")


@pytest.mark.parametrize("waiter", [SIDE, MAIN, "a later call", "is_completed"])
def test_a_collective_holds_back_only_the_stream_that_waits(gpu, waiter):
    def all_reduce(x, waiting):
        call = Call("all_reduce", "0", (0, 1), stream=MAIN, waiting=waiting, communicator="group")
        with gpu.guard.collective(Pretended(*[None] * 5, call, None, True, [x], [x], None)):
            gpu.report("record", waiting, SIDE)  # NCCL's stream is the side stream, by chance
        gpu.guard.follow(call, work := object())
        return work

    work = all_reduce(x := torch.ones(4), "async")
    if waiter == "a later call":
        all_reduce(torch.ones(4), "blocking")
    elif waiter == "is_completed":
        gpu.guard.has_completed(work)
    else:
        gpu.report("wait_event", "async", waiter)
    with races(waiter == SIDE, r"NCCL's stream.*all_reduce\(\) writes.*wait\(\) holds back"):
        x * 2


@pytest.mark.parametrize("waiter", [SIDE, MAIN, None])
def test_a_wait_on_any_stream_lets_a_calls_input_be_freed(gpu, waiter):
    x = torch.ones(4)
    call = Call("all_gather", "0", (0, 1), stream=MAIN, waiting="async", communicator="group")
    with gpu.guard.collective(Pretended(*[None] * 5, call, None, True, [x], [], None)):
        gpu.report("record", "done", SIDE)
    if waiter is not None:  # otherwise torch frees it only once the call has ended
        gpu.report("wait_event", "done", waiter)
    gpu.report("free", x.data_ptr())
    other = torch.empty(4)
    gpu.report("allocate", other.data_ptr())
    with races(waiter == SIDE, "reuses freed memory that NCCL's stream may still be reading"):
        other.zero_()


@twins
def test_another_thread_is_observed(gpu, wrong):
    with gpu.on(SIDE):
        x = torch.ones(4)
    if not wrong:
        gpu.wait(MAIN, SIDE)
    with ThreadPoolExecutor() as threads, races(wrong, r"sum\(\) reads"):
        threads.submit(x.sum).result()


def test_a_compiled_function_is_observed(gpu):
    launches.install(blind=pytest.fail)
    compiled, x = torch.compile(lambda x: x.sin() + 1, fullgraph=True), torch.ones(4)
    with races(True, rf"compiled function\(\) reads it {HERE}"), gpu.on(SIDE):
        compiled(x)
    gpu.wait(SIDE, MAIN)
    with gpu.on(SIDE):
        y = compiled(x)
    with races(True, rf"compiled function\(\) writes it {HERE}"):
        y.sum()


@pytest.mark.parametrize("waits", [False, True])
def test_a_guard_that_starts_late_says_what_it_cannot_tell(waits):
    gpu, x = PretendedGpu(), torch.ones(4)
    gpu.guard.start(late=True)
    if waits:
        gpu.wait(SIDE, MAIN)
    with gpu.on(SIDE):
        x.sum()
    gpu.guard.close()
    assert [b"cannot tell whether sum()" in note for note in gpu.notes] == ([] if waits else [True])


@twins
def test_backward_is_observed(gpu, wrong):
    def halve_on_the_side(grad):
        gpu.wait(SIDE, MAIN)
        with gpu.on(SIDE):
            grad = grad / 2
        if not wrong:
            gpu.wait(MAIN, SIDE)
        return grad

    y = torch.ones(4, requires_grad=True).sin()
    y.register_hook(halve_on_the_side)
    with races(wrong, rf"{HERE}, in backward \(SinBackward0\)"):
        y.sum().backward()


@twins
def test_a_hook_on_saved_tensors_is_observed(gpu, wrong):
    def pack(tensor):
        if not wrong:
            gpu.wait(SIDE, MAIN)
        with gpu.on(SIDE):
            return tensor.clone()

    x = torch.ones(4, requires_grad=True) + 1
    with races(wrong, r"clone\(\) reads"), torch.autograd.graph.saved_tensors_hooks(pack, id):
        x.sin()


def test_a_look_from_aside_neither_races_nor_hides_a_race(gpu):
    with gpu.on(SIDE):
        x = torch.ones(4)
    with gpu.guard.aside():
        x.sum()
        gpu.report("wait_stream", SIDE)
    with races(True, "mul"):
        x * 2


@twins
def test_a_norm_writes_its_running_statistics_only_in_training(gpu, wrong):
    norm, x = torch.nn.BatchNorm1d(2).train(wrong), torch.ones(4, 2)
    gpu.wait(SIDE, MAIN)
    with gpu.on(SIDE):
        norm(x)
    with races(wrong, r"batch_norm\(\) writes"):
        norm.running_var.sum()


def test_a_loaders_worker_is_not_followed(gpu):
    rank = os.getpid()

    def is_capturing():
        assert os.getpid() == rank, "CUDA cannot be used after a fork"

    gpu.is_capturing = is_capturing
    loader = DataLoader(torch.arange(4), 2, num_workers=1, multiprocessing_context="fork")
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_a_guard_that_is_closed_sees_nothing(gpu):
    x = torch.ones(4)
    gpu.guard.close()
    with gpu.on(SIDE):
        assert x.sum() == 4
    assert gpu.report is None


streams = st.integers(0, 2)
steps = st.one_of(
    st.tuples(st.just("access"), st.one_of(streams, st.just(HOST)), st.booleans()),
    st.tuples(st.just("record"), streams, st.integers(0, 1)),
    st.tuples(st.just("wait"), st.one_of(streams, st.just(HOST)), st.integers(0, 1)),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(steps, max_size=14))
def test_the_clocks_agree_with_a_search_of_the_graph(program):
    order = StreamOrder()
    memory = Memory(order)
    behind, last, events, accesses = [], {}, {}, []  # behind: all steps before each step
    for number, (kind, stream, value) in enumerate(program):
        earlier = [last.get(stream), last.get(HOST), events.get(value) if kind == "wait" else None]
        behind.append({number}.union(*(behind[n] for n in earlier if n is not None)))
        last[stream] = number
        if kind == "record":
            events[value] = number
            order.record(value, stream)
        elif kind == "wait":
            order.wait_event(value, stream)
        else:
            found = memory.races(
                64, 4, Access(stream, order.launch(stream), AddressRange(64, 68), value)
            )
            expected = any(n not in behind[number] and (value or wrote) for n, wrote in accesses)
            assert bool(found) == expected
            accesses.append((number, value))


def test_regions_overlap_where_views_share_an_element():
    base = torch.arange(48, dtype=torch.int16).view(4, 3, 4)
    views = [
        *(base[0], base[1:], base[:, 0], base[:, 1:], base[..., ::2], base[..., 1::2]),
        *(base.permute(2, 0, 1), base[2, 1].expand(3, 4), base[1:1], base.view(-1)[5:7]),
    ]
    for one, other in itertools.product(views, repeat=2):
        shared = set(one.flatten().tolist()) & set(other.flatten().tolist())
        assert AddressRange.of(one).overlaps(AddressRange.of(other)) == bool(shared)


class Prefetcher:
    @staticmethod
    def fetch(x):
        return x.to("cuda", non_blocking=True)


class Derived(Prefetcher):
    pass


def calls_a_class():
    return Derived()


def test_code_is_searched_as_far_as_it_reaches():
    def closure():
        return inner

    def inner(side):
        side.wait_stream(None)

    def plain(x):
        return torch.nn.Linear(2, 2)(x).to("cuda")

    for code in (calls_a_class, closure, functools.partial(inner), Derived(), [{"a": inner}]):
        assert reach.mentions([code], TELLING_NAMES)
    assert not reach.mentions([plain, torch.ones(2), None, torch], TELLING_NAMES)


@pytest.mark.parametrize("stream", [SIDE, MAIN], ids=["made on it", "made elsewhere"])
def test_the_side_stream_on_which_ddp_is_made_is_waited_for(gpu, stream):
    with gpu.on(SIDE):
        bucket = torch.ones(4).add_(1)
    with gpu.on(stream):
        gpu.guard.wait_if_on_side_stream()
    with races(stream == MAIN, "reads what side stream 1 may be writing"):
        bucket.sum()


def test_a_query_of_torchs_own_event_type_can_be_heard():
    heard, unsealed = [], torch_private.Unsealed(torch.Event)
    patches.wrap(
        unsealed, "query", lambda query, event: heard.append(event.event_id) or query(event)
    )
    try:
        assert torch.Event("cpu").query() and heard == [0]
    finally:
        patches.applied()[-1].undo()
    assert torch.Event("cpu").query() and heard == [0]
