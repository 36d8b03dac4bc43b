import os
import subprocess
import sys
from pathlib import Path

import pytest

from parcheck.script import runs

MEDDLER = """
import os, shutil, sys
from pathlib import Path
import torch
from safetensors.torch import save_file

here = Path(__file__).parent
if os.environ["RANK"] == "0":
    assert Path("../beside.txt").read_text() == "beside"
    with open(".hidden/big.log", "a") as log:
        log.write("more")
    assert (here / ".hidden/big.log").stat().st_size == 100_004
    torch.save(1, here / "out/big.pt")
    assert torch.load("out/big.pt") == 1
    save_file({"a": torch.ones(1)}, "out/big.safetensors")
    Path("small.txt").write_text("changed")
    os.replace("small.txt", here / ".hidden/old.txt")
    (here / "new/deep").mkdir(parents=True)
    shutil.rmtree(here / ".hidden")
    shutil.rmtree("out")
    assert not (here / "out").exists()
sys.exit(f"meddled with {sys.argv[1:]}")
"""


def contents(folder):
    paths = (path for path in folder.rglob("*") if "reports" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_the_working_folder_stays_as_it_was(script):
    for name in ".hidden/big.log", ".hidden/old.txt", "out/big.pt", "out/big.safetensors":
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("x" * 100_000)
    Path("small.txt").write_text("small")
    Path("../beside.txt").write_text("beside")
    Path("meddler.py").write_text(MEDDLER)
    before = contents(Path.cwd().parent)
    answer = script("-m meddler --world 9 -- -x")
    assert "meddled with ['--world', '9', '--', '-x']" in answer.text
    assert contents(Path.cwd().parent) == before


def test_the_command_takes_its_keys_from_pyproject_and_leaves_no_recordings(script, tmp_path):
    Path("pyproject.toml").write_text('[tool.parcheck]\nsteps = 2\none-rank-args = "--tp 1"\n')
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-m", "parcheck", "script", "sharded.py", "--tp", "2"]
    environment = os.environ | {"TMPDIR": str(temporary), "COLUMNS": "200"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "as on one for 2 optimizer steps" in done.stdout
    assert not list(temporary.glob("parcheck*"))
    assert "sharded.py" in Path("reports/matrix.csv").read_text()


def test_recordings_are_bounded(script, monkeypatch):
    monkeypatch.setattr(runs, "_MOST_BYTES", 1 << 20)
    Path("big.py").write_text("import torch\ntorch.nn.Linear(1024, 1024)(torch.ones(1, 1024))")
    answer = script("big.py")
    assert answer.code == 4 and "the recordings pass" in answer.text


def test_a_hang_ends_at_the_timeout(script):
    Path("slow.py").write_text("import time\ntime.sleep(600)")
    answer = script("--device cpu --timeout 1 slow.py")
    assert (answer.code, answer.cell["cause"]) == (1, "timeout")
    assert "time.sleep(600)" in answer.text


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("missing.py", "there is no script missing.py"),
        ("--ignore nothing.* sharded.py", "matches nothing"),
        ("--steps 0 odd.py", "from 1 to 1000"),
        ("--batches get_batch odd.py", "module:function"),
        ('--one-rank-args "\'open" odd.py', "No closing quotation"),
    ],
)
def test_bad_options_are_refused(script, words, says):
    answer = script(words)
    assert answer.code == 4 and says in answer.text
