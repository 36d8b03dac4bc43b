import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import verdict

from parcheck import Fixed, UsageError
from parcheck.judge import Baseline

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
CAUGHT = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
dtypes = st.sampled_from(list(CAUGHT))
seeds = st.integers(0, 10_000)
scales = st.sampled_from([1e-2, 1.0, 50.0])


def product(seed, dtype, rows, columns, scale=1.0, world=8):
    """A matrix product's baseline, and the product added up over `world` ranks."""
    torch.manual_seed(seed)
    a, b = (torch.randn(rows, 64) * scale).to(dtype), torch.randn(64, columns).to(dtype)
    baseline = Baseline(a.double() @ b.double(), dtype, world)
    baseline.observe(a @ b)
    return baseline, sum(x @ y for x, y in zip(a.chunk(world, 1), b.chunk(world), strict=True))


def baseline_of(truth, dtype=torch.float32, **options):
    baseline = Baseline(truth.double(), dtype, **options)
    baseline.observe(truth.to(dtype))
    return baseline


@quick
@given(
    seeds, dtypes, st.integers(16, 80), st.integers(16, 80), scales, st.sampled_from([1, 2, 8, 64])
)
def test_a_sum_over_ranks_passes(seed, dtype, rows, columns, scale, world):
    baseline, actual = product(seed, dtype, rows, columns, scale, world)
    assert baseline.accepts(actual)


@quick
@given(seeds, dtypes, scales, st.sampled_from(["all", "row", "column"]))
def test_a_small_error_fails_wherever_it_lies(seed, dtype, scale, where):
    baseline, actual = product(seed, dtype, 40, 50, scale)
    part = {"all": ..., "row": seed % 40, "column": (..., seed % 50)}[where]
    wrong = actual.double()
    wrong[part] += CAUGHT[dtype] * baseline.size * torch.randn_like(wrong[part]).sign()
    assert not baseline.accepts(wrong.to(dtype))


@quick
@given(seeds, dtypes, st.integers(1, 40), st.integers(1, 40))
def test_detects_is_the_edge_where_there_is_no_second_opinion(seed, dtype, rows, columns):
    baseline, _ = product(seed, dtype, rows, columns)
    assert verdict(baseline, baseline.truth * (1 + 0.99 * baseline.detects)).measure.passes
    assert not verdict(baseline, baseline.truth * (1 + 1.01 * baseline.detects)).measure.passes


@quick
@given(
    seeds,
    dtypes,
    st.sampled_from([(2, 2), (1, 9), (7, 12), (40, 50)]),
    st.sampled_from([1, 3, 10]),
    st.sampled_from([1, -1]),
)
def test_detects_is_the_edge_whatever_a_second_opinion_shows(seed, dtype, shape, amplified, sign):
    def judged(error):
        baseline, _ = product(seed, dtype, *shape)
        runs = []

        def resample(_):
            for _ in range(8):
                moved = amplified * baseline.noise * torch.randn_like(baseline.truth)
                runs.append(baseline.observe_jittered(baseline.truth + moved))

        baseline.resample = resample
        return verdict(baseline, baseline.truth * (1 + sign * error)).record(), len(runs)

    record, runs = judged(0)
    assert record.verdict == "pass" and runs == 0
    assert judged(1.01 * record.detects)[0].verdict == "fail"
    well_below = record.detects / (2 if math.prod(shape) > 1000 else 6.1)
    assert judged(well_below)[0].verdict == "pass"


@quick
@given(
    seeds,
    dtypes,
    st.sampled_from([math.nan, math.inf, -math.inf]),
    st.sampled_from([None, 1e9, Fixed(1, 1e9)]),
)
def test_one_non_finite_element_fails_at_any_tolerance(seed, dtype, value, tolerance):
    baseline, actual = product(seed, dtype, 9, 7)
    baseline.tolerance = tolerance
    actual.view(-1)[seed % 63] = value
    assert not baseline.accepts(actual)


@quick
@given(seeds, dtypes)
def test_the_equivalent_fixed_tolerance_admits_a_passing_result(seed, dtype):
    baseline, actual = product(seed, dtype, 30, 30)
    fixed = baseline.equivalent
    assert torch.allclose(actual.double(), baseline.truth, fixed.rtol, 2 * fixed.atol)
    assert not torch.allclose(1.2 * actual.double(), baseline.truth, fixed.rtol, fixed.atol)


