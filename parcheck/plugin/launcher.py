"""Turns pytest's configuration into ranks: the fork server, the pools, and what a rank is told."""

from __future__ import annotations

import os
import shlex
import sys
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from parcheck import codec
from parcheck.errors import UsageError
from parcheck.launch import environment, torchrun
from parcheck.launch.devices import Devices, find_devices
from parcheck.launch.forks import ForkServer
from parcheck.launch.messages import DefaultGroup, Program
from parcheck.launch.pools import LocalPools, PoolKind, Pools
from parcheck.launch.shared import SharedFolder
from parcheck.plugin import marker, options, preloads, stash
from parcheck.plugin.marker import Variant
from parcheck.plugin.messages import PytestArguments
from parcheck.results import Cell

_ENTRY = "parcheck.plugin.worker"


class Launcher:
    def __init__(self, config: pytest.Config):
        self._config = config
        self._settings = config.stash[stash.SETTINGS]
        self._worker: dict[str, Any] = getattr(config, "workerinput", {})  # under -n
        self._servers: dict[int, ForkServer] = {}  # by hash seed
        self._pools: Pools | None = None
        self._own_folder: SharedFolder | None = None
        shared = self._worker.get("parcheck_folder")  # not there for a worker on another machine
        self._shared_folder = Path(shared) if shared and os.path.isdir(shared) else None
        self._agents = torchrun.Agents.inherited()
        self._session: pytest.Session | None = None

    @cached_property
    def devices(self) -> Devices:
        return find_devices(self._settings.device)

    def refuse_what_cannot_run(self) -> None:
        settings = self._settings
        if settings.world or settings.device == "cuda":
            here = self._agents is None and not environment.is_under_torchrun()
            self.devices.require_room(max(settings.world, default=1) if here else 1)

    def join_if_launched(self) -> None:
        """Under torchrun this pytest ends here, and one new one takes over for all of them."""
        config = self._config
        if config.getoption("collectonly"):
            return
        if not environment.is_under_torchrun():
            if launcher := environment.launcher_of_copies():
                raise UsageError(
                    f"{launcher} started several copies of this run, and each would run every test "
                    "and write the same reports. Start one task, which forks its own ranks, or one "
                    f"torchrun on each machine: {launcher} torchrun ... -m parcheck run"
                )
            return
        if self._worker or config.getoption("numprocesses", None):
            raise UsageError("under torchrun the launched processes are the ranks: drop -n")
        capture: Any = config.pluginmanager.getplugin("capturemanager")
        if capture:
            capture.stop_global_capturing()
        os.chdir(config.invocation_params.dir)
        python = [sys.executable] if os.getcwd() in sys.path else [sys.executable, "-P"]
        arguments = map(str, config.invocation_params.args)
        torchrun.hand_over([*python, "-m", "parcheck.plugin", *arguments])

    def kind(self, variant: Variant) -> PoolKind:
        eager = variant.eager if self.devices.gpus else None  # gloo always connects at once
        return PoolKind(variant.world, DefaultGroup(variant.backend, eager))

    def may_overlap(self, kinds: Iterable[PoolKind]) -> bool:
        """Whether tests that allow it can run side by side on pools of these kinds."""
        option, settings = self._config.getoption, self._settings
        runs_again = option("parcheck_tries") or option("parcheck_audit")
        needs_terminal = option("usepdb", False) or option("capture") == "no"
        if self._worker or self._agents or runs_again or needs_terminal or settings.update_golden:
            return False
        return self._pools is not None and self._pools.fit(kinds)

    def why_skip(self, variant: Variant) -> str:
        if self._agents and variant.world > (launched := len(self._agents.links)):
            return (
                f"world {variant.world} needs more than the {launched} ranks that torchrun launched"
            )
        if (
            variant.backend
            and not self.devices.gpus
            and not self.kind(variant).group.backend_for("cpu")
        ):
            return f"backend {variant.backend!r} needs a GPU, and the ranks are on the CPU"
        return ""

    def describe(self, worlds: Iterable[int]) -> str:
        if self._agents is None:
            return self.devices.describe(worlds or self._settings.world)
        backend = "NCCL" if self.devices.gpus else "gloo on CPU"
        return f"{backend}, {len(self._agents.links)} ranks launched by torchrun"

    def warm_up(self) -> None:
        """The sooner the server starts, the more of its imports overlap with collection's."""
        if not (
            self._agents or environment.is_under_torchrun() or self._config.getoption("collectonly")
        ):
            self.servers()

    def servers(self) -> list[ForkServer]:
        """Two, because forks share a hash seed, which would hide a reliance on a set's order."""
        first = 2 * self._settings.seed + 1
        for hash_seed in (first, first + 1):
            if hash_seed in self._servers and not self._servers[hash_seed].is_alive():
                self._servers[hash_seed].close()
            elif hash_seed in self._servers:
                continue
            server = self._servers[hash_seed] = ForkServer(self._shared_folder, hash_seed=hash_seed)
            server.preload([_ENTRY, *self._settings.preload], required=True)
            server.preload(preloads.of_plugins(self._config))
            if self._settings.watch:
                server.preload(["parcheck.watch.preloaded"])
        return list(self._servers.values())

    def pools(self, files: list[str], worlds: set[int]) -> Pools:
        program = self._program(files)
        if (rank := self._settings.debug_rank) is not None and rank >= max(worlds):
            raise UsageError(f"there is no rank {rank} to debug: choose 0 to {max(worlds) - 1}")
        if self._agents is not None:
            self._pools = torchrun.JoinedPools(self.devices, program, self._warn, self._agents)
            return self._pools
        if not self._worker:  # pytest-xdist cannot stop on a worker's usage error
            self.devices.require_room(max(worlds))
        modules = preloads.of_tests(files)
        for server in self.servers():
            server.preload(modules)
        if self._settings.preload and not self._worker:
            self.servers()[0].wait_until_ready()
        self._pools = LocalPools(
            self.devices,
            program,
            self._warn,
            self.servers,
            controllers=self._worker.get("workercount", 1),
            shared_folder=self._shared_folder,
        )
        return self._pools

    def _program(self, files: list[str]) -> Program:
        config = self._config
        cwd = config.invocation_params.dir
        arguments = PytestArguments(
            args=list(map(str, config.invocation_params.args)),
            root=[f"--rootdir={config.rootpath}"]
            + ([f"--config-file={config.inipath}"] if config.inipath else []),
            plugins=[p for p in config.invocation_params.plugins or () if isinstance(p, str)],
            files=[os.path.join(".", os.path.relpath(file, cwd)) for file in files],
            post_mortem=config.getoption("usepdb", False),
            # A plugin that draws its seed at start-up would draw another on each rank.
            seeds={
                name: value
                for name, value in vars(config.option).items()
                if name.endswith("_seed") and type(value) in (int, str)
            },
            coverage=self._coverage(),
        )
        return Program(
            f"{_ENTRY}:main",
            str(cwd),
            list(sys.path),
            capture=config.getoption("capture") != "no",
            preload=list(self._settings.preload),
            arguments=codec.to_plain(arguments),
        )

    def cell(self, item: pytest.Item, variant: Variant) -> Cell:
        """The cell of a test that is yet to run."""
        return Cell(
            nodeid=item.nodeid,
            test=marker.name_without_variant(item, variant),
            status="skip",
            world=variant.world,
            mesh=variant.mesh_label,
            dtype=variant.dtype,
            device=self.devices.device,
            backend=self.kind(variant).group.backend_for(self.devices.device) or variant.backend,
            seed=self._settings.seed,
            rerun=self._rerun(item, variant),
        )

    def _rerun(self, item: pytest.Item, variant: Variant) -> str:
        config = self._config
        _, separator, names = item.nodeid.partition("::")
        path = os.path.relpath(item.path, config.invocation_params.dir)
        words = ["pytest", path + separator + names]
        own = {"world": variant.world, "dtype": variant.dtype}
        for option in options.OPTIONS:
            given = config.getoption(f"parcheck_{option.field}")
            if given is not None and option.name not in ("out", "dump", "update-golden"):
                value = f"={own.get(option.name, given)}" if option.metavar else ""
                words.append(f"--parcheck-{option.flag}{value}")
        return shlex.join(words)

    def _coverage(self) -> dict[str, Any] | None:
        """pytest-cov's settings. It gathers the files that the ranks leave beside its own."""
        plugin: Any = self._config.pluginmanager.getplugin("_cov")
        engine = getattr(plugin, "cov_controller", None)
        if engine is None:
            return None
        return {
            "source": engine.cov_source,
            "branch": engine.cov_branch,
            "config_file": engine.cov_config,
            "data_file": os.path.abspath(engine.cov.config.data_file),
        }

    def _warn(self, error: str) -> None:
        message = f"a fixture failed as its ranks were stopped: {error}"
        warnings.warn(pytest.PytestWarning(message), stacklevel=1)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        gateway.remote_exec(
            "from parcheck.plugin import pyproject; pyproject.allow_bom()"
        ).waitclose()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._own_folder = self._own_folder or SharedFolder()
        node.workerinput["parcheck_folder"] = str(self._own_folder.path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._session = session
        self._end_ranks()

    def close(self) -> None:
        self._end_ranks()
        if self._agents is not None:
            sys.stdout.flush()
            code = self._session.exitstatus if self._session else pytest.ExitCode.USAGE_ERROR
            self._agents.finish(int(code))

    def _end_ranks(self) -> None:
        if self._pools is not None:
            self._pools.close()
        while self._servers:
            self._servers.popitem()[1].close()
        if self._own_folder is not None:
            self._own_folder.close()
        self._pools = self._own_folder = None
