"""A process that torchrun launched. It is a rank, with a thread that does a fork server's work.

It cannot be killed and replaced, because torchrun would end the whole launch. So it replaces
itself: `exec` keeps the process id and the connection, and drops everything else.
"""

from __future__ import annotations

import faulthandler
import ipaddress
import json
import os
import queue
import select
import shutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from parcheck.launch import environment, link, machine, processes, server
from parcheck.launch.devices import find_devices
from parcheck.launch.link import Link
from parcheck.launch.messages import DefaultGroup, Ended, Job, Message, Program, RankSpec
from parcheck.launch.output import OutputFiles
from parcheck.watch.log import Tail

if TYPE_CHECKING:
    from torch.distributed import Store

_LOST = 3  # pytest's exit code for an internal error


class Hello(Message):
    """The agent has started, or restarted, and is in no pool."""


class JoinPool(Message):
    program: Program
    world: int
    group: DefaultGroup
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
            store, _, _ = next(
                dist.rendezvous("env://", self._rank, order.world, timeout=BACKEND_TIMEOUT)
            )
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            store = dist.PrefixStore(f"parcheck/{attempt}/{order.generation}", store)
            rank = Rank(self._spec(order, store), self)
            rank.take_on_environment()
            for module in order.program.preload:
                import_module(module)
            rank.join(store)
            rank.run_program()
        except BaseException:
            traceback.print_exc()
        self.send(Ended("could not go on"))
        threading.Event().wait()  # for the order to restart

    def _spec(self, order: JoinPool, store: Store) -> RankSpec:
        devices = find_devices(order.device)
        gpus, node = devices.gpus, os.environ.get("GROUP_RANK", "0")
        gpu = int(os.environ["LOCAL_RANK"]) % len(gpus) if gpus else None
        # Ranks that each see one GPU may or may not see the same one: only its UUID tells.
        store.set(f"place{self._rank}", json.dumps([node, "" if gpu is None else gpus[gpu].uuid]))
        places = [json.loads(store.get(f"place{rank}")) for rank in range(order.world)]
        nodes, uuids = zip(*places, strict=True)
        variables = dict(self._environment)
        variables |= {"WORLD_SIZE": str(order.world), "LOCAL_WORLD_SIZE": str(nodes.count(node))}
        notices = []
        if interface := self._interface(order.address):
            variables.setdefault("GLOO_SOCKET_IFNAME", interface)
        if gpus:
            variables["LOCAL_RANK"] = str(gpu)
        if shares_gpu := bool(gpus) and len(set(uuids)) < order.world:
            variables |= environment.on_shared_gpu(self._rank)
            if interface:
                variables.setdefault("NCCL_SOCKET_IFNAME", interface)
            notices.append(
                f"the {order.world} ranks have {len(set(uuids))} of the GPUs between them, so NCCL "
                "talks through sockets, not NVLink or InfiniBand"
            )
        return RankSpec(
            order.program,
            self._rank,
            order.world,
            gpu,
            variables,
            folder=str(self._folder),
            run_folder=order.run_folder,
            shares_gpu=shares_gpu,
            group=order.group,
            notices=notices,
        )

    def _interface(self, controller_address: str) -> str:
        """The one that reaches the controller. gloo's guess from the host name often fails."""
        if on_one_machine():
            return environment.LOOPBACK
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
                self._folder = machine.temporary_folder()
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
        self._clear_up()
        restart(self._link.fileno(), self._controller, self._environment)

    def _clear_up(self) -> None:
        processes.kill_descendants(spare=self._controller)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _exit(self, code: int) -> NoReturn:
        self._clear_up()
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


def restart(connection: int, controller: int, variables: dict[str, str]) -> NoReturn:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor in (0, 1, 2, connection))
    command = server.command(__name__, str(connection), str(controller))
    os.execve(sys.executable, command, variables)


def run() -> None:
    connection, controller = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torchrun passes Ctrl-C on
    processes.adopt_orphans()
    Agent(link.adopt(int(connection)), int(controller)).serve()
