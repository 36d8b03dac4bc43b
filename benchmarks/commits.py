"""The main job, `suites/attention --world 4,8`, beside the same job at another commit.

The two take turns, each with its own suite and an empty CUDA cache. Then one ring cell is run many
times on the same ranks, to show whether a cell's time grows over a run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
REPEATED = """
import pytest
from test_ring_attention import check_ring

@pytest.mark.dist_test(world=8)
@pytest.mark.parametrize("turn", range({turns}))
def test_again(ctx, turn):
    check_ring([ctx.randn(2, 4, 96, 32) for _ in "qkv"], "zigzag", causal=True)
"""


def run(tree: Path, *arguments: str) -> tuple[float, list[float]]:
    """Returns the seconds of the whole run, and those of each cell that ran."""
    with tempfile.TemporaryDirectory() as out:
        path = f"{tree}:{tree}/suites/attention:{os.getenv('PYTHONPATH', '')}"
        variables = {"PYTHONPATH": path, "CUDA_CACHE_PATH": f"{out}/cuda"}
        command = [sys.executable, "-m", "parcheck", "run", *arguments, "--out", f"{out}/reports"]
        start = time.perf_counter()
        done = subprocess.run(
            command, cwd=tree, env=os.environ | variables, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        cells = json.loads(Path(out, "reports/results.json").read_text())["cells"]
    return seconds, [cell["seconds"] for cell in cells if cell["status"] != "skip"]


def processor_seconds() -> float:
    return os.times().children_user + os.times().children_system


def checkout(commit: str, folder: Path) -> Path:
    if Path(commit).is_dir():
        return Path(commit).resolve()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def compare(other: Path, repeats: int) -> None:
    times: dict[Path, list[float]] = {other: [], ROOT: []}
    for tree in times:
        subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "parcheck"], check=True)
    for _ in range(repeats):
        for name, tree in (("that commit", other), ("this tree", ROOT)):
            load, used = os.getloadavg()[0], processor_seconds()
            seconds, cells = run(tree, "suites/attention", "--world", "4,8")
            times[tree].append(seconds)
            print(
                f"{name:12}{seconds:6.1f} s ({processor_seconds() - used:.0f} s of CPU time), "
                f"{len(cells)} cells, load {load:.1f} at its start"
            )
    print(f"ratio {statistics.median(times[ROOT]) / statistics.median(times[other]):.2f}")


def growth(turns: int, folder: Path) -> None:
    (file := folder / "test_again.py").write_text(REPEATED.format(turns=turns))
    _, cells = run(ROOT, str(file))
    quarter = len(cells) // 4
    early, late = statistics.median(cells[:quarter]), statistics.median(cells[-quarter:])
    print(f"a ring cell: {early:.3f} s in the first quarter, {late:.3f} s in the last")
    print(f"growth {late / early:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="a commit, or a folder that holds one")
    parser.add_argument("--repeats", type=int, default=3, help="of the main job on each side")
    parser.add_argument("--turns", type=int, default=200, help="of the one cell; 0 for none")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as scratch:
        if args.repeats:
            compare(checkout(args.commit, Path(theirs)), args.repeats)
        if args.turns:
            growth(args.turns, Path(scratch))
