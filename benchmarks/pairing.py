"""What pairing shards that draw their own values costs, at 4 layers and at 40.

The peer is the same command with every layout declared, which searches for none.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "tests" / "script" / "scripts" / "model_parallel.py"
LAYOUTS = """
from parcheck import Packed, Shard
LAYOUTS = {
    "*.qkv.weight": Packed(0, (16, 8, 8)),
    "*.gate_up.weight": Packed(0, 2),
    "*.out.weight": Shard(1),
    "*.down.weight": Shard(1),
}
"""


def run(layers: int, *options: str) -> tuple[float, int]:
    """Time one verdict, and count the runs in which it tried layouts."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "layouts.py").write_text(LAYOUTS)
        Path(folder, SCRIPT.name).write_text(SCRIPT.read_text())
        command = [
            sys.executable,
            "-m",
            "parcheck",
            "script",
            "--device=cpu",
            *options,
            SCRIPT.name,
        ]
        command += ["--tp=2", f"--layers={layers}"]
        start = time.monotonic()
        done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        return time.monotonic() - start, done.stdout.count("trying layouts")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for layers in (4, 40):
        (declared, _), (searched, runs) = run(layers, "--layouts=layouts:LAYOUTS"), run(layers)
        print(
            f"{layers} layers: {declared:.1f} s declared, {searched:.1f} s with a search of {runs} "
            f"runs: {searched - declared:.1f} s more, {searched / declared:.2f} times"
        )


if __name__ == "__main__":
    main()
