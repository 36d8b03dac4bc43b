"""The fork server: a process that imports the heavy libraries once and forks ranks on request.

It computes nothing, because a fork hangs once its parent has used OpenMP threads and fails once it
has touched CUDA. It owns the ranks: it reaps them, and kills them when its client is gone.
"""

from __future__ import annotations

import gc
import os
import pkgutil
import select
import shutil
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from parcheck.launch import driver, link, processes, shared
from parcheck.launch.link import Link
from parcheck.launch.messages import Message, RankSpec, pack

_SLOW_START = "a preloaded module initialised CUDA, so ranks start as new interpreters, slowly"


class Import(Message):
    modules: list[str]
    required: bool  # whether a failure is answered with ImportFailed
    path: list[str]
    environment: dict[str, str]


class ImportFailed(Message):
    why: str


class Invoke(Message):
    """Call a function with a plain value. A failure is answered with ImportFailed."""

    entry: str  # "module:function"
    argument: Any


class Ping(Message):
    """It comes back once the requests before it have been served."""


class Fork(Message):
    """The rank's end of its link comes with it, as a descriptor."""

    spec: RankSpec
    spawn: bool


class Forked(Message):
    pid: int


class Signal(Message):
    pid: int
    number: int


class Exited(Message):
    pid: int
    code: int


class Server:
    def __init__(self, client: Link, shared_folder: str):
        self._shared_folder = shared_folder
        self._client = client
        self._parent = os.getppid()
        self._children: set[int] = set()
        self._woken, self._waker = link.pair()

    def serve(self) -> None:
        processes.adopt_orphans()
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
                    self._serve(request)
        finally:
            processes.kill_descendants()

    def _is_wanted(self) -> bool:
        if self._shared_folder and not shared.is_held(Path(self._shared_folder)):
            return False
        # A fork of the client may hold its socket open, so look at our parent too.
        return self._client.open and os.getppid() == self._parent

    def _serve(self, request: Message) -> None:
        match request:
            case Import():
                self._import(request)
            case Invoke(entry, argument):
                try:
                    pkgutil.resolve_name(entry)(argument)
                except Exception as error:
                    self._client.send(ImportFailed(f"{entry} failed: {error!r}"))
            case Ping():
                self._client.send(request)
            case Fork():
                self._fork(request)
            case Signal(pid, number) if pid in self._children:
                os.kill(pid, number)

    def _import(self, request: Import) -> None:
        sys.path[:] = request.path
        os.environ.update(request.environment)
        gc.disable()
        show = warnings.showwarning
        if not request.required:  # nobody has asked for these, so their warnings are only noise
            warnings.showwarning = lambda *_, **__: None
        for name in request.modules:
            try:
                import_module(name)
            except BaseException as error:
                if request.required:
                    why = f"cannot preload {name!r}: {type(error).__name__}: {error}"
                    self._client.send(ImportFailed(why))
        warnings.showwarning = show
        gc.freeze()  # or each rank's collector would write to, and so copy, every page
        gc.enable()

    def _fork(self, request: Fork) -> None:
        descriptor = self._client.descriptors.popleft()
        cuda_was_touched = request.spec.gpu is not None and driver.is_started()
        sys.stdout.flush()
        sys.stderr.flush()
        server = os.getpid()
        pid = os.fork()
        if pid == 0:
            self._become_rank(request, descriptor, server, cuda_was_touched)
        os.close(descriptor)
        self._children.add(pid)
        self._client.send(Forked(pid))

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self._children:  # and not an orphan of theirs
                    self._children.remove(pid)
                    with suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)  # what the rank started and left behind
                    self._client.send(Exited(pid, os.waitstatus_to_exitcode(status)))

    def _become_rank(
        self, request: Fork, descriptor: int, server: int, cuda_was_touched: bool
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)
            processes.die_with(server)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._client.close()
            self._woken.close()
            self._waker.close()
            for sibling in self._client.descriptors:
                os.close(sibling)
            spec = request.spec
            if spec.gpu is not None:
                cuda_was_touched |= import_module("parcheck.hooks.torch_private").is_bad_fork()
            if cuda_was_touched:
                spec.notices.append(_SLOW_START)
            if request.spawn or cuda_was_touched:
                _exec_rank(spec, descriptor)
            import_module("parcheck.launch.rank").main(spec, descriptor)
        except BaseException:
            traceback.print_exc()
        finally:  # printing can fail too, and a rank must never return into the server's loop
            os._exit(1)


def _exec_rank(spec: RankSpec, descriptor: int) -> NoReturn:
    environment = spec.environment
    if (seed := os.environ.get("PYTHONHASHSEED", "")).isdecimal():  # the servers' are consecutive
        environment["PYTHONHASHSEED"] = str((int(seed) + 2 * spec.rank) % 2**32)
    os.set_inheritable(descriptor, True)
    file = Path(spec.folder, f"rank{spec.rank}.json")
    file.write_bytes(pack(spec))
    os.execve(
        sys.executable, command("parcheck.launch.rank", str(file), str(descriptor)), environment
    )


class Interpreter(NamedTuple):
    """Another Python than this one. The last folder of its path holds parcheck."""

    executable: str
    path: list[str]


def command(module: str, *arguments: str, python: Interpreter | None = None) -> list[str]:
    """The command that runs a module of parcheck, whatever the folder holds."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    executable, home = (python.executable, python.path[-1]) if python else (sys.executable, home)
    code = f"import sys; sys.path.append({home!r}); import {module} as m; m.run()"
    return [executable, "-P", f"-Xutf8={sys.flags.utf8_mode}", "-c", code, *arguments]


def run() -> NoReturn:
    descriptor, folder, shared_folder = sys.argv[1:]
    try:
        Server(link.adopt(int(descriptor)), shared_folder).serve()
    except BaseException:
        traceback.print_exc()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
