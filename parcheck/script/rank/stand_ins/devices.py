"""Lets a script that names a GPU for each rank run on the GPUs there are, or on the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from parcheck.engines import every_engine
from parcheck.hooks import patches, torch_private
from parcheck.hooks.frames import Owner, is_torchs, owner_of, patched_from
from parcheck.hooks.patches import named_arguments, wrap
from parcheck.layouts import dtensor
from parcheck.script.recording import Habit, ScriptRecording

STOOD_IN = "The CPU stood in for CUDA, with gloo for NCCL. CUDA's autocast was off."

_TAKES_DEVICE_FIRST = {"to": 1, "_parse_to": 0}  # and at which position
_NOTHING_TO_DO = (
    "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "set_device_index",
    "reset_max_memory_allocated", "set_per_process_memory_fraction", "init", "set_stream",
)  # fmt: skip
_ZERO = (
    "current_device", "current_device_index", "memory_allocated", "max_memory_allocated",
    "memory_reserved", "max_memory_reserved",
)  # fmt: skip


class _Stream:
    """A stream or an event on the CPU, where everything is done at once."""

    def __init__(self, *args: Any, **kwargs: Any): ...

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: 1.0 if name in ("elapsed_time", "query") else self


class DeviceStandIn(TorchFunctionMode):
    """Maps the `world` GPUs that the script may believe in to the `gpus` that there are."""

    def __init__(self, gpus: int, world: int, pretend: bool, recording: ScriptRecording):
        super().__init__()
        self._gpus, self._world, self._pretend, self._recording = gpus, world, pretend, recording

    def real(self, device: Any) -> Any:
        """Name the device that stands for this one. What names no GPU comes back as it is."""
        if type(device) is int:
            index = str(device)
        elif isinstance(device, str | torch_private.DEVICE) and str(device).startswith("cuda"):
            index = str(device).partition(":")[2]
        else:
            return device
        if self._gpus:
            return f"cuda:{int(index) % self._gpus}" if index else "cuda"
        caller = patched_from()
        if not is_torchs(caller) or is_torchs(caller, "nn/"):  # torch names CUDA now and then
            self._recording.note(STOOD_IN)
        return "cpu"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "device" and args:
            return func(self.real(f"{args[0]}:{args[1]}" if args[1:] else args[0]))
        if name == "cuda":
            device = kwargs.pop("device", [*args, None][1]) or "cuda"
            return args[0].to(self.real(device), None, *args[2:], **kwargs)
        if name in ("pin_memory", "record_stream") and not self._gpus:
            return args[0]
        if len(args) > (at := _TAKES_DEVICE_FIRST.get(name, len(args))):
            args = (*args[:at], self.real(args[at]), *args[at + 1 :])
        if "device" in kwargs:
            kwargs["device"] = self.real(kwargs["device"])
        if not self._gpus:
            kwargs.pop("pin_memory", None)
            if name == "scaled_dot_product_attention" and any(map(dtensor.is_dtensor, args)):
                return _attention_by_shard(func, args, kwargs)
        return func(*args, **kwargs)

    def install(self, spawned: int | None) -> None:
        """`spawned` is how many ranks a script is to start, which it may take from the GPUs."""
        if self._gpus >= self._world and spawned is None:
            return
        self.__enter__()
        torch_private.enter_in_backward(self)
        wrap(DistributedDataParallel, "__init__", self._ddp)
        wrap(torch, "load", self._load)
        patches.replace(torch, "Generator", self._generator_class())
        for module in (torch.cuda, torch.accelerator):
            self._answer(module, "device_count", spawned or self._world, is_question=not spawned)
        if self._gpus:
            torch_private.wrap_gpu_index(lambda index: index % self._gpus)
        else:
            self._stand_in()

    def _stand_in(self) -> None:
        card = SimpleNamespace(
            name="CPU", major=8, minor=0, total_memory=16 << 30, multi_processor_count=1
        )
        answers = dict.fromkeys(_NOTHING_TO_DO) | dict.fromkeys(_ZERO, 0)
        answers |= dict.fromkeys(("device", "device_index", "stream"), nullcontext())
        answers |= dict.fromkeys(("current_stream", "default_stream", "Stream", "Event"), _Stream())
        answers |= {"get_device_name": "CPU", "get_device_capability": (8, 0)}
        answers |= {"get_device_properties": card, "mem_get_info": (16 << 30, 16 << 30)}
        answers |= {"is_bf16_supported": True, "memory_stats": Counter()}
        for module in (torch.cuda, torch.accelerator):
            self._answer(module, "is_available", True, is_question=True)
            for name in filter(vars(module).__contains__, answers):
                self._answer(module, name, answers[name])
        # What is drawn "on the GPU" comes from the CPU's generator, so its state stands in too.
        generator = torch.default_generator
        wrap(torch.cuda.random, "get_rng_state", lambda *_, **__: generator.get_state(), torch.cuda)
        wrap(torch.cuda.random, "set_rng_state", _set_generator_state, torch.cuda)
        wrap(torch.random, "fork_rng", _fork_cpus_generator)
        self._answer(torch.accelerator, "current_accelerator", torch.device("cpu"))
        self._answer(torch.distributed, "is_nccl_available", True, is_question=True)
        wrap(DeviceMesh, "__init__", self._mesh)
        wrap(torch.nn.Module, "cuda", lambda _, module, device=None: module.to(self.real("cuda")))
        wrap(Tensor, "type", self._type)

    def _answer(self, module: Any, name: str, answer: Any, is_question: bool = False) -> None:
        """Give only the script this answer: a library would go on to call into CUDA itself.

        A script that can do without GPUs is better told the truth, so that is tried first.
        """

        def around(original: patches.Original, *args: Any, **kwargs: Any) -> Any:
            # Libraries may count on a GPU for each rank, as those that there are stand in.
            caller = patched_from()
            if not (_is_scripts(caller) or (self._gpus and not is_torchs(caller))):
                return original(*args, **kwargs)
            if is_question and not (self._gpus or self._pretend):
                self._recording.habits.add(Habit.ASKS_FOR_GPUS)
                return original(*args, **kwargs)
            self.real("cuda")
            return answer

        original = getattr(module, name)
        if isinstance(original, type):
            patches.replace(module, name, _intercepted(original, around))
        else:
            wrap(module, name, around)

    def _generator_class(self) -> type:
        def around(original: patches.Original, device: Any = "cpu") -> Any:
            return original(self.real(device))

        return _intercepted(torch.Generator, around)

    def _ddp(self, original: patches.Original, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, args, kwargs)
        if given.get("device_ids"):
            device = self.real(given["device_ids"][0])
            given |= {"device_ids": [device] if self._gpus else None, "output_device": None}
        original(**given)

    def _mesh(
        self, original: patches.Original, mesh: Any, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        original(mesh, self.real(device_type), *args, **kwargs)

    def _load(
        self,
        original: patches.Original,
        f: Any,
        map_location: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self._gpus and (map_location is None or isinstance(map_location, dict)):
            map_location = "cpu"
        return original(f, self.real(map_location), *args, **kwargs)

    def _type(self, original: patches.Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = original(tensor, *(getattr(kind, "dtype", kind) for kind in args), **kwargs)
        if isinstance(found, str) and _needs_cuda(patched_from()):
            return "torch.cuda." + found.rpartition(".")[2]
        return found


def _is_scripts(file: str) -> bool:
    return owner_of(file) is Owner.USER or _needs_cuda(file)


@cache
def _needs_cuda(file: str) -> bool:
    packages = (package for engine in every_engine() for package in engine.calls_cuda)
    return any(f"/{package}/" in file for package in packages)


def _fork_cpus_generator(original: patches.Original, *args: Any, **kwargs: Any) -> object:
    return original([], *args[1:], **{key: kwargs[key] for key in kwargs.keys() - {"devices"}})


def _set_generator_state(_: object, new_state: Tensor, device: object = None) -> None:
    torch.default_generator.set_state(new_state)


def _attention_by_shard(attention: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    """DTensor has no rule for the CPU's kernel. Samples and heads are attended to one by one."""
    query = args[0]
    placements, mesh = query.placements, query.device_mesh
    is_local = all(
        each.is_replicate() or each.is_shard(0) or each.is_shard(1) for each in placements
    )
    if not is_local or torch_private.has_ring_attention(query):
        raise NotImplementedError("attention on a CPU over a DTensor that is split by position")
    shards = [each.redistribute(mesh, placements).to_local() for each in args[:3]]
    result = attention(*shards, *args[3:], **kwargs)
    return type(query).from_local(result, mesh, placements)


def _intercepted(cls: type, around: Callable[..., Any]) -> type:
    """Make a class that passes for `cls`, and whose instances come from `around(cls, ...)`."""

    class Meta(type(cls)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if self is twin:
                return around(cls, *args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(self, instance: Any) -> bool:
            return (
                isinstance(instance, cls) if self is twin else super().__instancecheck__(instance)
            )

    twin = Meta(cls.__name__, (cls,), {})
    return twin
