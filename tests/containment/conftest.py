import os
import shlex
import shutil
import tempfile
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from parcheck import cli
from parcheck.containment import sandbox
from parcheck.containment.places import NamedPaths
from parcheck.containment.rules import Method, Permissions
from parcheck.errors import UsageError


@dataclass
class Outcome:
    code: int
    text: str  # as printed, on one line


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with the sample scripts, a home of its own, and a TMPDIR that is a link."""
    shutil.copytree(Path(__file__).with_name("scripts"), tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    for name in ("home", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "tmp").symlink_to(tmp_path / "scratch")
    for name in [name for name in os.environ if name.startswith(("HF_", "XDG_", "TRITON_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "project"


@pytest.fixture(params=[Method.OVERLAYS, Method.LANDLOCK], ids=lambda method: method.name.lower())
def method(request, project, monkeypatch):
    """Each of the kernel's ways in turn, as if the machine had no other."""
    monkeypatch.setattr(sandbox, "_BY_THE_KERNEL", [request.param])
    try:
        sandbox.Sandbox(Permissions(), NamedPaths([], [])).close()
    except UsageError as error:
        pytest.skip(str(error))
    return request.param


@pytest.fixture
def script(project, capsys):
    """Runs `parcheck script` with these words."""

    def run(words):
        code = cli.main(["script", "--device=cpu", "--steps=2", *shlex.split(words)])
        printed = capsys.readouterr()
        return Outcome(code, " ".join((printed.out + printed.err).split()))

    return run


@pytest.fixture
def server():
    """A server on loopback that notes each request in `heard`, and has nothing to give."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            mock.heard.append(f"{self.command} {self.path}")
            self.send_response(200 if self.path == "/data" else 404)
            self.end_headers()

        do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.heard, mock.url = [], f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        yield mock
        mock.shutdown()
