"""What the ranks compute on, and how many of them fit. Found without importing torch."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from parcheck import codec
from parcheck.errors import UsageError
from parcheck.launch import machine
from parcheck.launch.machine import GIB

# What a rank takes for a small test, rounded up. A larger world cannot start.
IDLE_HOST_BYTES = {"cpu": 96 << 20, "cuda": GIB}
IDLE_GPU_BYTES = 3 * GIB // 2
# What a rank may be holding on to after its tests, which limits how many are kept warm.
WARM_HOST_BYTES = GIB // 4

_PROHIBITED, _EXCLUSIVE_PROCESS = 2, 3  # compute modes
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # CUDA's errors
_WAY_OUT = "To run on the CPU instead, choose device cpu"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    uuid: str = ""
    compute_mode: int = 0


@dataclass(frozen=True)
class Survey:
    """What the CUDA driver says."""

    code: int | None = None  # from cuInit; None if there is no driver library
    problem: str = ""
    version: int = 0  # 12040 for a driver that supports CUDA up to 12.4
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class Devices:
    device: str  # "cpu" or "cuda"
    gpus: tuple[Gpu, ...] = ()
    why_cpu: str = ""  # on a machine that has a GPU, when the CPU was not asked for

    @property
    def is_exclusive(self) -> bool:
        """Whether a GPU admits one process at a time."""
        return any(gpu.compute_mode == _EXCLUSIVE_PROCESS for gpu in self.gpus)

    def describe(self, worlds: Iterable[int] = ()) -> str:
        if self.device == "cpu":
            return "gloo on CPU" + (f" ({self.why_cpu})" if self.why_cpu else "")
        count = len(self.gpus)
        cards = f"{count} {self.gpus[0].name}"
        sharing = {world > count for world in worlds}
        if sharing == {False} or self.is_exclusive:
            return f"NCCL, a GPU per rank of {cards}"
        if sharing == {True}:
            return f"NCCL, ranks share {cards}"
        return f"NCCL on {cards}: a GPU per rank up to world {count}, shared above"

    def largest_world(self) -> int:
        """How many ranks the memory holds."""
        most = machine.memory() // IDLE_HOST_BYTES[self.device]
        if self.gpus:
            each = max(1, min(gpu.memory for gpu in self.gpus) // IDLE_GPU_BYTES)
            most = min(most, each * len(self.gpus))
        return max(1, most)

    def warm_ranks(self) -> int:
        """How many ranks may be alive at once. Idle ones must leave half the memory to the busy."""
        if self.is_exclusive:
            return 0  # every pool has a rank on the first GPU
        return min(self.largest_world(), machine.memory() // WARM_HOST_BYTES) // 2

    def require_room(self, world: int) -> None:
        if self.is_exclusive and world > len(self.gpus):
            raise UsageError(
                f"world {world} needs ranks to share a GPU, which exclusive-process mode forbids: "
                f"choose a world from 1 to {len(self.gpus)}, or device cpu"
            )
        if world > (most := self.largest_world()):
            has = f"{machine.memory() / GIB:.0f} GiB"
            if self.gpus:
                has += f", and {sum(gpu.memory for gpu in self.gpus) / GIB:.0f} GiB on GPUs"
            raise UsageError(
                f"world {world} is too large for this machine's memory ({has}): "
                f"choose a world from 1 to {most}"
            )


def find_devices(wanted: str) -> Devices:
    """For --device auto, cpu or cuda. A GPU that is there but cannot be used is an error."""
    if wanted == "cpu":
        return Devices("cpu")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # People hide their GPUs with "" or -1, and Slurm with "NoDevFiles".
    hidden = visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible)
    cuda, rocm = torch_built_for("cuda"), torch_built_for("hip")
    if rocm and (wanted == "cuda" or not hidden):
        raise UsageError(
            f"this torch is a ROCm build ({rocm}), and ROCm is not supported. {_WAY_OUT}"
        )
    if cuda and not hidden and (gpus := _usable_gpus(cuda, visible)):
        return Devices("cuda", gpus)
    why = "no GPU is visible" if cuda else "this torch was built without CUDA"
    if wanted == "cuda":
        raise UsageError(f"device cuda needs a GPU, and {why}: choose cpu or auto")
    return Devices("cpu", why_cpu=why if has_gpu_files() and not hidden else "")


def _usable_gpus(cuda: str, visible: str | None) -> tuple[Gpu, ...]:
    survey = _survey(visible)
    problem = survey.problem
    if survey.code in (None, _STUB_LIBRARY) and not has_gpu_files():
        return ()
    if survey.code == _NO_DEVICE:
        if visible is None or not has_gpu_files():
            return ()  # a scheduler that grants no GPU still shows their files
        problem = f"CUDA_VISIBLE_DEVICES={visible} names none that this process may use"
    # A driver runs every CUDA of its own major version, and the earlier ones.
    elif not problem and survey.version // 1000 < int(cuda.partition(".")[0]):
        major, minor = divmod(survey.version // 10, 100)
        problem = (
            f"the driver supports CUDA up to {major}.{minor} and this torch was built for CUDA "
            f"{cuda}. Update the driver, or install a torch that was built for it"
        )
    elif any(gpu.compute_mode == _PROHIBITED for gpu in survey.gpus):
        problem = "its compute mode is 'prohibited'"
    if problem:
        raise unusable_gpu(problem)
    return survey.gpus


def unusable_gpu(problem: str) -> UsageError:
    return UsageError(f"the GPU cannot be used: {problem}. {_WAY_OUT}")


def has_gpu_files() -> bool:
    """Whether the kernel has an NVIDIA GPU, whatever the libraries say."""
    return any(Path("/dev").glob("nvidia[0-9]*"))


@cache
def _survey(visible: str | None) -> Survey:
    # In a process of its own: one that has asked the driver anything cannot fork and use CUDA.
    script = Path(__file__).with_name("driver.py")
    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", str(script)], capture_output=True, timeout=120, check=True
        )
    except subprocess.SubprocessError as error:
        raise unusable_gpu(f"the CUDA driver did not answer ({error})") from None
    return codec.decode(Survey, json.loads(answer.stdout))


@cache
def torch_built_for(platform: str) -> str:
    """The version of "cuda" or "hip" that the installed torch was built for, if any."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError("torch is not installed: pip install torch")
    source = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(rf"^{platform}\b.*=\s*['\"](\d[^'\"]*)", source, re.MULTILINE)
    return found[1] if found else ""
