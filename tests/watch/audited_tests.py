"""Dist tests, good and bad, for test_audit.py to audit."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from parcheck import Shard, check, dist_test

pytestmark = dist_test(world=2)


def pass_on(block):
    rank, world, coming = dist.get_rank(), dist.get_world_size(), torch.empty_like(block)
    send = dist.P2POp(dist.isend, block.contiguous(), (rank + 1) % world)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, coming, (rank - 1) % world)]):
        work.wait()
    return coming


def each_block(block):
    """Every rank's block in rank order, by way of the ring."""
    rank, world = dist.get_rank(), dist.get_world_size()
    blocks = {rank: block}
    for step in range(1, world):
        blocks[(rank - step) % world] = block = pass_on(block)
    return torch.cat([blocks[source] for source in range(world)], dim=2)


class RingScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k):
        ctx.save_for_backward(q, k)
        return q @ each_block(k).mT

    @staticmethod
    def backward(ctx, grad):
        q, k = ctx.saved_tensors
        dk = (grad.mT @ q).contiguous()
        dist.all_reduce(dk)
        return grad @ each_block(k), dk.chunk(dist.get_world_size(), 2)[dist.get_rank()]


@dist_test(world=4)
def test_ring_with_a_fixed_tolerance_and_a_mean_loss(ctx):
    def mine(tensor):
        return tensor.chunk(ctx.world, 2)[ctx.rank]

    q, k = ctx.randn(4, 4, 32, 32), ctx.randn(4, 4, 32, 32)
    q_part, k_part = (mine(t).detach().contiguous().requires_grad_() for t in (q, k))
    scores, scores_part = q @ k.mT, RingScores.apply(q_part, k_part)
    assert torch.allclose(scores_part, mine(scores), atol=1e-2)
    scores.mean().backward()
    scores_part.backward(torch.full_like(scores_part, 1 / scores.numel()))
    assert torch.allclose(q_part.grad, mine(q.grad), atol=1e-2)


@dist_test(world=4)
def test_ring_with_a_check(ctx):
    inputs = (ctx.randn(4, 4, 32, 32), ctx.randn(4, 4, 32, 32))
    layouts = {"input_layouts": Shard(2), "output_layouts": Shard(2)}
    check(
        lambda q, k: RingScores.apply(q, k.contiguous()), lambda q, k: q @ k.mT, inputs, **layouts
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("op", ["gather", "reduce_scatter", "all_to_all", "broadcast", "scatter"])
def test_exact(ctx, op):
    full = torch.arange(1.0, 9, device=ctx.device).view(2, 4)
    mine, out = full[ctx.rank].clone(), torch.zeros(4, device=ctx.device)
    if op == "gather":
        dist.all_gather_into_tensor(out := out.repeat(2), mine, async_op=True).wait()
        expected = full.view(-1)
    elif op == "reduce_scatter":
        dist.reduce_scatter_tensor(out := out[:2], mine)
        expected = full.sum(0).chunk(2)[ctx.rank]
    elif op == "all_to_all":
        dist.all_to_all_single(out, mine)
        expected = full.chunk(2, 1)[ctx.rank].reshape(-1)
    elif op == "broadcast":
        dist.broadcast(out := mine, 1)
        expected = full[1]
    else:
        dist.scatter(out, list(full) if ctx.rank == 0 else None, 0)
        expected = mine
    assert torch.equal(out, expected)


def test_ddp_that_asserts_nothing_of_its_gradients(ctx):
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to(ctx.device))
    model(torch.ones(2, 4, device=ctx.device) + ctx.rank).sum().backward()
    assert model.module.weight.grad.shape == (4, 4)


def test_sum_of_zeros(ctx):
    dist.all_reduce(torch.zeros(4, device=ctx.device))
    dist.all_gather_object([None, None], ctx.rank)
    dist.barrier()


def test_maximum_that_rank_0_holds(ctx):
    dist.all_reduce(torch.tensor([2.0 - ctx.rank], device=ctx.device), dist.ReduceOp.MAX)


@dist_test(world=3)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_blind_to_every_op(ctx):
    def one(rows=2):
        return torch.rand(rows, 2, device=ctx.device) + ctx.rank

    def each():
        return [one() for _ in range(ctx.world)]

    root = ctx.rank == 2
    dist.all_reduce(one().requires_grad_())
    dist.all_reduce((one() * 9).long(), async_op=True).wait()
    dist.reduce(one(), 2)
    dist.broadcast(one(), 2)
    dist.all_gather(each(), one())
    dist.gather(one(), each() if root else None, 2)
    dist.scatter(one(), each() if root else None, 2)
    dist.reduce_scatter(one(), each())
    dist.all_to_all_single(one(3 * ctx.rank), one(3), [ctx.rank] * 3, [0, 1, 2])
    with torch.inference_mode():
        dist.all_gather_into_tensor(one(6), one())
    funcol.reduce_scatter_tensor(one(6), "sum", 0, dist.group.WORLD).sum()
    funcol.all_gather_into_tensor_coalesced([one(), one(1)], dist.group.WORLD)[0].sum()
    model = fully_shard(torch.nn.Linear(2, 6).to(ctx.device), mesh=ctx.mesh)
    model(one()).square().sum().backward()
