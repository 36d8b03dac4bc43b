"""Seconds for many trivial distributed tests, in parcheck and in its peers, on CPU over gloo.

    python benchmarks/speed.py            # 300 tests at world 8; first result; after a crash
    python benchmarks/speed.py --faults   # what each does when a rank misbehaves (a few minutes)

Each test is one all-reduce. The peers that start processes for every test run `--sample` tests,
and the rest are counted at those tests' mean.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

BODY = """
import ctypes, os, torch, torch.distributed as dist

WORLD, FAULTS = {world}, {faults}

def body(fault):
    total = torch.ones(1)
    if dist.get_rank() == 1:
        if fault == "raise": raise ValueError
        if fault == "segfault": ctypes.string_at(0)
        if fault == "exit 0": os._exit(0)
        if fault == "skips a collective": return
    if fault == "deadlock": dist.recv(total, 1 - dist.get_rank())
    dist.all_reduce(total)
    assert total.item() == WORLD

def add_tests(cls, run):
    for number, fault in enumerate(FAULTS):
        setattr(cls, f"test_{{number:04}}", lambda self, fault=fault: run(self, fault))
"""

HARNESSES = {
    "parcheck": """
import pytest
from parcheck import dist_test

@dist_test(world=WORLD)
@pytest.mark.parametrize("fault", FAULTS)
def test(fault): body(fault)
""",
    "mp.spawn": """
import pytest

def worker(rank, file, fault):
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=WORLD)
    body(fault)
    dist.destroy_process_group()

@pytest.mark.parametrize("fault", FAULTS)
def test(fault, tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store", fault), WORLD)
""",
    "MultiProcessTestCase": """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcessTestCase):
    world_size = WORLD
    def setUp(self):
        super().setUp()
        self._spawn_processes()

def run(self, fault):
    store = dist.FileStore(self.file_name, WORLD)
    dist.init_process_group("gloo", store=store, rank=self.rank, world_size=WORLD)
    body(fault)

add_tests(Test, run)
""",
    "MultiProcContinuousTest": """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcContinuousTest):
    world_size = WORLD
    backend_str = classmethod(lambda cls: "gloo")

add_tests(Test, lambda self, fault: body(fault))
""",
    "torchrun + pytest": """
import pytest

@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()

@pytest.mark.parametrize("fault", FAULTS)
def test(fault): body(fault)
""",
}
SAMPLED = ("mp.spawn", "MultiProcessTestCase")
FAULTS = ("raise", "segfault", "exit 0", "skips a collective", "deadlock")

# Notes each test's verdict and the time at which it came.
CONFTEST = """
import os, time

def pytest_runtest_logreport(report):
    if report.when == "call" and os.environ.get("RANK", "0") == "0":
        with open("verdicts", "a") as file:
            print(report.outcome, time.time(), report.duration, file=file)
"""
IMPORTS = "import os, torch, torch.distributed.tensor, torch.distributed.fsdp; os._exit(0)"


def run(harness, world, faults, limit):
    """Returns the seconds taken, or None past the limit, and each test's (outcome, at, seconds)."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = BODY.format(world=world, faults=faults) + HARNESSES[harness]
        (folder / "test_speed.py").write_text(source)
        (folder / "conftest.py").write_text(CONFTEST)
        (folder / "verdicts").touch()
        command = [sys.executable, "-m"]
        if harness == "torchrun + pytest":
            command += ["torch.distributed.run", "--standalone", f"--nproc-per-node={world}", "-m"]
        command += ["pytest", "-q", "-p", "no:cacheprovider"]
        command += ["--parcheck-device=cpu"] if harness == "parcheck" else ["-p", "no:parcheck"]
        start = time.time()
        seconds = finish(command, folder, limit)
        lines = map(str.split, (folder / "verdicts").read_text().splitlines())
        return seconds, [(outcome, float(at) - start, float(took)) for outcome, at, took in lines]


def finish(command, folder, limit):
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, **quiet) as process:
        watchdog = threading.Timer(limit, kill_tree, [process.pid])
        watchdog.start()
        process.wait()
        watchdog.cancel()
    seconds = time.perf_counter() - start
    return seconds if seconds < limit else None


def kill_tree(pid):
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def throughput(tests, world, sample):
    print(f"{tests} tests at world {world}, start-up included")
    print(f"{'':26}{'seconds':>9}{'x parcheck':>12}")
    for harness in HARNESSES:
        count = min(sample, tests) if harness in SAMPLED else tests
        seconds, verdicts = run(harness, world, [""] * count, limit=3600)
        if [outcome for outcome, _, _ in verdicts] != ["passed"] * count:
            sys.exit(f"{harness} did not pass its tests (torch's test cases need expecttest)")
        seconds += (tests - count) * statistics.mean(took for _, _, took in verdicts)
        if harness == "parcheck":
            ours = seconds
        note = f"   from {count} run" if count < tests else ""
        print(f"{harness:26}{seconds:9.1f}{seconds / ours:12.1f}{note}", flush=True)


def moments(world):
    """When an import of torch ends, and when a test, a crash and the next test are reported."""
    imports = finish([sys.executable, "-c", IMPORTS], ".", limit=3600)
    _, verdicts = run("parcheck", world, ["", "segfault", ""], limit=3600)
    if [outcome for outcome, _, _ in verdicts] != ["passed", "failed", "passed"]:
        sys.exit(f"wrong verdicts: {verdicts}")
    return imports, *(at for _, at, _ in verdicts)


def latency(world):
    samples = [moments(world) for _ in range(5)]
    imports, first, crash, following = map(statistics.median, zip(*samples, strict=True))
    print(f"\nWorld {world}, the median of {len(samples)} runs")
    print(f"importing torch, DTensor and FSDP   {imports:6.2f} s")
    print(f"parcheck's first result             {first:6.2f} s ({first - imports:+.2f})")
    print(f"a crash is reported after           {crash - first:6.2f} s")
    print(f"the next test passes after          {following - crash:6.2f} s")


def under_faults(limit):
    print(f"World 2: a test whose rank 1 misbehaves, then a correct one. Stopped after {limit} s.")
    print(f"{'':26}" + "".join(f"{fault:>22}" for fault in FAULTS))
    for harness in HARNESSES:
        print(f"{harness:26}", end="")
        for fault in FAULTS:
            seconds, verdicts = run(harness, 2, [fault, ""], limit)
            outcomes = [outcome.removesuffix("ed").removesuffix("p") for outcome, _, _ in verdicts]
            outcomes += ["none" if seconds else "hang"] * (len(outcomes) < 2)
            took = f" {verdicts[0][2]:.1f} s" if verdicts else ""
            print(f"{', '.join([outcomes[0] + took, *outcomes[1:]]):>22}", end="", flush=True)
        print()
    print('The right answer is "fail, pass". "none": the run ended without that verdict.')


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tests", type=int, default=300)
    parser.add_argument("--world", type=int, default=8)
    parser.add_argument("--sample", type=int, default=1, help="tests run by the slowest peers")
    parser.add_argument("--faults", action="store_true")
    parser.add_argument("--limit", type=int, default=20, help="seconds before a run is a hang")
    args = parser.parse_args()
    if args.faults:
        under_faults(args.limit)
    else:
        throughput(args.tests, args.world, args.sample)
        latency(args.world)


if __name__ == "__main__":
    main()
