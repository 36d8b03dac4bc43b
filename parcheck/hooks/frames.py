"""Whose code a frame is: the user's, a library's, torch's or parcheck's."""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FrameType

import torch

from parcheck.hooks import torch_private

_TORCH = str(Path(torch.__file__).parent) + os.sep
_PARCHECK = str(Path(__file__).parents[1]) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_STARTED_IN = os.getcwd() + os.sep
_INSTALLED = f"-packages{os.sep}"  # site- or dist-
_PASSING_ON = (
    torch_private.C10D_FILE,
    "c10d_logger.py",
    "overrides.py",
    *(os.path.join("cuda", name) for name in ("__init__.py", "streams.py")),
    os.path.join("accelerator", "__init__.py"),
)


class Owner(IntEnum):
    PLUMBING = auto()  # only passes the call on
    TORCH = auto()
    HARNESS = auto()
    LIBRARY = auto()
    USER = auto()


@cache
def owner_of(file: str) -> Owner:
    if file.startswith(_TORCH):
        return Owner.PLUMBING if file.endswith(_PASSING_ON) else Owner.TORCH
    if file.startswith(_PARCHECK):
        part = file.removeprefix(_PARCHECK).split(os.sep)[0]
        if part in ("watch", "script", "hooks", "engines"):
            return Owner.PLUMBING
        return Owner.USER if part in ("kernels", "catalogue", "bundled") else Owner.HARNESS
    if file.endswith("typing_extensions.py") or file.startswith("<frozen"):
        return Owner.PLUMBING
    if f"{os.sep}_pytest{os.sep}" in file or f"{os.sep}pluggy{os.sep}" in file:
        return Owner.HARNESS
    if _INSTALLED in file:
        folder, _, inside = file.rpartition(_INSTALLED)
        package = inside.split(os.sep)[0]
        if package == "wrapt":  # which calls the patches of a module that has been imported
            return Owner.PLUMBING
        return Owner.LIBRARY if _is_published(folder + _INSTALLED, package) else Owner.USER
    return Owner.PLUMBING if file.startswith(_STANDARD) else Owner.USER


@cache
def _is_published(folder: str, package: str) -> bool:
    """Whether an installer fetched this package. `pip install .` is the user's code, as `-e` is."""
    listed = re.compile(rf"^{re.escape(package)}(/|,|$)", re.MULTILINE)
    likely = metadata.distributions(name=package, path=[folder])
    for each in itertools.chain(likely, metadata.distributions(path=[folder])):
        if listed.search(each.read_text("RECORD") or each.read_text("top_level.txt") or ""):
            source = json.loads(each.read_text("direct_url.json") or "{}").get("url", "")
            # conda's packages name the folder in which they were built.
            return not source.startswith("file:") or "conda" in (each.read_text("INSTALLER") or "")
    return False


def is_torchs(file: str, part: str = "") -> bool:
    """Tell torch's files by where it is installed, since any folder may be named after it."""
    return file.startswith(_TORCH + part)


@cache
def short(file: str) -> str:
    """Name a file as in a message: from its package on, or from the working folder."""
    return file.rpartition(_INSTALLED)[2].removeprefix(_STARTED_IN)


def line_of(frame: FrameType) -> str:
    return f"{short(frame.f_code.co_filename)}:{frame.f_lineno}"


def stack(least: Owner = Owner.PLUMBING) -> Iterator[FrameType]:
    """Walk this thread's frames outwards, skipping those of an owner below `least`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if owner_of(frame.f_code.co_filename) >= least:
            yield frame
        frame = frame.f_back


def innermost_line(least: Owner) -> str:
    return next(map(line_of, stack(least)), "")


def caller(frame: FrameType | None) -> str:
    """Find the innermost file that does more than pass a call on."""
    while frame is not None and owner_of(frame.f_code.co_filename) is Owner.PLUMBING:
        frame = frame.f_back
    return _TORCH if frame is None else frame.f_code.co_filename


def patched_from() -> str:
    """Within a patch, find the file that made the call, even if it only passes one on."""
    files = (frame.f_code.co_filename for frame in stack())
    return next((file for file in files if not file.startswith(_PARCHECK)), _TORCH)
