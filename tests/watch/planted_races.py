"""Stream races beside their correct twins, for test_races_on_a_gpu.py. Most pass by luck."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as Rows

from parcheck import Replicate, Shard, check, check_training, dist_test

pytestmark = dist_test(world=2, timeout=60)
twins = pytest.mark.parametrize("wrong", [True, False], ids=["wrong", "right"])


def values(*shape):
    return torch.randn(shape or (16, 16), device="cuda")


def main():
    return torch.cuda.current_stream()


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))).cuda()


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
def test_input_freed_after_a_wait_elsewhere(side, wrong):
    x, whole = values(), values(32, 16)
    work = dist.all_gather_into_tensor(whole, x, async_op=True)
    with torch.cuda.stream(side if wrong else main()):
        work.wait()
    del x, work
    values()


@twins
def test_ddp_copies_an_input_that_is_still_arriving(side, wrong):
    model = nn.parallel.DistributedDataParallel(network(), [0])
    with torch.cuda.stream(side):
        host = values().to("cpu", non_blocking=True)
    if not wrong:
        side.synchronize()
    model(host)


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
