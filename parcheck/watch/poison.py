"""Fills the memory that `empty` and its kin hand out, since fresh pages happen to hold zeros."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from parcheck.hooks import frames, torch_private
from parcheck.layouts.strides import POISON
from parcheck.watch import recorder
from parcheck.watch.recording import operations

# As int32: the CPU allocator's, its negative, and ours. A CPU's arithmetic hands a NaN's bits on.
_PATTERNS = (0x7FEDBEEF, 0x7FEDBEEF - 2**31, -1)
_LONGEST_WAIT = 1.0  # seconds


@contextmanager
def on_cpu(is_on: bool = True) -> Iterator[None]:
    """Have torch's CPU allocator fill each block, for compiled code and extensions too."""
    switch = torch_private.cpu_junk_fill()
    before, switch.value = switch.value, is_on
    try:
        yield
    finally:
        switch.value = before


@contextmanager
def everywhere() -> Iterator[None]:
    """Poison a GPU's memory as well. Its allocator has no such switch, so each operation pays."""
    with ExitStack() as stack:
        stack.enter_context(on_cpu())
        if torch.cuda.is_initialized():
            stack.enter_context(operations.on_uninitialised(fill))
        yield


def fill(tensor: Tensor, device: str = "cuda") -> None:
    """Poison a new tensor on this kind of device, unless torch or parcheck itself asked for it."""
    if type(tensor) is not Tensor or tensor.device.type != device:
        return
    is_users = frames.owner_of(frames.caller(sys._getframe())) >= frames.Owner.LIBRARY
    if not is_users or not torch_private.is_ordinary(tensor):
        return
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(POISON)
    if tensor.is_cuda and recorder.has_several_streams():
        # Another stream may write to it next, and the poison must not land on top of that. The
        # wait is bounded, as a kernel ahead of it may be waiting for what this thread does next.
        stream = torch.cuda.current_stream(tensor.device)
        deadline = time.monotonic() + _LONGEST_WAIT
        while not torch_private.is_idle(stream) and time.monotonic() < deadline:
            time.sleep(0)


def holds_poison(tensor: Tensor) -> bool:
    """Whether some NaN is known to be poison. Only float32 has the bits to tell."""
    if tensor.dtype != torch.float32:
        return False
    return any(bool((tensor.view(torch.int32) == each).any()) for each in _PATTERNS)
