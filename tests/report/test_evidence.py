"""The figures that a page draws of a mismatch are those that the verdict rests on."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parcheck import Shard
from parcheck.diagnose.evidence import locate
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, judge
from parcheck.layouts import Grid
from parcheck.results import Kind


def judged(truth, actual):
    """`actual` as two ranks hold it, each with half of the rows."""
    baseline = Baseline(truth, actual.dtype)
    baseline.observe(truth.to(actual.dtype))
    grid = Grid.of(world=2)
    placements = [Shard(0).placement(truth.shape, grid, rank) for rank in range(2)]
    shards = [placement.take(actual) for placement in placements]
    return judge(Sharded(Subject(Kind.OUTPUT, "output"), "", grid, placements, shards), baseline)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(8, 3, 3, 3), (200, 70), (64, 64), (500,), (70_001,)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.complex64]),
    scales=st.sampled_from(["one", "rising", "quiet half", "masked"]),
)
def test_the_map_goes_up_to_the_worst_elements_share(seed, shape, dtype, scales):
    torch.manual_seed(seed)
    truth = torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    rows = truth.view(shape[0], -1)
    if scales == "rising":
        rows *= torch.linspace(1, 6, len(rows))[:, None]
    elif scales == "quiet half":
        rows[len(rows) // 2 :] /= 4096
    elif scales == "masked":
        rows[: len(rows) // 4] = -1e9
    actual = truth.to(dtype)
    wrong = actual.view(shape[0], -1)[-1]
    wrong[-1] += 20 * rows[-2:].abs().max()
    case = judged(truth, actual)
    evidence = locate(case)
    worst = max(map(max, evidence.heat_map.cells))
    assert evidence.index == [size - 1 for size in shape]
    if case.measure.statistic == "element":
        assert worst == pytest.approx(case.measure.used, rel=0.01)
    else:
        assert worst <= 1.01 * case.measure.used
    assert evidence.heat_map.cells[0][0] <= 1


@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, math.nan), (torch.int64, 7)])
def test_an_error_that_no_limit_measures_is_infinite_on_its_rank_alone(dtype, value):
    truth = torch.ones(4, 3, dtype=torch.float64 if dtype.is_floating_point else dtype)
    actual = truth.to(dtype, copy=True)
    actual[3, 1] = value
    evidence = locate(judged(truth, actual))
    assert evidence.by_rank == [0, math.inf]
    assert evidence.heat_map.cells == [[0, 0, 0]] * 3 + [[0, math.inf, 0]]
