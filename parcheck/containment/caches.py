"""The caches of compilers and libraries. A script may add to them, and do nothing else for real.

They hold more than can be made again: a model in Hugging Face's cache may be the only copy.
"""

from __future__ import annotations

import getpass
import os
import shutil
import tempfile
from contextlib import suppress

from parcheck.containment import places
from parcheck.containment.rules import is_within

_IN_USER_CACHE = ("huggingface", "torch", "torch_extensions", "flashinfer", "matplotlib")
_IN_HOME = ("~/.triton", "~/.nv", "~/.cupy", "~/.tilelang")
_VARIABLES = (
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_MODULES_CACHE",
    "NUMBA_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TIKTOKEN_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_HOME",
    "TRITON_CACHE_DIR",
)


def of_inductor() -> str:
    """Where torch's compiler keeps its cache, before a run's TMPDIR could change that."""
    name = f"uid_{os.getuid()}"
    with suppress(KeyError, OSError):
        name = getpass.getuser()
    default = os.path.join(tempfile.gettempdir(), f"torchinductor_{name}")
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default


def find(named: places.NamedPaths) -> tuple[list[str], list[str]]:
    """The caches that keep what is added for good, and those that keep it until the command ends.

    The user's cache folder as a whole is of the second kind, as some trainers save checkpoints
    there. A cache that holds the project, or a path among its arguments, is treated as no cache.
    """
    everything = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    known = [of_inductor(), *filter(None, map(os.environ.get, _VARIABLES)), *_IN_HOME]
    known = places.resolved([*known, *(f"{everything}/{name}" for name in _IN_USER_CACHE)])
    usual = places.usual()
    caches = [
        cache
        for cache in places.resolved([everything, *known])
        if cache not in usual and not _holds(cache, usual + named.arguments)
    ]
    for_good = [cache for cache in caches if cache in known and not _holds(cache, named.constants)]
    return for_good, [cache for cache in caches if cache not in for_good]


def add_new_files(layer: str, cache: str) -> None:
    """Give the real cache the files that it lacks. Each appears whole, and replaces none."""
    for folder, subfolders, files in os.walk(layer):
        for name in files + subfolders:
            source = os.path.join(folder, name)
            target = cache + source.removeprefix(layer)
            is_content = os.path.isfile(source) or os.path.islink(source)
            if is_content and not name.endswith("lock") and not os.path.lexists(target):
                with suppress(OSError):
                    _add(source, target)


def _add(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # it is on another disk
        with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as beside:
            draft = shutil.copy2(source, f"{beside}/draft", follow_symlinks=False)
            os.link(draft, target, follow_symlinks=False)


def _holds(cache: str, paths: list[str]) -> bool:
    return any(path != cache and is_within(path, [cache]) for path in paths)
