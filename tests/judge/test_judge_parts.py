"""No element hides another: masks, outliers and quiet regions, with an oracle and without."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import verdict

from parcheck.judge import Baseline

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
seeds, has_oracle = st.integers(0, 10_000), st.booleans()
shapes = st.sampled_from([(32, 32), (2, 3, 24, 40), (300, 70), (500,)])


def scores(seed, dtype, shape):
    """The same sums in float64, on one device, and over two ranks."""
    torch.manual_seed(seed)
    terms = (torch.randn(2, *shape) / math.sqrt(2)).double()
    return terms.sum(0), terms.sum(0).to(dtype), terms.to(dtype).sum(0)


def passes(truth, sample, actual, has_oracle, gains=1):
    """`gains` are the sizes of each element's terms, which is what jitter shows."""
    if not has_oracle:  # as in assert_close, the expected tensor is all there is
        eps = torch.finfo(sample.dtype).eps
        least = eps * (4 if sample.dtype == torch.float32 else 0.5)
        return verdict(Baseline(sample, sample.dtype, least=least), actual).measure.passes
    baseline = Baseline(truth, sample.dtype)
    baseline.observe(sample)

    def resample(_):
        for _ in range(4):
            moved = torch.finfo(sample.dtype).eps / 4 * gains * torch.randn_like(truth)
            baseline.observe_jittered(sample + moved)

    baseline.resample = resample
    return verdict(baseline, actual).measure.passes


FILLS = {
    "-100": lambda info: -100.0,
    "-1e4": lambda info: -1e4,
    "+1e4": lambda info: 1e4,
    "-1e9": lambda info: max(-1e9, info.min),
    "-inf": lambda info: -math.inf,
    "least": lambda info: info.min,
    "half": lambda info: info.min / 2,
    "largest / 8": lambda info: info.max / 8,
}


@pytest.mark.parametrize("fill", FILLS)
@settings(quick, max_examples=15)
@given(seeds, dtypes, shapes, st.sampled_from([0.01, 0.5, 0.97]), st.booleans(), has_oracle)
def test_a_mask_hides_nothing_and_raises_no_alarm(
    fill, seed, dtype, shape, share, is_added, has_oracle
):
    truth, sample, actual = scores(seed, dtype, shape)
    hidden = torch.rand(shape) < share
    hidden.view(-1)[0] = True

    def masked(values, where=hidden):
        value = FILLS[fill](torch.finfo(values.dtype if fill != "-1e9" else dtype))
        mask = torch.zeros_like(values).masked_fill(where, value)
        return values + mask if is_added else values.masked_fill(where, value)

    def judged(result):
        return passes(masked(truth), masked(sample), result, has_oracle)

    assert judged(masked(actual))
    assert not judged(masked(actual * 1.25))
    one_short = hidden.clone()
    one_short.view(-1)[0] = False
    assert not judged(masked(actual, one_short))


