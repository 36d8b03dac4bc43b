"""Warm pools, one for each world and default group, as many as fit in memory."""

from __future__ import annotations

import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from parcheck.errors import UsageError
from parcheck.launch import environment, machine
from parcheck.launch.devices import Devices
from parcheck.launch.forks import ForkServer
from parcheck.launch.messages import DefaultGroup, Program, RankSpec
from parcheck.launch.pool import ForkedPool, Pool
from parcheck.launch.shared import GpuLease

# False: warm ranks; True: new forks; "spawn": new interpreters; "spawn one": for rank 1 alone.
Fresh = bool | str


class PoolKind(NamedTuple):
    """Tests of one kind can run on the same ranks."""

    world: int
    group: DefaultGroup = DefaultGroup()


class Pools(ABC):
    """Hands out pools. Their ranks all run `program`."""

    def __init__(self, devices: Devices, program: Program, warn: Callable[[str], None]):
        self.devices = devices
        self._program = program
        self._warn = warn
        self._warm: dict[PoolKind, Pool] = {}  # the least recently used first
        self._in_use: set[Pool] = set()
        self._dying: list[Pool] = []
        self._taking = threading.Lock()  # tests that overlap take their pools from several threads

    @abstractmethod
    def room(self) -> int:
        """How many ranks may be alive at once."""

    @abstractmethod
    def _start(self, kind: PoolKind, fresh: Fresh) -> Pool: ...

    def broken(self) -> str:
        """Why no more pools can be had, if that is so."""
        return ""

    def take(self, kind: PoolKind, fresh: Fresh = False) -> Pool:
        """A pool for one test. Hand it to `keep`, `stop` or `kill` afterwards."""
        with self._taking:
            pool = None if fresh else self._warm.pop(kind, None)
            if pool is not None and pool.events(0):  # an idle rank speaks only of its end
                self.kill(pool)
                pool = None
            if pool is None:
                while self._warm and not self.fit([kind, *self._warm]):
                    self.retire(next(iter(self._warm)))
                self._reap()
                pool = self._start(kind, fresh)
            self._in_use.add(pool)
        return pool

    def interrupt(self) -> None:
        """End the tests that other threads are running. They then hand their pools back."""
        with self._taking:
            for pool in list(self._in_use):
                pool.kill()

    def fit(self, kinds: Iterable[PoolKind]) -> bool:
        """Whether a pool of each of these kinds may be alive at once."""
        return sum(kind.world for kind in kinds) <= self.room()

    def start_ahead(self, kinds: Iterable[PoolKind]) -> None:
        """Start these pools side by side, if that is quicker than each at its first test."""
        return None

    def keep(self, kind: PoolKind, pool: Pool) -> None:
        self._in_use.discard(pool)
        self._warm[kind] = pool

    def stop(self, pool: Pool) -> None:
        try:
            errors = pool.stop()
        finally:
            self.kill(pool)
        for error in errors:
            self._warn(error)

    def kill(self, pool: Pool) -> None:
        self._in_use.discard(pool)
        pool.kill()
        self._dying.append(pool)  # no verdict waits for it: a process on a GPU is slow to go

    def _reap(self) -> None:
        while self._dying:
            self._dying.pop().reap()

    def retire(self, kind: PoolKind) -> None:
        if kind in self._warm:
            self.stop(self._warm.pop(kind))

    def retire_all(self) -> None:
        for kind in list(self._warm):
            self.retire(kind)
        self._reap()

    def close(self) -> None:
        """Kill whatever is left."""
        for pool in [*self._in_use, *self._warm.values()]:
            self.kill(pool)
        self._warm.clear()
        self._reap()


class LocalPools(Pools):
    """Pools forked on this machine, which `controllers` like this one share."""

    def __init__(
        self,
        devices: Devices,
        program: Program,
        warn: Callable[[str], None],
        servers: Callable[[], Sequence[ForkServer]],
        controllers: int = 1,
        shared_folder: Path | None = None,
    ):
        super().__init__(devices, program, warn)
        self._servers = servers
        self._controllers = controllers
        self._shared_folder = shared_folder
        self._lease = GpuLease(len(devices.gpus), shared_folder)

    def room(self) -> int:
        return self.devices.warm_ranks() // self._controllers

    def start_ahead(self, kinds: Iterable[PoolKind]) -> None:
        # A rank on a GPU spends seconds waiting for the driver. On the CPU it has no such wait.
        if self.devices.gpus and self._shared_folder is None:
            for kind in kinds:
                if self.fit([kind, *self._warm]):
                    self.keep(kind, self._start(kind, fresh=False))

    def retire_all(self) -> None:
        super().retire_all()
        self._lease.release()

    def _start(self, kind: PoolKind, fresh: Fresh) -> Pool:
        world = kind.world
        self.devices.require_room(world)
        servers = self._servers()
        for server in servers[:world]:
            server.wait_until_ready()
        server = servers[0]
        gpus = self._lease.try_for(world)
        if gpus is None:
            self.retire_all()
            gpus = self._lease.wait_for(world)
        if full := machine.full_disk(server.folder):
            raise UsageError(full)
        folder = Path(tempfile.mkdtemp(prefix="pool-", dir=server.folder))
        busy = world * (1 if gpus else self._controllers)
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, machine.cores() // busy))
        # Side by side with other controllers' pools, each sees only its own GPUs.
        gpu_count = len(self.devices.gpus if self._shared_folder else gpus)
        specs = [
            RankSpec(
                self._program,
                rank,
                world,
                gpu=rank % len(gpus) if gpus else None,
                environment=variables | {"OMP_NUM_THREADS": threads},
                folder=str(folder),
                run_folder=str(self._shared_folder or server.folder),
                shares_gpu=0 < len(gpus) < world,
                group=kind.group,
            )
            for rank, variables in enumerate(environment.of_local_ranks(world, gpus, gpu_count))
        ]
        spawned = range(world) if fresh == "spawn" else [1] if fresh == "spawn one" else []
        return ForkedPool(servers[:world], specs, folder, spawned)
