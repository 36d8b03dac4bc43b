import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from parcheck import cli
from parcheck.containment import caches, places, sandbox
from parcheck.containment.rules import Method

CACHING = """
import os, shutil, subprocess
from pathlib import Path
import early
from training import train

def use_caches():
    assert Path("logs/early.log").read_text() == "realimported"
    for cache in (Path.home() / ".triton", Path.home() / ".cache" / "other"):
        if not (cache / "kernel").exists():
            with open("allowed/fills", "a") as fills:
                fills.write(cache.name + " ")
            cache.mkdir(parents=True, exist_ok=True)
            (cache / "kernel").write_text("compiled")
    hub = Path.home() / ".cache" / "huggingface"
    hub.mkdir(exist_ok=True)
    subprocess.run(["sh", "-c", "echo fake > draft; mv draft model; echo fake > model"], cwd=hub)
    shutil.rmtree(hub, ignore_errors=True)

train(use_caches)
"""
EARLY = """
import os
with open("logs/early.log", "a") as log:
    log.write("imported")
os.system("rm -f logs/old.log")
"""
REFUSED = """
import subprocess, sys, torch
import torch.distributed as dist
from training import train

def save():
    if subprocess.run(f"touch {sys.argv[1]}", shell=True, capture_output=True).returncode:
        if dist.get_world_size() > 1:
            dist.all_reduce(torch.ones(1))

train(save)
"""
UNSEEN = """
import os, sys
if os.environ["RANK"] == "1":
    open(sys.argv[1], "w").close()
    assert os.system(f"cat {sys.argv[1]}") == 0
"""
WORKERS = """
import sys
from training import train

if __name__ == "__main__":
    train(num_workers=1, multiprocessing_context=sys.argv[1])
"""
LINGERING = """
import os, subprocess, time
os.remove("precious") if os.environ["RANK"] == "0" else None
subprocess.Popen(["sleep", "600"], start_new_session=True)
open("allowed/started", "w").close()
time.sleep(600)
"""


def state(*folders):
    """All that there is to know of the entries in these folders, but for parcheck's reports."""
    found = {}
    for path in (path for folder in folders for path in folder.rglob("*")):
        if not {"reports", "__pycache__", "allowed"} & set(path.parts):
            entry = path.lstat()
            content = path.is_file() and (path.read_bytes(), entry.st_mtime_ns, entry.st_nlink)
            found[path] = entry.st_mode, content
    return found


def test_no_way_to_save_or_delete_is_real(method, script, project):
    meddler = runpy.run_path("meddler.py")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        folders = [
            "out",
            "../beside",
            f"{project.parent}/tmp/out",
            f"{Path.home()}/.cache/torch/out",
        ]
        for folder in [*folders, memory]:
            for way in meddler["WAYS"]:
                meddler["prepare"](Path(folder, way.__name__).absolute())
        before = state(project.parent, Path(memory))
        outcome = script(f"meddler.py {' '.join(folders)} {memory}")
        assert outcome.code == 0, outcome.text
        assert f"contained by {method.value}" in outcome.text
        assert state(project.parent, Path(memory)) == before


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_workers_load_where_tmpdir_is_too_long_for_a_socket(method, script, monkeypatch, start):
    (temporary := Path("..", "long" * 30).resolve()).mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    Path("workers.py").write_text(WORKERS)
    outcome = script(f"workers.py {start}")
    assert outcome.code == 0, outcome.text
    assert "The end of an epoch was not reached" not in outcome.text
    assert not list(temporary.iterdir())


def test_caches_only_grow_and_imports_are_contained(method, script, project):
    Path("caching.py").write_text(CACHING)
    Path("early.py").write_text(EARLY)
    model = Path.home() / ".cache/huggingface/model"
    for path in (model, Path("logs/early.log"), Path("logs/old.log")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("real")
    before = state(project, Path.home() / ".cache")
    outcome = script("--preload early --allow-write allowed caching.py")
    assert outcome.code == 0, outcome.text
    assert f"it really writes to {project}/allowed" in outcome.text
    assert state(project, Path.home() / ".cache") == before
    assert Path("allowed/fills").read_text() == ".triton other "
    assert (Path.home() / ".triton/kernel").read_text() == "compiled"


@pytest.mark.parametrize("method", [Method.LANDLOCK], indirect=True)
def test_a_fault_that_follows_a_refusal_is_no_verdict(method, script, project):
    Path("refused.py").write_text(REFUSED)
    outcome = script(f"refused.py {project.parent}/done")
    assert outcome.code == 4
    assert f"refused a write to {project.parent}/done" in outcome.text
    assert f"--allow-write {project.parent}." in outcome.text


@pytest.mark.parametrize("method", [Method.LANDLOCK], indirect=True)
def test_a_reader_that_misses_a_redirected_file_is_no_verdict(method, script, project):
    Path("unseen.py").write_text(UNSEEN)
    outcome = script(f"unseen.py {project.parent}/done")
    assert outcome.code == 4 and f"--allow-write {project.parent}." in outcome.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_command_leaves_nothing_behind(project, number):
    Path("lingering.py").write_text(LINGERING)
    Path("precious").write_text("real")
    words = ["script", "--device=cpu", "--allow-write=allowed", "lingering.py"]
    with subprocess.Popen(
        [sys.executable, "-m", "parcheck", *words],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as command:
        while not Path("allowed/started").exists():
            assert command.poll() is None
            time.sleep(0.1)
        started = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(number)
    deadline = time.monotonic() + 60
    while any(map(is_alive, started)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_alive, started))
    assert Path("precious").read_text() == "real"
    assert not list(Path("../scratch").glob("parcheck*"))
    assert str(project.parent) not in Path("/proc/self/mountinfo").read_text()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_machine_that_contains_nothing_is_refused(script, project, monkeypatch):
    monkeypatch.setattr(sandbox, "_BY_THE_KERNEL", [])
    Path("saving.py").write_text("import training\ntraining.train(lambda: open('../new', 'w'))")
    outcome = script("saving.py")
    assert outcome.code == 4 and "With --uncontained" in outcome.text
    assert "running it" not in outcome.text
    outcome = script("--uncontained saving.py")
    assert outcome.code == 0 and "child processes are not held" in outcome.text
    assert not Path("../new").exists()


def test_another_platform_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cli.main(["script", "train.py"]) == 4
    assert "needs Linux" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["network = true", "Allow_Write = '/'", "uncontained = true"])
def test_a_projects_file_cannot_loosen_it(script, line):
    Path("pyproject.toml").write_text(f"[tool.parcheck]\n{line}\n")
    outcome = script("training.py")
    assert outcome.code == 4 and "on the command line" in outcome.text


@pytest.mark.parametrize(
    ("folder", "words", "source", "kept"),
    [
        (".", [], "", "for good"),
        (".", ["--cache=~/.cache/torch"], "", "for good"),
        (".", [], "OUT = '~/.cache/torch/out'", "for the command"),
        (".", ["--out=~/.cache/torch/out"], "", "for a run"),
        ("../home/.cache/torch/project", [], "", "for a run"),
    ],
)
def test_a_cache_that_holds_the_users_work_keeps_nothing(project, folder, words, source, kept):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    for_good, for_the_command = caches.find(places.named_in(words, source))
    cache = str(Path.home() / ".cache/torch")
    assert (cache in for_good) == (kept == "for good")
    assert (cache in for_the_command) == (kept == "for the command")
