"""The caches of compilers and libraries. A script may add to them, and do nothing else for real.

They hold more than can be made again: a model in Hugging Face's cache may be the only copy.
"""

from __future__ import annotations

import getpass
import os
import shutil
import tempfile
from contextlib import suppress

from parcheck.containment.rules import is_within

_IN_USER_CACHE = ("huggingface", "torch", "torch_extensions", "flashinfer", "matplotlib")
_IN_HOME = (".triton", ".nv", ".cupy", ".tilelang")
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


def known(apart_from: list[str]) -> list[str]:
    """The folders that are known to be caches, unless one holds any of these places."""
    paths = [of_inductor(), *filter(None, map(os.environ.get, _VARIABLES))]
    paths += [f"{_user_cache()}/{name}" for name in _IN_USER_CACHE]
    paths += [f"~/{name}" for name in _IN_HOME]
    return _without(apart_from, paths)


def likely(apart_from: list[str]) -> list[str]:
    """The folder of all other caches. Some trainers keep their checkpoints there too."""
    return _without(apart_from, [_user_cache()])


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


def _user_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def _without(places: list[str], paths: list[str]) -> list[str]:
    caches = {os.path.realpath(os.path.expanduser(path)) for path in paths}
    return sorted(c for c in caches if not any(is_within(place, [c]) for place in places))
