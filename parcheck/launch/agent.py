"""A process that torchrun launched. It is a rank, with a thread that does a fork server's work.

It cannot be killed and replaced, because torchrun would end the whole launch. So it replaces
itself: `exec` keeps the process id and the connection, and drops everything else.
"""

from __future__ import annotations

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

from parcheck.launch import link, machine, server
from parcheck.launch.link import Link
from parcheck.launch.messages import Ended, Job, Message, Program, RankSpec
from parcheck.launch.output import OutputFiles
from parcheck.watch.log import Tail

_LOST = 3  # pytest's exit code for an internal error


class Hello(Message):
    """The agent has started, or restarted, and is in no pool."""


class JoinPool(Message):
    program: Program
    world: int
    device: str
    generation: int  # keeps this pool's keys in torchrun's store apart from the last one's
    address: str  # the controller's, as the other machines reach it
    run_folder: str


class LogChunk(Message):
    """What the rank has added to its log of collectives."""

    data: bytes


class SendLastOutput(Message):
    pass


class Restart(Message):
    pass


class Exit(Message):
    code: int


class Agent:
    """To the rank it is a link: `send` and `receive`."""

    def __init__(self, connection: Link, controller: int):
        self._link = connection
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
                self._link.send(LogChunk(data))
            if message is not None:
                self._link.send(message)

    def receive(self) -> Message:
        return self._inbox.get()

    def serve(self) -> None:
        self._link.send(Hello())
        threading.Thread(target=self._listen_for_orders, daemon=True).start()
        import torch.distributed as dist

        from parcheck.launch.rank import BACKEND_TIMEOUT, Rank

        try:
            order = self.receive()
            assert isinstance(order, JoinPool)
            rank = Rank(self._spec(order), self)
            rank.take_on_environment()
            for module in order.program.preload:
                import_module(module)
            store, _, _ = next(dist.rendezvous("env://", timeout=BACKEND_TIMEOUT))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            rank.join(dist.PrefixStore(f"parcheck/{attempt}/{order.generation}", store))
            rank.run_program()
        except BaseException:
            traceback.print_exc()
        self.send(Ended("could not go on"))
        threading.Event().wait()  # for the order to restart

    def _spec(self, order: JoinPool) -> RankSpec:
        world, local_rank = order.world, int(os.environ["LOCAL_RANK"])
        local_world = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        defaults = {"GLOO_SOCKET_IFNAME": self._interface(order.address)}
        gpus = machine.find_devices(order.device).gpus
        if gpus and local_world > len(gpus):
            defaults |= machine.shared_gpu_environment(self._rank)
            defaults["NCCL_SOCKET_IFNAME"] = defaults["GLOO_SOCKET_IFNAME"]
        part = {
            "WORLD_SIZE": str(world),
            "LOCAL_WORLD_SIZE": str(min(local_world, world - self._rank + local_rank)),
        }
        if gpus:
            part["LOCAL_RANK"] = str(local_rank % len(gpus))
        return RankSpec(
            order.program,
            self._rank,
            world,
            gpu=local_rank % len(gpus) if gpus else None,
            environment={k: v for k, v in defaults.items() if v} | self._environment | part,
            folder=str(self._folder),
            run_folder=order.run_folder,
        )

    def _interface(self, controller_address: str) -> str:
        """The one that reaches the controller. gloo's guess from the host name often fails."""
        import psutil

        if on_one_machine():
            return machine.LOOPBACK
        own = local_address(self._link.socket)
        address = controller_address if ipaddress.ip_address(own).is_loopback else own
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, at in interfaces if address in [a.address for a in at]), "")

    def _listen_for_orders(self) -> None:
        while self._link.open:
            select.select([self._link], [], [], 0.05)
            for order in self._link.drain():
                self._obey(order)
            self.send(None)
        os.write(self._terminal[1], f"parcheck: rank {self._rank} lost the controller\n".encode())
        self._exit(_LOST)

    def _obey(self, order: Message) -> None:
        match order:
            case Exit(code):
                self._exit(code)
            case Restart():
                self._restart()
            case SendLastOutput() if self._folder:
                files = OutputFiles(self._folder, self._rank)
                with open(files.paths["stack"], "a") as file:
                    faulthandler.dump_traceback(file)
                self.send(files.last_output())
            case JoinPool():
                self._folder = Path(tempfile.mkdtemp(prefix="parcheck-"))
                self._tail = Tail(self._folder, self._rank)
                self._inbox.put(order)
            case _:
                if isinstance(order, Job) and self._tail:
                    with self._sending:
                        self._tail.clear()
                self._inbox.put(order)

    def _restart(self) -> NoReturn:
        self._sending.acquire()  # so that no message is cut short
        for number, descriptor in enumerate(self._terminal, 1):
            os.dup2(descriptor, number)
        os.chdir(self._cwd)
        self._remove_folder()
        restart(self._link.fileno(), self._controller, self._environment)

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
