"""Habits of correct code that a checker may mistake for faults, each beside a wrong twin."""

import copy
from collections import deque
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parcheck import (
    Mismatch,
    Partial,
    Replicate,
    Shard,
    UsageError,
    check,
    check_training,
    dist_test,
)
from parcheck.watch.recording import emulation

pytestmark = [dist_test(world=2), pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")]
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def train(ctx, model, oracle, **options):
    options.setdefault("optimizer", partial(torch.optim.Adam, lr=0.01))
    batches = [ctx.randn(8, 6).detach() for _ in range(4)]
    check_training(
        model,
        oracle,
        batches,
        loss=lambda model, x: model(x).square().mean(),
        input_layouts=Shard(0),
        **options,
    )


class Remembering(nn.Linear):
    is_forgetful = False

    def __init__(self, past):
        super().__init__(6, 4)
        self.past = past

    def forward(self, x):
        pair = x.detach(), x.detach().cos()
        if isinstance(self.past, dict):
            self.past[len(self.past)] = pair
        else:
            self.past += (pair,)
        pairs = list(self.past.values() if isinstance(self.past, dict) else self.past)
        return super().forward(sum(k * v for k, v in pairs[-1 if self.is_forgetful else 0 :]))


@pytest.mark.parametrize("kind", [list, tuple, dict, partial(deque, maxlen=2)])
def test_a_cache_that_grows_in_each_pass(ctx, kind):
    oracle = Remembering(kind()).to(ctx.device)
    train(ctx, DistributedDataParallel(copy.deepcopy(oracle)), oracle)
    oracle = Remembering(kind()).to(ctx.device)
    model = copy.deepcopy(oracle)
    model.is_forgetful = True
    with pytest.raises(Mismatch, match="loss"):
        train(ctx, DistributedDataParallel(model), oracle)


@pytest.mark.parametrize("kind", [list, deque])
def test_a_cache_goes_on_into_the_next_check_until_it_is_cleared(ctx, kind):
    oracle = Remembering(kind()).to(ctx.device)
    model = copy.deepcopy(oracle)
    for number in range(5):
        if number == 3:
            model.past.clear()
        check(model, oracle, ctx.randn(8, 6))


class Scaled(nn.Linear):
    """Only the first rank gets the sum, so only its buffer is right until DDP hands it on."""

    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("scale", torch.ones(6))

    def forward(self, x):
        out, total = super().forward(x * self.scale), x.abs().sum(0)
        if dist.is_initialized():
            dist.reduce(total, 0)
        self.scale.lerp_(total, 0.1)
        return out


def test_a_buffer_that_ddp_broadcasts(ctx):
    oracle = Scaled().to(ctx.device)
    train(ctx, DistributedDataParallel(copy.deepcopy(oracle)), oracle)
    with pytest.raises(Mismatch, match="buffer scale"):
        train(ctx, DistributedDataParallel(copy.deepcopy(oracle), broadcast_buffers=False), oracle)


def test_sync_batch_norm(ctx):
    oracle = nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()).to(ctx.device)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(oracle))
    train(ctx, DistributedDataParallel(model), oracle)


