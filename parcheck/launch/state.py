"""Keeps what one test does to its process from reaching the next test on it."""

from __future__ import annotations

import gc
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy.random
import torch
import torch.distributed as dist

from parcheck.hooks import torch_private

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]

_BACKEND_FLAGS = (
    "cudnn.allow_tf32",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.enabled",
    "mkldnn.deterministic",
    "mkldnn.enabled",
)


def full_precision() -> None:
    """Switch off the shortcuts that a GPU takes for some shapes only, and so on one side only.

    TF32 rounds float32 operands to 11 bits. cuBLAS may add the parts of a long 16-bit product in
    16 bits, which moves GPT-2's gradients by 5% at one batch size and not at another.
    """
    for inherited in (torch.backends, torch.backends.cudnn):
        if hasattr(inherited, "fp32_precision"):  # since torch 2.9
            inherited.fp32_precision = "none"  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    matmul = torch.backends.cuda.matmul
    matmul.allow_bf16_reduced_precision_reduction = False
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_fp16_accumulation = False


def _attribute(owner: Any, name: str) -> Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _variable(name: str) -> Switch:
    def put(value: str | None) -> None:
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    return partial(os.environ.get, name), put


def _readable(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except (RuntimeError, OSError):  # TF32's old and new settings disagree; the folder is gone
        return None


def _switches(device: torch.device) -> dict[str, Switch]:
    backends: Any = torch.backends
    switches: dict[str, Switch] = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (torch_private.default_device, torch_private.set_default_device),
        "folder": (os.getcwd, os.chdir),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "anomaly": (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda value: torch.set_anomaly_enabled(*value),
        ),
        "deterministic": (
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        # The old TF32 settings write to the new ones, so they are restored first.
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    }
    for path in _BACKEND_FLAGS:
        *owners, name = path.split(".")
        with suppress(AttributeError):  # the fp32_precision settings came with torch 2.9
            get, put = _attribute(reduce(getattr, owners, backends), name)
            _readable(get)
            switches[path] = get, put
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        switches[kernel] = (
            getattr(backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(backends.cuda, f"enable_{kernel}_sdp"),
        )
    for kind in {"cpu", device.type}:
        switches[f"autocast {kind}"] = (
            partial(torch.is_autocast_enabled, kind),
            partial(torch.set_autocast_enabled, kind),
        )
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        switches[name] = _variable(name)
    if device.type == "cuda":
        switches["gpu"] = (torch.cuda.current_device, torch.cuda.set_device)
        switches["stream"] = (torch.cuda.current_stream, torch.cuda.set_stream)
    return switches


@dataclass(eq=False)
class ProcessChanges:
    """What something that outlives a test (a module, a wide fixture) did to the process."""

    flags: dict[str, Any] = field(default_factory=dict)
    groups: list[Any] = field(default_factory=list)


class ProcessState:
    def __init__(self, device: torch.device):
        self._device = device
        self._switches = _switches(device)
        self._base = ProcessChanges(self._read(), list(torch_private.groups()))

    @contextmanager
    def recording(self) -> Iterator[ProcessChanges]:
        changes, flags, groups = ProcessChanges(), self._read(), torch_private.groups()
        try:
            yield changes
        finally:
            changes.flags = {name: now for name, now in self._read().items() if now != flags[name]}
            changes.groups = [group for group in torch_private.groups() if group not in groups]

    def adopt(self, changes: ProcessChanges) -> None:
        """Make these changes last as long as the process."""
        self._base.flags |= changes.flags
        self._base.groups += changes.groups

    def set_flags(self, lasting: Iterable[ProcessChanges]) -> None:
        torch_private.unfreeze_backend_flags()
        wanted = dict(self._base.flags)
        for changes in lasting:
            wanted |= changes.flags
        for name, (get, put) in self._switches.items():
            if _readable(get) != wanted[name] and (wanted[name] is not None or name == "device"):
                put(wanted[name])

    def seed(self, seed: int) -> None:
        # Not torch.manual_seed, which takes a traceback for each kind of device that is absent.
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)

    def leftover_groups(self, lasting: Iterable[ProcessChanges]) -> list[Any]:
        """The groups that nothing lasting owns, oldest first."""
        owned = {group for changes in (self._base, *lasting) for group in changes.groups}
        return [group for group in torch_private.groups() if group not in owned]

    def can_recover(self, leftovers: list[Any]) -> bool:
        live = torch_private.groups()
        # A name made from a hash would come up again, and meet its old keys in the store.
        named_in_turn = all(live[group].isdigit() for group in leftovers)
        can_print = not (sys.stdout.closed or sys.stderr.closed)
        # torch 2.11's checkpoint leaves its hooks on when the code inside it raises.
        is_plain = not (torch_private.has_modes_on() or torch.is_inference_mode_enabled())
        is_whole = all(group in live for group in self._base.groups)
        return can_print and named_in_turn and is_plain and is_whole

    def clear_caches(self) -> None:
        torch_private.clear_dtensor_caches()
        torch_private.forget_compiled_code()
        torch_private.symmetric_workspaces().clear()  # with whatever signals a test has left there

    def destroy(self, groups: list[Any]) -> bool:
        """Destroy groups, and say whether they are gone: a library's globals may still hold one.

        Wait until every rank has finished with them, as gloo drops what it has yet to deliver.
        """
        remaining = weakref.WeakSet(groups)
        while groups:
            dist.destroy_process_group(groups.pop())
        if self._device.type == "cuda":  # the caches are per thread
            self._in_backward_thread(torch_private.clear_dtensor_caches)
        torch_private.release_destroyed_groups()
        gc.collect()  # a group keeps its sockets and threads while a dead mesh refers to it
        return not remaining

    def _in_backward_thread(self, function: Callable[[], None]) -> None:
        result = torch.zeros((), device=self._device, requires_grad=True) * 1
        result.register_hook(lambda _: function())
        result.backward()

    def _read(self) -> dict[str, Any]:
        return {name: _readable(get) for name, (get, _) in self._switches.items()}
