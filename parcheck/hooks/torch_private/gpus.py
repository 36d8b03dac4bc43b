"""GPUs, their streams, and torch's calls to CUDA."""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from parcheck.hooks.patches import wrap

_C: Any = torch._C
GRAPHS_FILE = os.path.join("torch", "cuda", "graphs.py")
DEVICE = _C.device


def is_bad_fork() -> bool:
    """Whether torch will refuse CUDA here, because the parent process used it."""
    return bool(torch.cuda._is_in_bad_fork())


def wrap_gpu_index(change: Callable[[int], int]) -> None:
    """Change the index that torch.cuda's and torch.accelerator's functions take a device for."""

    def around(index_of: Any, *args: Any, **kwargs: Any) -> int:
        index = index_of(*args, **kwargs)
        return index if index < 0 else change(index)

    for name in ("cuda", "cuda.memory", "accelerator", "accelerator.memory"):
        if hasattr(module := sys.modules.get(f"torch.{name}"), "_get_device_index"):
            wrap(module, "_get_device_index", around)


def current_stream(device: torch.device) -> int:
    index = torch.cuda.current_device() if device.index is None else device.index
    return int(_C._cuda_getCurrentRawStream(index))


def is_idle(stream: Any) -> bool:
    """As `stream.query()`, but the stream guard does not take it for a wait."""
    return bool(_C._CudaStreamBase.query(stream))


def wrap_device_synchronize(around: Callable[..., Any]) -> None:
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if (torch.version.cuda or torch.version.hip) and hasattr(_C, name):
            wrap(_C, name, around)


def wrap_stream_use(around: Callable[..., Any]) -> None:
    """Of making a stream, and of switching to any but the default one."""

    def make(original: Any, *args: Any, **kwargs: Any) -> Any:
        is_new = "stream_id" not in kwargs
        return around(original, *args, **kwargs) if is_new else original(*args, **kwargs)

    def switch(original: Any, *args: Any, **kwargs: Any) -> Any:
        stream_id = getattr(args[0], "stream_id", args[0]) if args else kwargs["stream_id"]
        return around(original, *args, **kwargs) if stream_id else original(*args, **kwargs)

    wrap(torch.cuda.Stream, "__new__", make)
    for name in ("_cuda_setStream", "_accelerator_setStream"):
        wrap(_C, name, switch)


class Unsealed:
    """Stands for a type that is written in C, so that its methods can be patched after all."""

    def __init__(self, kind: type):
        vars(self)["kind"] = kind

    def __getattr__(self, name: str) -> object:
        return getattr(self.kind, name)

    def __setattr__(self, name: str, value: object) -> None:
        (members,) = gc.get_referents(vars(self.kind))
        members[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self.kind))


def trace_gpu(callbacks: dict[str, Callable[..., None]]) -> Callable[[bool], None]:
    """Have torch report its CUDA calls, by kind. Returns the switch."""
    trace, activate = importlib.import_module("torch.cuda._gpu_trace"), _C._activate_gpu_trace
    for kind, callback in callbacks.items():
        getattr(trace, f"register_callback_for_{kind}")(callback)
    # torch has no way to stop, and every later test would pay for each allocation.
    is_on = ctypes.c_bool.in_dll(ctypes.CDLL(_C.__file__), "_ZN3c104impl8GPUTrace9haveStateE")

    def switch(on: bool) -> None:
        activate()
        is_on.value = on

    return switch
