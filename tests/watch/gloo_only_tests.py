"""Dist tests that pass on gloo. test_nccl_rules.py reads their warnings."""

import torch
import torch.distributed as dist

from parcheck import dist_test

pytestmark = dist_test(world=3)


def wait(*works):
    for work in works:
        work.wait()


def batch(op, peer, group=None):
    wait(*dist.batch_isend_irecv([dist.P2POp(op, torch.ones(2), peer, group)]))


def swap_tags(ctx, group=None):
    if ctx.rank == 0:
        wait(*[dist.isend(torch.ones(2), 1, group, tag) for tag in (1, 2)])
    elif ctx.rank == 1:
        wait(*[dist.irecv(torch.ones(2), 0, group, tag) for tag in (2, 1)])


def mix_batches(ctx):
    if ctx.rank == 0:
        batch(dist.isend, 1)
    elif ctx.rank == 1:
        dist.recv(torch.ones(2), 0)


def batch_two_ranks(ctx, group=None):
    if ctx.rank < 2:
        batch([dist.isend, dist.irecv][ctx.rank], 1 - ctx.rank, group)


def test_tags_out_of_order(ctx):
    swap_tags(ctx)


def test_tags_on_a_gloo_group(ctx):
    swap_tags(ctx, dist.new_group(backend="gloo"))


def test_batched_send_meets_plain_receive(ctx):
    mix_batches(ctx)


@dist_test(world=3, eager=True)
def test_eager_group_has_one_communicator(ctx):
    mix_batches(ctx)


def test_unbatched_ring(ctx):
    sending = dist.isend(torch.ones(2), (ctx.rank + 1) % 3)
    wait(dist.irecv(torch.ones(2), (ctx.rank - 1) % 3), sending)


def test_batches_of_two_ranks(ctx):
    batch_two_ranks(ctx)


def test_first_batch_leaves_a_rank_out(ctx):
    batch_two_ranks(ctx, dist.new_group())


def test_chain_of_sends(ctx):
    x, group = torch.ones(2), dist.new_group()
    if ctx.rank > 0:
        dist.recv(x, ctx.rank - 1, group)
    if ctx.rank < 2:
        dist.send(x, ctx.rank + 1, group)
    dist.all_reduce(x, group=group)


def test_receive_from_anyone(ctx):
    if ctx.rank < 2:
        dist.recv(torch.ones(2)) if ctx.rank else dist.send(torch.ones(2), 1)


def test_bitwise_reduction(ctx):
    dist.all_reduce(torch.ones(2, dtype=torch.int32), dist.ReduceOp.BOR)


@dist_test(world=3, backend="gloo")
def test_tags_where_gloo_is_meant(ctx):
    swap_tags(ctx)


def test_sparse_gradients(ctx):
    table = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(6, 2, sparse=True))
    table(torch.tensor([ctx.rank])).sum().backward()
