"""Who made a call: the line to show, and whose code it is."""

from __future__ import annotations

import itertools
import json
import os
import re
import sysconfig
from enum import IntEnum, auto
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from parcheck import torch_private

_TORCH = str(Path(torch.__file__).parent) + os.sep
_PARCHECK = str(Path(__file__).parents[2]) + os.sep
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
NOWHERE = "a line outside the test's code"
BATCH_FUNCTION = "batch_isend_irecv"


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
        return Owner.PLUMBING if file.endswith(_PASSING_ON) else Owner.TORCH
    if file.startswith(_PARCHECK):
        part = file.removeprefix(_PARCHECK).split(os.sep)[0]
        if part in ("watch", "script", "torch_private.py") or file.endswith("interception.py"):
            return Owner.PLUMBING
        return Owner.USER if part in ("kernels", "catalogue", "bundled") else Owner.HARNESS
    if file.endswith("typing_extensions.py") or file.startswith("<frozen"):
        return Owner.PLUMBING
    if f"{os.sep}_pytest{os.sep}" in file or f"{os.sep}pluggy{os.sep}" in file:
        return Owner.HARNESS
    if _INSTALLED in file:
        folder, _, inside = file.rpartition(_INSTALLED)
        is_library = _is_published(folder + _INSTALLED, inside.split(os.sep)[0])
        return Owner.LIBRARY if is_library else Owner.USER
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


@cache
def short(file: str) -> str:
    return file.rpartition(_INSTALLED)[2].removeprefix(_STARTED_IN)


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
        elif type(op) is torch.distributed.ReduceOp:
            reduce = int(op.op)  # type: ignore[attr-defined]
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
    return Origin(inner or NOWHERE, caller or Owner.TORCH, function, reduce)


def caller(frame: FrameType | None) -> str:
    """The innermost file that does more than pass a call on."""
    while frame is not None and owner_of(frame.f_code.co_filename) is _PLUMBING:
        frame = frame.f_back
    return _TORCH if frame is None else frame.f_code.co_filename


def place_in_batch(frame: FrameType | None) -> int:
    """Counts the calls of the batch_isend_irecv that is running, and keeps the count with it."""
    while frame is not None and frame.f_code.co_name != BATCH_FUNCTION:
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    variables["calls so far"] = place = variables.get("calls so far", 0) + 1
    return int(place)


@cache
def _is_wrapper(file: str) -> bool:
    """Whether every call passes through this file, so that its line would say nothing."""
    name = short(file).replace(os.sep, "/")
    if name.startswith("torch/"):
        telling = ("torch/distributed/", "torch/nn/parallel/")
        return not name.startswith(telling) or "_functional_collectives" in name
    return name.startswith(("deepspeed/comm/", "deepspeed/utils/"))
