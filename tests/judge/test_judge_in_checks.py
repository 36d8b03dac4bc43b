"""The judge's rules as the public calls apply them, with a real oracle and second opinion."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parcheck import Mismatch, Shard, assert_close, check, check_training, dist_test, golden
from parcheck.checks import scope

pytestmark = pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")
ALL = ["float32", "float16", "bfloat16"]
ROWS = {"input_layouts": Shard(0), "output_layouts": Shard(0)}


def masked(scores, fill, is_added=False):
    value = fill(torch.finfo(scores.dtype)) if callable(fill) else fill
    mask = torch.full_like(scores, value).triu(1)
    return scores + mask if is_added else torch.where(mask != 0, mask, scores)


def verdicts():
    return {record.verdict for record in scope.current().comparisons if not record.expected}


@dist_test(world=2, dtype=[*ALL, "float64"])
def test_a_mask_excuses_no_missing_sum(ctx):
    inputs = ctx.randn(24, 16).detach(), ctx.randn(24, 16).detach()
    fills = -1e4, lambda info: info.min, lambda info: info.min / 2
    for fill, is_added in zip(2 * fills, 3 * [False] + 3 * [True], strict=True):

        def oracle(q, k, fill=fill, is_added=is_added):
            return masked(q @ k.T, fill, is_added)

        def parallel(q, k, fill=fill, is_added=is_added):
            dist.all_reduce(scores := q @ k.T)
            return masked(scores, fill, is_added)

        check(parallel, oracle, inputs, input_layouts=Shard(1))
        wide = oracle(*(each.double() for each in inputs))
        assert_close(oracle(*inputs), wide)
        with pytest.raises(Mismatch):
            assert_close(masked(inputs[0] @ inputs[1].T * 1.1, fill, is_added), wide)
    assert "weak" not in verdicts() and "blind" not in verdicts()
    with pytest.raises(Mismatch):
        check(oracle, oracle, inputs, input_layouts=Shard(1))


@dist_test(world=2, dtype="bfloat16")
def test_a_golden_holds_its_quiet_rows_under_a_mask(ctx, tmp_path):
    def entered(update):
        (run_dir := tmp_path / str(update)).mkdir(exist_ok=True)
        folders = {"golden_dir": tmp_path / "golden", "run_dir": run_dir}
        return scope.entered(replace(scope.current(), update_golden=update, **folders))

    def faded(x, gain):
        return masked(torch.cat([x[:16], x[16:] * gain]), -1e9)

    x = ctx.randn(32, 32).detach()
    with entered(update=True):
        golden("scores", faded(x, 1e-4))
    with entered(update=False):
        golden("scores", faded(x, 1e-4))
        with pytest.raises(Mismatch):
            golden("scores", faded(x, 1.2e-4))


@dist_test(world=2)
def test_an_update_is_held_in_its_quiet_rows(ctx):
    oracle = nn.Linear(16, 32, bias=False).to(ctx.device)
    nn.init.zeros_(oracle.weight)
    gains = torch.tensor([1.0, 1e-7], device=ctx.device).repeat(16)

    def train(optimizer):
        check_training(
            DistributedDataParallel(copy.deepcopy(oracle)),
            oracle,
            [ctx.randn(8, 16).detach()],
            loss=lambda model, x: ((model(x) - x.repeat(1, 2)).square() * gains).mean(),
            optimizer=lambda weights: torch.optim.SGD(weights, 0.1),
            parallel_optimizer=optimizer,
            input_layouts=Shard(0),
        )

    class FlushesToZero(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad[1::2] = 0
            super().step()

    train(lambda weights: torch.optim.SGD(weights, 0.1))
    with pytest.raises(Mismatch) as caught:
        train(lambda weights: FlushesToZero(weights, 0.1))
    assert caught.value.tensors == ("update of weight",)


class Attention(nn.Module):
    """The gradient of the keys' bias is zero in exact arithmetic."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return F.scaled_dot_product_attention(self.query(x), self.key(x), x)


@dist_test(world=2, dtype="float64")
def test_float64_passes_a_zero_gradient_and_fails_float32(ctx):
    oracle, x = Attention().to(ctx.device, ctx.dtype), ctx.randn(4, 5, 256)
    check(DistributedDataParallel(copy.deepcopy(oracle)), oracle, (x,), grad_average=True, **ROWS)
    assert verdicts() <= {"pass"}  # only the first rank has any
    with pytest.raises(Mismatch):
        check(lambda x: x.float().tanh().double(), torch.tanh, (x,), **ROWS)


@dist_test(world=1, dtype=ALL)
def test_detects_is_the_edge_of_a_computation_that_amplifies_roundings(ctx):
    calls = []

    def oracle(x):
        calls.append(x.dtype)
        return (16 * x).sin()

    def off_by(error):
        return lambda x: (oracle(x.double()) * (1 + error)).to(x.dtype)

    x = ctx.randn(48, 48).detach()
    check(off_by(0), oracle, (x,))
    detects = scope.current().comparisons[-1].detects
    assert len(calls) < 8  # none of them jittered
    check(off_by(detects / 3), oracle, (x,))
    with pytest.raises(Mismatch):
        check(off_by(detects * 1.1), oracle, (x,))


