"""Stream races beside their correct twins, for test_races_on_a_gpu.py. Most pass by luck."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as Rows
from torch.nn.parallel import DistributedDataParallel

from parcheck import Replicate, Shard, assert_replicated, check, check_training, dist_test
from parcheck.kernels import ring_attention

pytestmark = dist_test(world=2, timeout=60)
twins = pytest.mark.parametrize("wrong", [True, False], ids=["wrong", "right"])


def values(*shape):
    return torch.randn(shape or (16, 16), device="cuda")


def main():
    return torch.cuda.current_stream()


@pytest.fixture
def side():
    return torch.cuda.Stream()


@twins
def test_stream_made_after_its_input(wrong):
    def parallel(x, w):
        y = x @ w
        stream = torch.cuda.Stream()
        if not wrong:
            stream.wait_stream(main())
        with torch.cuda.stream(stream):
            z = y.tanh()
        main().wait_stream(stream)
        return z

    layouts = {"input_layouts": (Shard(0), Replicate()), "output_layouts": Shard(0)}
    check(parallel, lambda x, w: (x @ w).tanh(), (values(), values()), backward=False, **layouts)


@twins
def test_result_returned_from_a_side_stream(side, wrong):
    def parallel(x):
        side.wait_stream(main())
        with torch.cuda.stream(side):
            y = x.sin()
        if not wrong:
            main().wait_stream(side)
        return y

    layouts = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    check(parallel, torch.sin, (values().requires_grad_(),), **layouts)


@twins
def test_running_statistics_reduced_before_the_norm_has_run(side, wrong):
    norm, x = nn.BatchNorm1d(16, device="cuda"), values()
    side.wait_stream(main())
    with torch.cuda.stream(side):
        norm(x)
    if not wrong:
        main().wait_stream(side)
    dist.all_reduce(norm.running_mean)


@twins
def test_event_recorded_too_early(side, wrong):
    x = values()
    ready = main().record_event()
    x.mul_(2)
    if not wrong:
        ready.record()
    side.wait_event(ready)
    with torch.cuda.stream(side):
        dist.all_reduce(x)


@twins
def test_input_overwritten_while_read(side, wrong):
    x = values()
    side.wait_stream(main())
    with torch.cuda.stream(side):
        x.sum()
    if not wrong:
        side.synchronize()
    x.zero_()


@twins
def test_columns_on_two_streams(side, wrong):
    out = values()
    side.wait_stream(main())
    with torch.cuda.stream(side):
        out[:, 7 if wrong else 8 :].fill_(1)
    out[:, :8].fill_(2)
    main().wait_stream(side)
    assert out[:, 8:].eq(1).all()


@twins
def test_freed_on_the_side_that_made_it(side, wrong):
    with torch.cuda.stream(side):
        batch = values()
    main().wait_stream(side)
    if not wrong:
        batch.record_stream(main())
    batch.sum()
    del batch
    with torch.cuda.stream(side):
        values()


@twins
def test_new_buffer_filled_on_the_side(side, wrong):
    x = values(1000, 1001)
    (x * 2).sum()
    buffer = torch.empty_like(x)  # where the product was
    if not wrong:
        side.wait_stream(main())
    with torch.cuda.stream(side):
        buffer.zero_()


@twins
def test_collective_waited_for_elsewhere(side, wrong):
    work = dist.all_reduce(x := values(), async_op=True)
    work.wait()
    if not wrong:
        side.wait_stream(main())
    with torch.cuda.stream(side):
        x.sum()


@twins
def test_batch_waited_for_elsewhere(ctx, side, wrong):
    sent, got, other = values(), values(), 1 - ctx.rank
    batch = [dist.P2POp(dist.isend, sent, other), dist.P2POp(dist.irecv, got, other)]
    works = dist.batch_isend_irecv(batch)
    with torch.cuda.stream(side if wrong else main()):
        for work in works:
            work.wait()
    got.sum()


@twins
def test_host_reads_a_copy(wrong):
    host = values().to("cpu", non_blocking=True)
    copied = main().record_event()
    while not wrong and not copied.query():
        time.sleep(0.001)
    host.tolist()


@twins
def test_host_refills_its_staging_buffer(wrong):
    staging, target = torch.zeros(16, 16, pin_memory=True), values()
    for step in range(2):
        staging.fill_(step)
        target.copy_(staging, non_blocking=True)
        if not wrong:
            torch.cuda.synchronize()


@twins
def test_custom_backward(side, wrong):
    class SumGradients(torch.autograd.Function):
        @staticmethod
        def forward(saved, x):
            return x.clone()

        @staticmethod
        def backward(saved, grad):
            grad = grad.clone()
            side.wait_stream(main())
            with torch.cuda.stream(side):
                dist.all_reduce(grad)
            if not wrong:
                main().wait_stream(side)
            return grad

    SumGradients.apply(values().requires_grad_().sin()).square().sum().backward()


@twins
def test_gradient_hook(side, wrong):
    def reduce(parameter):
        side.wait_stream(main())
        with torch.cuda.stream(side):
            dist.all_reduce(parameter.grad)

    model = nn.Linear(16, 16, device="cuda")
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(reduce)
    model(values()).sum().backward()
    if not wrong:
        main().wait_stream(side)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@twins
def test_optimizer_waits_for_the_hooks(side, wrong):
    def average(parameter):
        side.wait_stream(main())
        with torch.cuda.stream(side):
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)

    class Waiting(torch.optim.SGD):
        def step(self):
            if not wrong:
                main().wait_stream(side)
            super().step()

    oracle, parallel = network(), network()
    for parameter in parallel.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    check_training(
        parallel,
        oracle,
        [values(), values()],
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        parallel_optimizer=lambda parameters: Waiting(parameters, lr=0.1),
        input_layouts=Shard(0),
    )


@twins
def test_functional_collective_on_the_side(ctx, side, wrong):
    rows = DTensor.from_local(values(), ctx.mesh, [Rows(0)])
    side.wait_stream(main())
    with torch.cuda.stream(side):
        doubled = rows * 2
        whole = funcol.all_reduce(doubled.to_local(), "sum", dist.group.WORLD).wait()
    if not wrong:
        main().wait_stream(side)
    whole + 1
    doubled.full_tensor()


@twins
def test_offloaded_activations(side, wrong):
    def pack(tensor):
        if not wrong:
            side.wait_stream(main())
        with torch.cuda.stream(side):
            tensor.record_stream(side)
            return tensor.detach().to("cpu", non_blocking=True)

    def unpack(host):
        main().wait_stream(side)
        return host.to("cuda", non_blocking=True)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        loss = (values().requires_grad_() + 1).sin().sin().sum()
    loss.backward()


@twins
def test_inside_a_custom_op(side, wrong):
    @torch.library.custom_op("planted::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        if not wrong:
            side.wait_stream(main())
        with torch.cuda.stream(side):
            y = x * 2
        main().wait_stream(side)
        return y

    double(values())


@twins
def test_under_inference_mode(side, wrong):
    with torch.inference_mode():
        x = values()
        if not wrong:
            x[0, 0].item()
        with torch.cuda.stream(side):
            x.t().reshape(-1)


# Correct code that has no twin. Asking for `side` turns the guard on from the start.


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))).cuda()


def train(model, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(values()).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def halve(state, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0] / 2)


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


# Hangs that only NCCL has.


def test_host_reads_behind_a_stuck_stream_hangs(ctx):
    on_the_cpu, x = dist.new_group(backend="gloo"), values()
    if ctx.rank == 0:
        dist.all_reduce(x)
        (x / 3).erf().sum().item()
    dist.barrier(group=on_the_cpu)
    if ctx.rank == 1:
        dist.all_reduce(x)


def test_two_groups_chained_by_an_event_hangs(ctx, side):
    groups = [dist.group.WORLD, dist.new_group()]
    dist.barrier(groups[1])
    first, second = values(), values()
    dist.all_reduce(first, group=groups[ctx.rank])
    side.wait_stream(main())
    with torch.cuda.stream(side):
        dist.all_reduce(second, group=groups[1 - ctx.rank])
    torch.cuda.synchronize()


def test_batched_send_meets_plain_receive_hangs(ctx):
    x = values()
    if ctx.rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1)])[0].wait()
    else:
        dist.recv(x, 0)
    x.tolist()


@dist_test(world=3)
def test_unbatched_ring_hangs(ctx):
    sent, got, group = values(), values(), dist.new_group()
    sending = dist.isend(sent, (ctx.rank + 1) % 3, group)
    dist.irecv(got, (ctx.rank - 1) % 3, group).wait()
    sending.wait()
