"""What a passing check costs: beside its three bare runs, and as tensors grow.

--billion checks a model of 1B parameters at world 2, which needs a GPU of 80 GiB.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from parcheck import Mismatch, Shard, check, dist_test, randomize
from parcheck.judge import Baseline


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def models(ctx, width, depth):
    with ctx.device:
        oracle = randomize(nn.Sequential(*(Block(width) for _ in range(depth)))).to(ctx.dtype)
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(oracle), ctx.mesh, plan, src_data_rank=None), oracle


def seconds(work, repeats=5):
    times = []
    for _ in range(repeats + 1):  # the first warms up
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def say(ctx, line):
    if ctx.rank == 0:
        print(f"\nRESULT {line}")


@dist_test(world=2, timeout=600)
def test_beside_the_bare_runs(ctx):
    parallel, oracle = models(ctx, 512, 5)
    truth, count = copy.deepcopy(oracle).double(), sum(p.numel() for p in oracle.parameters())
    for tokens in (256, 1024):
        x = ctx.randn(4, tokens // 4, 512)

        def bare(x=x):
            runs = [(parallel, x), (oracle, x), (truth, x.double())]
            for model, given in runs if ctx.rank == 0 else runs[:1]:
                model.zero_grad()
                out = model(given)
                out.backward(torch.ones_like(out))

        plain, checked = seconds(bare), seconds(lambda x=x: check(parallel, oracle, (x,)))
        figures = f"bare runs {plain:.3f} s, check {checked:.3f} s: {checked / plain:.2f}x"
        say(ctx, f"{count / 1e6:.1f}M parameters, {tokens} tokens, {ctx.device.type}: {figures}")


@dist_test(world=2, timeout=600)
def test_failing_beside_passing(ctx):
    x, rows = ctx.randn(10_000, 1000), {"input_layouts": Shard(0), "output_layouts": Shard(0)}
    faults = {
        "no pattern": torch.sin,
        "a factor": lambda x: x.tanh() * 2,
        "one rank": lambda x: x.sin() if ctx.rank else x.tanh(),
    }

    def fail(parallel):
        with pytest.raises(Mismatch):
            check(parallel, torch.tanh, x, **rows)

    passing = seconds(lambda: check(torch.tanh, torch.tanh, x, **rows), 2)
    for name, parallel in faults.items():
        ratio = seconds(lambda parallel=parallel: fail(parallel), 1) / passing
        say(ctx, f"a failing check of 10M elements, {name}: {ratio:.1f}x a pass of {passing:.2f} s")


@dist_test(world=1, timeout=600)
def test_the_judge_as_tensors_grow(ctx):
    def judge(truth, actual):
        baseline = Baseline(truth, actual.dtype)
        baseline.observe(actual)
        assert baseline.accepts(actual)

    before = None
    for rows in (1_000, 10_000, 100_000):
        truth = torch.randn(rows, 1000, dtype=torch.float64, device=ctx.device)
        actual = truth.float()
        took = seconds(lambda truth=truth, actual=actual: judge(truth, actual), 3)
        growth = f", {took / before:.1f}x the last" if before else ""
        say(ctx, f"judging {truth.numel():,} elements: {took * 1e3:.1f} ms{growth}")
        before = took


@dist_test(world=2, timeout=600)
def test_billion(ctx):
    parallel, oracle = models(ctx, 4096, 8)
    start = time.perf_counter()
    check(parallel, oracle, (ctx.randn(2, 512, 4096),))
    count, took = sum(p.numel() for p in oracle.parameters()), time.perf_counter() - start
    peaks = [None] * ctx.world
    torch.distributed.all_gather_object(peaks, torch.cuda.max_memory_allocated() / 2**30)
    say(ctx, f"{count / 1e9:.2f}B parameters in fp32: {took:.1f} s, peak {sum(peaks):.1f} GiB")


def run_and_print(file, chosen):
    command = [sys.executable, "-m", "pytest", "-qs", os.path.abspath(file), "-k", chosen]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = [line.partition("RESULT ")[2] for line in done.stdout.splitlines() if "RESULT " in line]
    print(*lines, *([done.stdout, done.stderr] if done.returncode else []), sep="\n")
    sys.exit(done.returncode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--billion", action="store_true")
    chosen = "billion" if parser.parse_args().billion else "not billion"
    run_and_print(__file__, chosen)