@dist_test(world=1, dtype=["float16", "bfloat16"])
def test_rows_of_all_sizes_in_no_order_hide_nothing(ctx):
    gains = 10 ** -(4 * ctx.randint(1000, (12, 1)) / 1000).to(ctx.dtype)
    inputs = ctx.randn(12, 48).detach() * gains, ctx.randn(48, 40).detach()
    quietest = gains == gains.min()
    check(lambda x, w: x[:, :24] @ w[:24] + x[:, 24:] @ w[24:], torch.matmul, inputs)
    assert verdicts() == {"pass"}
    for fault in (torch.zeros_like, torch.neg, torch.fliplr):
        with pytest.raises(Mismatch):
            check(lambda x, w, f=fault: f(x @ w).where(quietest, x @ w), torch.matmul, inputs)


def attention_by_matmuls(q, k, v, dtype):
    weights = (q.to(dtype) @ k.to(dtype).mT / q.size(-1) ** 0.5).softmax(-1)
    return (weights @ v.to(dtype)).to(q.dtype)


@dist_test(world=1, dtype="bfloat16")
def test_attention_with_large_logits_may_be_fused_on_either_side(ctx):
    inputs = [(3 * ctx.randn(1, 4, 64, 32)).detach().requires_grad_() for _ in "qkv"]
    fused = F.scaled_dot_product_attention
    check(fused, partial(attention_by_matmuls, dtype=torch.float32), inputs)
    check(partial(attention_by_matmuls, dtype=ctx.dtype), fused, inputs)
    assert verdicts() == {"pass"}
    with pytest.raises(Mismatch):
        check(partial(fused, scale=1.2 / 32**0.5), fused, inputs)


@dist_test(world=1, dtype=["float16", "bfloat16"])
@pytest.mark.parametrize("tokens", [2, 3, 4])
def test_fused_attention_on_a_few_saturated_rows_passes_against_matmuls(ctx, tokens):
    oracle, fused = (
        partial(attention_by_matmuls, dtype=torch.float32),
        F.scaled_dot_product_attention,
    )
    for gain in [5] * 10 + [3] * 2 + [2]:
        inputs = [(gain * ctx.randn(1, 2, tokens, 32)).detach().requires_grad_() for _ in "qkv"]
        check(fused, oracle, inputs)
    with pytest.raises(Mismatch):  # the output is right, and the queries' gradient doubled
        check(lambda q, k, v: fused(2 * q - q.detach(), k, v), oracle, inputs)


@dist_test(world=1, dtype="float16")
def test_rounding_huge_logits_fails_for_its_precision_alone(ctx):
    rounding, causes = partial(attention_by_matmuls, dtype=ctx.dtype), []
    for seed, tokens in [(1008, 8), (3064, 64), (64, 64), (3016, 16)]:
        generator = torch.Generator().manual_seed(seed)
        drawn = [10 * torch.randn(1, 2, tokens, 32, generator=generator) for _ in "qkv"]
        inputs = [each.to(ctx.device, ctx.dtype).requires_grad_() for each in drawn]
        try:
            check(rounding, F.scaled_dot_product_attention, inputs)
        except Mismatch as mismatch:
            causes.append(mismatch.cause)
    assert set(causes) == {"precision"}


@dist_test(world=1, dtype="bfloat16")
def test_wrong_quiet_rows_of_a_gradient_are_no_plain_pass(ctx):
    gains = 10 ** -(4 * ctx.randint(1000, (24, 1)) / 1000).to(ctx.dtype)
    quietest = gains == gains.min()

    def oracle(x):
        return (4 * x).sin() * gains  # jitter moves its gradient by several roundings

    def flipping(x):
        x = x.clone()
        x.register_hook(lambda gradient: gradient.fliplr().where(quietest, gradient))
        return oracle(x)

    x = ctx.randn(24, 48)
    check(oracle, oracle, (x,))
    assert verdicts() == {"pass"}
    check(flipping, oracle, (x,))
    assert scope.current().comparisons.pop().verdict == "weak"


@dist_test(world=1, dtype="bfloat16")
def test_a_second_opinion_does_not_pass_a_gross_error_in_silence(ctx):
    def wave(phase, x):
        return (500 * x.float() + phase).sin().to(x.dtype)

    check(partial(wave, 0.8), partial(wave, 0), ctx.randn(12).detach())
    record = scope.current().comparisons.pop()
    assert record.verdict == "weak" and record.detects > 0.5


@dist_test(world=1, dtype="bfloat16")
def test_the_truth_has_the_oracles_own_eps(ctx):
    def soft_sign(x):
        return x / (x.abs() + torch.finfo(x.dtype).eps)

    def both(x):
        hidden = x.new_full(x.shape, torch.finfo(x.dtype).min).triu(1)
        return soft_sign(x), soft_sign(x.float()).to(x.dtype), (x + hidden).softmax(-1)

    x = ctx.randn(16, 16).detach() / 50
    check(both, both, x)
    assert all(record.detects < 0.03 for record in scope.current().comparisons)
    assert isinstance(torch.finfo, type)


@dist_test(world=1, dtype=["float32", "bfloat16"])
def test_without_an_oracle_rows_may_cancel(ctx):
    a, b = ctx.randn(2, 32, 64).detach().double() * math.pi

    def compare(rows, factor=1):
        other = torch.cat([b[:rows] / 4096 - a[:rows], b[rows:]])
        found = (a.to(ctx.dtype) + (other + a / 3).to(ctx.dtype)) - (a / 3).to(ctx.dtype)
        found[:rows] *= factor
        assert_close(found, a + other)
        return scope.current().comparisons.pop().verdict

    assert compare(1) == compare(4) == "pass"
    if ctx.dtype == torch.bfloat16:
        assert compare(16) == "weak"
    else:
        with pytest.raises(Mismatch):
            compare(4, factor=1.01)
