"""What this machine has, and where ranks go on it. Found without importing torch."""

from __future__ import annotations

import json
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from parcheck.errors import UsageError

GIB = 1 << 30
# What an idle rank takes, rounded up to leave its test some room.
HOST_BYTES = {"cpu": GIB // 4, "cuda": GIB}
GPU_BYTES = 3 * GIB // 2
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int


@dataclass(frozen=True)
class Devices:
    """The device that ranks compute on, and the GPUs if it is CUDA."""

    device: str
    gpus: tuple[Gpu, ...] = ()

    @property
    def backend(self) -> str:
        return "nccl" if self.device == "cuda" else "gloo"

    def describe(self, worlds: Iterable[int] = ()) -> str:
        if self.device == "cpu":
            return "gloo on CPU"
        count = len(self.gpus)
        cards = f"{count} {self.gpus[0].name}"
        sharing = {world > count for world in worlds}
        if sharing == {True}:
            return f"NCCL, ranks share {cards}"
        if sharing == {False}:
            return f"NCCL, a GPU per rank of {cards}"
        return f"NCCL on {cards}: a GPU per rank up to world {count}, shared above"

    def largest_world(self) -> int:
        """How many ranks the memory holds."""
        most = memory() // HOST_BYTES[self.device]
        if self.gpus:
            each = max(1, min(gpu.memory for gpu in self.gpus) // GPU_BYTES)
            most = min(most, each * len(self.gpus))
        return max(1, most)

    def require_room(self, world: int) -> None:
        if world > (most := self.largest_world()):
            has = f"{memory() / GIB:.0f} GiB"
            if self.gpus:
                has += f", and {sum(gpu.memory for gpu in self.gpus) / GIB:.0f} GiB on GPUs"
            raise UsageError(
                f"world {world} is too large for this machine's memory ({has}): "
                f"choose a world from 1 to {most}"
            )

    def environment(self, rank: int, world: int, gpus: Sequence[int]) -> dict[str, str]:
        """What a rank needs in order to reach its peers, all on this machine."""
        variables = {"GLOO_SOCKET_IFNAME": LOOPBACK}
        if self.device == "cuda":
            variables["NCCL_SOCKET_IFNAME"] = LOOPBACK
            if world > len(gpus):
                variables |= shared_gpu_environment(rank)
        return variables


def shared_gpu_environment(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU unless it takes them to be on different hosts."""
    return {"NCCL_HOSTID": f"parcheck-rank-{rank}", "NCCL_IB_DISABLE": "1"}


def find_devices(device: str) -> Devices:
    """The devices for --device auto, cpu or cuda."""
    if device == "cpu":
        return Devices("cpu")
    if found := gpus():
        return Devices("cuda", found)
    if device == "cuda":
        why = "no GPU is visible" if torch_has_cuda() else "this torch was built without CUDA"
        raise UsageError(f"device cuda needs a GPU, and {why}: choose cpu or auto")
    return Devices("cpu")


def gpus() -> tuple[Gpu, ...]:
    return _probe(os.environ.get("CUDA_VISIBLE_DEVICES")) if torch_has_cuda() else ()


@cache
def _probe(visible: str | None) -> tuple[Gpu, ...]:
    # In a process of its own: one that has asked the driver anything cannot fork and use CUDA.
    script = Path(__file__).with_name("driver.py")
    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", str(script)], capture_output=True, timeout=120, check=True
        )
    except subprocess.SubprocessError as error:
        raise UsageError(f"the CUDA driver did not answer ({error}): choose device cpu") from None
    return tuple(Gpu(*gpu) for gpu in json.loads(answer.stdout))


@cache
def torch_has_cuda() -> bool:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError("torch is not installed: pip install torch")
    version = Path(spec.origin).with_name("version.py").read_text()
    return re.search(r"^cuda\b.*=\s*['\"]\d", version, re.MULTILINE) is not None


@cache
def cores() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


@cache
def memory() -> int:
    """Bytes of memory: the container's limit where there is one."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def describe() -> str:
    return f"{platform.system()} {platform.machine()}, {cores()} cores, {memory() / GIB:.0f} GiB"
