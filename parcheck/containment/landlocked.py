"""The warden's work where there are no user namespaces: views redirect, and Landlock refuses."""

from __future__ import annotations

import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from parcheck.containment import gate, landlock, layers, seccomp
from parcheck.containment.places import Terrain
from parcheck.containment.rules import Rules
from parcheck.containment.view import View
from parcheck.containment.walls import Walls


class Views(Walls):
    """Gives each run a view. Alone, as with --uncontained, that holds only Python's writes."""

    def __init__(self, rules: Rules, terrain: Terrain):
        self._rules = rules
        view = View(rules, 0)
        for folder in (terrain.working_folder, _temporary(), *rules.lasting):
            view.reach(folder)

    def begin(self, run: int, terrain: Terrain) -> None:
        layers.copy(self._rules.layer(0), self._rules.layer(run))
        view = View(self._rules, run)
        view.reach(_temporary())
        view.reach(terrain.working_folder)
        view.fill_ahead(terrain.working_folder)


class LandlockedViews(Views):
    """Has the kernel refuse whatever does not go through a view."""

    def __init__(self, rules: Rules, terrain: Terrain):
        landlock.version()
        super().__init__(rules, terrain)
        self._gate = gate.Gate(rules)
        self._ours, self._theirs = socket.socketpair()
        # Landlock can allow only a folder that is there.
        parents = {each for cache in map(Path, rules.caches) for each in (cache, *cache.parents)}
        self._made = sorted(folder for folder in parents if not os.path.lexists(folder))
        for folder in self._made:
            with suppress(OSError):
                folder.mkdir()

    def confine(self) -> None:
        rules = self._rules
        paths = [rules.folder, *rules.writable, *rules.caches, gate.SHARED_MEMORY]
        landlock.allow_writes_only(paths, gate.DEVICES)
        self._ours.close()
        listener = seccomp.start_asking()
        socket.send_fds(self._theirs, [b"!"], [listener])
        os.close(listener)

    def watch(self, server: int) -> None:
        self._theirs.close()
        self.listeners = socket.recv_fds(self._ours, 1, 1)[1]
        open(f"/proc/{server}/mem", "rb").close()  # the gate reads each call's paths there

    def serve(self, listener: int) -> None:
        self._gate.serve(listener)

    def close(self, keep_caches: bool) -> None:
        self._gate.free_shared_memory()
        for folder in reversed(self._made):
            with suppress(OSError):  # it is in use
                folder.rmdir()


def _temporary() -> str:
    return os.path.realpath(tempfile.gettempdir())
