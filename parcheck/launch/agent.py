"""A process that torchrun launched. It is a rank, with a thread that does a fork server's work.

It cannot be killed and replaced, because torchrun would end the whole launch. So it replaces
itself: `exec` keeps the process id and the connection, and drops everything else.
"""

from __future__ import annotations

import base64
import faulthandler
import ipaddress
import os
import queue
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from parcheck.launch import link, machine, server, traces
from parcheck.launch.link import Link, Message
from parcheck.watch.log import Tail

_LOST = 3  # pytest's exit code for an internal error


class Agent:
    """To the rank it is a link: `send` and `receive`."""

    def __init__(self, line: Link, controller: int):
        self._line = line
        self._controller = controller  # its process id, on the rank that started it
        self._rank = int(os.environ["RANK"])
        self._environment = dict(os.environ)
        self._cwd = os.getcwd()
        self._terminal = os.dup(1), os.dup(2)
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._folder: Path | None = None  # only while it is in a pool
        self._tail: Tail | None = None
        self._sending = threading.Lock()

    def send(self, message: Message | None) -> None:
        """The watcher's log goes first: the controller may be on another machine."""
        with self._sending:
            if self._tail and (data := self._tail.read()):
                self._line.send({"kind": "watch", "data": base64.b64encode(data).decode()})
            if message is not None:
                self._line.send(message)

    def receive(self) -> Message:
        return self._inbox.get()

    def serve(self) -> None:
        self._line.send({"kind": "hello"})
        threading.Thread(target=self._listen_for_orders, daemon=True).start()
        import torch.distributed as dist

        from parcheck.launch.rank import BACKEND_TIMEOUT, Rank

        try:
            order = self.receive()
            rank = Rank(self._spec(order), self)
            rank.settle()
            for module in rank.spec["preload"]:
                import_module(module)
            store, _, _ = next(dist.rendezvous("env://", timeout=BACKEND_TIMEOUT))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            rank.join(dist.PrefixStore(f"parcheck/{attempt}/{order['generation']}", store))
            rank.run_program()
        except BaseException:
            traceback.print_exc()
        self.send({"kind": "ended", "how": "could not go on"})
        threading.Event().wait()  # for the order to restart

    def _spec(self, order: Message) -> Message:
        world, local_rank = order["world"], int(os.environ["LOCAL_RANK"])
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        defaults = {"GLOO_SOCKET_IFNAME": self._interface(order["address"])}
        gpus = machine.place(order["device"]).gpus
        if gpus and local_world > len(gpus):
            defaults |= machine.shared_gpu_environment(self._rank)
            defaults["NCCL_SOCKET_IFNAME"] = defaults["GLOO_SOCKET_IFNAME"]
        part = {
            "WORLD_SIZE": str(world),
            "LOCAL_WORLD_SIZE": str(min(local_world, world - self._rank + local_rank)),
        }
        if gpus:
            part["LOCAL_RANK"] = str(local_rank % len(gpus))
        return {
            **order["program"],
            "rank": self._rank,
            "world": world,
            "device": order["device"],
            "gpu": local_rank % len(gpus) if gpus else None,
            "folder": str(self._folder),
            "run_folder": order["run_folder"],
            "environment": {k: v for k, v in defaults.items() if v} | self._environment | part,
        }

    def _interface(self, controller_address: str) -> str:
        """The one that reaches the controller. gloo's guess from the host name often fails."""
        import psutil

        if on_one_machine():
            return machine.LOOPBACK
        own = local_address(self._line.socket)
        address = controller_address if ipaddress.ip_address(own).is_loopback else own
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, at in interfaces if address in [a.address for a in at]), "")

    def _listen_for_orders(self) -> None:
        while self._line.open:
            select.select([self._line], [], [], 0.05)
            for order in self._line.drain():
                self._obey(order)
            self.send(None)
        os.write(self._terminal[1], f"parcheck: rank {self._rank} lost the controller\n".encode())
        self._exit(_LOST)

    def _obey(self, order: Message) -> None:
        if order["kind"] == "exit":
            self._exit(order["code"])
        elif order["kind"] == "restart":
            self._sending.acquire()  # so that no message is cut short
            for number, descriptor in enumerate(self._terminal, 1):
                os.dup2(descriptor, number)
            os.chdir(self._cwd)
            self._remove_folder()
            restart(self._line.fileno(), self._controller, self._environment)
        elif order["kind"] == "remains" and self._folder:
            files = traces.Traces(self._folder, self._rank)
            with open(files.paths["stack"], "a") as file:
                faulthandler.dump_traceback(file)
            self.send({"kind": "remains", "remains": files.remains()})
        else:
            if order["kind"] == "become":
                self._folder = Path(tempfile.mkdtemp(prefix="parcheck-"))
                self._tail = Tail(self._folder, self._rank)
            elif order["kind"] == "run" and self._tail:
                with self._sending:
                    self._tail.clear()
            self._inbox.put(order)

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _exit(self, code: int) -> NoReturn:
        self._remove_folder()
        if self._controller:
            with suppress(ChildProcessError):
                os.waitpid(self._controller, 0)
        os._exit(code)


def on_one_machine() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]


def local_address(connection: socket.socket) -> str:
    if connection.family == socket.AF_UNIX:
        return "127.0.0.1"
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def restart(connection: int, controller: int, environment: dict[str, str]) -> NoReturn:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor in (0, 1, 2, connection))
    command = server.command("agent", str(connection), str(controller))
    os.execve(sys.executable, command, environment)


def run() -> None:
    connection, controller = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torchrun passes Ctrl-C on
    Agent(link.adopt(int(connection)), int(controller)).serve()
