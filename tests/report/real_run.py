"""One run on real ranks, shared by the tests of its reports. Nobody reads its output."""

import os
import subprocess
import sys

from sample_results import HOSTILE

from parcheck.report import store

TESTS = f"""
import pytest, torch, torch.distributed as dist
from parcheck import Mismatch, Shard, check, dist_test

def check_double(ctx, parallel):
    check(parallel, lambda x: x + x, (ctx.randn(8, 6),),
          input_layouts=Shard(0), output_layouts=Shard(0))

@dist_test
@pytest.mark.parametrize("factor", [2.0, 3.0, float("nan")], ids=["right", {HOSTILE!r}, "nan"])
def test_double(ctx, factor):
    print("from a rank")
    check_double(ctx, lambda x: x * factor)

@dist_test
@pytest.mark.parametrize("ending", ["passes", "raises", "mismatch"])
def test_caught(ctx, ending):
    with pytest.raises(Mismatch):
        check_double(ctx, lambda x: x * 3)
    if ending == "raises":
        raise KeyError("the real error")
    if ending == "mismatch":
        check_double(ctx, lambda x: x * float("nan"))

@dist_test
def test_skipped_call(ctx):
    for _ in range(20 if ctx.rank == 1 else 21):
        dist.all_reduce(torch.ones(2))
"""


class RealRun:
    def __init__(self, folder):
        (folder / "test_real.py").write_text(TESTS)
        self.out = folder / "it's here"
        reading, writing = os.pipe()
        os.close(reading)  # as `head` does once it has its lines
        options = ["-s", "--dump", f"--out={self.out.name}", "--", "--junitxml=junit.xml"]
        run = subprocess.run(
            [sys.executable, "-m", "parcheck", "run", *options],
            cwd=folder,
            env=os.environ | {"GITHUB_STEP_SUMMARY": "job.md"},
            stdout=writing,
            stderr=subprocess.PIPE,
            text=True,
        )
        os.close(writing)
        self.exit_code, self.stderr = run.returncode, run.stderr

    def cell(self, name):
        (cell,) = (one for one in store.load(self.out).cells if one.test.endswith(f"::{name}"))
        return cell
