"""The controller's handle on the fork server."""

from __future__ import annotations

import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from parcheck.errors import UsageError
from parcheck.launch import LaunchError, link, server
from parcheck.launch.link import Link
from parcheck.launch.machine import temporary_folder
from parcheck.launch.messages import Message, RankSpec

STARTUP_SECONDS = 600.0  # a cold import of torch from a network disk takes minutes

_FORK_SAFE = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # is_available() then leaves CUDA uninitialised
    "OMP_NUM_THREADS": "1",  # a preloaded module that computes then starts no threads
    "OPENBLAS_NUM_THREADS": "1",
}


class Wrapper(NamedTuple):
    """A program that starts the server. It is given the server's descriptor, then its command."""

    command: list[str]
    descriptor: int  # which it inherits
    folder: str  # for the server
    environment: dict[str, str]
    python: server.Interpreter | None = None  # of the server


class Child(NamedTuple):
    """A rank's process."""

    server: ForkServer
    pid: int
    link: Link

    def signal(self, number: int) -> None:
        """Signal it through the server, which knows whether the id is still its child's."""
        self.server.link.send(server.Signal(self.pid, number))

    def take_ending(self) -> str:
        """Say how it has ended, once. Empty while it lives."""
        if (code := self.server.exit_codes.pop(self.pid, None)) is not None:
            return ending(code)
        return "" if self.server.link.open else "was lost with the fork server"


class ForkServer:
    """Starts at once and imports in the background. `folder` is private, and goes with it."""

    def __init__(
        self,
        shared_folder: Path | None = None,
        wrapper: Wrapper | None = None,
        hash_seed: int | None = None,
    ):
        self.folder = Path(wrapper.folder) if wrapper else temporary_folder()
        self._environment = _FORK_SAFE | (wrapper.environment if wrapper else {})
        if hash_seed is not None:
            self._environment["PYTHONHASHSEED"] = str(hash_seed % 2**32)
        self._python = wrapper.python if wrapper else None
        # Each rank costs this process and each of its peers a few descriptors.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.exit_codes: dict[int, int] = {}
        self._started: list[int] = []
        self._refusal = ""
        self._ready = False
        self._has_forked = False
        self._reading = threading.RLock()  # each pool's thread looks for its ranks' deaths
        ours, theirs = link.pair()
        with theirs:
            arguments = str(theirs.fileno()), str(self.folder), str(shared_folder or "")
            command = server.command(server.__name__, *arguments, python=self._python)
            self._process = subprocess.Popen(
                [*wrapper.command, str(theirs.fileno()), *command] if wrapper else command,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), wrapper.descriptor] if wrapper else [theirs.fileno()],
                env=os.environ | self._environment,
                start_new_session=True,  # Ctrl-C is for the controller alone
            )
        self.link = Link(ours)
        self.preload(["parcheck.launch.rank"], required=True)

    def preload(self, modules: Iterable[str], *, required: bool = False) -> None:
        environment = os.environ | self._environment
        path = self._python.path if self._python else sys.path
        self.link.send(server.Import(list(modules), required, path, environment))

    def invoke(self, entry: str, argument: object) -> None:
        """Have the server call "module:function" with a plain value, after the imports so far."""
        self.link.send(server.Invoke(entry, argument))

    def wait_until_ready(self) -> None:
        """Raises UsageError if a required module could not be imported."""
        self.link.send(server.Ping())
        self._wait_for(lambda: self._ready)
        self._ready = False
        if self._refusal:
            raise UsageError(self._refusal)

    def start(self, specs: list[RankSpec], spawn: Container[int]) -> list[Child]:
        """Fork a rank for each spec."""
        links = []
        self._has_forked = True
        self._started = []
        for spec in specs:
            ours, theirs = link.pair()
            with theirs:
                self.link.send(server.Fork(spec, spec.rank in spawn), [theirs.fileno()])
            links.append(Link(ours))
        self._wait_for(lambda: len(self._started) == len(specs))
        return [Child(self, *each) for each in zip(self._started, links, strict=True)]

    def poll(self) -> None:
        with self._reading:
            self._note(self.link.drain())

    def _note(self, messages: list[Message]) -> None:
        for message in messages:
            match message:
                case server.Forked(pid):
                    self._started.append(pid)
                    self.exit_codes.pop(pid, None)
                case server.Exited(pid, code):
                    self.exit_codes[pid] = code
                case server.ImportFailed(why):
                    self._refusal = self._refusal or why
                case server.Ping():
                    self._ready = True

    def is_alive(self) -> bool:
        self.poll()
        return self.link.open

    def close(self) -> None:
        with suppress(OSError):
            self.link.socket.shutdown(socket.SHUT_RDWR)
        self.link.close()
        if self._has_forked:  # else it may still be importing, and has nothing to clear up
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        watched = select.poll()
        watched.register(self.link, select.POLLIN)
        with self._reading:
            self.poll()
            while not condition():
                if not self.link.open:
                    raise LaunchError(f"the fork server {ending(self._process.wait())}")
                if time.monotonic() > deadline:
                    raise LaunchError(f"the fork server did not answer in {STARTUP_SECONDS:.0f} s")
                watched.poll(1000)
                self.poll()


def ending(code: int) -> str:
    """How a process ended, from its exit code."""
    if code >= 0:
        return f"exited with code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}"