class Total(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.groups = {"rows": group}

    def forward(self, x):
        total = x.sum(0)
        dist.all_reduce(total, group=self.groups["rows"])
        return total


def test_an_oracle_with_a_group(ctx):
    own, everyone = dist.new_subgroups(1)[0], Total(dist.group.WORLD)
    x = ctx.randn(8, 6).detach()
    check(everyone, Total(own), x, input_layouts=Shard(0))
    with pytest.raises(UsageError, match="must have one rank"):
        check(everyone, everyone, x, input_layouts=Shard(0))


class Divided(nn.Module):
    def __init__(self, divides):
        super().__init__()
        self.world_size, self.divides = dist.get_world_size(), divides

    def forward(self, x):
        return x / self.world_size if self.divides else 2 * x


def test_an_oracle_that_stored_the_world(ctx):
    check(Divided(False), Divided(False), ctx.randn(8, 6), **ROWS)
    with pytest.raises(UsageError, match="Set the oracle's world_size to 1"):
        check(Divided(True), Divided(True), ctx.randn(8, 6), **ROWS)


def test_the_oracle_gets_torchs_own_attention(ctx, monkeypatch):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    wrong = partial(F.scaled_dot_product_attention, scale=1.0)
    monkeypatch.setattr(F, "scaled_dot_product_attention", wrong)
    with pytest.raises(Mismatch, match="output"):
        check(attend, attend, ctx.randn(2, 2, 4, 8), **ROWS)


@dist_test(world=3, dtype=["float32", "bfloat16"])
@pytest.mark.parametrize("async_op", [False, True])
def test_unequal_shards_in_collectives(ctx, async_op):
    def block(rows, value):
        return torch.full((rows, 3), value, device=ctx.device, dtype=ctx.dtype)

    gathered = [block(rows, -1) for rows in (2, 0, 5)]
    works = [dist.all_gather(gathered, block(len(gathered[ctx.rank]), ctx.rank), async_op=async_op)]
    # The first rank's shards are all equal, and those of the others are not.
    sent = [block(1 + ctx.rank * peer, 10 * ctx.rank + peer) for peer in range(3)]
    received = [block(1 + ctx.rank * peer, -1) for peer in range(3)]
    works.append(dist.all_to_all(received, sent, async_op=async_op))
    for work in filter(None, works):
        work.wait()
    for peer in range(3):
        assert (gathered[peer] == peer).all()
        assert (received[peer] == 10 * peer + ctx.rank).all()


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(6, 8), nn.Linear(6, 4)

    def forward(self, x):
        return self.query(x).tanh().sum(-1) + self.key(x).sin().sum(-1)


class Joined(nn.Module):
    def __init__(self, ranks, device):
        super().__init__()
        self.both, self.sizes = nn.Linear(6, 12 // ranks, device=device), [8 // ranks, 4 // ranks]

    def forward(self, x):
        query, key = self.both(x).split(self.sizes, -1)
        return query.tanh().sum(-1) + key.sin().sum(-1)


JOINED = {f"both.{kind}": [f"query.{kind}", f"key.{kind}"] for kind in ("weight", "bias")}


def test_a_fused_weight_whose_parts_are_sharded(ctx):
    oracle, model, x = Separate().to(ctx.device), Joined(2, ctx.device), ctx.randn(8, 6)
    layouts = {"input_layouts": Replicate(grad=Partial()), "output_layouts": Partial()}
    check(model, oracle, x, names=JOINED, param_layouts=Shard(0), load=True, **layouts)
    check(model, oracle, x, names=JOINED, **layouts)  # each part's layout is inferred
    swapped = {name: parts[::-1] for name, parts in JOINED.items()}
    with pytest.raises(Mismatch, match="weight"):
        check(model, oracle, x, names=swapped, param_layouts=Shard(0), **layouts)
    with pytest.raises(UsageError, match="not its shards of"):
        check(model, oracle, x, names=JOINED, param_layouts=Replicate(), **layouts)
    with pytest.raises(UsageError, match=r"value\.bias"):
        check(model, oracle, x, names=JOINED | {"both.bias": ["query.bias", "value.bias"]})
    model.both.weight.register_hook(lambda grad: torch.cat([grad[:4], 2 * grad[4:]]))
    with pytest.raises(Mismatch) as failure:
        check(model, oracle, x, names=JOINED, **layouts)
    assert failure.value.tensors == ("gradient of key.weight",)


def test_training_a_fused_weight(ctx):
    oracle = Separate().to(ctx.device)
    model = DistributedDataParallel(Joined(1, ctx.device))
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(2):  # the second time its moments are adopted
        train(ctx, model, oracle, names=JOINED, load=True, parallel_optimizer=lambda _: adam)
    faster = partial(torch.optim.Adam, lr=0.02)
    with pytest.raises(Mismatch, match="update of"):
        train(ctx, model, oracle, names=JOINED, load=True, parallel_optimizer=faster)


def test_a_gloo_that_always_sums_is_not_the_users_fault(ctx, monkeypatch):
    if ctx.device.type != "cpu":
        pytest.skip("only gloo has had this fault")
    monkeypatch.setattr(emulation, "_ALWAYS_SUMS", True)
    with pytest.raises(UsageError, match="asks for MAX"):
        dist.reduce_scatter(torch.ones(2), [torch.ones(2)] * 2, dist.ReduceOp.MAX)
