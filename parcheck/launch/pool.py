"""A set of ranks with one default process group."""

from __future__ import annotations

import selectors
import shutil
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from parcheck.launch import output
from parcheck.launch.forks import Child, ForkServer
from parcheck.launch.messages import Ended, Message, RankSpec, Stop, Stopped
from parcheck.launch.output import LastOutput, OutputFiles
from parcheck.watch.monitor import Monitor

STOP_SECONDS = 30.0  # for idle ranks to finalise their fixtures and leave


class Pool(ABC):
    """The controller's end. A rank's death arrives as the message `Ended`."""

    def __init__(self, world: int, folder: Path, monitor: Monitor):
        self.world = world
        self.monitor = monitor
        self.folder = folder
        self.prepared: set[str] = set()  # what its user has had the ranks do once
        self.group_count = 0  # where the ranks' names for new process groups go on from

    @abstractmethod
    def send(self, rank: int, message: Message) -> None: ...

    @abstractmethod
    def events(self, seconds: float) -> list[tuple[int, Message]]:
        """What ranks have said, waiting at most this long for the first."""

    @abstractmethod
    def last_output(self, ranks: Iterable[int]) -> dict[int, LastOutput]:
        """The stack, stdout and stderr of ranks that are stuck or dead."""

    @abstractmethod
    def kill(self) -> None:
        """End the ranks, wherever they are."""

    def reap(self) -> None:
        """After `kill`: wait until their memory is free, and clear up."""
        self.monitor.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def broadcast(self, message: Message) -> None:
        for rank in range(self.world):
            self.send(rank, message)

    def stop(self) -> list[str]:
        """Let idle ranks wind up before they are killed. Returns what went wrong as they did."""
        leaving, errors = set(range(self.world)), []
        deadline = time.monotonic() + STOP_SECONDS
        self.broadcast(Stop())
        while leaving and time.monotonic() < deadline:
            for rank, message in self.events(0.5):
                if isinstance(message, Stopped | Ended):
                    leaving.discard(rank)
                if isinstance(message, Stopped) and message.error:
                    errors.append(f"rank {rank}: {message.error}")
        return errors


class ForkedPool(Pool):
    """Ranks on this machine, children of one fork server or of two with different hash seeds."""

    def __init__(
        self,
        servers: Sequence[ForkServer],
        specs: list[RankSpec],
        folder: Path,
        spawn: Container[int],
    ):
        super().__init__(len(specs), folder, Monitor(folder, len(specs)))
        self._children: dict[int, Child] = {}
        self._selector = selectors.DefaultSelector()
        for number, server in enumerate(servers):
            # By the count of its bits, not by its parity: then a mesh has both along every axis.
            own = [spec for spec in specs if spec.rank.bit_count() % len(servers) == number]
            self._selector.register(server.link, selectors.EVENT_READ, server)
            for spec, child in zip(own, server.start(own, spawn), strict=True):
                self._children[spec.rank] = child
                self._selector.register(child.link, selectors.EVENT_READ, spec.rank)
        self._alive = set(self._children)

    def send(self, rank: int, message: Message) -> None:
        self._children[rank].link.send(message)

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        events = self._deaths()  # another pool may have read of them
        for key, _ in self._selector.select(0 if events else seconds):
            if isinstance(key.data, ForkServer):
                key.data.poll()
                continue
            link = self._children[key.data].link
            events += [(key.data, message) for message in link.drain()]
            if not link.open:
                self._selector.unregister(link)
        return events + self._deaths()

    def _deaths(self) -> list[tuple[int, Message]]:
        events: list[tuple[int, Message]] = []
        for rank in sorted(self._alive):
            if how := self._children[rank].take_ending():
                self._alive.remove(rank)
                events += [(rank, message) for message in self._children[rank].link.drain()]
                events.append((rank, Ended(how)))
        return events

    def last_output(self, ranks: Iterable[int]) -> dict[int, LastOutput]:
        files = {rank: OutputFiles(self.folder, rank) for rank in ranks}
        stuck = self._alive.intersection(files)
        for rank in stuck:
            self._children[rank].signal(output.STACK_SIGNAL)
        output.await_stacks(files[rank] for rank in stuck)
        return {rank: each.last_output() for rank, each in files.items()}

    def kill(self) -> None:
        for rank in list(self._alive):
            self._children[rank].signal(signal.SIGKILL)

    def reap(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        while self._alive and time.monotonic() < deadline:
            self.events(0.5)
        self._selector.close()
        for child in self._children.values():
            child.link.close()
        super().reap()
