"""Near-ties follow the ranks, and nothing else does."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from parcheck import HiddenBugWarning, Mismatch, Replicate, Shard, UsageError, check
from parcheck.kernels import all_reduce

pytestmark = pytest.mark.dist_test(world=2, dtype="bfloat16")

FP8 = torch.float8_e4m3fn


def after_a_sum(ctx, check, parallel, oracle=None, *, rows=192, **options):
    """Both sides go on from one product, which the ranks round differently."""
    x, w = ctx.randn(rows, 64), (ctx.randn(64, 32) / 8).detach().requires_grad_()
    check(
        lambda x, w: parallel(all_reduce(x @ w)),
        lambda x, w: (oracle or parallel)(x @ w),
        (x, w),
        input_layouts=(Shard(1), Shard(0)),
        **options,
    )


def routed(h, scores=None):
    """Each row's result depends on which two were picked, and in which order."""
    picked = (h if scores is None else scores).topk(2).indices
    return (h.gather(1, picked) * torch.cos(picked * h.new_tensor([1.0, 2.0]))).to(h.dtype)


def through_int8(h):
    step = h.detach().abs().amax(1, keepdim=True).float() / 7
    return h + ((h.float() / step).round().to(torch.int8) * step - h).to(h.dtype).detach()


def fp8_by_copy(h):
    return torch.empty_like(h, dtype=FP8).copy_(h.detach()).to(h.dtype) + h - h.detach()


