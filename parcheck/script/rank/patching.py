"""Ways to get between a script and what it calls."""

from __future__ import annotations

import builtins
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

from parcheck import torch_private

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]) + "/", "<")
_awaited: list[tuple[str, Callable[[Any], None]]] = []


def wrap(owners: Any, name: str, around: Callable[..., Any]) -> None:
    """Send calls through `around(original, ...)`. A list is of modules that export the name."""
    first, *others = owners if isinstance(owners, list) else [owners]
    torch_private.wrap(first, name, around)
    for other in others:
        setattr(other, name, getattr(first, name))


def named_arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments, all by name, to be changed and passed on."""
    return inspect.signature(function).bind(*args, **kwargs).arguments


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch(module)` as soon as the script has imported it, if it ever does."""
    if not _awaited:
        builtins.__import__ = _followed_by_patches(builtins.__import__)
    _awaited.append((name, patch))
    _patch_imported()


def _followed_by_patches(original: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    def import_and_patch(*args: Any, **kwargs: Any) -> ModuleType:
        module = original(*args, **kwargs)
        _patch_imported()
        return module

    return import_and_patch


def _patch_imported() -> None:
    for at, (name, patch) in enumerate(_awaited):
        module = sys.modules.get(name)
        if module and not getattr(module.__spec__, "_initializing", False):
            _awaited[at] = ("", patch)
            patch(module)


@cache
def is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or "-packages/" in file)


def users_frames() -> Iterator[FrameType]:
    """The script's own frames on this thread's stack, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if is_users(frame.f_code.co_filename):
            yield frame


def users_line() -> str:
    frame = next(users_frames(), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def is_torchs(file: str, part: str = "") -> bool:
    """By where torch is installed, since any folder may be named after it."""
    return file.startswith(f"{torch.__path__[0]}/{part}")


def caller() -> str:
    """Within a wrapper: the file that made the call."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES[1]):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else "<unknown>"
