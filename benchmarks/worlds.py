"""Seconds and memory to check ring attention as the world grows, on CPU over gloo.

    python benchmarks/worlds.py             # worlds 8, 32 and 128
    python benchmarks/worlds.py --world 256

One test, forward and backward, from the start of pytest to its exit. Memory is the peak of the sum
over all processes of the proportional set size, which counts a shared page once.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from parcheck.report import store

TEST = """
from functools import partial
import torch.nn.functional as F
from parcheck import Zigzag, check, dist_test
from parcheck.kernels import ring_attention

@dist_test
def test_ring(ctx):
    check(
        partial(ring_attention, causal=True, layout="zigzag"),
        partial(F.scaled_dot_product_attention, is_causal=True),
        tuple(ctx.randn(1, 2, 1024, 16) for _ in "qkv"),
        input_layouts=Zigzag(2),
        output_layouts=Zigzag(2),
    )
"""
# Reading a process's memory walks its page tables, so it is given this share of the time at most.
SAMPLING_SHARE = 0.05


def memory_of(process):
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def measure(world):
    """Returns the seconds in all, those of the test itself, CPU seconds, and bytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_ring.py").write_text(TEST)
        command = [
            sys.executable,
            "-m",
            "parcheck",
            "run",
            "--device=cpu",
            f"--world={world}",
            "--timeout=3600",
        ]
        start, before, peak = time.perf_counter(), sum(psutil.Process().cpu_times()[2:4]), 0
        with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                began = time.process_time()
                with suppress(psutil.Error):
                    peak = max(peak, memory_of(run))
                with suppress(psutil.TimeoutExpired):
                    run.wait(max(0.2, (time.process_time() - began) / SAMPLING_SHARE))
        seconds = time.perf_counter() - start
        (cell,) = store.load(Path(folder, "reports")).cells
    if cell.status != "pass":
        sys.exit(f"world {world}: {cell.status}\n{cell.message}")
    return seconds, cell.seconds, sum(psutil.Process().cpu_times()[2:4]) - before, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--world", type=int, nargs="+", default=[8, 32, 128])
    worlds = parser.parse_args().world
    print(f"{'world':>6}{'seconds':>9}{'in the test':>13}{'CPU seconds':>13}{'GiB':>7}")
    for world in worlds:
        seconds, in_test, cpu, peak = measure(world)
        print(f"{world:6}{seconds:9.1f}{in_test:13.1f}{cpu:13.1f}{peak / 2**30:7.2f}", flush=True)


if __name__ == "__main__":
    main()
