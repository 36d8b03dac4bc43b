"""Looking for the cause leaves everything as it was, and always ends in the Mismatch."""

import copy
import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from mismatches import failure, says
from torch import nn

from parcheck import Mismatch, Shard, check, kernels
from parcheck.catalogue.parts import passed_on
from parcheck.checks import pipeline, scope
from parcheck.core.claims import Claim

pytestmark = pytest.mark.dist_test(world=3)


class Restless(nn.Module):
    """Wrong, and changed by every call."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.log, self.generator = 0, [], torch.Generator().manual_seed(0)

    def forward(self, x):
        self.seen += 1
        self.calls += 1
        self.log.append(torch.rand(1, generator=self.generator) + torch.rand(1) + random.random())
        return self.inner(x).sin()


class Calm(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = copy.deepcopy(inner)

    def forward(self, x):
        return self.inner(x).tanh()


def state_after(function):
    torch.manual_seed(0), random.seed(0)
    module = Restless()
    function(module)
    hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules()]
    draws = torch.rand(1), torch.rand(1, generator=module.generator), random.random()
    return module, [module.seen, module.calls, len(module.log), hooks, draws]


def test_the_module_is_as_one_pass_leaves_it(ctx):
    x, upstream = ctx.randn(4, 6).cpu().detach(), torch.ones(4, 6)

    def checked(module):
        weights = list(module.parameters())
        mismatch = failure(check, module, Calm(module.inner), x, grad_outputs=upstream)
        assert says(mismatch, Claim.ALL_RIGHT(kind="output"))
        assert all(a is b for a, b in zip(weights, module.parameters(), strict=True))

    ours, state = state_after(checked)
    plain, wanted = state_after(lambda module: module(x).backward(upstream))
    assert state == wanted
    assert ours.inner.weight.grad.equal(plain.inner.weight.grad)


def test_a_passing_check_runs_once(ctx):
    calls = []
    check(lambda x: calls.append(1) or x.tanh(), torch.tanh, ctx.randn(4, 6))
    assert len(calls) == 1


def chain(x):
    if dist.get_rank():
        dist.recv(torch.empty_like(x), dist.get_rank() - 1)
    if dist.get_rank() + 1 < dist.get_world_size():
        dist.send(x.detach(), dist.get_rank() + 1)


@pytest.mark.parametrize("talk", [kernels.all_reduce, passed_on, chain])
@pytest.mark.parametrize("upset", ["nothing", "raises", "returns", "another shape"])
def test_a_rank_that_acts_otherwise_the_second_time(ctx, talk, upset):
    calls = []

    def parallel(x):
        calls.append(1)
        odd = upset if len(calls) > 1 and ctx.rank == 1 else ""
        if odd == "raises":
            raise RuntimeError("only once")
        if odd != "returns":
            talk(x.detach()[:1] if odd == "another shape" else x.detach())
        return x.sin()

    with pytest.raises(Mismatch) as caught:
        check(
            parallel, torch.tanh, ctx.randn(6, 6), input_layouts=Shard(0), output_layouts=Shard(0)
        )
    assert caught.value.cause == "unexplained"
    is_rerun = ctx.device.type == "cpu" or talk is kernels.all_reduce  # on a GPU, sends are not
    assert says(caught.value, Claim.RERUN_FAILED) == (is_rerun and upset != "nothing")
    assert kernels.all_reduce(torch.ones((), device=ctx.device)) == ctx.world


@pytest.mark.filterwarnings("ignore:this works on gloo")
@pytest.mark.parametrize("order", ["s", "r", "sr", "rs", "ssr"])
def test_messages_of_a_rerun_that_is_given_up_reach_no_later_call(ctx, order):
    ahead, behind = (ctx.rank + 1) % 3, (ctx.rank - 1) % 3
    calls = []

    def parallel(x):
        calls.append(1)
        works = []
        for op in "sr" if len(calls) == 1 else order:
            start, peer = (dist.isend, ahead) if op == "s" else (dist.irecv, behind)
            works.append(start(torch.zeros(1 << 18), peer))
        if len(calls) > 1:
            raise RuntimeError("only once")
        for work in works:
            work.wait()
        return x.sin()

    if ctx.device.type != "cpu":
        pytest.skip("on a GPU, code that sends is not run again")
    with pytest.raises(Mismatch):
        check(parallel, torch.tanh, ctx.randn(6, 6))
    assert len(calls) > 1
    assert passed_on(torch.tensor([ctx.rank + 1.0])).item() == behind + 1


@pytest.mark.filterwarnings("ignore:this works on gloo")
def test_messages_in_any_order_reach_their_receives_in_a_rerun(ctx):
    def parallel(x):
        peers = [peer for peer in range(3) if peer != ctx.rank]
        got = {(peer, n): torch.empty_like(x) for peer in peers for n in (1, 2)}
        works = [dist.irecv(into, peer) for (peer, _), into in got.items()]
        works += [dist.isend(n * x, peer) for peer, n in got]
        for work in reversed(works):
            work.wait()
        return (x + sum(got[peer, 2] - got[peer, 1] for peer in peers)).sin()

    def oracle(x):
        return x.view(3, 2, 6).sum(0).repeat(3, 1).tanh()

    if ctx.device.type != "cpu":
        pytest.skip("on a GPU, code that sends is not run again")
    rows = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    mismatch = failure(check, parallel, oracle, ctx.randn(6, 6, requires_grad=False), **rows)
    assert "runs through" in " ".join(str(mismatch).split()) and not says(
        mismatch, Claim.RERUN_DIFFERS
    )


def test_a_rerun_does_not_reach_ranks_outside_the_check(ctx):
    pair = dist.new_group([0, 1])
    if ctx.rank == 2:
        dist.barrier()
        return
    with pytest.raises(Mismatch):
        check(lambda x: dist.barrier() or x.sin(), torch.tanh, ctx.randn(6, 6), mesh=pair)


def test_the_verdict_is_handed_over_before_anything_runs_again(ctx, monkeypatch):
    events = []

    @contextmanager
    def searching(mismatch, comparisons, seconds):
        events.append(mismatch.cause)
        yield
        events.append("searched")

    monkeypatch.setattr(scope.current(), "searching", searching)
    with pytest.raises(Mismatch):
        check(lambda x: events.append("ran") or x.sin(), torch.tanh, ctx.randn(6, 6))
    assert events[:3] == ["ran", "unexplained", "ran"] and events[-1] == "searched"


@pytest.mark.parametrize("limit", ["off", "no time"])
def test_the_search_is_bounded(ctx, monkeypatch, limit):
    monkeypatch.setattr(scope.current(), "search", limit != "off")
    monkeypatch.setattr(scope.current(), "searching", lambda *_: nullcontext())
    monkeypatch.setattr(pipeline, "_SEARCH_SECONDS", -1e6)
    calls = []
    with pytest.raises(Mismatch) as caught:
        check(lambda x: calls.append(1) or x.sin(), torch.tanh, ctx.randn(6, 6))
    assert len(calls) == 1 and says(caught.value, Claim.OUT_OF_TIME) == (limit == "no time")
