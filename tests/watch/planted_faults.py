"""Dist tests that must fail. test_watching_faults.py runs them and reads their verdicts."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.nn.parallel import DistributedDataParallel

from parcheck import assert_replicated, dist_test

pytestmark = dist_test(world=2, timeout=60)


def ones(ctx, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=ctx.device)


def test_other_operation(ctx):
    x = ones(ctx, 4)
    dist.all_reduce(x) if ctx.rank else dist.broadcast(x, 0)


def test_other_size(ctx):
    dist.all_reduce(ones(ctx, 4 + 400 * ctx.rank))


def test_other_shape_of_the_same_size(ctx):
    dist.all_reduce(ones(ctx, 2, 3) if ctx.rank else ones(ctx, 3, 2))


def test_other_dtype(ctx):
    dist.all_reduce(ones(ctx, 4, dtype=[torch.float16, torch.bfloat16][ctx.rank]))


def test_other_reduce_op_that_gives_the_right_value(ctx):
    x = ones(ctx, 4) * 0
    dist.all_reduce(x, [dist.ReduceOp.SUM, dist.ReduceOp.MAX][ctx.rank])
    assert not x.any()


def test_other_root(ctx):
    dist.broadcast(ones(ctx, 4), ctx.rank)


def test_short_send(ctx):
    dist.recv(ones(ctx, 8), 0) if ctx.rank else dist.send(ones(ctx, 4), 1)


def test_other_splits(ctx):
    dist.all_to_all_single(ones(ctx, 4), ones(ctx, 4), [2, 2], [[2, 2], [1, 3]][ctx.rank])


def test_mismatch_in_backward(ctx):
    x = ones(ctx, 4).requires_grad_()
    x.register_hook(lambda grad: dist.all_reduce(grad[: 2 + ctx.rank].clone()))
    x.sum().backward()


def test_clean_up_after_an_error(ctx):
    try:
        if ctx.rank:
            raise ValueError("the real trouble")
        dist.all_reduce(ones(ctx, 4))
    finally:
        dist.barrier()


def test_skipped_collective(ctx):
    if ctx.rank == 0:
        dist.all_reduce(ones(ctx, 4))


def test_both_send_first(ctx):
    dist.send(ones(ctx, 4), 1 - ctx.rank)
    dist.recv(ones(ctx, 4), 1 - ctx.rank)


def test_groups_in_opposite_orders(ctx):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if ctx.rank else 1]:
        dist.all_reduce(ones(ctx, 4), group=group)


@dist_test(world=3)
def test_ring_of_receives(ctx):
    dist.recv(ones(ctx, 4), (ctx.rank - 1) % 3)
    dist.send(ones(ctx, 4), (ctx.rank + 1) % 3)


def test_group_made_on_one_rank(ctx):
    if ctx.rank == 0:
        dist.new_group([0])
    dist.all_reduce(ones(ctx, 4), group=dist.new_group([0, 1]))


def test_peer_sits_in_a_check(ctx):
    x = ones(ctx, 4)
    if ctx.rank == 0:
        dist.all_reduce(x)
    assert_replicated(x)


def test_check_on_one_rank(ctx):
    if ctx.rank == 0:
        assert_replicated(ones(ctx, 4))


def test_functional_collective_on_one_rank(ctx):
    x = ones(ctx, 4)
    if ctx.rank == 0:
        x = funcol.all_reduce(x, "sum", dist.group.WORLD) + 1
    assert_replicated(x)


def test_parameter_used_on_one_rank(ctx):
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) if ctx.rank else x @ self.weight

    model = DistributedDataParallel(Branching(4, 4).to(ctx.device))
    model(ones(ctx, 2, 4)).sum().backward()
    assert_replicated(model.module.weight.grad)


def test_hang_in_a_joined_thread(ctx):
    thread = threading.Thread(target=dist.recv, args=(ones(ctx, 4), 1 - ctx.rank), daemon=True)
    thread.start()
    thread.join()


def test_read_before_wait(ctx):
    x = ones(ctx, 4)
    work = dist.all_reduce(x, async_op=True)
    time.sleep(0.05)
    doubled = x * 2
    work.wait()
    assert doubled.tolist() == [4] * 4


def test_swallowed_read_of_integers(ctx):
    x = ones(ctx, 4, dtype=torch.int64)
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(AssertionError):
        x[1].item()
    work.wait()


def test_read_through_the_base(ctx):
    flat = ones(ctx, 8)
    work = dist.all_reduce(flat[4:], async_op=True)
    flat.sum()
    work.wait()


def test_result_passed_to_another_group(ctx):
    group, x = dist.new_group(), ones(ctx, 4)
    work = dist.all_reduce(x, async_op=True)
    dist.broadcast(x, 0, group=group)
    work.wait()


def test_receive_read_early(ctx):
    got, other = ones(ctx, 4), 1 - ctx.rank
    batch = [dist.P2POp(dist.isend, ones(ctx, 4), other), dist.P2POp(dist.irecv, got, other)]
    works = dist.batch_isend_irecv(batch)
    torch.cat([got, got])
    for work in works:
        work.wait()


@pytest.mark.parametrize("part", [slice(0, 8), slice(0, 4)], ids=["whole", "view"])
def test_input_written_before_wait(ctx, part):
    mine = ones(ctx, 8)[part]
    work = dist.all_gather([mine.clone(), mine.clone()], mine, async_op=True)
    mine.zero_()
    work.wait()


def test_result_written_through_an_older_view(ctx):
    x = ones(ctx, 4)
    views = [x.view(2, 2)]
    work = dist.all_reduce(x, async_op=True)
    views[0].add_(1)
    work.wait()


def test_gradient_passed_on_before_its_wait(ctx):
    works = []

    def start_sum(grad):
        works.append(dist.all_reduce(grad := grad.clone(), async_op=True))
        return grad

    hidden = ones(ctx, 4).requires_grad_().sin().clone()
    hidden.register_hook(start_sum)
    hidden.sum().backward()
    works[0].wait()


def test_never_waited(ctx):
    dist.all_reduce(ones(ctx, 4), async_op=True)


def test_never_waited_and_read_through_an_alias(ctx):
    x = ones(ctx, 4)
    (lambda alias: dist.all_reduce(alias, async_op=True))(x.data)
    time.sleep(0.05)
    assert x.tolist() == [2] * 4


def test_optimizer_step_before_wait(ctx):
    weight = torch.nn.Parameter(ones(ctx, 4))
    weight.sum().backward()
    work = dist.all_reduce(weight.grad.data, async_op=True)
    weight.data -= weight.grad
    work.wait()


@pytest.mark.parametrize("op", ["all_reduce", "broadcast"])
def test_column_view(ctx, op):
    getattr(dist, op)(ones(ctx, 4, 4)[:, 0], *[0] * (op == "broadcast"))


def test_column_view_sent(ctx):
    dist.recv(ones(ctx, 4), 0) if ctx.rank else dist.send(ones(ctx, 4, 4)[:, 0], 1)


def test_transposed_on_one_rank(ctx):
    dist.all_reduce(ones(ctx, 4, 4).t() if ctx.rank else ones(ctx, 4, 4))


def test_unrelated_error_before_the_wait(ctx):
    work = dist.all_reduce(ones(ctx, 4), async_op=True)
    int("not a number")
    work.wait()


def test_error_on_one_rank(ctx):
    assert ctx.rank == 0
    dist.all_reduce(ones(ctx, 4))
