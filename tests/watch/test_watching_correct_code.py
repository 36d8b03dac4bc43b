"""Correct code passes under the watcher, with the results that it would have without it."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from parcheck import UsageError, dist_test
from parcheck.watch import recorder

pytestmark = [dist_test(world=2), pytest.mark.filterwarnings("error::parcheck.HiddenBugWarning")]
LONGER_THAN_A_VERDICT = 2.0  # seconds


def mine(ctx, *shape, rank=None):
    values = torch.arange(float(torch.Size(shape).numel()), device=ctx.device).view(shape)
    return values + 100 * (ctx.rank if rank is None else rank)


def total(ctx, *shape):
    return sum(mine(ctx, *shape, rank=rank) for rank in range(ctx.world))


def cpu_only(ctx):
    if ctx.device.type != "cpu":
        pytest.skip("NCCL does not have this")


def each_collective(ctx, **options):
    """For every op: its handle, and the tensors that hold its result."""
    world, root = ctx.world, ctx.rank == 1

    def one(rows=2):
        return mine(ctx, rows, 3)

    def many():
        return [one() + member for member in range(world)]

    yield dist.all_reduce(x := one(), **options), [x]
    yield dist.reduce(x := one(), 1, **options), [x] * root
    yield dist.broadcast(x := one(), 1, **options), [x]
    yield dist.all_gather(xs := many(), one(), **options), xs
    yield dist.all_gather_into_tensor(x := one(2 * world), one(), **options), [x]
    x = one(2 * world)
    yield dist.all_gather_into_tensor(x, x.chunk(world)[ctx.rank], **options), [x]
    yield dist.gather(one(), xs := many() if root else None, 1, **options), xs or []
    yield dist.scatter(x := one(), many() if root else None, 1, **options), [x]
    yield dist.reduce_scatter(x := one(), many(), **options), [x]
    yield dist.reduce_scatter_tensor(x := one(), one(2 * world), **options), [x]
    x = (whole := one(2 * world)).chunk(world)[ctx.rank]
    yield dist.reduce_scatter_tensor(x, whole, **options), [x]
    yield dist.all_to_all_single(x := one(world), one(world), **options), [x]
    sizes = list(range(world))
    x = one(ctx.rank * world)
    yield dist.all_to_all_single(x, one(sum(sizes)), [ctx.rank] * world, sizes, **options), [x]
    yield dist.all_reduce(x := one().long(), **options), [x]
    yield dist.all_reduce(x := torch.complex(one(), one()), **options), [x]
    yield dist.all_reduce(x := one(0), **options), [x]
    yield dist.broadcast(x := one() > 102, 1, **options), [x]
    yield dist.barrier(**options), []


@dist_test(world=3)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:barrier")
def test_async_results_equal_blocking_ones(ctx):
    blocking = [result for _, result in each_collective(ctx)]
    started = list(each_collective(ctx, async_op=True))
    for (work, result), expected in zip(started, blocking, strict=True):
        work.wait()
        assert all(type(tensor) is torch.Tensor for tensor in result)
        assert_close(result, expected, rtol=0, atol=0)


def test_a_result_in_flight_may_be_viewed_and_its_neighbours_used(ctx):
    flat, expected = mine(ctx, 12), mine(ctx, 12)
    work = dist.all_reduce(flat[:6], async_op=True)
    shaped = flat[:6].view(2, 3).t().detach()
    spare = torch.empty_like(flat[:6]).type_as(flat).copy_(flat[6:])
    flat[6:] += 1
    assert type(shaped) is type(flat) is torch.Tensor
    flat[torch.tensor([7], device=ctx.device)] = 5.0
    assert (flat.shape, shaped.dtype, len(flat), flat.grad) == ((12,), torch.float32, 12, None)
    work.wait()
    assert_close(shaped, total(ctx, 12)[:6].view(2, 3).t())
    assert_close(spare, expected[6:])
    assert flat[7] == 5


def test_other_work_is_the_same_with_a_result_in_flight(ctx):
    class Marked(torch.Tensor):
        pass

    def work():
        x = nn.Parameter(mine(ctx, 4, 4, rank=0) / 10)
        rows = distribute_tensor(x.detach(), ctx.mesh, [Shard(0)])
        checkpoint(lambda x: (x @ x).tanh() * 2, x, use_reentrant=False).sum().backward()
        with torch.autocast(ctx.device.type), CommDebugMode():
            product = x @ x
        with torch.inference_mode():
            flat = (2 - x).t().reshape(-1)
        slope = torch.func.grad(lambda x: x.sin().sum() * 2)(x.detach())
        marked = (x.detach().as_subclass(Marked) // 2).tolist()
        return x.grad, product, flat, slope, marked, (rows * 2).full_tensor(), x.to_sparse() * 2

    expected = work()
    handle = dist.all_reduce(mine(ctx, 4), async_op=True)
    assert_close(work(), expected, rtol=0, atol=0)
    handle.wait()


def test_what_only_nccl_has_works_on_the_cpu(ctx):
    cpu_only(ctx)
    fp8, other = torch.float8_e4m3fn, 1 - ctx.rank

    def small(rank=ctx.rank):
        return torch.tensor([1.0, -2.0, 0.5, 3.0]) * (rank + 1)

    for options in ({}, {"async_op": True}):
        gathered, summed, piece = torch.empty(8, dtype=fp8), small().to(fp8), torch.empty(2)
        half, kept, scaled = torch.empty(2, dtype=fp8), small(), small()
        premul = dist._make_nccl_premul_sum(0.25)
        works = [
            dist.all_gather(list(gathered.chunk(2)), small().to(fp8), **options),
            dist.all_reduce(summed, **options),
            dist.reduce_scatter(half, list(small().to(fp8).chunk(2)), **options),
            dist.reduce_scatter(piece, list(kept.chunk(2)), premul, **options),
            dist.all_reduce(scaled, dist._make_nccl_premul_sum(torch.tensor([2.0])), **options),
        ]
        for work in filter(None, works):
            work.wait()
        whole = small(0) + small(1)
        assert_close(gathered.float(), torch.cat([small(0), small(1)]))
        assert_close([summed.float(), half.float()], [whole, whole.chunk(2)[ctx.rank]])
        assert_close([piece, kept, scaled], [whole.chunk(2)[ctx.rank] / 4, small(), whole * 2])
    result = funcol.all_reduce(small().to(fp8), "max", dist.group.WORLD)
    assert_close(result.float(), torch.maximum(small(0), small(1)))
    (value,) = dist.broadcast(small().to(fp8), 1, async_op=True).get_future().wait()
    assert_close(value.float(), small(1))
    dist.recv(half, other) if ctx.rank else dist.send(half, other)
    assert_close(half.float(), whole[:2])
    with pytest.raises((RuntimeError, ValueError)):  # real gloo, as in production
        dist.all_reduce(summed, group=dist.new_group(backend="gloo"))


def test_inputs_in_flight_may_be_read(ctx):
    flat = mine(ctx, 8)
    gathered = [torch.empty_like(flat[:4]) for _ in range(ctx.world)]
    work = dist.all_gather(gathered, flat[:4], async_op=True)
    flat[4:] = flat[:4] * 2
    work.wait()
    assert_close(gathered[1], mine(ctx, 4, rank=1))


def test_autograd_does_not_see_the_delivery(ctx):
    weight = nn.Parameter(mine(ctx, 4))
    loss = (weight * weight).sum()
    work = dist.broadcast(weight, 0, async_op=True)
    assert type(weight) is nn.Parameter
    work.wait()
    loss.backward()
    assert_close(weight.grad, 2 * mine(ctx, 4, rank=0))


def test_an_autograd_function_may_return_a_result_in_flight(ctx):
    works = []

    class StartSum(torch.autograd.Function):
        @staticmethod
        def forward(saved, x):
            works.append(dist.all_reduce(x, async_op=True))
            saved.mark_dirty(x)
            return x

        @staticmethod
        def backward(saved, grad):
            return grad

    summed = StartSum.apply(mine(ctx, 4).requires_grad_() * 1)
    works[0].wait()
    assert_close(summed, total(ctx, 4))


def test_inference_mode(ctx):
    with torch.inference_mode():
        work = dist.all_reduce(x := mine(ctx, 4), async_op=True)
    work.wait()
    assert_close(x, total(ctx, 4))


def test_other_ways_to_wait(ctx):
    work = dist.all_reduce(polled := mine(ctx, 4), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert_close(polled, total(ctx, 4))

    work = dist.all_reduce(halved := mine(ctx, 4), async_op=True)
    work.get_future().then(lambda done: done.value()[0].div_(2)).wait()
    work.wait()
    assert_close(halved, total(ctx, 4) / 2)

    with dist._coalescing_manager(async_ops=True) as batch:
        dist.all_reduce(first := mine(ctx, 4))
        dist.all_reduce(second := mine(ctx, 2))
    batch.wait()
    assert_close([first, second], [total(ctx, 4), total(ctx, 2)])


def test_stream_order_stands_for_a_wait_on_a_gpu(ctx):
    if ctx.device.type == "cpu":
        pytest.skip("needs NCCL")
    dist.all_reduce(x := mine(ctx, 4), async_op=True)
    dist.all_reduce(x, async_op=True).wait()
    assert_close(x, total(ctx, 4) * ctx.world)
    dist.all_reduce(x := mine(ctx, 4), async_op=True)
    torch.cuda.synchronize()
    assert_close(x, total(ctx, 4))


@dist_test(world=3)
def test_batched_ring(ctx):
    block = mine(ctx, 4)
    for _ in range(ctx.world):
        coming = torch.empty_like(block)
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, block, (ctx.rank + 1) % ctx.world),
                dist.P2POp(dist.irecv, coming, (ctx.rank - 1) % ctx.world),
            ]
        )
        assert block.isfinite().all()
        for work in works:
            work.wait()
        block = coming
    assert_close(block, mine(ctx, 4))


@dist_test(world=3, backend="gloo")
def test_tags_and_any_source(ctx):
    cpu_only(ctx)
    if ctx.rank:
        works = [dist.isend(mine(ctx, tag), 0, tag=tag) for tag in (2, 3)]
        for work in works:
            work.wait()
    else:
        for source in (2, 1):
            dist.recv(x := torch.empty(3), source, tag=3)
            assert_close(x, mine(ctx, 3, rank=source))
        assert {dist.recv(torch.empty(2), tag=2) for _ in range(2)} == {1, 2}


@dist_test(world=2, backend="gloo")
def test_views_that_the_backend_handles(ctx):
    cpu_only(ctx)
    dist.all_reduce(x := mine(ctx, 2, 3).t())
    assert_close(x, total(ctx, 2, 3).t())
    gathered = torch.empty(4, ctx.world)
    dist.all_gather(list(gathered.unbind(1)), mine(ctx, 4, 2)[:, 0], async_op=True).wait()
    assert_close(gathered[:, 1], mine(ctx, 4, 2, rank=1)[:, 0])
    dist.all_reduce(sparse := mine(ctx, 4).to_sparse(), async_op=True).wait()
    assert_close(sparse.to_dense(), total(ctx, 4))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_objects_and_an_expected_error(ctx):
    dist.all_gather_object(names := [None] * ctx.world, "rank" * (ctx.rank + 1))
    assert names[1] == "rankrank"
    if ctx.rank == 0:
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            dist.all_gather_into_tensor(mine(ctx, 3).long(), mine(ctx, 3))


def test_a_slow_rank_is_not_hung(ctx):
    if ctx.rank == 0:
        time.sleep(LONGER_THAN_A_VERDICT)
    dist.all_reduce(x := mine(ctx, 4))
    assert_close(x, total(ctx, 4))


def test_a_slow_rank_with_a_call_in_flight_is_not_hung(ctx):
    cpu_only(ctx)
    x, y = mine(ctx, 4), mine(ctx, 4)
    if ctx.rank == 0:
        work = dist.all_reduce(x, async_op=True)
        time.sleep(LONGER_THAN_A_VERDICT)
        dist.send(y, 1)
        work.wait()
    else:
        dist.recv(y, 0)
        dist.all_reduce(x)
    assert_close([x, y], [total(ctx, 4), mine(ctx, 4, rank=0)])


@dist_test(world=2, backend="gloo")
def test_a_slow_thread_is_not_hung(ctx):
    cpu_only(ctx)
    sender = threading.Timer(LONGER_THAN_A_VERDICT, dist.send, (mine(ctx, 4), 1 - ctx.rank))
    sender.start()
    dist.recv(x := torch.empty(4), 1 - ctx.rank)
    sender.join()
    assert_close(x, mine(ctx, 4, rank=1 - ctx.rank))


def network(ctx):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).to(ctx.device)


def expected_gradients(ctx):
    model = network(ctx)
    for rank in range(ctx.world):
        (model(mine(ctx, 4, 6, rank=rank) / 100).square().mean() / ctx.world).backward()
    return [parameter.grad for parameter in model.parameters()]


def averaging_hook(state, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0].div_(dist.get_world_size()))


@pytest.mark.parametrize("hook", [None, averaging_hook])
def test_ddp(ctx, hook):
    model = DistributedDataParallel(network(ctx), bucket_cap_mb=1e-4, find_unused_parameters=True)
    if hook:
        model.register_comm_hook(None, hook)
    for _ in range(2):
        model.zero_grad()
        model(mine(ctx, 4, 6) / 100).square().mean().backward()
    assert_close([parameter.grad for parameter in model.parameters()], expected_gradients(ctx))


def test_fsdp(ctx):
    model = network(ctx)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=ctx.mesh)
    model[0].unshard(async_op=True).wait()
    model(mine(ctx, 4, 6) / 100).square().mean().backward()
    assert_close([p.grad.full_tensor() for p in model.parameters()], expected_gradients(ctx))


def test_dtensor_under_a_dispatch_mode(ctx):
    full = mine(ctx, 5, 3, rank=0)
    with CommDebugMode() as mode:
        rows = distribute_tensor(full, ctx.mesh, [Shard(0)])
        product = (rows.t() @ rows).redistribute(placements=[Replicate()]).to_local()
        dist.all_reduce(x := mine(ctx, 4), async_op=True).wait()
    assert mode.get_total_counts() == 3
    assert_close([product, x], [full.t() @ full, total(ctx, 4)])


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_pipeline(ctx, schedule):
    whole, x = network(ctx), mine(ctx, 4, 6, rank=0) / 100
    part = network(ctx)[2:] if ctx.rank else network(ctx)[:2]
    stage = PipelineStage(part, ctx.rank, 2, ctx.device)
    pipeline = schedule(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    pipeline.step(target=x) if ctx.rank else pipeline.step(x)
    nn.functional.mse_loss(whole(x), x).backward()
    assert_close(next(part.parameters()).grad, whole[2 * ctx.rank].weight.grad)


def test_compile_stays_on(ctx):
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    @torch.compile(backend=backend, fullgraph=True)
    def whole(x):
        return funcol.all_reduce(x.sin(), "sum", dist.group.WORLD).cos()

    @torch.compile(backend=backend)
    def broken(x):
        y = x * 2
        work = dist.all_reduce(y, async_op=True)
        z = x.tanh() + y.shape[0]
        work.wait()
        return y + z

    x = mine(ctx, 4)
    assert_close(whole(x), sum(mine(ctx, 4, rank=r).sin() for r in range(ctx.world)).cos())
    assert len(graphs) == 1 and "all_reduce" in graphs[0]
    assert_close(broken(x), 2 * total(ctx, 4) + x.tanh() + 4)
    assert any("tanh" in graph for graph in graphs)


def test_compiled_code_may_use_the_neighbours_of_a_result_in_flight(ctx):
    compiled = torch.compile(lambda flat: flat[4:].sqrt(), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        flat = mine(ctx, 8)
        work = dist.all_reduce(flat[:4], async_op=True)
        rest = compiled(flat)
        work.wait()
        assert_close(rest, mine(ctx, 8)[4:].sqrt())


def test_an_oracle_may_not_communicate(ctx):
    x = mine(ctx, 4)
    refusal = r"all_reduce at .*test_watching_correct_code.py:\d+"
    with recorder.forbidden(), pytest.raises(UsageError, match=refusal):
        dist.all_reduce(x)
    dist.all_reduce(x)
    assert_close(x, total(ctx, 4))


def test_a_gate_sees_each_call_first(ctx):
    seen, x = [], mine(ctx, 4)
    with recorder.gated(lambda collective: seen.append(collective.call) or collective.run()):
        dist.all_reduce(x, async_op=True).wait()
    assert [(call.op, call.shapes, call.waiting) for call in seen] == [
        ("all_reduce", ((4,),), "async")
    ]
    assert_close(x, total(ctx, 4))
    assert not recorder.has_sent()
    dist.recv(x, 0) if ctx.rank else dist.send(x, 1)
    assert recorder.has_sent()
