"""Who made a collective call: the line to show, and the function that it called."""

from __future__ import annotations

import os
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from parcheck.hooks import torch_private
from parcheck.hooks.frames import Owner, line_of, owner_of, short

NOWHERE = "a line outside the test's code"
BATCH_FUNCTION = "batch_isend_irecv"


_PLUMBING, _USER = Owner.PLUMBING, Owner.USER
_RedOpType: Any = torch.distributed.ReduceOp.RedOpType


class Origin(NamedTuple):
    site: str
    owner: Owner  # of the code that called torch.distributed
    function: str  # the outermost of its functions; empty if the call came by way of C++
    reduce: int | None  # its reduce op, if at hand: asking the dispatcher's is ten times as slow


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
        elif owner is _USER and torch_private.is_generated(frame):
            caller = caller or owner
        elif owner is _USER:
            site = f"{inner} from {line_of(frame)}" if inner else line_of(frame)
            return Origin(site, caller or owner, function, reduce)
        else:
            caller = caller or owner
            if not inner and owner is not Owner.HARNESS and not _is_wrapper(file):
                inner = line_of(frame)
        frame = frame.f_back
    return Origin(inner or NOWHERE, caller or Owner.TORCH, function, reduce)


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
    return name.startswith(("deepspeed/comm/", "deepspeed/utils/", "triton/"))
