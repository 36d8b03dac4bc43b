import json
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from parcheck import cli
from parcheck.containment.places import NamedPaths
from parcheck.containment.rules import Permissions
from parcheck.containment.sandbox import Sandbox
from parcheck.script import request


@dataclass
class Answer:
    code: int
    text: str  # as printed, on one line
    cell: dict

    def kinds(self, verdict):
        return {each["kind"] for each in self.cell["comparisons"] if each["verdict"] == verdict}


@pytest.fixture(scope="session")
def sandbox():
    """One for all the tests, which saves each the import of torch."""
    shared = Sandbox(Permissions(), NamedPaths([], []))
    yield shared
    Sandbox.close(shared)


@pytest.fixture
def script(sandbox, tmp_path, monkeypatch, capsys):
    """Runs `parcheck script` with these words, in a copy of the sample scripts."""
    shutil.copytree(Path(__file__).with_name("scripts"), tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # or a script with a set starts a new interpreter
    monkeypatch.setattr(request, "Sandbox", lambda *_: sandbox)
    monkeypatch.setattr(sandbox, "close", lambda: None)

    def run(words):
        code = cli.main(["script", *shlex.split(words)])
        printed = capsys.readouterr()
        results = Path("reports/results.json")
        cells = json.loads(results.read_text())["cells"] if results.exists() else []
        return Answer(
            code, " ".join((printed.out + printed.err).split()), cells[0] if cells else {}
        )

    return run
