"""Who made a call: the line to show, and whose code it is."""

from __future__ import annotations

import os
import sysconfig
from enum import IntEnum, auto
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from parcheck import torch_private

_TORCH = str(Path(torch.__file__).parent) + os.sep
_PARCHECK = str(Path(__file__).parents[2]) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_STARTED_IN = os.getcwd() + os.sep


class Owner(IntEnum):
    PLUMBING = auto()  # only passes the call on
    TORCH = auto()
    HARNESS = auto()
    LIBRARY = auto()
    USER = auto()


_PLUMBING, _USER = Owner.PLUMBING, Owner.USER
_RedOpType: Any = torch.distributed.ReduceOp.RedOpType


class Origin(NamedTuple):
    site: str
    owner: Owner  # of the code that called torch.distributed
    function: str  # the outermost of its functions; empty if the call came by way of C++
    reduce: int | None  # its reduce op, if at hand: asking the dispatcher's is ten times as slow


@cache
def owner_of(file: str) -> Owner:
    if file.startswith(_TORCH):
        passes_on = file.endswith((torch_private.C10D_FILE, "c10d_logger.py", "overrides.py"))
        return Owner.PLUMBING if passes_on else Owner.TORCH
    if file.startswith(_PARCHECK):
        part = file.removeprefix(_PARCHECK).split(os.sep)[0]
        if part in ("watch", "torch_private.py"):
            return Owner.PLUMBING
        return Owner.USER if part in ("kernels", "catalogue", "bundled") else Owner.HARNESS
    if file.endswith("typing_extensions.py") or file.startswith("<frozen"):
        return Owner.PLUMBING
    if f"{os.sep}_pytest{os.sep}" in file or f"{os.sep}pluggy{os.sep}" in file:
        return Owner.HARNESS
    if f"-packages{os.sep}" in file:
        return Owner.LIBRARY
    return Owner.PLUMBING if file.startswith(_STANDARD) else Owner.USER


@cache
def short(file: str) -> str:
    return file.rpartition(f"-packages{os.sep}")[2].removeprefix(_STARTED_IN)


def _line(frame: FrameType) -> str:
    return f"{short(frame.f_code.co_filename)}:{frame.f_lineno}"


def origin(frame: FrameType | None) -> Origin:
    """The innermost line of the user's, with the line of the library that acted for it, if any."""
    function, reduce, inner, caller = "", None, "", None
    if frame is not None and frame.f_code.co_filename == torch_private.C10D_FILE:
        function = frame.f_code.co_name
        op: Any = frame.f_locals.get("op") if "reduce" in function else None
        if type(op) is _RedOpType:
            reduce = int(op)
    while frame is not None:
        code = frame.f_code
        file = code.co_filename
        owner = owner_of(file)
        if owner is _PLUMBING or code.co_name == "__torch_function__":
            if function and caller is None and file == torch_private.C10D_FILE:
                function = code.co_name
        elif owner is _USER:
            site = f"{inner} from {_line(frame)}" if inner else _line(frame)
            return Origin(site, caller or owner, function, reduce)
        else:
            caller = caller or owner
            if not inner and owner is not Owner.HARNESS and not _is_wrapper(file):
                inner = _line(frame)
        frame = frame.f_back
    site = inner or "a line outside the test's code"
    return Origin(site, caller or Owner.TORCH, function, reduce)


def user_variables(frame: FrameType | None) -> list[Any]:
    """The locals of the user's innermost function."""
    while frame is not None and owner_of(frame.f_code.co_filename) is not Owner.USER:
        frame = frame.f_back
    return [] if frame is None else list(frame.f_locals.values())


@cache
def _is_wrapper(file: str) -> bool:
    """Whether every call passes through this file, so that its line would say nothing."""
    name = short(file).replace(os.sep, "/")
    if name.startswith("torch/"):
        telling = ("torch/distributed/", "torch/nn/parallel/")
        return not name.startswith(telling) or "_functional_collectives" in name
    return name.startswith(("deepspeed/comm/", "deepspeed/utils/"))
