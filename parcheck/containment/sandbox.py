"""The command's handle on containment: a fork server whose ranks cannot harm the user's files."""

from __future__ import annotations

import os
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

from parcheck.containment import caches, network, places, refusals, warden
from parcheck.containment.refusals import Refusal
from parcheck.containment.rules import Admission, Method, Permissions, Rules
from parcheck.errors import UsageError
from parcheck.launch import LaunchError, link, machine, server
from parcheck.launch.forks import ForkServer, Wrapper
from parcheck.launch.link import Link

_SUMMARIES = {
    Method.OVERLAYS: "by user namespaces: its writes go to overlays",
    Method.LANDLOCK: "by Landlock: Python's writes are redirected, and others refused",
    Method.PYTHON: "by Python alone: compiled code and child processes are not held",
}


class Sandbox:
    """Starts a contained fork server. `named` are the paths that the script is known to use."""

    def __init__(self, permissions: Permissions, named: list[str]):
        self._runs = 0
        self._environment = _environment(permissions)
        methods = [Method.OVERLAYS, Method.LANDLOCK]
        if permissions.uncontained:
            methods.append(Method.PYTHON)
        reasons = []
        for method in methods:
            try:
                self._start(_rules(method, permissions, named), named)
                return
            except LaunchError as reason:
                reasons.append(f"{method.value}: {reason}")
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
    def new_run(self, named: list[str]) -> Iterator[Admission]:
        """A place for one run's writes, which are then thrown away."""
        self._runs += 1
        self.server.wait_until_ready()  # a run starts with what the imports have written
        self._ask(warden.BeginRun(self._runs, places.survey(named)))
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

    def _start(self, rules: Rules, named: list[str]) -> None:
        self.rules = rules
        os.mkdir(rules.shared)
        ours, theirs = link.pair()
        with theirs:
            command = server.command(warden.__name__, str(theirs.fileno()))
            wrapper = Wrapper(command, theirs.fileno(), rules.shared, self._environment)
            self.server = ForkServer(wrapper=wrapper)
        self._warden = Link(ours)
        try:
            self._ask(warden.Contain(rules, places.survey(named)))
        except BaseException:
            self.close()
            raise

    def _ask(self, request: warden.Contain | warden.BeginRun) -> None:
        self._warden.send(request)
        answer = self._warden.receive()
        if not isinstance(answer, warden.Done):
            raise LaunchError("the process that contains the script is gone")
        if answer.error:
            raise LaunchError(answer.error)


def _rules(method: Method, permissions: Permissions, named: list[str]) -> Rules:
    folder = machine.temporary_folder()
    if full := machine.full_disk(folder):
        folder.rmdir()
        raise UsageError(full)
    # A project or an output folder may lie in a cache, which is then treated like any folder.
    apart_from = [*named, *places.usual()]
    known, likely = caches.known(apart_from), caches.likely(apart_from)
    return Rules(method, permissions, str(folder), known, likely, network.listeners())


def _environment(permissions: Permissions) -> dict[str, str]:
    variables = {"TORCHINDUCTOR_CACHE_DIR": caches.of_inductor()}
    if not permissions.network:
        variables["HF_HUB_OFFLINE"] = "1"  # or what is in the cache loads only after retries
        for scheme in urllib.request.getproxies_environment():
            variables |= dict.fromkeys([f"{scheme}_proxy", f"{scheme.upper()}_PROXY"], "")
    return variables
