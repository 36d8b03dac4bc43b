"""Hangs that only NCCL has, for test_races_on_a_gpu.py."""

import torch
import torch.distributed as dist
from planted_races import main, values

from parcheck import dist_test

pytestmark = dist_test(world=2, timeout=60)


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
