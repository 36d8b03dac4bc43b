"""A failure that no known fault fits is traced to the line at which its values stop matching."""

import copy
import linecache
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from mismatches import failure, says
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from parcheck import Shard, check, check_training, kernels
from parcheck.catalogue.parts import passed_on
from parcheck.checks import scope
from parcheck.core.claims import Claim
from parcheck.diagnose.from_reruns import source

pytestmark = [pytest.mark.dist_test(world=3), pytest.mark.usefixtures("no_search_gives_up")]
both_dtypes = pytest.mark.dist_test(dtype=["float32", "bfloat16"])
COLUMNS = {"input_layouts": Shard(1), "output_layouts": Shard(1)}


def assert_at_fault(ctx, mismatch):
    file, _, number = mismatch.line.rpartition(":")
    assert __file__.endswith(file) and "# fault" in linecache.getline(__file__, int(number)), str(
        mismatch
    )
    if ctx.rank == 0:
        lines = [each.evidence.line for each in scope.current().comparisons if each.evidence]
        assert list(filter(None, lines)) == [mismatch.line]


def assert_in_ranges(mismatch, most):
    """No one line is named, and a few hold the fault."""
    ranges = re.findall(r"line\.py:(\d+)(?:-(\d+))?", str(mismatch).partition("through")[2])
    numbers = [n for first, last in ranges for n in range(int(first), int(last or first) + 1)]
    assert any("# fault" in linecache.getline(__file__, n) for n in numbers), str(mismatch)
    assert len(ranges) <= 4 and len(numbers) <= most and not mismatch.line, str(mismatch)


@both_dtypes
def test_terms_go_through_an_activation(ctx):
    def parallel(x, first, second):
        terms = x @ first
        terms = torch.tanh(terms)  # fault
        return kernels.all_reduce(terms) @ second

    inputs = ctx.randn(8, 12), ctx.randn(12, 6), ctx.randn(6, 10)
    layouts = Shard(1), Shard(0), None
    mismatch = failure(
        check, parallel, lambda x, a, b: (x @ a).tanh() @ b, inputs, input_layouts=layouts
    )
    assert_at_fault(ctx, mismatch)
    assert mismatch.cause == "unexplained" and says(mismatch, Claim.WRONG_LINE)


@both_dtypes
def test_minima_are_reduced_by_the_wrong_operation(ctx):
    def parallel(x):
        least = x.detach().amin(1, keepdim=True)
        dist.all_reduce(least, dist.ReduceOp.MAX, async_op=True).wait()  # fault
        return (x - least).sin()

    def oracle(x):
        return (x - x.detach().amin(1, keepdim=True)).sin()

    assert_in_ranges(failure(check, parallel, oracle, ctx.randn(8, 12), **COLUMNS), 3)


def test_values_that_are_only_moved_do_not_match(ctx):
    def parallel(x, weight):
        pieces = list(kernels.all_gather(x.exp(), 1).chunk(3, 1))
        whole = torch.cat(pieces[1:] + pieces[:1], 1)  # fault
        return (whole @ weight).tanh()

    inputs = ctx.randn(8, 12, requires_grad=False), ctx.randn(12, 6) / 8
    oracle = lambda x, weight: (x.exp() @ weight).tanh()  # noqa: E731
    assert_in_ranges(failure(check, parallel, oracle, inputs, input_layouts=(Shard(1), None)), 3)


def test_a_harmless_step_that_the_oracle_lacks_is_not_named(ctx):
    def parallel(x, weight):
        padded = torch.cat([x, x[:1]])
        hidden = (padded @ weight).sin()  # fault
        return hidden[:-1]

    inputs, rows = (ctx.randn(12, 8), ctx.randn(8, 6)), {"output_layouts": Shard(0)}
    oracle = lambda x, weight: (x @ weight).tanh()  # noqa: E731
    assert_in_ranges(
        failure(check, parallel, oracle, inputs, input_layouts=(Shard(0), None), **rows), 3
    )


def test_the_line_after_a_missing_step_is_not_named(ctx):
    def parallel(x):
        y = x.exp()  # fault
        return y.sin()

    oracle = lambda x: x.exp().sqrt().sin()  # noqa: E731
    assert_in_ranges(failure(check, parallel, oracle, ctx.randn(8, 12), **COLUMNS), 2)


def test_a_line_that_is_handed_the_wrong_operands_or_number_is_not_named(ctx):
    def gated(gate, up, slope):
        return F.leaky_relu(gate, slope) * up

    def swapped(x):
        gate, up = x.cos(), x.sin()  # fault
        return F.silu(gate) * up

    def steeper(x):
        return gated(x.sin(), x.cos(), 0.2)  # fault

    x = ctx.randn(8, 12)
    assert_in_ranges(failure(check, swapped, lambda x: F.silu(x.sin()) * x.cos(), x), 3)
    assert_in_ranges(failure(check, steeper, lambda x: gated(x.sin(), x.cos(), 0.1), x), 4)


def test_a_long_way_gives_few_places():
    spans = [source.Span(__file__, 10 * n, 10 * n + 1) for n in range(1, 31)]
    assert len(source.listed(spans)) == 5 and source.listed(spans)[0].endswith(":10-11")


