"""Keeps torch.compile from compiling parcheck's own wrappers. It uses dynamo's private names."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def only_inlined(function: F) -> F:
    """Let dynamo trace through a function from a compiled caller, but not compile it alone."""
    with suppress(AttributeError):  # dynamo then finds out for itself that it cannot trace it
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def uncompiled(function: F) -> F:
    """Do what torch.compiler.disable does, which would spend seconds importing dynamo."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return only_inlined(function)
