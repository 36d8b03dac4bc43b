"""Oracles with draws, choices and long attention, through the real checks.

calibration   false alarms, and 10% errors caught, for bfloat16 experts, fp8 and Muon
cost          GPT-2 small with its dropout beside the same in eval mode; best on a GPU
long          ring attention over 131,072 tokens; needs a GPU of 40 GiB
"""

import argparse
import copy
import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checking import run_and_print, say, seconds
from torch.nn.parallel import DistributedDataParallel

from parcheck import Mismatch, Shard, Zigzag, check, dist_test, randomize
from parcheck.checks import scope
from parcheck.kernels import ring_attention

sys.path.append(str(Path(__file__).parents[1] / "suites" / "techniques"))
import test_distributed_muon as muon
import test_expert_parallel as experts
import test_fp8_mlp as fp8

DRAWS = int(os.environ.get("REPLAY_DRAWS", 200))
LENGTH = int(os.environ.get("REPLAY_LENGTH", 131_072))


def mixture(ctx, factor):
    def parallel(*inputs):
        out, balance = experts.expert_parallel(*inputs)
        return factor * out, balance

    experts.check_experts(ctx, parallel)


def float8(ctx, factor):
    fp8.check_mlp(ctx, lambda *inputs: factor * fp8.parallel_mlp(*inputs))


def orthogonal(ctx, factor):
    optimizer = partial(muon.DistributedMuon, lr=factor * muon.RATE)
    muon.check_muon(ctx, DistributedDataParallel, optimizer)


CASES = {"experts": mixture, "fp8": float8, "Muon": orthogonal}


def verdict(case, ctx, factor):
    """With the largest share of a limit that was used. Only rank 0's is complete."""
    with scope.entered(scope.Scope(search=False)):
        try:
            case(ctx, factor)
        except Mismatch:
            return "fail", 0.0
        made = scope.current().comparisons
    is_plain = all(comparison.verdict == "pass" for comparison in made)
    return "pass" if is_plain else "weak", max((each.used for each in made), default=0.0)


@pytest.mark.filterwarnings("ignore::parcheck.HiddenBugWarning")
@pytest.mark.parametrize("name", CASES)
@dist_test(world=2, dtype="bfloat16", timeout=3600)
def test_calibration(ctx, name):
    right, wrong = ([verdict(CASES[name], ctx, f) for _ in range(DRAWS)] for f in (1, 1.1))
    alarms = sum(found != "pass" for found, _ in right)
    caught = sum(found == "fail" for found, _ in wrong)
    worst = max(used for _, used in right)
    say(
        ctx,
        f"{name}, {DRAWS} draws: {alarms} false alarms or weak passes, at most {worst:.0%} of a "
        f"limit used; a 10% error caught {caught} times",
    )


@dist_test(world=2, dtype="bfloat16", timeout=3600)
def test_cost(ctx):
    from transformers import GPT2Config, GPT2Model

    with ctx.device:
        oracle = randomize(GPT2Model(GPT2Config())).to(ctx.dtype)
    model = DistributedDataParallel(copy.deepcopy(oracle))
    options = {"input_layouts": Shard(0), "output_layouts": Shard(0), "grad_average": True}
    options["call"] = lambda model, ids: model(ids).last_hidden_state
    torch.manual_seed(ctx.rank)
    for batch in (2, 20):
        ids, took = ctx.randint(50_257, (batch, 256)), {}
        for training in (False, True):
            work = partial(check, model.train(training), oracle.train(training), ids, **options)
            took[training] = seconds(work, 1)
        assert all(each.verdict == "pass" for each in scope.current().comparisons)
        figures = f"{took[False]:.2f} s in eval mode, {took[True]:.2f} s with dropout"
        say(ctx, f"GPT-2 small, {ids.numel():,} tokens: {figures}: {took[True] / took[False]:.2f}x")


@pytest.mark.parametrize("factor", [1, 1.05], ids=["right", "wrong"])
@dist_test(world=2, dtype="bfloat16", timeout=3600)
def test_long(ctx, factor):
    inputs = tuple(ctx.randn(1, 8, LENGTH, 128) for _ in "qkv")
    ring = partial(ring_attention, causal=True, layout="zigzag", scale=factor * 128**-0.5)
    oracle, found = partial(F.scaled_dot_product_attention, is_causal=True), "passes"
    start = time.perf_counter()
    with scope.entered(scope.Scope(search=False)):  # the time to the verdict, not to its cause
        try:
            check(ring, oracle, inputs, input_layouts=Zigzag(2), output_layouts=Zigzag(2))
        except Mismatch:
            found = "fails"
        used = max((each.used for each in scope.current().comparisons), default=0)
    took, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30
    say(
        ctx,
        f"8 heads x {LENGTH:,} tokens, softmax scale x {factor}: {found} at {used:.2f} of the "
        f"limit in {took:.1f} s, peak {peak:.1f} GiB on rank 0",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", help="calibration, cost or long; pytest's -k takes it")
    parser.add_argument("--draws", type=int, default=DRAWS)
    parser.add_argument("--length", type=int, default=LENGTH)
    given = parser.parse_args()
    os.environ |= {"REPLAY_DRAWS": str(given.draws), "REPLAY_LENGTH": str(given.length)}
    run_and_print(__file__, given.part)
