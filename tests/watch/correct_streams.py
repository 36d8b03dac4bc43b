"""Correct code that has no twin. Asking for `side` turns the guard on from the start."""

import time

import pytest
import torch
import torch.distributed as dist
from planted_races import main, network, values
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from parcheck import Shard, assert_replicated, check, dist_test
from parcheck.kernels import ring_attention

pytestmark = dist_test(world=2, timeout=60)


def train(model, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(values()).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def halve(state, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0] / 2)


def test_ddp_made_on_a_side_stream_right(side):
    module = network()
    with torch.cuda.stream(side):
        model = DistributedDataParallel(module, [0])
    train(model)


def test_order_by_a_query_of_any_devices_event_right(side):
    host = values().to("cpu", non_blocking=True)
    (copied := torch.Event("cuda")).record()
    while not copied.query():
        time.sleep(0.001)
    host.tolist()


@pytest.mark.parametrize("hook", [None, halve])
def test_ddp_right(side, hook):
    model = DistributedDataParallel(network(), [0], bucket_cap_mb=1e-3, find_unused_parameters=True)
    if hook:
        model.register_comm_hook(None, hook)
    train(model)
    assert_replicated(next(model.parameters()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
        {"offload_policy": CPUOffloadPolicy()},
    ],
    ids=["plain", "mixed", "offloaded"],
)
def test_fsdp_right(ctx, side, options):
    model = network()
    for module in (*model, model):
        fully_shard(module, mesh=ctx.mesh, **options)
    train(model)


def test_graph_right(side):
    model, x = network(), values()
    side.wait_stream(main())
    with torch.cuda.stream(side), torch.no_grad():
        model(x)
    main().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.no_grad():
        y = model(x) + 0 * torch.rand_like(x)
    for _ in range(2):
        x.copy_(values())
        graph.replay()
        torch.testing.assert_close(y, model(x))
    train(torch.cuda.make_graphed_callables(network(), (values(),)))


def test_backward_over_two_streams_right(side):
    x, w = values().requires_grad_(), values().requires_grad_()
    side.wait_stream(main())
    with torch.cuda.stream(side):
        branch = (x @ w).tanh()
    trunk = (x * w).sin()
    main().wait_stream(side)
    branch.record_stream(main())
    (trunk + branch).sum().backward()
    assert (x.grad + w.grad).isfinite().all()


def test_other_ways_to_wait_right(ctx, side):
    work = dist.all_reduce(x := values(), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    x.sum()
    dist.all_reduce(x, async_op=True)
    dist.all_reduce(values())  # on the same communicator
    x.sum()
    dist.barrier()
    with torch.cuda.stream(side):
        x.add_(1)
        dist.all_reduce(x, group=dist.new_group(backend="gloo"))
        done = torch.Event()
        done.record()
    done.wait()
    dist.recv(x, 0) if ctx.rank else dist.send(x, 1)
    x.zero_()


def test_compiled_right(side):
    model = torch.compile(network(), backend="aot_eager", fullgraph=True)
    side.wait_stream(main())
    with torch.cuda.stream(side):
        train(model, steps=2)
    main().wait_stream(side)


def test_ring_attention_right(side):
    def oracle(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v)

    inputs = tuple(values(2, 2, 32, 8).requires_grad_() for _ in range(3))
    check(ring_attention, oracle, inputs, input_layouts=Shard(2), output_layouts=Shard(2))


def test_busy_host_after_a_send_right(ctx):
    on_the_cpu, x = dist.new_group(backend="gloo"), values()
    dist.recv(x, 0) if ctx.rank else dist.send(x, 1)  # the first one blocks the host
    torch.cuda.synchronize()
    if ctx.rank == 0:
        dist.send(x, 1)
        square, until = torch.ones(300, 300), time.monotonic() + 7
        while time.monotonic() < until:
            square @ square
    dist.barrier(group=on_the_cpu)
    if ctx.rank == 1:
        dist.recv(x, 0)
