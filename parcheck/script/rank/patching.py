"""Ways to get between a script and what it calls."""

from __future__ import annotations

import inspect
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from parcheck.hooks import patches

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]) + "/", "<")
named_arguments, when_imported = patches.named_arguments, patches.when_imported


def wrap(owners: Any, name: str, around: Callable[..., Any]) -> None:
    first, *others = owners if isinstance(owners, list) else [owners]
    patches.wrap(first, name, around, *others)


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
