"""The script's process groups: made on the pool's own store, on loopback, and watched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import device_mesh, distributed_c10d

from parcheck.launch.rank import BACKEND_TIMEOUT, Rank
from parcheck.script.rank.devices import STOOD_IN, DeviceStandIn
from parcheck.script.rank.patching import named_arguments, when_imported, wrap
from parcheck.script.recording import MADE_GROUP, ScriptRecording
from parcheck.watch import recorder

_OWN_PROCESSES = (
    "the script starts its own processes. parcheck starts them as torchrun does: give it a script "
    "that reads RANK and WORLD_SIZE from the environment."
)


class Groups:
    """`on_destroy` is called while the default group can still be used."""

    def __init__(
        self,
        rank: Rank,
        devices: DeviceStandIn,
        recording: ScriptRecording,
        refuse: Callable[[str], NoReturn],
        on_destroy: Callable[[], None],
    ):
        self._rank, self._devices, self._recording = rank, devices, recording
        self._refuse, self._on_destroy = refuse, on_destroy
        self._on_cpu = rank.device.type == "cpu"
        self._count = 0

    def install(self) -> None:
        exporters = [distributed_c10d, dist]
        wrap([*exporters, device_mesh], "init_process_group", self._init)
        wrap(exporters, "new_group", self._new_group)
        wrap(exporters, "destroy_process_group", self._destroy)
        wrap(exporters, "barrier", self._barrier)
        for name in ("spawn", "start_processes"):
            wrap(torch.multiprocessing, name, lambda *_, **__: self._refuse(_OWN_PROCESSES))
        when_imported("accelerate.state", self._accelerate)
        when_imported("transformers.training_args", self._trainer)
        # On a CPU DeepSpeed spends a minute compiling an all-reduce that only inference uses.
        when_imported("deepspeed.comm.torch", lambda m: wrap(m, "build_shm_op", lambda _: None))
        for package in ("lightning.pytorch", "pytorch_lightning"):
            when_imported(package, lambda module: wrap(module.Trainer, "__init__", self._lightning))
        for package in ("lightning.fabric", "lightning_fabric"):
            when_imported(package, lambda module: wrap(module.Fabric, "__init__", self._fabric))

    def _init(self, original: Any, *args: Any, **kwargs: Any) -> None:
        given, rank = named_arguments(original, args, kwargs), self._rank
        if given.get("world_size", -1) not in (-1, rank.world):
            self._refuse(
                f"the script asks for a world of {given['world_size']} where {rank.world} was "
                "started. It must take its world from WORLD_SIZE, or from --one-rank-args."
            )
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
            device_id=rank.device if eager else None,
        )
        self._recording.seen.add(MADE_GROUP)
        if self._count == 1:
            recorder.install(rank.folder)
            recorder.begin(backend=str(given.get("backend") or ""), eager=eager)

    def _backend(self, backend: Any) -> Any:
        """None, which is the default group's, in place of one that needs a GPU."""
        if self._on_cpu and "nccl" in str(backend).lower():
            self._devices.note(STOOD_IN)
            return None
        return backend

    def _new_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(original, args, kwargs)
        given.pop("device_id", None)
        return original(**given | {"backend": self._backend(given.get("backend"))})

    def _barrier(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_ids"):
            kwargs["device_ids"] = None if self._on_cpu else [self._rank.device.index]
        return original(*args, **kwargs)

    def _destroy(self, original: Any, group: Any = None) -> None:
        if group in (None, dist.group.WORLD):
            self._on_destroy()
        original(group)

    def _accelerate(self, state: Any) -> None:
        """Without a GPU, accelerate runs each rank on its own unless it is told to use the CPU."""

        def on_cpu(original: Any, instance: Any, cpu: bool = False, **kwargs: Any) -> None:
            original(instance, cpu or (self._on_cpu and self._rank.world > 1), **kwargs)

        wrap(state.PartialState, "__init__", on_cpu)

    def _trainer(self, training_args: Any) -> None:
        """Without a GPU, Trainer refuses bf16=True and tf32=True."""
        for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
            if self._on_cpu and hasattr(training_args, name):
                wrap(training_args, name, lambda _: True)

    def _lightning(self, original: Any, instance: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning is told the world, which it does not take from the environment."""
        if self._on_cpu and kwargs.get("accelerator") in ("gpu", "cuda"):
            kwargs["accelerator"] = self._devices.real("cuda")
        if kwargs.get("devices") != self._rank.world:
            self._devices.note("Lightning's devices= was set to the world.")
        original(instance, *args, **kwargs | {"devices": self._rank.world})

    def _fabric(self, original: Any, fabric: Any, *args: Any, **kwargs: Any) -> None:
        """A script that is meant for `fabric run` leaves the launch to that command."""
        self._lightning(original, fabric, *args, **kwargs)
        if any(way in str(kwargs.get("strategy")) for way in ("spawn", "fork")):
            self._refuse(_OWN_PROCESSES)
        fabric.launch()