CHOICES = {
    "top-k": routed,
    "argmax": lambda h: h * h.argmax(0).cos().to(h.dtype),
    "min": lambda h: h.min(dim=1, keepdim=True).values,
    "sort": lambda h: h.sort(descending=True).values,
    "relu": lambda h: F.relu(h + 0, inplace=True),
    "leaky relu": lambda h: F.leaky_relu(h, 0.1),
    "threshold": lambda h: h.where(h >= h.topk(8).values[:, -1:], 0),
    "int8": through_int8,
    "fp8, and its gradient": lambda h: (h.to(FP8).to(h.dtype) * 3).sin(),
    "fp8 by copy": fp8_by_copy,
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_neither_fails_right_code_nor_hides_a_small_error(ctx, passes, name):
    after_a_sum(ctx, passes, CHOICES[name])

    def steeper(h):
        y = CHOICES[name](h)
        return y + 0.06 * (y - y.detach())

    with pytest.raises(Mismatch):
        after_a_sum(ctx, check, steeper, CHOICES[name])


def test_logits_match_their_probabilities(ctx, passes):
    after_a_sum(ctx, passes, routed, lambda h: routed(h, h.float().softmax(-1)))


def test_an_unmatched_choice_is_weak_if_it_flips(ctx, verdicts):
    def by_hand(h):
        best = h == h.amax(1, keepdim=True)
        return (best.cumsum(1) == 0).sum(1, keepdim=True)

    def weighted(pick, h):
        return h * pick(h).cos().to(h.dtype)

    argmax = partial(torch.argmax, dim=1, keepdim=True)
    after_a_sum(ctx, check, partial(weighted, by_hand), partial(weighted, argmax), rows=2048)
    assert "weak" in verdicts() or ctx.rank


def misrouted(h):
    scores = h.detach().clone()
    scores[5] = scores[5].roll(1)
    return routed(h, scores)


def biased(h):
    return routed(h, h + 0.1 * torch.arange(32, device=h.device).cos().to(h.dtype))


def to_fp8(y):
    return y.detach().to(FP8)


@pytest.mark.parametrize("parallel", [misrouted, biased])
@pytest.mark.parametrize("then", [torch.clone, to_fp8])
def test_a_choice_that_is_no_tie_fails(ctx, parallel, then):
    """A rounding after it must not take the wrong result over."""
    with pytest.raises(Mismatch) as caught:
        after_a_sum(ctx, check, lambda h: then(parallel(h)), lambda h: then(routed(h)))
    assert caught.value.cause == "wrong-choice"


def test_an_fp8_result_is_held_to_the_oracles_values(ctx, passes):
    after_a_sum(ctx, passes, to_fp8)
    with pytest.raises(Mismatch):
        after_a_sum(ctx, check, lambda h: to_fp8(1.03 * h), to_fp8)


def test_fp8_inputs(ctx, passes):
    x, w = ctx.randn(32, 64).detach().to(FP8), ctx.randn(32, 64).detach().to(FP8)

    def product(x, w, scale=0.5):
        one = torch.ones((), device=x.device)
        return torch._scaled_mm(x, w.T, one, one * scale, out_dtype=torch.bfloat16)

    layouts = {"input_layouts": (Shard(0), Replicate()), "output_layouts": Shard(0)}
    passes(product, product, (x, w), **layouts)
    with pytest.raises(Mismatch):
        check(partial(product, scale=0.52), product, (x, w), **layouts)


def test_each_ranks_own_fp8_scale_fails(ctx, passes):
    def quantized(x, agree=False):
        largest = x.abs().max().float()
        if agree:
            dist.all_reduce(largest, dist.ReduceOp.MAX)
        return ((x.float() * 448 / largest).to(FP8).float() * largest / 448).to(x.dtype)

    x, rows = ctx.randn(64, 64).detach(), {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    x[0, 0], x[-1, 0] = 5, 5.03125  # the next bfloat16
    passes(partial(quantized, agree=True), quantized, x, **rows)
    with pytest.raises(Mismatch):
        check(quantized, quantized, x, **rows)


def test_exact_values_have_no_near_ties(ctx):
    positions = torch.arange(200, device=ctx.device).to(ctx.dtype)
    with pytest.raises(Mismatch):
        check(lambda at: at > 191, lambda at: at > 190, positions)


EXACT_TIES = {
    "a value and itself": lambda h, off: h * (h.float() - off >= h.amax(0).float()),
    "a clamp and its bound": lambda h, off: h * (h.clamp(max=1).float() - off >= 1),
    "the first of equals": lambda h, off: (
        h.clamp(max=1).float() + off * torch.arange(32, device=h.device)
    ).argmax(1),
}


@pytest.mark.parametrize("name", EXACT_TIES)
def test_an_exact_tie_is_decided_by_the_oracles_rule(ctx, name):
    def sides(off):
        return partial(EXACT_TIES[name], off=off), partial(EXACT_TIES[name], off=0)

    def on_rows(parallel, oracle):
        inputs = ctx.randn(32, 64).detach(), ctx.randn(64, 32).detach() / 8
        check(lambda x, w: parallel(x @ w), lambda x, w: oracle(x @ w), inputs)

    on_rows(*sides(0))
    with pytest.raises(Mismatch, match="tie exactly") as caught:
        on_rows(*sides(1e-5))
    assert caught.value.cause == "wrong-choice"


def test_an_exact_tie_may_move_with_a_near_one(ctx, passes):
    def at_least(cut, h):
        return h * (h >= cut(h))

    by_hand = partial(at_least, lambda h: h.kthvalue(25, keepdim=True).values)
    after_a_sum(ctx, passes, by_hand)


def test_sums_that_are_zero_by_chance_are_near_ties(ctx, passes):
    terms = ctx.randn(3, 256, 64)
    passes(lambda x: (x[0] + x[1] + x[2]).relu(), lambda x: x.sum(0).relu(), terms)


def test_flips_that_count_as_noise_are_warned_of(ctx):
    with pytest.warns(HiddenBugWarning, match="rounding flips it"):
        after_a_sum(ctx, check, lambda h: h.sin().clamp(min=0), lambda h: h.sin().relu(), rows=2048)


def test_fp8_is_no_compute_dtype(ctx):
    with pytest.raises(UsageError, match="casts to fp8 into the oracle"):
        check(torch.sin, torch.sin, ctx.randn(4), compute_dtype=FP8)
