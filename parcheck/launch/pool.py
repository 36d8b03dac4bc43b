"""A set of ranks with one default process group."""

from __future__ import annotations

import selectors
import shutil
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from parcheck.launch import output
from parcheck.launch.forks import ForkServer, ending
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
    """Ranks on this machine, children of the fork server."""

    def __init__(self, server: ForkServer, specs: list[RankSpec], folder: Path, spawn: bool):
        super().__init__(len(specs), folder, Monitor(folder, len(specs)))
        self._server = server
        self._pids, self._links = server.start(specs, spawn)
        self._alive = set(range(self.world))
        self._selector = selectors.DefaultSelector()
        self._selector.register(server.link, selectors.EVENT_READ)
        for rank, link in enumerate(self._links):
            self._selector.register(link, selectors.EVENT_READ, rank)

    def send(self, rank: int, message: Message) -> None:
        self._links[rank].send(message)

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        events = self._deaths()  # another pool may have read of them
        for key, _ in self._selector.select(0 if events else seconds):
            if key.data is None:
                self._server.poll()
                continue
            link = self._links[key.data]
            events += [(key.data, message) for message in link.drain()]
            if not link.open:
                self._selector.unregister(link)
        return events + self._deaths()

    def _deaths(self) -> list[tuple[int, Message]]:
        events: list[tuple[int, Message]] = []
        if self._server.exit_codes or not self._server.link.open:
            for rank in sorted(self._alive):
                code = self._server.exit_codes.pop(self._pids[rank], None)
                if code is not None or not self._server.link.open:
                    self._alive.remove(rank)
                    how = "was lost with the fork server" if code is None else ending(code)
                    events += [(rank, message) for message in self._links[rank].drain()]
                    events.append((rank, Ended(how)))
        return events

    def last_output(self, ranks: Iterable[int]) -> dict[int, LastOutput]:
        files = {rank: OutputFiles(self.folder, rank) for rank in ranks}
        stuck = self._alive.intersection(files)
        self._server.signal([self._pids[rank] for rank in stuck], output.STACK_SIGNAL)
        output.await_stacks(files[rank] for rank in stuck)
        return {rank: each.last_output() for rank, each in files.items()}

    def kill(self) -> None:
        self._server.signal([self._pids[rank] for rank in list(self._alive)], signal.SIGKILL)

    def reap(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS
        while self._alive and self._server.link.open and time.monotonic() < deadline:
            self.events(0.5)
        self._selector.close()
        for link in self._links:
            link.close()
        super().reap()
