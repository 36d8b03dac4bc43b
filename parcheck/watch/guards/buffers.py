"""A missing wait() fails every time, not when the race is lost.

On the CPU an async call runs on copies, and the user's result holds NaN until it is waited for.
On a GPU nothing is overwritten or copied back: correct code may rely on stream order there.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from parcheck.hooks import frames, torch_private
from parcheck.watch.guards.regions import AddressRange
from parcheck.watch.ops import Collective
from parcheck.watch.recording import operations

_POISON = 0xFF  # in every byte: a NaN in each floating type
_MOVERS = ("all_gather", "gather", "scatter")  # an input that lies in their output keeps its value

# Plain memory operations are out of autograd's sight, compare NaNs, and cost a tenth of torch's.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _Buffer:
    """One of the user's tensors, from the call to its wait. Only dense ones are guarded."""

    __slots__ = ("copy", "guarded", "place", "region", "size", "storage", "tensor", "version")

    def __init__(self, tensor: torch.Tensor):
        self.tensor = tensor
        is_plain = tensor.layout is torch.strided and not tensor.is_conj() and not tensor.is_neg()
        self.region = AddressRange.of(tensor) if is_plain else AddressRange(0, 0)
        self.size = self.region.end - self.region.start
        self.guarded = 0 < self.size == tensor.nbytes and not self.region.shape
        self.copy: torch.Tensor | None = None
        self.version: int | None = None
        if self.guarded:
            self.storage = tensor.untyped_storage()
            self.place = (self.storage.data_ptr(), self.storage.nbytes())

    def stand_in(self) -> torch.Tensor:
        if not self.guarded:
            return self.tensor
        self.copy = (self.tensor.detach() if self.tensor.requires_grad else self.tensor).clone()
        return self.copy

    def restore(self) -> None:
        if self.copy is not None and self.is_present():
            ctypes.memmove(self.region.start, self.copy.data_ptr(), self.size)

    def is_present(self) -> bool:
        """False once its storage was freed or moved under it."""
        return self.place == (self.storage.data_ptr(), self.storage.nbytes())

    def is_whole(self) -> bool:
        """If not, its version also counts writes to the rest of its base."""
        return self.size == self.place[1]

    def has_new_version(self) -> bool:
        return torch_private.version(self.tensor) != self.version

    def is_poisoned(self) -> bool:
        start = self.region.start
        first = ctypes.c_uint8.from_address(start).value
        return first == _POISON and not _memcmp(start, start + 1, self.size - 1)


class AsyncBuffers:
    """The buffers of one async call, from the call to its wait."""

    def __init__(self, collective: Collective, fail: Callable[[str], NoReturn]):
        self.call = collective.call
        self.by_user = collective.origin.owner is frames.Owner.USER
        self.runs_on_copies = collective.device.type == "cpu" and self.call.stream is None
        self._fail = fail
        # An output's version also rises by mark_dirty, and when gloo's thread fills a CUDA tensor.
        alone = self.runs_on_copies or self.call.stream is not None
        self._versions_tell = alone and not torch_private.in_custom_forward()
        in_place = collective.in_place and collective.outputs
        # gloo's reduce uses every rank's tensor as scratch space.
        scratch = self.call.op == "reduce" and self.call.stream is None
        self._inputs = [] if in_place or scratch else [_Buffer(t) for t in collective.inputs]
        self._outputs = [_Buffer(tensor) for tensor in collective.outputs]
        self._filled = [buffer for buffer in self._outputs if buffer.guarded]
        inside = [
            i for i in self._inputs if any(i.region.overlaps(o.region) for o in self._outputs)
        ]
        self._kept = inside if collective.op.family in _MOVERS else []
        self._sent = [buffer for buffer in self._inputs if buffer.guarded and buffer not in inside]
        self.storages = {buffer.place[0] for buffer in self._filled}

    def start(self, collective: Collective) -> Any:
        if self.runs_on_copies:
            inputs = [buffer.stand_in() for buffer in self._inputs]
            result = collective.run_on(inputs, [buffer.stand_in() for buffer in self._outputs])
            for buffer in self._filled:
                ctypes.memset(buffer.region.start, _POISON, buffer.size)
            for buffer in self._kept:
                buffer.restore()
        else:
            result = collective.run()
            for buffer in self._sent:
                if not buffer.is_whole():
                    buffer.stand_in()
        for buffer in (*self._sent, *self._filled):  # only now: the call itself may write
            buffer.version = torch_private.version(buffer.tensor)
        return result

    def holds(self, region: AddressRange, *, wholly: bool = False) -> bool:
        if any(region.within(buffer.region) for buffer in self._kept):
            return False
        meets = region.within if wholly else region.overlaps
        return any(meets(buffer.region) for buffer in self._filled)

    def used(self, how: str) -> NoReturn:
        __tracebackhide__ = True
        headline = f"the result of {self.call.op} was used before wait()"
        self._fail(
            self.message(
                headline, f"  used      by {operations.what(how)}() {operations.where()}\n"
            )
        )

    def message(self, headline: str, detail: str = "") -> str:
        return (
            f"{headline}\n"
            f"  call      {self.call} {self.call.where}\n{detail}"
            "  cause     until wait() returns, a call's tensors belong to the backend.\n"
            "            Keep the handle and wait for it first."
        )

    def was_written(self) -> bool | torch.Tensor:
        """On a GPU the answer may be a tensor, to be read when that can block nothing."""
        for buffer in () if self._kept else self._filled:
            if self._versions_tell and buffer.is_whole() and buffer.has_new_version():
                return True
            if self.runs_on_copies and buffer.is_present() and not buffer.is_poisoned():
                return True
        verdicts = []
        for buffer in self._sent:
            if buffer.copy is None:
                if buffer.has_new_version():
                    return True
            elif not buffer.is_present():
                continue
            elif self.runs_on_copies:
                if _memcmp(buffer.region.start, buffer.copy.data_ptr(), buffer.size):
                    return True
            elif buffer.has_new_version() and self._is_comparable(buffer):
                now, then = buffer.tensor, buffer.copy
                verdicts.append(((now != then) & (then == then)).any())
        return torch.stack(verdicts).any() if verdicts else False

    def _is_comparable(self, buffer: _Buffer) -> bool:
        on_own_stream = torch_private.current_stream(buffer.tensor.device) == self.call.stream
        return on_own_stream and AddressRange.of(buffer.tensor) == buffer.region

    def deliver(self) -> None:
        """The call is complete: put its result where the user expects it."""
        if self.runs_on_copies:
            for buffer in self._filled:
                buffer.restore()

    def originals(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        buffers = (*self._inputs, *self._outputs)
        originals = {b.copy.data_ptr(): b.tensor for b in buffers if b.copy is not None}
        return [originals.get(tensor.data_ptr(), tensor) for tensor in tensors]
