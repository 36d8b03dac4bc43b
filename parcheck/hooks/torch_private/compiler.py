"""Recognising what torch.compile runs and writes."""

from __future__ import annotations

import sys
from types import FrameType

import torch

INDUCTOR_KERNEL = "torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "run"
INDUCTOR_GRAPH = "torch._inductor.output_code", "CompiledFxGraph", "__call__"


def is_compiling() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def is_generated(frame: FrameType) -> bool:
    """Whether it runs code that inductor wrote, which lies in a cache and not in a package."""
    is_launcher = "grid_meta" in frame.f_globals
    return is_launcher or "torch._inductor.runtime" in str(frame.f_globals.get("__name__"))


def forget_compiled_code() -> None:
    """Compiled graphs hold the names of process groups."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()