def test_a_fault_between_two_layers_that_share_a_mask(ctx):
    def attend(x, keys, mask):
        return (x @ keys.mT).masked_fill(mask, -1e9).softmax(-1) @ keys

    def parallel(x):
        rows = torch.arange(4, device=x.device) + 4 * ctx.rank
        mask = (rows[:, None] - torch.arange(12, device=x.device) + 0.5).sign() < 0
        x = attend(x, kernels.all_gather(x, 0), mask)
        x = x.sin()  # fault
        return attend(x, kernels.all_gather(x, 0), mask)

    def oracle(x):
        mask = torch.ones(12, 12, dtype=torch.bool, device=x.device).triu(1)
        x = attend(x, x, mask).tanh()
        return attend(x, x, mask)

    rows = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    assert_in_ranges(failure(check, parallel, oracle, ctx.randn(12, 8), **rows), 10)


def test_the_lines_of_a_ring_hold_its_fault(ctx):
    def ring(q, k):
        total = 0
        for step in range(3):
            scale = 1 + step / 4  # fault
            total = total + (q @ k.mT * scale).exp().sum(-1)
            k = passed_on(k)
        return total.log()

    if ctx.device.type != "cpu":
        pytest.skip("on a GPU, code that sends is not run again")
    inputs = [ctx.randn(12, 4, requires_grad=False) for _ in "qk"]
    rows = {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    mismatch = failure(check, ring, lambda q, k: (q @ k.mT).logsumexp(-1), inputs, **rows)
    assert_in_ranges(mismatch, 6)


class Squashed(torch.autograd.Function):
    @staticmethod
    def forward(saved, x):
        saved.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(saved, grad):
        (y,) = saved.saved_tensors
        return grad * (1 - y)  # fault


class Squash(nn.Module):
    def forward(self, x):
        return Squashed.apply(x)


def mlp(ctx):
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)).to(ctx.device, ctx.dtype)


def test_a_backward_under_dtensor(ctx):
    oracle = mlp(ctx)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallel = parallelize_module(copy.deepcopy(oracle), ctx.mesh, plan)
    parallel[1] = Squash()
    mismatch = failure(check, parallel, oracle, ctx.randn(6, 8))
    assert_in_ranges(mismatch, 6)
    assert mismatch.cause == "wrong-backward" and says(mismatch, Claim.LEAVES_FIRST(module=1))


def test_a_backward_under_ddp_in_training(ctx):
    oracle = mlp(ctx)
    parallel = copy.deepcopy(oracle)
    parallel[1] = Squash()
    mismatch = failure(
        check_training,
        nn.parallel.DistributedDataParallel(parallel),
        oracle,
        [ctx.randn(12, 8, requires_grad=False)] * 2,
        loss=lambda model, x: model(x).square().mean(),
        optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1),
        input_layouts=Shard(0),
    )
    assert_at_fault(ctx, mismatch)
    assert "forward matches" not in str(mismatch) and "the loss matches" in str(mismatch)


@pytest.mark.dist_test(dtype="bfloat16")
def test_the_one_cast_that_loses_too_much(ctx):
    def encoded(x, start=0, dtype=torch.float32):
        at = torch.arange(start, start + x.size(1), device=x.device)
        at = at.to(dtype)  # fault
        return (x.float() + at.float().sin()).to(x.dtype)

    x = ctx.randn(4, 600)
    mismatch = failure(check, lambda x: encoded(x, 200 * ctx.rank, x.dtype), encoded, x, **COLUMNS)
    assert_at_fault(ctx, mismatch)
    assert mismatch.cause == "precision"


def test_the_line_that_makes_nan(ctx):
    def parallel(x):
        shifted = x.exp() - 1
        logs = shifted.log()  # fault
        return logs + x

    mismatch = failure(
        check, parallel, lambda x: (x.exp() - 1).tanh() + x, ctx.randn(8, 12), **COLUMNS
    )
    assert_at_fault(ctx, mismatch)
    assert mismatch.cause == "non-finite"


class Tracking(nn.Module):
    is_wrong = False

    def __init__(self):
        super().__init__()
        self.register_buffer("peaks", torch.ones(12))

    def forward(self, x):
        sizes = x.detach().abs()
        peaks = sizes.mean(0) if self.is_wrong else sizes.amax(0)  # fault
        self.peaks.lerp_(peaks, 0.5)
        return x.tanh()


def test_the_line_that_spoils_a_buffer(ctx):
    parallel = copy.deepcopy(oracle := Tracking().to(ctx.device))
    parallel.is_wrong = True
    assert_at_fault(ctx, failure(check, parallel, oracle, ctx.randn(8, 12)))


def test_a_rerun_that_gives_other_values_names_no_line(ctx):
    calls = []
    mismatch = failure(
        check, lambda x: calls.append(1) or (len(calls) * x).sin(), F.silu, ctx.randn(8, 12)
    )
    assert not mismatch.line and says(mismatch, Claim.RERUN_DIFFERS)
