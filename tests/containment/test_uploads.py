import select
import socket
from pathlib import Path

import pytest

FETCHING = """
import subprocess, sys, urllib.request
fetch = f"import urllib.request; urllib.request.urlopen('{sys.argv[1]}/data')"
subprocess.run([sys.executable, "-c", fetch])
exec(fetch)
"""
DAEMON = """
import socket, sys
socket.socket(socket.AF_UNIX).connect_ex("daemon")
"""
# Loggers as far as parcheck knows them: one with a mode that it overrules, and one with none.
WANDB = """
def init(project=None, mode=None):
    assert mode == "disabled"
"""
AIM = """
import urllib.request
def track(url):
    urllib.request.urlopen(url)
"""
LOGGING = """
import sys, aim, wandb
wandb.init("project", "online")
wandb.init(mode="online")
aim.track(sys.argv[1])
"""


def test_a_script_that_needs_a_download_is_told_what_to_do(method, script, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    Path("fetching.py").write_text(DAEMON + FETCHING)
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind("daemon")
        daemon.listen()
        outcome = script(f"fetching.py {server.url}")
        assert not select.select([daemon], [], [], 0)[0]
    assert outcome.code == 4 and server.heard == []
    assert f"refused a connection to 127.0.0.1:{server.server_port}" in outcome.text
    assert "fetch it first, or pass --network" in outcome.text


def test_the_network_can_be_opened_but_not_to_loggers(script, server):
    Path("wandb.py").write_text(WANDB)
    Path("aim.py").write_text(AIM)
    Path("logs.py").write_text(FETCHING + LOGGING)
    outcome = script(f"--network logs.py {server.url}")
    assert set(server.heard) == {"GET /data"}
    assert "the network is open" in outcome.text
    assert outcome.code == 4 and "parcheck keeps aim from reaching" in outcome.text


@pytest.mark.parametrize("words", ["pushing.py {out}", "--network pushing.py {out} --local"])
def test_a_trainer_loads_from_the_cache_and_pushes_nothing(script, server, monkeypatch, words):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    cached = Path.home() / ".cache/huggingface/hub/models--someone--tiny"
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    out = Path.home() / "model"
    for folder in (cached / "snapshots" / ("0" * 40), out):
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    before = {path: path.read_bytes() for path in out.iterdir()}
    outcome = script(words.format(out=out))
    assert outcome.code == 0, outcome.text
    assert [request for request in server.heard if not request.startswith(("GET", "HEAD"))] == []
    assert "--network" in words or server.heard == []
    assert {path: path.read_bytes() for path in out.iterdir()} == before