def quiet_places(kind, shape):
    quiet = torch.zeros(shape, dtype=torch.bool)
    rows = quiet.view(-1, shape[-1])
    if kind == "beside outlier channels":
        quiet[...] = True
        quiet[..., 3::17] = False
    elif kind == "beside scattered outliers":
        quiet = torch.rand(shape) > 0.03
    elif kind == "half":
        quiet.view(-1)[quiet.numel() // 2 :] = True
    elif kind == "a tenth":
        quiet.view(-1)[: quiet.numel() // 10] = True
    elif kind == "every other row":
        rows[1::2] = True
    elif kind == "one row":
        rows[len(rows) // 2] = True
    elif kind == "one column":
        quiet[..., 5] = True
    return quiet


LINES = ["every other row", "one row", "one column"]


@pytest.mark.parametrize(
    "kind", ["beside outlier channels", "beside scattered outliers", "half", "a tenth", *LINES]
)
@settings(quick, max_examples=15)
@given(seeds, dtypes, shapes, st.sampled_from([0.0, 1.3, -1.0]), has_oracle)
def test_a_quiet_part_is_judged_on_its_own_scale(kind, seed, dtype, shape, factor, has_oracle):
    shape = (20, 25) if len(shape) == 1 and (kind in LINES or "scattered" in kind) else shape
    truth, sample, actual = scores(seed, dtype, shape)
    quiet = quiet_places(kind, shape)
    gains = torch.where(quiet, 2.0**-4, 2.0**7).to(dtype)
    truth, sample, actual = truth * gains, sample * gains, actual * gains
    assert passes(truth, sample, actual, has_oracle, gains)
    wrong = torch.where(quiet, actual * factor, actual)
    assert not passes(truth, sample, wrong, has_oracle, gains)


@quick
@given(seeds, dtypes, has_oracle)
def test_a_quiet_half_is_found_under_a_mask_and_beside_an_outlier_channel(seed, dtype, has_oracle):
    gains = torch.ones(64, 64, dtype=dtype)
    gains[32:] /= 512
    gains[:, 7] *= 128
    future = torch.ones(64, 64).triu(1).bool()
    truth, sample, actual = (
        (each * gains).masked_fill(future, -3e4) for each in scores(seed, dtype, (64, 64))
    )
    assert passes(truth, sample, actual, has_oracle, gains)
    for rows in (slice(0, 32), slice(32, 64)):
        wrong = actual.clone()
        wrong[rows, 8:] = torch.where(future[rows, 8:], actual[rows, 8:], 0)
        assert not passes(truth, sample, wrong, has_oracle, gains)


@pytest.mark.parametrize("has_oracle", [True, False])
def test_a_row_that_is_zero_in_exact_arithmetic_may_hold_any_residue(has_oracle):
    truth, sample, actual = scores(0, torch.float32, (64, 32))
    truth[0], sample[0], actual[0] = truth[1] * 1e-16, truth[2] * 1e-8, truth[3] * 2e-7
    assert passes(truth, sample, actual, has_oracle)


@pytest.mark.parametrize("has_oracle", [True, False])
def test_the_zeros_of_a_mask_alone_are_judged(has_oracle):
    mask = torch.ones(8, 8).triu(1) * -1e9
    assert passes(mask.double(), mask, mask, has_oracle)
    assert not passes(mask.double(), mask, mask + torch.eye(8), has_oracle)


def test_an_update_is_judged_by_part_beyond_its_slack():
    update = scores(0, torch.float32, (64, 64))[0] * torch.tensor([1.0, 1e-6]).repeat(32)[:, None]
    baseline = Baseline(update, torch.float32, slack=torch.full_like(update, 1e-8), least=1e-5)
    baseline.observe(update + 5e-9)
    assert baseline.accepts(update - 9e-9)
    assert baseline.measure(update * (torch.arange(64) % 2 == 0)[:, None]).part == "the quiet rows"


def test_an_overflow_is_no_fill():
    truth = torch.tensor([1.0, 1e5], dtype=torch.float64)
    assert not passes(truth, truth.half(), truth.half(), has_oracle=True)


def test_the_record_and_the_excess_are_those_of_the_part_that_fails():
    truth, sample, actual = scores(0, torch.bfloat16, (64, 64))
    future = torch.ones(64, 64).triu(1).bool()
    gains = torch.tensor([1.0, 2**-12]).repeat_interleave(32)[:, None].bfloat16()
    baseline = Baseline((truth * gains).masked_fill(future, -1e9), torch.bfloat16)
    baseline.observe((sample * gains).masked_fill(future, -1e9))
    case = verdict(baseline, (actual * (gains == 1)).masked_fill(future, -1e9))
    record = case.record()
    assert case.measure.part == "the quiet rows" and record.statistic == "tensor"
    assert record.noise < record.limit < record.error < 2**-11
    assert baseline.excess(case.actual).argmax() >= 32 * 64
    assert torch.equal(baseline.fills, future) and baseline.size < 1
    unfilled = case.without_fills()
    assert unfilled.actual.abs().max() < 10 and unfilled.measure == case.measure


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("truth_is_fp8", [False, True])
def test_fp8_results(dtype, truth_is_fp8):
    truth = scores(0, torch.float32, (40, 40))[0] * 8
    truth[0, :3] = torch.finfo(dtype).max
    truth[20:] /= 64
    right = truth.to(dtype)
    baseline = Baseline(right if truth_is_fp8 else truth, dtype)
    baseline.observe(right)
    assert verdict(baseline, right).record().verdict == "pass"
    assert not verdict(baseline, (truth / 2).to(dtype)).measure.passes
    overflowed = truth.index_fill(0, torch.tensor([3]), math.nan).to(dtype)
    assert not baseline.accepts(overflowed) and baseline.excess(overflowed)[3].isinf().all()
    assert Baseline(right, None).accepts(right) and not Baseline(right, None).accepts(overflowed)


def test_a_multiple_of_the_identity_is_no_mask():
    basis = torch.linalg.qr(scores(0, torch.float32, (64, 64))[1]).Q * 32
    assert passes(None, 1024 * torch.eye(64), basis.T @ basis, has_oracle=False)


@pytest.mark.parametrize("seed", range(12))
def test_saturated_rows_are_not_quiet_ones(seed):
    """Their values are tiny, but a fused kernel leaves them the rounding error of the others."""
    torch.manual_seed(seed)
    scores_ = 30 * torch.randn(8 * (1 + seed % 4), 32, dtype=torch.float64)
    truth = (1 - scores_.softmax(1).amax(1, keepdim=True)) * torch.randn_like(scores_)
    error = 2**-10 * truth.square().mean().sqrt() * torch.randn_like(truth)
    baseline = Baseline(truth, torch.bfloat16)
    baseline.observe(truth.bfloat16())
    assert baseline.measure(truth + error / 8).passes


@pytest.mark.parametrize("axis", ["rows in order", "columns in any order"])
def test_a_range_of_scales_with_no_gap_hides_nothing(axis):
    gains = torch.logspace(0, -6, 128).bfloat16()
    gains = gains[:, None] if "rows" in axis else gains[torch.randperm(128)]
    truth, sample, actual = (each * gains for each in scores(0, torch.bfloat16, (128, 128)))
    for has_oracle in (True, False):
        assert passes(truth, sample, actual, has_oracle, gains)
        assert not passes(truth, sample, actual * (gains < 5e-5).logical_not(), has_oracle, gains)


def test_a_quiet_row_as_long_as_a_vocabulary_may_have_a_quiet_half():
    gains = torch.ones(3, 70_000, dtype=torch.bfloat16)
    gains[1] /= 4096
    gains[1, 35_000:] /= 4096
    truth, sample, actual = (each * gains for each in scores(0, torch.bfloat16, gains.shape))
    assert passes(truth, sample, actual, True, gains)
    assert not passes(truth, sample, actual * (gains > 1e-6), True, gains)
