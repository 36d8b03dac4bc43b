"""The command's handle on containment: a fork server whose ranks cannot harm the user's files."""

from __future__ import annotations

import os
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

from parcheck.containment import caches, network, places, refusals, warden
from parcheck.containment.places import NamedPaths
from parcheck.containment.refusals import Refusal
from parcheck.containment.rules import Admission, Method, Permissions, Rules
from parcheck.errors import UsageError
from parcheck.launch import LaunchError, link, machine, server
from parcheck.launch.forks import ForkServer, Wrapper
from parcheck.launch.link import Link

_BY_THE_KERNEL = [Method.OVERLAYS, Method.LANDLOCK]
_SUMMARIES = {
    Method.OVERLAYS: "by user namespaces: its writes go to overlays",
    Method.LANDLOCK: "by Landlock: Python's writes are redirected, and others refused",
    Method.PYTHON: "by Python alone: compiled code and child processes are not held",
}


class Sandbox:
    """Starts a contained fork server. `named` are the paths that the script is known to use."""

    def __init__(
        self, permissions: Permissions, named: NamedPaths, python: server.Interpreter | None = None
    ):
        self._runs, self.python = 0, python
        self._environment = _environment(permissions)
        methods = [*_BY_THE_KERNEL, Method.PYTHON] if permissions.uncontained else _BY_THE_KERNEL
        reasons = []
        for method in methods:
            self._start(_rules(method, permissions, named))
            if not (error := self._ask(warden.Contain(self.rules, places.survey(named)))):
                return
            self.close()
            reasons.append(f"{method.value}: {error}")
        raise UsageError(
            f"this machine cannot keep a script from changing your files ({'; '.join(reasons)}). "
            "With --uncontained it runs all the same, and what compiled code or a child process "
            "writes, deletes or sends is then real."
        )

    def describe(self) -> str:
        """How the script is contained, in one line."""
        permissions = self.rules.permissions
        parts = [_SUMMARIES[self.rules.method]]
        if permissions.writable:
            parts.append(f"it really writes to {', '.join(permissions.writable)}")
        parts.append("the network is open" if permissions.network else "loopback only")
        return "; ".join(parts)

    def admission(self, run: int = 0) -> Admission:
        return Admission(self.rules, run, os.getcwd(), self._environment)

    @contextmanager
    def new_run(self, named: NamedPaths) -> Iterator[Admission]:
        """A place for one run's writes, which are then thrown away."""
        self._runs += 1
        self.server.wait_until_ready()  # a run starts with what the imports have written
        if error := self._ask(warden.BeginRun(self._runs, places.survey(named))):
            raise LaunchError(f"no place could be made for the run's writes in TMPDIR: {error}")
        try:
            yield self.admission(self._runs)
        finally:
            self._warden.send(warden.EndRun(self._runs))

    def take_refusals(self) -> list[Refusal]:
        return refusals.take(self.rules)

    def close(self) -> None:
        self._warden.send(warden.Dismiss())
        while self._warden.receive():  # until it has cleared up, and is gone
            pass
        self._warden.close()
        self.server.close()
        warden.clear_up(self.rules)  # in case it was killed

    def _start(self, rules: Rules) -> None:
        self.rules = rules
        os.mkdir(rules.shared)
        ours, theirs = link.pair()
        with theirs:
            command = server.command(warden.__name__, str(theirs.fileno()))
            wrapper = Wrapper(
                command, theirs.fileno(), rules.shared, self._environment, self.python
            )
            self.server = ForkServer(wrapper=wrapper)
        self._warden = Link(ours)

    def _ask(self, request: warden.Contain | warden.BeginRun) -> str:
        """Have the warden do something. Returns why it could not."""
        self._warden.send(request)
        answer = self._warden.receive()
        return answer.error if isinstance(answer, warden.Done) else "its process is gone"


def _rules(method: Method, permissions: Permissions, named: NamedPaths) -> Rules:
    folder = machine.temporary_folder()
    if full := machine.full_disk(folder):
        folder.rmdir()
        raise UsageError(full)
    for_good, lasting = caches.find(named)
    if method is Method.PYTHON:  # nothing would keep a real cache's old files
        for_good, lasting = [], for_good + lasting
    return Rules(method, permissions, str(folder), for_good, lasting, network.listeners())


def _environment(permissions: Permissions) -> dict[str, str]:
    variables = {"TORCHINDUCTOR_CACHE_DIR": caches.of_inductor()}
    if not permissions.network:
        variables["HF_HUB_OFFLINE"] = "1"  # or what is in the cache loads only after retries
        for scheme in urllib.request.getproxies_environment():
            variables |= dict.fromkeys([f"{scheme}_proxy", f"{scheme.upper()}_PROXY"], "")
    return variables
