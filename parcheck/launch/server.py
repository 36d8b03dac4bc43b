"""The fork server: a process that imports the heavy libraries once and forks ranks on request.

It computes nothing, because a fork hangs once its parent has used OpenMP threads and fails once it
has touched CUDA. It owns the ranks: it reaps them, and kills them when its client is gone.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import select
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from parcheck.launch import driver, link, shared
from parcheck.launch.link import Link, Message


class Server:
    def __init__(self, client: Link, shared_folder: str):
        self._shared_folder = shared_folder
        self._client = client
        self._parent = os.getppid()
        self._children: set[int] = set()
        self._woken, self._waker = link.pair()

    def serve(self) -> None:
        self._waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        try:
            while self._is_wanted():
                ready, _, _ = select.select([self._client.socket, self._woken], [], [], 0.5)
                if self._woken in ready:
                    self._woken.recv(4096)
                self._reap()
                for request in self._client.drain():
                    getattr(self, "_on_" + request["kind"])(request)
        finally:
            for pid in self._children:
                _kill_with_offspring(pid)
            for pid in self._children:
                os.waitpid(pid, 0)

    def _is_wanted(self) -> bool:
        if self._shared_folder and not shared.is_held(Path(self._shared_folder)):
            return False
        # A fork of the client may hold its socket open, so look at our parent too.
        return self._client.open and os.getppid() == self._parent

    def _on_import(self, request: Message) -> None:
        sys.path[:] = request["path"]
        os.environ.update(request["environment"])
        gc.disable()
        for name in request["modules"]:
            try:
                import_module(name)
            except BaseException as error:
                if request["required"]:
                    why = f"cannot preload {name!r}: {type(error).__name__}: {error}"
                    self._client.send({"kind": "refused", "why": why})
        gc.freeze()  # or each rank's collector would write to, and so copy, every page
        gc.enable()

    def _on_ping(self, request: Message) -> None:
        self._client.send({"kind": "ready"})

    def _on_start(self, request: Message) -> None:
        descriptor = self._client.descriptors.popleft()
        spec = request["spec"] | {"link": descriptor}
        spec["cuda_was_touched"] = spec["device"] == "cuda" and driver.is_started()
        sys.stdout.flush()
        sys.stderr.flush()
        server = os.getpid()
        pid = os.fork()
        if pid == 0:
            self._become_rank(spec, request["spawn"], server)
        os.close(descriptor)
        self._children.add(pid)
        self._client.send({"kind": "started", "pid": pid})

    def _on_signal(self, request: Message) -> None:
        for pid in self._children.intersection(request["pids"]):
            os.kill(pid, request["signal"])

    def _reap(self) -> None:
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._children.remove(pid)
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)  # what the rank started and left behind
                code = os.waitstatus_to_exitcode(status)
                self._client.send({"kind": "ended", "pid": pid, "code": code})

    def _become_rank(self, spec: Message, spawn: bool, server: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            die_with(server)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._client.close()
            self._woken.close()
            self._waker.close()
            for sibling in self._client.descriptors:
                os.close(sibling)
            if spec["device"] == "cuda":
                spec["cuda_was_touched"] |= import_module("parcheck.torch_private").is_bad_fork()
            if spawn or spec["cuda_was_touched"]:
                _exec_rank(spec)
            import_module("parcheck.launch.rank").main(spec)
        except BaseException:
            traceback.print_exc()
        os._exit(1)


def _exec_rank(spec: Message) -> NoReturn:
    environment = spec["environment"]
    if environment.get("PYTHONHASHSEED", "random") != "random":
        environment["PYTHONHASHSEED"] = str(
            (int(environment["PYTHONHASHSEED"]) + spec["rank"]) % 2**32
        )
    os.set_inheritable(spec["link"], True)
    description = os.path.join(spec["folder"], f"rank{spec['rank']}.json")
    with open(description, "w") as file:
        json.dump(spec, file)
    os.execve(sys.executable, command("rank", description), environment)


def command(module: str, *arguments: str) -> list[str]:
    """The command that runs a module of this package, whatever the folder holds."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    code = f"import sys; sys.path.append({home!r}); import parcheck.launch.{module} as m; m.run()"
    return [sys.executable, "-P", "-c", code, *arguments]


def die_with(parent: int) -> None:
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _kill_with_offspring(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)


def run() -> NoReturn:
    descriptor, folder, shared_folder = sys.argv[1:]
    try:
        Server(link.adopt(int(descriptor)), shared_folder).serve()
    except BaseException:
        traceback.print_exc()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
