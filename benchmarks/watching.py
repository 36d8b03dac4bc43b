"""What watching costs: a collective with and without it, then bundled suites likewise."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from parcheck.watch import recorder
from parcheck.watch.monitor import Monitor

ROOT = Path(__file__).parents[1]
WORLD = 2
CALLS = 200
ROUNDS = 9


def workloads(x: torch.Tensor, ys: list[torch.Tensor]) -> dict:
    return {
        "all_reduce": lambda: dist.all_reduce(x),
        "all_gather": lambda: dist.all_gather(ys, x),
        "broadcast": lambda: dist.broadcast(x, 0),
        "all_reduce, async": lambda: dist.all_reduce(x, async_op=True).wait(),
        "all_gather, async": lambda: dist.all_gather(ys, x, async_op=True).wait(),
    }


def microseconds(call) -> float:
    """Of the calling thread's CPU time: the wait for the peer is the same either way, and noisy."""
    rounds = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(CALLS):
            call()
        rounds.append((time.thread_time() - start) / CALLS * 1e6)
    return statistics.median(rounds)


def one_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(f"{folder}/store", WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
    calls = workloads(torch.zeros(256), [torch.zeros(256) for _ in range(WORLD)])
    bare = {name: microseconds(call) for name, call in calls.items()}
    recorder.install(Path(folder))
    monitor = Monitor(Path(folder), WORLD)
    recorder.begin()
    rows = [f"{'CPU µs a call a rank':22}{'bare':>6}{'watched':>9}{'monitor':>9}{'added':>7}"]
    for name, call in calls.items():
        watched = microseconds(call)
        start = time.thread_time()
        assert monitor.finding() is None
        reading = (time.thread_time() - start) / (CALLS * ROUNDS * WORLD) * 1e6
        added = watched + reading - bare[name]
        rows.append(f"{name:22}{bare[name]:6.0f}{watched:9.0f}{reading:9.1f}{added:7.0f}")
    recorder.end()
    if rank == 0:
        print("\n".join(rows), flush=True)
    dist.destroy_process_group()


def suite_seconds(arguments: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "parcheck", "run", *arguments, "--out", out]
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        cells = json.loads(Path(out, "results.json").read_text())["cells"]
    return {cell["nodeid"]: cell["seconds"] for cell in cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["suites/attention", "suites/layers"])
    parser.add_argument("--world", default="2")
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="of the suites")
    parser.add_argument("--repeats", type=int, default=2, help="of the suites; 0 leaves them out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(one_rank, args=(folder,), nprocs=WORLD)
    if not args.repeats:
        return

    arguments = [
        *args.suites,
        "--world",
        args.world,
        "--dtype",
        args.dtype,
        "--device",
        args.device,
    ]
    runs: dict[str, list[dict[str, float]]] = {"unwatched": [], "watched": []}
    for _ in range(args.repeats):
        runs["unwatched"].append(suite_seconds([*arguments, "--no-watch"]))
        runs["watched"].append(suite_seconds(arguments))
    # Each test's best time, which is the least disturbed one.
    bare, watched = (sum(min(run[t] for run in side) for t in side[0]) for side in runs.values())
    print(f"\n{' '.join(arguments)}: {len(runs['watched'][0])} tests, start-up left out")
    print(f"unwatched {bare:.1f} s, watched {watched:.1f} s: {watched / bare - 1:+.1%}")


if __name__ == "__main__":
    main()