def test_a_quiet_block_does_not_hide_behind_a_loud_one():
    truth = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    truth[:128] *= 0.004
    wrong = truth.bfloat16()
    wrong[:128] = 0
    measure = baseline_of(truth, torch.bfloat16).measure(wrong)
    assert not measure.passes and measure.statistic == "row"


def test_nan_in_the_truth_never_passes():
    truth = torch.tensor([1.0, math.nan])
    assert not baseline_of(truth).accepts(truth)


def test_mask_values_must_match_and_earn_no_allowance():
    for fill in (lambda dtype: -math.inf, lambda dtype: torch.finfo(dtype).min):
        right = torch.tensor([1.0, 2.0, fill(torch.float16)], dtype=torch.float16)
        baseline = Baseline(
            torch.tensor([1, 2, fill(torch.float64)], dtype=torch.float64), torch.float16
        )
        baseline.observe(right)
        assert baseline.accepts(right)
        assert not baseline.accepts(right * torch.tensor([1.1, 1, 1]))
        assert not baseline.accepts(torch.tensor([1.0, 2.0, 0.0]))


def test_an_overflow_in_the_oracle_earns_no_allowance():
    baseline = Baseline(torch.tensor([1.0, 2.0]).double(), torch.float16)
    baseline.observe(torch.tensor([1.0, math.inf]))
    assert not baseline.accepts(torch.tensor([1.0, 2.1]))


@pytest.mark.parametrize("values", [[2**60, 1], [True, False]])
def test_integers_and_booleans_are_exact(values):
    truth = torch.tensor(values)
    wrong = ~truth if truth.dtype == torch.bool else truth + torch.tensor([1, 0])
    assert Baseline(truth, None).accepts(truth.clone())
    assert not Baseline(truth, None).accepts(wrong)


def test_a_truth_that_is_zero_in_exact_arithmetic_is_not_blind():
    torch.manual_seed(0)
    baseline = Baseline(torch.randn(500).double() * 1e-16, torch.float32)
    baseline.observe(torch.randn(500) * 1e-7)
    assert baseline.accepts(torch.randn(500) * 1.5e-7) and baseline.detects == 0
    assert not baseline.accepts(torch.randn(500) * 1e-4)


def test_blind_where_zeros_would_pass():
    gradient = torch.randn(100) * 1e-3
    assert baseline_of(gradient, tolerance=Fixed(atol=1e-2)).detects >= 1
    assert baseline_of(gradient * 1e-6, torch.float16).detects >= 1  # it underflows
    assert baseline_of(gradient).detects < 1e-5


def test_a_multiple_replaces_the_default_one():
    baseline = baseline_of(torch.randn(1000), tolerance=10)
    assert baseline.limit == pytest.approx(10 * baseline.noise)


def test_empty_long_and_complex_tensors():
    assert baseline_of(torch.ones(0, 3)).accepts(torch.ones(0, 3))
    long = torch.randn(100_001)
    assert not baseline_of(long).accepts(torch.cat([long[:-1], long[-1:] + 1e-3]))
    waves = torch.randn(50, dtype=torch.complex64)
    baseline = Baseline(waves.to(torch.complex128), torch.complex64)
    assert baseline.accepts(waves) and not baseline.accepts(waves.conj())


@pytest.mark.parametrize("rtol", [-1, math.nan, math.inf, "1e-3"])
def test_fixed_refuses_nonsense(rtol):
    with pytest.raises(UsageError, match="finite"):
        Fixed(rtol)


def test_a_gradient_that_is_zero_in_exact_arithmetic_passes_in_float64():
    """The truth is the sample, so only a second opinion shows that both are a residue."""

    def residue():
        return torch.randn(500, dtype=torch.float64) * 1e-16

    def judged(actual):
        baseline = baseline_of(residue(), torch.float64)
        baseline.resample = lambda _: any(baseline.observe_jittered(residue()) for _ in range(8))
        return verdict(baseline, actual).record()

    torch.manual_seed(0)
    assert judged(residue()).verdict == "pass"
    assert judged(residue() * 1e4).verdict == "fail"
