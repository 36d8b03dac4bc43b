"""Runs the files in samples/ as a user's project would be run: in processes of their own."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

SAMPLES = Path(__file__).with_name("samples")
PATIENCE = 600  # seconds; only a hang gets near it


@dataclass
class Run:
    code: int
    output: str
    folder: Path

    @property
    def results(self):
        return json.loads((self.folder / "reports" / "results.json").read_text())

    @property
    def cells(self):
        return {cell["nodeid"].split("::", 1)[-1]: cell for cell in self.results["cells"]}

    def cell(self, name):
        (cell,) = [c for key, c in self.cells.items() if name in (key, key.partition("[")[0])]
        return cell


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.temp = folder / "temp"
        self.temp.mkdir()
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")
        } | {"TMPDIR": str(self.temp), "COLUMNS": "200", "GITHUB_STEP_SUMMARY": ""}

    def add(self, sample, name=None):
        target = self.folder / (name or f"test_{sample}.py")
        target.parent.mkdir(exist_ok=True)
        shutil.copy(SAMPLES / f"{sample}.py", target)
        return self

    def start(self, *words, prefix=(), **keywords):
        return subprocess.Popen(
            [*prefix, sys.executable, "-m", *words],
            cwd=self.folder,
            env=self.environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **keywords,
        )

    def finish(self, process, typed=""):
        try:
            output, _ = process.communicate(typed, timeout=PATIENCE)
        finally:
            process.kill()
        print(output)
        return Run(process.returncode, output, self.folder)

    def run(self, *words, typed="", prefix=()):
        return self.finish(self.start(*words, prefix=prefix), typed)

    def leftovers(self):
        return [path.name for path in self.temp.glob("parcheck-*")]

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    @staticmethod
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    return lambda: Project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(new_project):
    return new_project()
