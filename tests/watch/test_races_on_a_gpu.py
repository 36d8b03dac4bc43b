"""On real streams, every planted race fails with both its lines, and no correct twin does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from parcheck.report import store

NAMES = "planted_races.py", "planted_kernels.py", "correct_streams.py", "nccl_hangs.py"
FILES = [str(Path(__file__).with_name(name)) for name in NAMES]
ACCESS = r"[\w ]+\(\) (reads|writes) it at .*planted_\w+.py:\d+.*"


def test_each_race_and_twin_gets_its_verdict(tmp_path):
    if not Path("/dev/nvidiactl").exists():
        pytest.skip("needs a GPU")
    command = [sys.executable, "-m", "parcheck", "run", *FILES, "--device", "cuda"]
    subprocess.run([*command, "--out", str(tmp_path)], capture_output=True, timeout=1800)
    cells = store.load(tmp_path / "results.json").cells
    assert len(cells) > 40
    for cell in cells:
        if "wrong" in cell.nodeid:
            assert cell.cause == "stream-race", cell
            assert re.search(f"first +{ACCESS}\n +second +.*{ACCESS}", cell.message), cell.message
        elif "unfenced" in cell.nodeid:
            assert cell.cause == "missing-barrier", cell
        elif "for_ever" in cell.nodeid:
            assert cell.cause == "timeout", cell
        elif "hangs" in cell.nodeid:
            assert cell.cause == "deadlock", cell
        else:
            assert cell.status == "pass", cell
