"""Collectives that are called wrongly. The watcher finds these, whatever values come out."""

import torch
import torch.distributed as dist
from torch import nn

from parcheck import PerRank, assert_close, assert_replicated
from parcheck.catalogue.parts import WIDTH, bug, constant, placed


@bug("strided-collective")
def test_column_view_is_passed_to_a_collective(ctx, faulty):
    terms = constant(ctx, ctx.world, WIDTH, 4)
    column = terms[ctx.rank].clone()[:, 1]
    column = column if faulty else column.contiguous()
    dist.all_reduce(column)
    assert_close(column, terms[..., 1].double().sum(0))


@bug("missing-wait")
def test_result_is_read_before_wait(ctx, faulty):
    terms = constant(ctx, ctx.world, WIDTH, 4)
    total = terms[ctx.rank].clone()
    work = dist.all_reduce(total, async_op=True)
    if not faulty:
        work.wait()
    doubled = 2 * total
    work.wait()
    assert_close(doubled, 2 * terms.double().sum(0))


@bug("missing-wait")
def test_buffer_is_written_before_wait(ctx, faulty):
    rows = constant(ctx, ctx.world, WIDTH)
    buffer, gathered = rows[ctx.rank].clone(), list(torch.empty_like(rows))
    work = dist.all_gather(gathered, buffer, async_op=True)
    if not faulty:
        work.wait()
    buffer.zero_()
    work.wait()
    assert_close(torch.stack(gathered), rows)


@bug("collective-mismatch")
def test_parameter_is_used_on_one_rank(ctx, faulty):
    model = placed(ctx, nn.ModuleDict({"rare": nn.Linear(WIDTH, 4), "usual": nn.Linear(WIDTH, 8)}))
    x = constant(ctx, ctx.world, 4, WIDTH)[ctx.rank]
    loss = model["usual"](x).sum() + (model["rare"](x).sum() if ctx.rank == 0 else 0)
    loss.backward()
    for weight in model.parameters():
        if weight.grad is None and not faulty:
            weight.grad = torch.zeros_like(weight)
        if weight.grad is not None:
            dist.all_reduce(weight.grad)
    assert_replicated(model["usual"].weight.grad)


@bug("deadlock")
def test_one_rank_skips_the_step_on_overflow(ctx, faulty):
    weight = constant(ctx, WIDTH)
    before, gradient = weight.clone(), constant(ctx, ctx.world, WIDTH)[ctx.rank]
    gradient[0] = torch.inf if ctx.rank == 1 else 0
    overflowed = (~gradient.isfinite().all()).float()
    if not faulty:
        dist.all_reduce(overflowed, dist.ReduceOp.MAX)
    if not overflowed:
        dist.all_reduce(gradient)
        weight -= gradient
    assert_close(weight, before)


@bug("deadlock", world=2)
def test_both_ranks_send_first(ctx, faulty):
    rows = constant(ctx, 2, WIDTH)
    received, peer = torch.empty_like(rows[0]), 1 - ctx.rank
    if faulty or ctx.rank == 0:
        dist.send(rows[ctx.rank], peer)
        dist.recv(received, peer)
    else:
        dist.recv(received, peer)
        dist.send(rows[ctx.rank], peer)
    assert_close(received, rows.flip(0), PerRank())
