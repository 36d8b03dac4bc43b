"""Races of Triton kernels, compiled functions and peers, for test_races_on_a_gpu.py."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import triton
import triton.language as tl
from planted_races import main, twins, values

from parcheck import Shard, check, dist_test

pytestmark = dist_test(world=2, timeout=90)


@triton.jit
def twice(x, out, first, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + first + at, 2 * tl.load(x + first + at, at < count), at < count)


@triton.jit
def twice_when_ready(x, out, ready, BLOCK: tl.constexpr):
    while tl.load(ready, volatile=True) == 0:
        pass
    tl.store(out + tl.arange(0, BLOCK), 2 * tl.load(x + tl.arange(0, BLOCK)))


@triton.jit
def add_into(x, total, BLOCK: tl.constexpr):
    tl.atomic_add(total + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)))


@twins
def test_triton_after_triton(side, wrong):
    x, y, z = values(), torch.empty(256, device="cuda"), torch.empty(256, device="cuda")
    twice[(2,)](x, y, 0, 256, 128)
    if not wrong:
        side.wait_stream(main())
    with torch.cuda.stream(side):
        twice[(2,)](y, z, 0, 256, 128)


@twins
def test_halves_by_offset(side, wrong):
    x, out = values(), values()
    side.wait_stream(main())
    with torch.cuda.stream(side):
        twice[(1,)](x, out, 0, 128, 128)
    twice[(1,)](x, out, 0 if wrong else 128, 128, 128)


@twins
def test_autotuned(side, wrong):
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], [])(twice)
    x, out = values(), torch.empty(256, device="cuda")
    if not wrong:
        side.wait_stream(main())
    with torch.cuda.stream(side):
        tuned[(2,)](x, out, 0, 256)


@twins
def test_atomic_sums_on_two_streams(side, wrong):
    x = values()
    side.wait_stream(main())
    total = torch.zeros_like(x)
    if not wrong:
        side.wait_stream(main())
    with torch.cuda.stream(side):
        add_into[(1,)](x, total, 256)
    add_into[(1,)](x, total, 256)


@twins
def test_flag_set_after_the_copy(side, wrong):
    x, arrived, out = values(), values(), values()
    ready = torch.zeros(1, dtype=torch.int32, device="cuda")
    side.wait_stream(main())
    with torch.cuda.stream(side):
        if wrong:
            ready.fill_(1)
        arrived.copy_(x)
        if not wrong:
            ready.fill_(1)
    twice_when_ready[(1,)](arrived, out, ready, 256)
    arrived.sum()


@twins
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_on_the_side(side, mode, wrong):
    compiled = torch.compile(lambda x: x.sin() * 2, mode=mode, fullgraph=True)
    for step in range(4):
        x = values()
        side.wait_stream(main())
        with torch.cuda.stream(side):
            y = compiled(x)
        if step < 3 or not wrong:
            main().wait_stream(side)
        y.sum()


@twins
def test_compiled_at_its_first_call(side, wrong):
    compiled, x = torch.compile(lambda x: (x.cos() @ x).softmax(1), fullgraph=True), values()
    if not wrong:
        side.wait_stream(main())
    with torch.cuda.stream(side):
        compiled(x)


@twins
def test_triton_inside_a_compiled_function(side, wrong):
    @torch.compile(fullgraph=True)
    def compiled(x):
        out = torch.empty_like(x)
        twice[(2,)](x, out, 0, 256, 128)
        return out

    x = values()
    if not wrong:
        side.wait_stream(main())
    with torch.cuda.stream(side):
        compiled(x)


@pytest.mark.parametrize("fault", ["early_read_unfenced", "refill_unfenced", "right"])
@pytest.mark.parametrize("fence", ["barrier", "nccl", "signals"])
def test_sum_of_peers(ctx, fence, fault):
    buffer = symmetric.empty(16, 16, device=ctx.device)
    handle, other = symmetric.rendezvous(buffer, dist.group.WORLD), 1 - ctx.rank
    meet = {
        "barrier": handle.barrier,
        "nccl": dist.barrier,
        "signals": lambda: (handle.put_signal(other), handle.wait_signal(other)),
    }[fence]

    def all_reduce(x):
        buffer.copy_(x[0])
        if fault != "early_read_unfenced":
            meet()
        total = buffer + handle.get_buffer(other, buffer.shape, buffer.dtype)
        if fault != "refill_unfenced":
            meet()
        return total

    def parallel(x, y):
        return all_reduce(x), all_reduce(y)

    terms = ctx.randn(2, 16, 16), ctx.randn(2, 16, 16)
    check(
        parallel, lambda x, y: (x.sum(0), y.sum(0)), terms, input_layouts=Shard(0), backward=False
    )


@pytest.mark.parametrize("synchronizes", [False, True], ids=["unfenced", "right"])
def test_new_buffers_filled_before_their_rendezvous(ctx, synchronizes):
    for _ in range(4):
        buffer = symmetric.empty(16, device=ctx.device).fill_(1)
        if synchronizes:
            torch.cuda.synchronize()
        handle = symmetric.rendezvous(buffer, dist.group.WORLD)
        handle.get_buffer(1 - ctx.rank, (16,), buffer.dtype).sum()
        del buffer, handle


def test_a_signal_that_is_left_over_right(ctx):
    """If the next test were given the same buffer, its signal could never be put."""
    symmetric.get_symm_mem_workspace(dist.group.WORLD.group_name, 16).put_signal(1 - ctx.rank)


def test_another_signal_that_is_left_over_right(ctx):
    test_a_signal_that_is_left_over_right(ctx)


@dist_test(timeout=10)
def test_a_kernel_that_spins_for_ever():
    twice_when_ready[(1,)](
        values(), values(), torch.zeros(1, dtype=torch.int32, device="cuda"), 256
    )


def test_after_that_right():
    dist.all_reduce(x := torch.ones(1, device="cuda"))
    assert x.item() == 2
