"""The process between the command and the fork server, which it starts inside the walls.

It stays outside them, and runs none of the script's code. When the command is gone, even by
SIGKILL, it ends every contained process and removes the layers.
"""

from __future__ import annotations

import os
import select
import signal
import sys
from contextlib import suppress
from glob import escape, glob
from typing import NoReturn

from parcheck.containment import layers
from parcheck.containment.landlocked import LandlockedViews, Views
from parcheck.containment.overlays import Overlays
from parcheck.containment.places import Terrain
from parcheck.containment.rules import Method, Rules
from parcheck.containment.walls import Walls
from parcheck.launch import link, processes
from parcheck.launch.link import Link
from parcheck.launch.messages import Message

_WALLS = {Method.OVERLAYS: Overlays, Method.LANDLOCK: LandlockedViews, Method.PYTHON: Views}
_POLL_MILLISECONDS = 200


class Contain(Message):
    rules: Rules
    terrain: Terrain


class BeginRun(Message):
    run: int
    terrain: Terrain


class EndRun(Message):
    run: int


class Dismiss(Message):
    """The command ends in good order."""


class Done(Message):
    """The answer to `Contain` and to `BeginRun`."""

    error: str = ""


class Warden:
    def __init__(self, client: Link, rules: Rules, servers_link: int):
        self._client, self._rules, self._servers_link = client, rules, servers_link
        self._parent = os.getppid()
        self._walls = Walls()
        self._is_dismissed = False

    def guard(self, terrain: Terrain, command: list[str]) -> int:
        """Run the fork server for as long as it is wanted. Returns its exit code."""
        try:
            self._walls = _WALLS[self._rules.method](self._rules, terrain)
            server = self._start(command)
            self._client.send(Done())
            return self._serve(server)
        except OSError as error:
            self._client.send(Done(error.strerror or str(error)))
            return 1
        finally:
            processes.kill_descendants()
            self._walls.close(keep_caches=self._is_dismissed)
            clear_up(self._rules)

    def _start(self, command: list[str]) -> int:
        processes.adopt_orphans()
        errors, report = os.pipe()  # which exec closes
        if (server := os.fork()) == 0:
            try:
                self._walls.confine()
                os.execv(command[0], command)
            except OSError as error:
                os.write(report, str(error.strerror or error).encode())
            finally:
                os._exit(1)
        os.close(report)
        os.close(self._servers_link)  # or the command would not notice the server's end
        if reason := os.read(errors, 1000):
            raise OSError(reason.decode())
        self._walls.watch(server)
        return server

    def _serve(self, server: int) -> int:
        watched = select.poll()
        for descriptor in (self._client.fileno(), *self._walls.listeners):
            watched.register(descriptor, select.POLLIN)
        # A fork of the client may hold its socket open, so look at our parent too.
        while self._client.open and os.getppid() == self._parent and not self._is_dismissed:
            for descriptor, event in watched.poll(_POLL_MILLISECONDS):
                if descriptor in self._walls.listeners and event & select.POLLIN:
                    self._walls.serve(descriptor)
            for request in self._client.drain():
                self._obey(request)
            ended, status = os.waitpid(server, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        return 0

    def _obey(self, request: Message) -> None:
        match request:
            case BeginRun(run, terrain):
                self._walls.begin(run, terrain)
                self._client.send(Done())
            case EndRun(run):
                self._walls.end(run)
                layer = self._rules.layer(run)
                for folder in (layer, *glob(f"{escape(layer)}.*")):
                    layers.remove(folder)
            case Dismiss():
                self._is_dismissed = True


def clear_up(rules: Rules) -> None:
    layers.remove(rules.folder)
    with suppress(OSError):
        os.rmdir(rules.root)


def run() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):  # as a scheduler sends to a whole job
        signal.signal(number, lambda *_: sys.exit(1))
    descriptor, servers_link, *command = sys.argv[1:]
    client = link.adopt(int(descriptor))
    request = client.receive()
    code = 1
    if isinstance(request, Contain):
        with suppress(SystemExit):
            code = Warden(client, request.rules, int(servers_link)).guard(request.terrain, command)
    os._exit(code if code >= 0 else 128 - code)
