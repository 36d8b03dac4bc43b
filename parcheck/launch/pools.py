"""Warm pools, one for each world, as many as fit in memory."""

from __future__ import annotations

import os
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from parcheck.launch import machine
from parcheck.launch.forks import ForkServer
from parcheck.launch.machine import Devices
from parcheck.launch.messages import Program, RankSpec
from parcheck.launch.pool import ForkedPool, Pool
from parcheck.launch.shared import GpuLease

Fresh = bool | str  # False: warm ranks; True: new forks; "spawn": new interpreters


class Pools(ABC):
    """Hands out pools. Their ranks all run `program`."""

    def __init__(self, devices: Devices, program: Program, warn: Callable[[str], None]):
        self.devices = devices
        self._program = program
        self._warn = warn
        self._warm: dict[int, Pool] = {}  # the least recently used first
        self._in_use: Pool | None = None
        self._dying: list[Pool] = []

    @abstractmethod
    def room(self) -> int:
        """How many ranks may be alive at once."""

    @abstractmethod
    def _start(self, world: int, fresh: Fresh) -> Pool: ...

    def broken(self) -> str:
        """Why no more pools can be had, if that is so."""
        return ""

    def take(self, world: int, fresh: Fresh = False) -> Pool:
        """A pool for one test. Hand it to `keep`, `stop` or `kill` afterwards."""
        pool = None if fresh else self._warm.pop(world, None)
        if pool is not None and pool.events(0):  # an idle rank speaks only by dying
            self.kill(pool)
            pool = None
        if pool is None:
            while self._warm and world + sum(self._warm) > self.room():
                self.retire(next(iter(self._warm)))
            self._reap()
            pool = self._start(world, fresh)
        self._in_use = pool
        return pool

    def keep(self, pool: Pool) -> None:
        self._warm[pool.world], self._in_use = pool, None

    def stop(self, pool: Pool) -> None:
        try:
            errors = pool.stop()
        finally:
            self.kill(pool)
        for error in errors:
            self._warn(error)

    def kill(self, pool: Pool) -> None:
        self._in_use = None
        pool.kill()
        self._dying.append(pool)  # no verdict waits for it: a process on a GPU is slow to go

    def _reap(self) -> None:
        while self._dying:
            self._dying.pop().reap()

    def retire(self, world: int) -> None:
        if world in self._warm:
            self.stop(self._warm.pop(world))

    def retire_all(self) -> None:
        for world in list(self._warm):
            self.retire(world)
        self._reap()

    def close(self) -> None:
        """Kill whatever is left."""
        for pool in filter(None, [self._in_use, *self._warm.values()]):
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
        server: Callable[[], ForkServer],
        controllers: int = 1,
        shared_folder: Path | None = None,
    ):
        super().__init__(devices, program, warn)
        self._server = server
        self._controllers = controllers
        self._shared_folder = shared_folder
        self._lease = GpuLease(len(devices.gpus), shared_folder)

    def room(self) -> int:
        # Half, because idle ranks must leave the memory to the busy ones.
        return self.devices.largest_world() // (2 * self._controllers)

    def retire_all(self) -> None:
        super().retire_all()
        self._lease.release()

    def _start(self, world: int, fresh: Fresh) -> Pool:
        self.devices.require_room(world)
        server = self._server()
        server.wait_until_ready()
        gpus = self._lease.try_for(world)
        if gpus is None:
            self.retire_all()
            gpus = self._lease.wait_for(world)
        folder = Path(tempfile.mkdtemp(prefix="pool-", dir=server.folder))
        busy = world * (1 if gpus else self._controllers)
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, machine.cores() // busy))
        common = os.environ | _torchrun_variables(world) | {"OMP_NUM_THREADS": threads}
        # LOCAL_RANK is how libraries pick their GPU, so it names the rank's, shared or not.
        local_ranks = [gpus[rank % len(gpus)] if gpus else rank for rank in range(world)]
        specs = [
            RankSpec(
                self._program,
                rank,
                world,
                gpu=local_ranks[rank] if gpus else None,
                environment=common
                | self.devices.environment(rank, world, gpus)
                | {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_ranks[rank])},
                folder=str(folder),
                run_folder=str(self._shared_folder or server.folder),
            )
            for rank in range(world)
        ]
        return ForkedPool(server, specs, folder, spawn=fresh == "spawn")


def _torchrun_variables(world: int) -> dict[str, str]:
    with socket.socket() as probe:  # a free port, for libraries that open a store of their own
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
