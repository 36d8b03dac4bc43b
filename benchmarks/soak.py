"""Many tests with a random fault in 1 of 50: alone, under -n 2, and as two runs at once.

    python benchmarks/soak.py                # 500 tests a run
    python benchmarks/soak.py --tests 5000

Faults strike at world 2. Every fifth test is at world 3, whose ranks therefore last the whole run
and show any leak. Exits with 1 if a verdict is wrong or anything is left behind.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

EXPECTED = {
    "": ("pass", ""),
    "raise": ("fail", "exception"),
    "assert": ("fail", "assertion"),
    "segfault": ("fail", "crash"),
    "kill": ("fail", "crash"),
    "exit": ("fail", "crash"),
    "sleep": ("fail", "timeout"),
    "deadlock": ("fail", "deadlock"),
    "mismatch": ("fail", "collective-mismatch"),
    "skip": ("error", "usage"),
}

TESTS = """
import ctypes, os, time, pytest, torch, torch.distributed as dist
from conftest import measure
from parcheck import assert_close, dist_test

@pytest.mark.parametrize("number, fault, victim", [
    pytest.param(number, fault, victim, id=f"{number}-{fault}", marks=dist_test(
        world=world, timeout=0.5 if fault == "sleep" else 120))
    for number, (world, fault, victim) in enumerate(PLAN)
])
def test(ctx, number, fault, victim):
    total, operation = torch.ones(8, device=ctx.device), dist.ReduceOp.SUM
    if ctx.world == 3 and ctx.rank == 0:
        measure("rank", os.getpid())
    if fault == "deadlock": dist.recv(total, 1 - ctx.rank)
    if ctx.rank == victim:
        if fault == "raise": raise ValueError
        if fault == "segfault": ctypes.string_at(0)
        if fault == "kill": os.kill(os.getpid(), 9)
        if fault == "exit": os._exit(0)
        if fault == "sleep": time.sleep(1000)
        if fault == "skip": pytest.skip()
        if fault == "mismatch": operation = dist.ReduceOp.MAX
    dist.all_reduce(total, operation, dist.new_group() if number % 20 == 0 else None)
    assert_close(total, torch.full_like(total, ctx.world))
    assert fault != "assert"
"""

CONFTEST = """
import json, os, psutil

def measure(role, pid):
    process = psutil.Process(pid)
    figures = process.memory_info().rss / 2**20, process.num_fds(), process.num_threads()
    with open("usage", "a") as file:
        file.write(json.dumps([role, pid, *figures]) + "\\n")

def pytest_runtest_logstart(nodeid):
    if nodeid.endswith("5-]"):
        measure("pytest", os.getpid())
        for child in psutil.Process().children():
            if "launch.server" in " ".join(child.cmdline()):
                measure("fork server", child.pid)
"""


class Run:
    def __init__(self, folder, tests, seed, flags):
        draw = random.Random(seed)
        faults = [fault for fault in EXPECTED if fault]
        at_two = [number for number in range(tests) if number % 5]
        struck = set(draw.sample(at_two, tests // 50))
        self.plan = [
            (2 if number % 5 else 3, draw.choice(faults) if number in struck else "", number % 2)
            for number in range(tests)
        ]
        self.folder = folder
        (folder / "temp").mkdir(parents=True)
        (folder / "conftest.py").write_text(CONFTEST)
        (folder / "test_soak.py").write_text(f"PLAN = {self.plan}\n{TESTS}")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "parcheck", "run", *flags],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder / "temp")},
            stdout=subprocess.DEVNULL,
        )

    def wrong_verdicts(self):
        with open(self.folder / "reports/matrix.csv", encoding="utf-8-sig") as file:
            found = {row["nodeid"]: (row["status"], row["cause"]) for row in csv.DictReader(file)}
        wanted = {
            f"test_soak.py::test[{number}-{fault}]": EXPECTED[fault]
            for number, (_, fault, _) in enumerate(self.plan)
        }
        return [(name, found.get(name)) for name in wanted if found.get(name) != wanted[name]]

    def leftovers(self):
        """Every process of a run works in its folder. torch and pytest keep caches on purpose."""
        processes = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder)]
        files = (self.folder / "temp").iterdir()
        return processes + [f for f in files if not f.name.startswith(("torchinductor", "pytest"))]

    def growth(self):
        """By role, the most that any process grew from its second quarter to its last."""
        series = defaultdict(list)
        for role, pid, *figures in map(
            json.loads, (self.folder / "usage").read_text().splitlines()
        ):
            series[role, pid].append(figures)
        worst = defaultdict(list)
        for (role, _), rows in series.items():
            if quarter := len(rows) // 4:
                early, late = rows[quarter : 2 * quarter], rows[-quarter:]
                medians = [
                    [statistics.median(c) for c in zip(*p, strict=True)] for p in (early, late)
                ]
                worst[role].append([b - a for a, b in zip(*medians, strict=True)])
        return {role: [max(c) for c in zip(*rows, strict=True)] for role, rows in worst.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tests", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    modes = {"alone": [[]], "-n 2": [["-n", "2"]], "two at once": [[], []]}
    problems = []
    print(f"{args.tests} tests a run. Growth is of memory in MiB / descriptors / threads.")
    print(
        f"{'':12}{'seconds':>8}{'wrong':>6}{'left':>5}{'rank':>16}{'fork server':>16}{'pytest':>16}"
    )
    for mode, commands in modes.items():
        with tempfile.TemporaryDirectory() as name:
            start = time.perf_counter()
            runs = [
                Run(
                    Path(name, str(i)).resolve(),
                    args.tests,
                    args.seed + i,
                    [*flags, f"--device={args.device}"],
                )
                for i, flags in enumerate(commands)
            ]
            for run in runs:
                run.process.wait()
            seconds = time.perf_counter() - start
            for run in runs:
                wrong, left, growth = run.wrong_verdicts(), run.leftovers(), run.growth()
                problems += wrong + left
                roles = ("rank", "fork server", "pytest")
                grown = ["{:+.1f}/{:+.0f}/{:+.0f}".format(*growth[role]) for role in roles]
                row = f"{mode:12}{seconds:8.1f}{len(wrong):6}{len(left):5}"
                print(row + "".join(f"{text:>16}" for text in grown), flush=True)
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
