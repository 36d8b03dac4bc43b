"""What a pass changes besides its results: buffers, attributes and the caches among its inputs."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from toy_layers import adam, verdicts

from parcheck import Mismatch, Partial, Shard, Zigzag, check, check_training, dist_test

pytestmark = [dist_test(world=2), pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")]
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


class Centred(nn.Module):
    """Subtracts a moving mean, which it keeps as a buffer, a frozen parameter or an attribute."""

    shared, rate = False, 0.1

    def __init__(self, kind="buffer"):
        super().__init__()
        self.linear, mean = nn.Linear(6, 4), torch.randn(4)
        if kind == "buffer":
            self.register_buffer("mean", mean)
        else:
            self.mean = nn.Parameter(mean, requires_grad=False) if kind == "frozen" else mean

    def forward(self, x):
        y = self.linear(x)
        out, mean = (y - self.mean).tanh(), y.detach().mean(0)
        if self.shared:
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        if self.training:
            self.mean.data.lerp_(mean, self.rate)
        return out


def centred(ctx, kind="buffer", **faults):
    with ctx.device:
        oracle = Centred(kind)
    model = copy.deepcopy(oracle)
    vars(model).update({"shared": True} | faults)
    return DistributedDataParallel(model, broadcast_buffers=False), oracle


def train(ctx, model, oracle, **options):
    batches = [ctx.randn(8, 6).detach() for _ in range(3)]
    options |= {"optimizer": adam, "input_layouts": Shard(0)}
    check_training(model, oracle, batches, loss=lambda m, x: m(x).square().mean(), **options)


def wrong(function, *args, **options):
    with pytest.raises(Mismatch) as caught:
        function(*args, **options)
    return caught.value


@pytest.mark.parametrize("kind", ["buffer", "frozen", "attribute"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_oracle_follows_a_moving_mean_from_step_to_step(ctx, kind, accumulate):
    train(ctx, *centred(ctx, kind), accumulate=accumulate)
    assert ctx.rank or verdicts("buffer mean") == ["pass"] * 3
    for fault in ({"rate": 0.0}, {"shared": False}):
        error = wrong(train, ctx, *centred(ctx, kind, **fault), accumulate=accumulate)
        assert "buffer mean" in error.tensors


@pytest.mark.parametrize("kind", ["buffer", "frozen"])
def test_and_from_check_to_check(ctx, kind):
    model, oracle = centred(ctx, kind)
    start = oracle.mean.clone()

    def again():
        check(model, oracle, (ctx.randn(8, 6),), grad_average=True, **ROWS)

    again(), again()
    model.eval(), oracle.eval()
    again()
    assert oracle.mean.equal(start)
    model.train()
    assert wrong(again).tensors == ("buffer mean",)


def test_a_wrong_start_is_not_followed(ctx):
    model, oracle = centred(ctx)
    model.module.mean += 1
    error = wrong(check, model, oracle, (ctx.randn(8, 6),), grad_average=True, **ROWS)
    assert error.tensors[0] == "output"


def test_nor_is_a_buffer_that_the_oracle_leaves_alone(ctx, records):
    model, oracle = centred(ctx)
    oracle.eval()
    assert "step 2" in str(wrong(train, ctx, model, oracle))


def test_statistics_from_a_warm_up_are_followed(ctx):
    oracle = nn.BatchNorm1d(6).to(ctx.device)
    model = copy.deepcopy(oracle)
    model(ctx.randn(8, 6))
    check(model, oracle, (ctx.randn(8, 6),))
    model.momentum = 0.2
    assert "buffer running_mean" in wrong(check, model, oracle, (ctx.randn(8, 6),)).tensors


class History(nn.Module):
    """Keeps its last input, or with `grows` all of them."""

    def __init__(self, *shape, grows=False, name="past"):
        super().__init__()
        self.register_buffer(name, torch.zeros(shape))
        self.grows, self.name = grows, name

    def forward(self, x):
        past = getattr(self, self.name)
        setattr(self, self.name, torch.cat([past, x.detach()]) if self.grows else x.detach() + 0)
        return x + past.sum(0)


@pytest.mark.parametrize("grows", [False, True])
def test_a_sharded_buffer_has_its_layout_inferred(ctx, grows):
    rows = 0 if grows else 3
    oracle, model = (History(rows, n, grows=grows).to(ctx.device) for n in (8, 4))
    for _ in range(3):
        check(model, oracle, (ctx.randn(3, 8),), input_layouts=Shard(1), output_layouts=Shard(1))
    assert ctx.rank or verdicts("buffer past") == ["pass"] * 3


def test_a_declared_layout_is_held_to(ctx):
    def run(layout):
        oracle, model = (History(3, n).to(ctx.device) for n in (8, 4))
        cut = {"input_layouts": Zigzag(1), "output_layouts": Zigzag(1)}
        check(model, oracle, (ctx.randn(3, 8),), param_layouts={"past": layout}, **cut)

    run(Zigzag(1))
    assert wrong(run, Shard(1)).tensors == ("buffer past",)


def test_counts_by_rank_must_be_declared(ctx):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("positive", torch.zeros(6, dtype=torch.int64, device=ctx.device))

        def forward(self, x):
            self.positive += (x > 0).sum(0)
            return x.sin()

    x = ctx.randn(8, 6)
    assert wrong(check, Counting(), Counting(), x, **ROWS).tensors == ("buffer positive",)
    check(Counting(), Counting(), x, param_layouts={"positive": Partial()}, **ROWS)
    check(Counting(), Counting(), x, ignore="positive", **ROWS)


def test_a_buffer_that_cannot_be_paired_is_weak(ctx, records):
    oracle, model = (History(3, 8, name=name).to(ctx.device) for name in ("past", "before"))
    check(model, oracle, (ctx.randn(3, 8),))
    assert ctx.rank or verdicts("buffer past") == ["weak"]
    check(model, oracle, (ctx.randn(3, 8) * 0 + 1,), names={"before": "past"}, ignore="output")
    assert ctx.rank or verdicts("buffer past") == ["weak", "pass"]


def test_a_plain_counter_goes_on_until_the_ranks_reset_theirs(ctx):
    class Annealed(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) / self.calls

    oracle = Annealed(6, 4).to(ctx.device)
    oracle.calls = 0
    model = copy.deepcopy(oracle)
    for calls in (0, 1, 0):
        model.calls = calls
        check(model, oracle, (ctx.randn(8, 6),))
    train(ctx, DistributedDataParallel(model), oracle)


def in_tensor(x, cache):
    cache[:, 0] = x
    return x.cos()


def in_dict(x, cache):
    cache["keys"] = torch.cat([cache["keys"], x[:, None]], 1)
    return x.cos()


def in_list(x, cache):
    cache.append(x + 0)
    return x.cos()


@pytest.mark.parametrize("decode", [in_tensor, in_dict, in_list])
def test_a_cache_among_the_inputs(ctx, decode):
    x, past = ctx.randn(4, 6), ctx.randn(4, 3, 6).detach()
    cache = {in_tensor: past, in_dict: {"keys": past}, in_list: []}[decode]
    check(decode, decode, (x, cache), **ROWS)
    for faulty in (lambda x, _: x.cos(), lambda x, cache: decode(x * 1.01, cache) * 0 + x.cos()):
        (name,) = wrong(check, faulty, decode, (x, cache), **ROWS).tensors
        assert name.startswith("input 1") and name.endswith(" afterwards")
    check(lambda x, _: x.cos(), decode, (x, cache), ignore="input 1", **ROWS)


@pytest.mark.parametrize(("ignore", "expected"), [(None, ["weak"]), ("mean", [])])
def test_a_buffer_that_only_the_ranks_change_is_weak(ctx, records, ignore, expected):
    model, oracle = centred(ctx)
    check(model, oracle.eval(), (ctx.randn(8, 6),), grad_average=True, ignore=ignore, **ROWS)
    assert ctx.rank or verdicts("buffer mean") == expected


def test_an_input_may_be_the_ranks_scratch(ctx):
    check(torch.exp_, torch.exp, (ctx.randn(4, 6).detach(),), **ROWS)


@pytest.mark.parametrize("stride", [1, 2])
def test_an_object_is_copied_for_each_run_of_the_oracle(ctx, stride):
    def decode(x, cache, stride=1):
        cache.keys = torch.cat([cache.keys, x])
        cache.length += stride
        return cache.keys.sum(0)

    cache = SimpleNamespace(keys=ctx.randn(3, 6).detach(), length=3)
    inputs = (lambda x, cache: decode(x, cache, stride)), decode, (ctx.randn(1, 6), cache)
    if stride == 1:
        check(*inputs)
    else:
        assert wrong(check, *inputs).tensors == ("input 1.length afterwards",)
    assert len(cache.keys) == 4


def test_the_oracle_keeps_its_gradient_hooks(ctx):
    oracle = nn.Linear(6, 4).to(ctx.device)
    model, x = copy.deepcopy(oracle), ctx.randn(8, 6)
    oracle.weight.register_hook(torch.tril)
    assert wrong(check, model, oracle, x).tensors == ("gradient of weight",)
    model.weight.register_hook(torch.tril)
    check(model, oracle, x)


def test_another_model_does_not_inherit_the_trust_of_the_first(ctx):
    model, oracle = centred(ctx)
    other = copy.deepcopy(model.module)
    other.mean.zero_()
    options = {"grad_average": True, **ROWS}
    check(model, oracle, (ctx.randn(8, 6),), **options)
    error = wrong(check, DistributedDataParallel(other), oracle, (ctx.randn(8, 6),), **options)
    assert error.tensors[0] == "output"


@pytest.mark.parametrize("rate", [0.1, 0.2])
def test_attributes_that_are_bound_anew_are_state_unless_they_only_log(ctx, rate):
    class Averaging(nn.Module):
        def __init__(self, rate):
            super().__init__()
            zeros = torch.zeros(6, device=ctx.device)
            self.rate, self.kept, self.last, self.seen = rate, {"mean": zeros}, zeros + 0, None

        def forward(self, x):
            self.kept["mean"] = self.kept["mean"].lerp(x.detach().mean(0), self.rate)
            self.last = x.detach().mean(0) * self.rate * 7
            self.seen = x.detach() if self.seen is None else torch.cat([self.seen, x.detach()])
            return x + self.seen.sum(0)

    model, oracle = Averaging(rate), Averaging(0.1)
    if rate == 0.1:
        for _ in range(2):
            check(model, oracle, (ctx.randn(4, 6),))
    else:
        assert wrong(check, model, oracle, (ctx.randn(4, 6),)).tensors == ("buffer kept.mean",)


def test_a_table_that_is_built_on_demand_is_not_state(ctx):
    class Positions(nn.Module):
        def __init__(self, start):
            super().__init__()
            self.start = start
            self.register_buffer("table", torch.zeros(2, device=ctx.device))

        def forward(self, x):
            if (end := self.start + len(x)) > len(self.table):
                self.table = torch.arange(end, device=x.device).sin()
            return x * self.table[self.start : end, None]

    check(Positions(4 * ctx.rank), Positions(0), (ctx.randn(8, 6),), **ROWS)


def test_nan_where_nothing_is_written_yet(ctx):
    x, cache = ctx.randn(4, 6), torch.full((4, 3, 6), torch.nan, device=ctx.device)
    check(in_tensor, in_tensor, (x, cache), **ROWS)
    assert wrong(check, lambda x, _: x.cos(), in_tensor, (x, cache), **ROWS)


class Decoder(nn.Module):
    """Its cache starts as one from torch.empty may: with other values in every copy."""

    def __init__(self, heads, seed, shift=0, scale=1.0, reach=0):
        super().__init__()
        junk = torch.randn(heads, 8, 4, generator=torch.Generator().manual_seed(seed))
        junk[0, 6], junk[1, 7] = 1e30, torch.nan
        self.register_buffer("keys", junk)
        self.shift, self.scale, self.reach = shift, scale, reach

    def forward(self, x, position):
        self.keys[:, position + self.shift] = self.scale * x
        return self.keys[:, : position + self.reach].sum(1) + x


@pytest.mark.parametrize("heads", [4, 2], ids=["replicated", "sharded"])
def test_a_cache_is_judged_by_what_is_written(ctx, heads):
    layouts = {"input_layouts": (Shard(0), None), "output_layouts": Shard(0)} if heads == 2 else {}

    def decode(steps, declared=None, **fault):
        model, oracle = Decoder(heads, 1 + ctx.rank, **fault), Decoder(4, 0)
        for position in range(steps):
            inputs = ctx.randn(4, 4, requires_grad=False), position
            check(
                model.to(ctx.device),
                oracle.to(ctx.device),
                inputs,
                param_layouts=declared,
                **layouts,
            )

    decode(3)
    assert verdicts("buffer keys") == ["pass"] * 3 * (ctx.rank == 0)
    declared = {"keys": Shard(0)} if heads == 2 else None
    assert wrong(decode, 1, declared, shift=1).tensors == ("buffer keys",)
    assert wrong(decode, 1, declared, scale=1.001).tensors == ("buffer keys",)
    assert "output" in wrong(decode, 1, reach=2).tensors


def test_a_module_as_a_cache_among_the_inputs(ctx):
    def decode(x, cache, scale=1.0):
        cache(scale * x)
        return x.cos()

    check(decode, decode, (ctx.randn(3, 8), History(3, 8).to(ctx.device)))
    inputs = ctx.randn(3, 8), History(3, 8).to(ctx.device)
    error = wrong(check, lambda x, cache: decode(x, cache, 2.0), decode, inputs)
    assert error.tensors == ("input 1.past afterwards",)
