"""Ranks that torchrun launched, on one machine or several.

Each launched process becomes an `agent`, and is itself the rank. The first also starts the
controller, as a child, and hands it a connection to each of them.
"""

from __future__ import annotations

import ipaddress
import itertools
import os
import secrets
import selectors
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NoReturn

from parcheck.errors import UsageError
from parcheck.launch import LaunchError, agent, environment, link, machine
from parcheck.launch.devices import Devices
from parcheck.launch.link import Link
from parcheck.launch.messages import Ended, Message, Program
from parcheck.launch.output import LastOutput
from parcheck.launch.pool import Pool
from parcheck.launch.pools import Fresh, PoolKind, Pools
from parcheck.watch.monitor import Monitor

JOIN_SECONDS = 600.0  # for the slowest machine to collect its tests
ANSWER_SECONDS = 30.0  # for an agent to obey an order
_LINKS = "PARCHECK_LAUNCH_LINKS"


def hand_over(controller: list[str]) -> NoReturn:
    """Make this process an agent. Rank 0 runs the `controller` command first."""
    import torch.distributed as dist

    store, rank, world = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    key = f"parcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/address"
    host = "127.0.0.1" if agent.on_one_machine() else os.environ["MASTER_ADDR"]
    child = 0
    try:
        if rank == 0:
            token = secrets.token_hex(16)
            with _listen() as listener:
                store.set(key, f"{listener.getsockname()[1]} {token}")
                peers = _accept(listener, token, world)
            ours, theirs = link.pair()
            descriptors = [peer.fileno() for peer in (theirs, *peers)]
            variables = environment.without_identity(os.environ)
            variables[_LINKS] = ",".join(map(str, descriptors))
            # In its own session: when a rank dies torchrun kills the rest, and it must report that.
            child = subprocess.Popen(
                controller, env=variables, pass_fds=descriptors, start_new_session=True
            ).pid
        else:
            port, token = store.get(key).decode().split()
            ours = socket.create_connection((host, int(port)), JOIN_SECONDS)
            ours.sendall(f"{token}{rank:08}".encode())
            _notice_loss(ours)
    except (OSError, dist.DistError) as error:
        raise UsageError(f"rank {rank} could not join the other launched ranks: {error}") from None
    agent.restart(ours.fileno(), child, dict(os.environ))


def _listen() -> socket.socket:
    if agent.on_one_machine():
        return socket.create_server(("127.0.0.1", 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _accept(listener: socket.socket, token: str, world: int) -> list[socket.socket]:
    """The connections of ranks 1 and up. One that lacks the token is dropped."""
    peers: dict[int, socket.socket] = {}
    deadline = time.monotonic() + JOIN_SECONDS
    while len(peers) < world - 1:
        listener.settimeout(max(0.001, deadline - time.monotonic()))
        peer, _ = listener.accept()
        peer.settimeout(5)
        try:
            with peer.makefile("rb") as stream:
                greeting = stream.read1(len(token) + 8)
        except OSError:
            greeting = b""
        if secrets.compare_digest(greeting[:-8], token.encode()):
            _notice_loss(peer)
            peers[int(greeting[-8:])] = peer
        else:
            peer.close()
    return [peers[rank] for rank in range(1, world)]


def _notice_loss(connection: socket.socket) -> None:
    """Have the kernel close the connection within 20 s of the other machine falling silent."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 3, "KEEPCNT": 5, "USER_TIMEOUT": 20_000}
    for name, value in settings.items():
        if option := getattr(socket, f"TCP_{name}", None):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


class Agents:
    """The controller's connections to all the agents."""

    def __init__(self, links: list[Link]):
        self.links = links
        self.lost = ""  # what ended the launch, if anything has
        self.restarting = set(range(len(links)))
        self._selector = selectors.DefaultSelector()
        for rank, line in enumerate(links):
            self._selector.register(line, selectors.EVENT_READ, rank)

    @classmethod
    def inherited(cls) -> Agents | None:
        """The launch that `hand_over` started this process for, if it did."""
        descriptors = os.environ.pop(_LINKS, "")
        return cls([link.adopt(int(n)) for n in descriptors.split(",")]) if descriptors else None

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        events = []
        for key, _ in self._selector.select(seconds):
            rank, line = key.data, self.links[key.data]
            for message in line.drain():
                if isinstance(message, agent.Hello):
                    self.restarting.discard(rank)
                elif rank not in self.restarting:
                    events.append((rank, message))
            if not line.open:
                self._selector.unregister(line)
                how = "was lost: its process or its machine is gone"
                self.lost = self.lost or f"rank {rank} {how}"
                events.append((rank, Ended(how)))
        return events

    def await_restarts(self) -> None:
        deadline = time.monotonic() + ANSWER_SECONDS
        self.events(0)
        while self.restarting and not self.lost:
            self.events(0.5)
            if self.restarting and time.monotonic() > deadline:
                self.lost = f"rank {min(self.restarting)} no longer answers"

    def address(self) -> str:
        """This machine's address, as the other machines reach it."""
        addresses = (agent.local_address(line.socket) for line in self.links[1:] if line.open)
        return next((a for a in addresses if not ipaddress.ip_address(a).is_loopback), "")

    def finish(self, code: int) -> None:
        """Every launched process exits with the run's code."""
        self.await_restarts()
        for line in self.links:
            line.send(agent.Exit(code))


class JoinedPool(Pool):
    """The first ranks of a launch."""

    def __init__(self, agents: Agents, world: int):
        super().__init__(world, machine.temporary_folder(), Monitor(None, world))
        self._agents = agents

    def send(self, rank: int, message: Message) -> None:
        self._agents.links[rank].send(message)

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        events = []
        for rank, message in self._agents.events(seconds):
            if isinstance(message, agent.LogChunk):
                self.monitor.feed(rank, message.data)
            elif rank < self.world:
                events.append((rank, message))
        return events

    def last_output(self, ranks: Iterable[int]) -> dict[int, LastOutput]:
        found = {rank: LastOutput() for rank in ranks}
        asked = {rank for rank in found if self._agents.links[rank].open}
        for rank in asked:
            self.send(rank, agent.SendLastOutput())
        deadline = time.monotonic() + 2
        while asked and time.monotonic() < deadline:
            for rank, message in self.events(0.1):
                if isinstance(message, LastOutput):
                    found[rank] = message
                if isinstance(message, LastOutput | Ended):
                    asked.discard(rank)
        return found

    def kill(self) -> None:
        self._agents.restarting.update(range(self.world))
        self.broadcast(agent.Restart())


class JoinedPools(Pools):
    def __init__(
        self, devices: Devices, program: Program, warn: Callable[[str], None], agents: Agents
    ):
        super().__init__(devices, program, warn)
        self._agents = agents
        self._generations = itertools.count()
        self._folder = machine.temporary_folder()

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def broken(self) -> str:
        return self._agents.lost

    def room(self) -> int:
        return 0  # a launched process is in one pool at a time

    def _start(self, kind: PoolKind, fresh: Fresh) -> Pool:
        self._agents.await_restarts()
        if self._agents.lost:
            raise LaunchError(self._agents.lost)
        pool = JoinedPool(self._agents, kind.world)
        order = agent.JoinPool(
            self._program,
            kind.world,
            kind.group,
            self.devices.device,
            next(self._generations),
            self._agents.address(),
            str(self._folder),
        )
        pool.broadcast(order)
        return pool
