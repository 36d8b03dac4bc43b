"""Dropout and noise through the real checks: right code passes, and no wrong code does."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from parcheck import (
    HiddenBugWarning,
    Mismatch,
    Replicate,
    Shard,
    UsageError,
    Zigzag,
    check,
    check_training,
    randomize,
)
from parcheck.kernels import all_reduce
from parcheck.oracle.fused import attention as attention_in_blocks
from parcheck.oracle.replay.draws import AttentionDropout

pytestmark = pytest.mark.dist_test(world=2)

ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
ZIGZAG = Zigzag(0)
INNER = {"input_layouts": (Shard(1), Shard(0))}
FUSED = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]  # on a CPU, without dropout
BACKENDS = ["MATH", *(FUSED if torch.cuda.is_available() else ())]
SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture(autouse=True)
def seeded_alike():
    torch.manual_seed(0)


def apart(ctx):
    torch.manual_seed(100 + ctx.rank)


def drop(x):
    return F.dropout(x, 0.2)


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)


SAME_ON_BOTH_SIDES = {
    "zeros": lambda x: drop(x.relu() + x - x.detach()),
    "in place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
    "three of one tensor": lambda x: drop(x) + 2 * drop(x) * drop(x),
    "recomputed": lambda x: checkpoint(lambda x: drop(drop(x).sin()), x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(lambda x: drop(x).sin(), x, use_reentrant=True),
    "channels": lambda x: F.dropout1d(x, 0.5),
    "attention": lambda x: attend(*[x[:, None]] * 3),
    "noise": lambda x: x * torch.randn_like(x) + torch.rand_like(x),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
    "sampling": lambda x: torch.distributions.Categorical(logits=x).sample(),
    "a coin for each sample": lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.7).div_(0.7),
    "coins by their chances": lambda x: x * torch.empty_like(x).bernoulli_(x.detach().sigmoid()),
    "a mask by hand": lambda x: x * (torch.rand(x.shape, device=x.device) > 0.2),
    "a time for each sample": lambda x: x * torch.randint(1, 9, [len(x)]).to(x)[:, None, None],
    "a layer that is never dropped": lambda x: x.sin() if torch.rand([]) >= 0 else x,
    "gumbel": lambda x: F.gumbel_softmax(x, tau=0.7, hard=True),
    "reparametrised": lambda x: torch.distributions.Normal(x, x.exp()).rsample(),
}


@pytest.mark.parametrize("name", SAME_ON_BOTH_SIDES)
def test_draws_are_replayed(ctx, passes, name):
    apart(ctx)
    passes(*[SAME_ON_BOTH_SIDES[name]] * 2, ctx.randn(6, 8, 24), **ROWS)


def test_samples_that_are_dealt_in_turn_keep_their_coins(ctx, passes):
    def skip_some(x):
        return x * torch.empty(len(x), 1, device=x.device).bernoulli_(0.5)

    apart(ctx)
    passes(skip_some, skip_some, ctx.randn(16, 24), input_layouts=ZIGZAG, output_layouts=ZIGZAG)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (lambda t: t.bernoulli_(0.7), lambda t: t.bernoulli_(0.8)),
        (lambda t: t.normal_(std=1.1), lambda t: t.normal_()),
        (lambda t: t.uniform_(-1, 1), lambda t: t.uniform_()),
        (lambda t: torch.randint_like(t, 1, 9), lambda t: torch.randint_like(t, high=9)),
    ],
    ids=["coin", "normal", "uniform", "integers"],
)
def test_a_draw_from_another_distribution_fails(ctx, wrong, right):
    def times(fill, x):
        return x * fill(torch.zeros_like(x) + 1)

    apart(ctx)
    with pytest.raises(Mismatch, match="has the parameters") as caught:
        check(partial(times, wrong), partial(times, right), ctx.randn(8, 24), **ROWS)
    assert caught.value.cause == "wrong-draw"


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_dropout_between_recurrent_layers(ctx, passes, kind, is_packed):
    def last(rnn, x):
        given = nn.utils.rnn.pack_sequence(list(x)) if is_packed else x
        found = rnn(given)[0]
        return nn.utils.rnn.pad_packed_sequence(found, True)[0] if is_packed else found

    oracle = kind(8, 12, 3, dropout=0.3, bidirectional=True, batch_first=True).to(ctx.device)
    model, x = deepcopy(oracle), ctx.randn(4, 5, 8)
    torch.manual_seed(1)
    found = check(model, oracle, x, call=last)
    torch.manual_seed(1)
    assert x.is_cuda or found.allclose(last(model, x), atol=1e-6)  # cuDNN draws in its own way
    apart(ctx)
    passes(DistributedDataParallel(model), oracle, x, call=last, grad_average=True, **ROWS)
    model.dropout = 0.4
    with pytest.raises(Mismatch, match=r"drops 0\.4"):
        check(model, oracle, x, call=last, **ROWS)


@pytest.mark.parametrize("layout", [Shard(1), Shard(2), Zigzag(1)], ids=repr)
def test_any_shard_of_an_activation(ctx, passes, layout):
    apart(ctx)
    passes(drop, drop, ctx.randn(3, 8, 24).bfloat16(), input_layouts=layout, output_layouts=layout)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_inside_each_attention_kernel(ctx, passes, backend):
    def fused(q, k, v, **options):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, **options)

    apart(ctx)
    inputs = [ctx.randn(2, 4, 192, 64).bfloat16() for _ in "qkv"]
    heads = {"input_layouts": Shard(1), "output_layouts": Shard(1)}
    passes(*[partial(fused, is_causal=True)] * 2, inputs, **heads)
    if backend != "FLASH_ATTENTION":  # which takes no mask
        passes(*[partial(fused, attn_mask=ctx.randint(4, (192, 192)) > 0)] * 2, inputs, **heads)
    with pytest.raises(Mismatch):
        check(partial(fused, scale=1.1 / 8), fused, inputs, **heads)


@pytest.mark.parametrize("noise", ["with dropout", "in blocks"])
def test_the_noise_has_the_pattern_of_a_fused_backward(ctx, passes, noise):
    """Where tokens are alike, that pattern is several times larger than the noise of matmuls."""

    def layer(attention, x, weight, bias):
        q, k, v = (
            t.unflatten(2, (-1, 64)).transpose(1, 2) for t in (x @ weight + bias).chunk(3, 2)
        )
        return attention(q, k, v, is_causal=True)

    def with_dropout(query, key, value, **options):
        given = {"query": query, "key": key, "value": value, "dropout_p": 1e-9, **options}
        kept = query.new_ones(*query.shape[:-1], key.size(2), dtype=torch.bool)
        return AttentionDropout(F.scaled_dot_product_attention, given).apply(kept)

    x, weight = ctx.randn(128) + 0.4 * ctx.randn(2, 256, 128), 0.05 * ctx.randn(128, 384)
    inputs = [each.detach().bfloat16().requires_grad_() for each in (x, weight, ctx.randn(384) / 4)]
    oracle = with_dropout if noise == "with dropout" else attention_in_blocks
    passes(partial(layer, F.scaled_dot_product_attention), partial(layer, oracle), inputs)


@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_dropout_of_a_dtensor(ctx, passes):
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor import Shard as Placed

    def parallel(x):
        return drop(DTensor.from_local(x, ctx.mesh, [Placed(0)]).relu())

    apart(ctx)
    passes(parallel, lambda x: drop(x.relu()), ctx.randn(8, 24), input_layouts=Shard(0))


def test_training_of_torchs_own_transformer_layer(ctx, verdicts):
    oracle = randomize(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)).to(ctx.device)
    model = DistributedDataParallel(deepcopy(oracle))
    apart(ctx)
    batches = [ctx.randn(8, 6, 16).detach() for _ in range(2)]
    options = {"optimizer": SGD, "input_layouts": Shard(0), "accumulate": 2}
    check_training(model, oracle, batches, loss=lambda model, x: model(x).sin().mean(), **options)
    assert verdicts() <= {"pass"}


def reseeded(x):
    torch.manual_seed(dist.get_rank())
    return drop(x)


def test_an_oracle_may_seed_itself(ctx, passes):
    passes(*[lambda x: reseeded(reseeded(x).sin())] * 2, ctx.randn(16, 24), **ROWS)


FAULTS = {
    "left out": (lambda x: drop(x.sin()), "draw nothing"),
    "added at the end": (lambda x: drop(twice(x)), "the oracle has none there"),
    "added on the way": (lambda x: drop(drop(drop(x)).sin()), "the oracle has none there"),
    "rate": (lambda x: drop(F.dropout(x, 0.21).sin()), "drops 0.21"),
    "one mask twice": (lambda x: reseeded(reseeded(x).sin()), "same numbers"),
    "redrawn": (
        lambda x: checkpoint(twice, x, use_reentrant=False, preserve_rng_state=False),
        "recomputed",
    ),
}


@pytest.mark.parametrize(
    "last", [drop, lambda x: attend(*[x[:, None]] * 3)], ids=["drop", "attend"]
)
def test_a_draw_that_ends_a_recomputation_is_blamed_only_if_it_is_new(ctx, last):
    def cause(factor, **options):
        def parallel(x):
            x = x * factor - x.detach() * (factor - 1)
            return checkpoint(last, x, use_reentrant=False, **options)

        with pytest.raises(Mismatch) as caught:
            check(parallel, last, ctx.randn(6, 8, 24), **ROWS)
        return caught.value.cause

    apart(ctx)
    assert cause(1, preserve_rng_state=False) == "wrong-draw"
    assert cause(2) == "scaled"


def twice(x):
    return drop(drop(x).sin())


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_draw_is_named(ctx, name):
    parallel, words = FAULTS[name]
    apart(ctx)
    with pytest.raises(Mismatch, match=words) as caught:
        check(parallel, twice, 5 * ctx.randn(16, 24).bfloat16(), **ROWS)
    assert caught.value.cause == "wrong-draw" and "test_draws.py:" in caught.value.line


@pytest.mark.parametrize(("steps", "accumulate"), [(2, 1), (1, 2)], ids=["step", "micro-batch"])
def test_the_same_masks_each_time_fail(ctx, steps, accumulate):
    oracle = nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.2)).to(ctx.device)

    def loss(model, x):
        return model(x).sin().mean()

    with pytest.raises(Mismatch, match="same numbers"):
        check_training(
            DistributedDataParallel(deepcopy(oracle)),
            oracle,
            [ctx.randn(32, 24).detach() for _ in range(steps)],
            accumulate=accumulate,
            loss=loss,
            parallel_loss=lambda model, x: apart(ctx) or loss(model, x),
            optimizer=SGD,
            input_layouts=Shard(0),
        )


def test_replicas_with_masks_of_their_own_fail(ctx):
    apart(ctx)
    with pytest.raises(Mismatch, match="draws other numbers") as caught:
        check(lambda x, w: drop(all_reduce(x @ w)), lambda x, w: drop(x @ w), matmul(ctx), **INNER)
    assert caught.value.cause == "replicas-differ"


def matmul(ctx):
    return ctx.randn(16, 32), ctx.randn(32, 24)


def test_equal_masks_on_different_shards_warn(ctx):
    with pytest.warns(HiddenBugWarning, match="Seed them differently"):
        check(drop, drop, ctx.randn(16, 24), **ROWS)


def test_a_bug_before_the_dropout_is_still_a_mismatch(ctx):
    with pytest.raises(Mismatch) as caught:
        check(
            lambda x, w: torch.manual_seed(1) and drop(x @ w),
            lambda x, w: drop(x @ w),
            matmul(ctx),
            **INNER,
        )
    assert caught.value.cause == "missing-reduction"


def test_dropout_of_partial_sums_is_checked_without_it(ctx, verdicts):
    check(lambda x, w: all_reduce(drop(x @ w)), lambda x, w: drop(x @ w), matmul(ctx), **INNER)
    assert verdicts() == {"pass", "weak"} or ctx.rank


@pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")
def test_training_goes_on_without_an_unmatched_dropout(ctx, verdicts):
    oracle = nn.Linear(24, 24, bias=False).to(ctx.device)
    train = partial(
        check_training,
        batches=[ctx.randn(8, 24).detach()],
        loss=lambda model, x: drop(model(x)).sin().mean(),
        optimizer=partial(torch.optim.Adam, lr=0.1),
    )
    train(deepcopy(oracle), oracle, parallel_loss=lambda m, x: drop(m(x).flip(1)).sin().mean())
    assert verdicts() == {"pass", "weak"} or ctx.rank
    with pytest.raises(Mismatch):
        train(deepcopy(oracle), oracle, parallel_loss=lambda m, x: drop(m(x).flip(1)).cos().mean())


class Blurred(nn.Linear):
    """Its noise comes from a generator that it keeps, and may seed in each pass."""

    def __init__(self, device, reseeds):
        super().__init__(24, 24, device=device)
        self.generator, self.reseeds = torch.Generator(device), reseeds

    def forward(self, x):
        if self.reseeds:
            self.generator.manual_seed(dist.get_rank())
        noise = [torch.randn(x.shape, generator=self.generator, device=x.device) for _ in "ab"]
        return super().forward(x + noise[0]) * noise[1]


@pytest.mark.parametrize(("ranks", "oracle"), [(False, False), (True, True), (True, False)])
def test_a_generator_may_be_seeded_in_each_step_only_if_the_oracles_is(ctx, ranks, oracle):
    single = Blurred(ctx.device, reseeds=oracle)
    model = deepcopy(single)
    model.reseeds = ranks
    model.generator.manual_seed(ctx.rank)
    with pytest.raises(Mismatch, match="same numbers") if ranks != oracle else nullcontext():
        check_training(
            DistributedDataParallel(model),
            single,
            [ctx.randn(8, 24).detach() for _ in range(3)],
            loss=lambda model, x: model(x).sin().mean(),
            optimizer=SGD,
            input_layouts=Shard(0),
        )


def test_a_table_from_a_seed_must_be_the_oracles(ctx, passes):
    def projected(seed, x):
        seeded = torch.Generator().manual_seed(seed)
        return x @ torch.randn(24, 4, generator=seeded, dtype=torch.float64).to(x)

    passes(partial(projected, 1), partial(projected, 1), ctx.randn(8, 24), **ROWS)
    with pytest.raises(Mismatch):
        check(partial(projected, 2), partial(projected, 1), ctx.randn(8, 24), **ROWS)


def test_generators_seeded_alike_need_no_replay(ctx, passes):
    chances = torch.full((8, 24), 0.5, device=ctx.device)

    def mask():
        return torch.bernoulli(chances, generator=torch.Generator(ctx.device).manual_seed(0)) > 0

    known = mask()
    passes(lambda x: x * known, lambda x: x * mask(), ctx.randn(8, 24))


class ByHand(nn.Module):
    def forward(self, x):
        return x * (torch.rand(x.shape, device=x.device) > 0.2)


class Shuffled(nn.Module):
    def forward(self, x):
        return x[torch.randperm(len(x))]


def test_what_cannot_be_replayed_is_refused_with_its_place(ctx):
    model = nn.Sequential(nn.Identity(), Shuffled())
    with pytest.raises(UsageError, match=r"with randperm in 1 \(.*test_draws.py:\d+\).*F.dropout"):
        check(model, model, ctx.randn(8, 24))
    with pytest.raises(UsageError, match=r"dropout at .*test_draws.py:\d+ matches no draw"):
        check(ByHand(), drop, ctx.randn(8, 24))


def test_recording_changes_no_draw(ctx):
    x, both = ctx.randn(2, 2, 8, 16), lambda x: drop(attend(x, x, x).relu())
    found, after = check(both, both, x, output_layouts=Replicate()), torch.rand(2)
    torch.manual_seed(0)
    assert found.equal(both(x)) and after.equal(torch.rand(2))
