"""The script's process groups: made on the pool's own store, on loopback, and watched."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from parcheck.errors import CannotTell, Reason
from parcheck.hooks.patches import Original, named_arguments, wrap
from parcheck.launch.rank import BACKEND_TIMEOUT, Rank
from parcheck.script.mesh import axes_of_group, axes_of_mesh
from parcheck.script.rank.stand_ins.devices import STOOD_IN
from parcheck.script.recording import Habit, ScriptRecording
from parcheck.watch import recorder
from parcheck.watch.log import Call


class Groups:
    """`on_call` sees every collective. `on_destroy` is called while they can still be made."""

    def __init__(
        self,
        rank: Rank,
        recording: ScriptRecording,
        refuse: Callable[[CannotTell], NoReturn],
        on_call: Callable[[Call], None],
        on_destroy: Callable[[], None],
    ):
        self._rank, self._recording = rank, recording
        self._refuse, self._on_call, self._on_destroy = refuse, on_call, on_destroy
        self._on_cpu = rank.device.type == "cpu"
        self._count = 0

    def install(self) -> None:
        wrap(distributed_c10d, "init_process_group", self._init, dist, device_mesh)
        wrap(distributed_c10d, "new_group", self._new_group, dist, device_mesh)
        wrap(distributed_c10d, "destroy_process_group", self._destroy, dist)
        wrap(distributed_c10d, "barrier", self._barrier, dist)
        tensors = filter(None, [sys.modules.get("torch.distributed.tensor")])
        wrap(device_mesh, "init_device_mesh", self._new_mesh, dist, *tensors)
        if self._on_cpu:
            for name in ("reduce_scatter", "reduce_scatter_tensor"):
                wrap(dist, name, _reduce_scatter)

    def _init(self, original: Original, *args: Any, **kwargs: Any) -> None:
        given, rank = named_arguments(original, args, kwargs), self._rank
        if given.get("world_size", -1) not in (-1, rank.world):
            words = (
                f"the script asks for a world of {given['world_size']} where {rank.world} was "
                "started. It must take its world from WORLD_SIZE, or from --one-rank-args."
            )
            self._refuse(CannotTell(Reason.OTHER_WORLD, words))
        self._count += 1
        store = dist.PrefixStore(f"script{self._count}", rank.store)
        backend = self._backend(given.get("backend")) or ("gloo" if self._on_cpu else None)
        eager = given.get("device_id") is not None and not self._on_cpu
        original(
            backend,
            store=store,
            rank=rank.rank,
            world_size=rank.world,
            timeout=BACKEND_TIMEOUT,
            device_id=self._real(given["device_id"]) if eager else None,
        )
        self._recording.habits.add(Habit.MAKES_GROUP)
        if self._count == 1:
            recorder.install(rank.folder)
            backend, has_gpu = str(given.get("backend") or ""), rank.device.type == "cuda"
            recorder.begin(backend=backend, eager=eager, races=has_gpu)
            recorder.listen(self._on_call)

    def _real(self, device: torch.device) -> torch.device:
        return self._rank.device if self._rank.spec.shares_gpu else device

    def _backend(self, backend: object) -> object:
        """Put None, which is the default group's, in place of a backend that needs a GPU."""
        if self._on_cpu and "nccl" in str(backend).lower():
            self._recording.note(STOOD_IN)
            return None
        return backend

    def _new_group(self, original: Original, *args: Any, **kwargs: Any) -> object:
        given = named_arguments(original, args, kwargs)
        given.pop("device_id", None)
        if given.get("ranks") is not None:
            ranks, name = map(int, given["ranks"]), _axis_name(given.get("group_desc") or "")
            self._recording.axes += axes_of_group(list(ranks), name)
        return original(**given | {"backend": self._backend(given.get("backend"))})

    def _new_mesh(self, original: Original, *args: Any, **kwargs: Any) -> object:
        mesh = original(*args, **kwargs)
        self._recording.axes += axes_of_mesh(mesh.shape, mesh.mesh_dim_names)
        return mesh

    def _barrier(self, original: Original, *args: Any, **kwargs: Any) -> object:
        if kwargs.get("device_ids") and (self._on_cpu or self._rank.spec.shares_gpu):
            kwargs["device_ids"] = None if self._on_cpu else [self._rank.device.index]
        return original(*args, **kwargs)

    def _destroy(self, original: Original, group: dist.ProcessGroup | None = None) -> None:
        if group in (None, dist.group.WORLD):
            self._on_destroy()
        original(group)


def _axis_name(description: str) -> str:
    """Read the name that a DeviceMesh has given to one of its groups."""
    is_named = description.startswith("mesh_") and not description.startswith(
        ("mesh_dim_", "mesh_default")
    )
    return description.removeprefix("mesh_") if is_named else ""


class _WorkWithFuture:
    """gloo's reduce-scatter has no future, where NCCL's has."""

    def __init__(self, work: dist.Work, output: torch.Tensor):
        self._work, self._output = work, output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self._work.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result([self._output])
        return future


def _reduce_scatter(original: Original, *args: Any, **kwargs: Any) -> object:
    work = original(*args, **kwargs)
    return work and _WorkWithFuture(work, args[0] if args else kwargs["output"])
