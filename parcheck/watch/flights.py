"""A missing wait() fails every time, not when the race is lost.

On the CPU an async call runs on copies, and the user's result holds NaN until it is waited for.
On a GPU nothing is copied back or overwritten: correct code may rely on stream order there.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from parcheck.watch import private, sites, traps
from parcheck.watch.ops import Collective
from parcheck.watch.traps import Span

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The largest integer of each width is also a NaN in every floating type.
_POISON = {size: torch.iinfo(dtype).max for size, dtype in _INTEGERS.items()}
_MOVERS = ("all_gather", "gather", "scatter")  # an input that lies in their output keeps its value


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, out of autograd's sight and comparable even where it holds NaN."""
    return tensor.data.view(_INTEGERS[tensor.itemsize])


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


class _Buffer:
    """One of the user's tensors, for the length of a flight."""

    def __init__(self, tensor: torch.Tensor):
        self.tensor = tensor
        self.span = Span.of(tensor)
        plain = self.span.dense and not tensor.is_conj() and not tensor.is_neg()
        self.guarded = plain and tensor.itemsize in _INTEGERS
        self.copy: torch.Tensor | None = None
        if self.guarded:
            self.bits = _bits(tensor)
            self.version = private.version(tensor)
            self.whole = _is_whole(tensor)

    def keep_copy(self) -> torch.Tensor:
        if not self.guarded:
            return self.tensor
        self.copy = self.tensor.data.clone()
        return self.copy

    @property
    def present(self) -> bool:
        """False once its storage was freed or moved under it."""
        storage = self.bits.untyped_storage()
        return 0 < storage.data_ptr() <= self.span.start <= storage.data_ptr() + storage.nbytes()

    @property
    def maybe_written(self) -> bool:
        return private.version(self.tensor) != self.version


class Flight:
    """The buffers of one async call, from the call to its wait."""

    def __init__(self, collective: Collective, fail: Callable[[str], NoReturn]):
        self.call = collective.call
        self.by_user = collective.origin.owner is sites.Owner.USER
        self._fail = fail
        self._outputs = [_Buffer(tensor) for tensor in collective.outputs]
        in_place = collective.in_place and collective.outputs
        # gloo's reduce uses every rank's tensor as scratch space.
        scratch = self.call.op == "reduce" and self.call.stream is None
        self._inputs = [] if in_place or scratch else [_Buffer(t) for t in collective.inputs]
        inside = [i for i in self._inputs if any(i.span.touches(o.span) for o in self._outputs)]
        self._kept = inside if collective.op.family in _MOVERS else []
        self._watched = [i for i in self._inputs if i.guarded and i not in inside]
        self._poisoned: list[_Buffer] = []
        self._originals: dict[int, torch.Tensor] = {}
        self.storages = {b.bits.untyped_storage().data_ptr() for b in self._outputs if b.guarded}

    def start(self, collective: Collective) -> Any:
        if all(buffer.tensor.is_cpu for buffer in (*self._inputs, *self._outputs)):
            inputs = [buffer.keep_copy() for buffer in self._inputs]
            result = collective.run_on(inputs, [buffer.keep_copy() for buffer in self._outputs])
            self._poison()
        else:
            result = collective.run()
            for buffer in self._watched:
                if not buffer.whole:  # its version also counts writes to the rest of its base
                    buffer.keep_copy()
        for buffer in self._outputs:
            if buffer.guarded:
                traps.set_on(buffer.tensor, self)
                if (base := private.base(buffer.tensor)) is not None:
                    traps.set_on(base, self)
        return result

    def _poison(self) -> None:
        buffers = (*self._inputs, *self._outputs)
        self._originals = {b.copy.data_ptr(): b.tensor for b in buffers if b.copy is not None}
        self._poisoned = [buffer for buffer in self._outputs if buffer.guarded]
        with torch.inference_mode():
            for buffer in self._poisoned:
                buffer.bits.fill_(_POISON[buffer.bits.itemsize])
            for buffer in self._kept:
                if buffer.copy is not None:
                    buffer.bits.copy_(_bits(buffer.copy))

    def holds(self, span: Span, *, wholly: bool = False) -> bool:
        if any(span.within(buffer.span) for buffer in self._kept):
            return False
        meets = span.within if wholly else span.touches
        return any(buffer.guarded and meets(buffer.span) for buffer in self._outputs)

    def used(self, how: str) -> NoReturn:
        site = sites.origin(sys._getframe()).site
        headline = f"the result of {self.call.op} was used before wait()"
        self._fail(self.message(headline, f"  used      by {how}() at {site}\n"))

    def message(self, headline: str, detail: str = "") -> str:
        return (
            f"{headline}\n"
            f"  call      {self.call} {self.call.where}\n{detail}"
            "  cause     until wait() returns, a call's tensors belong to the backend.\n"
            "            Keep the handle and wait for it first."
        )

    @property
    def overwritten_message(self) -> str:
        return self.message(f"a buffer of {self.call.op} was changed before wait()")

    def was_written(self) -> bool | torch.Tensor:
        """On a GPU the answer may be a tensor, to be read when that can block nothing."""
        verdicts = []
        for buffer in self._watched:
            if buffer.copy is None or not buffer.present:
                if buffer.whole and buffer.maybe_written:
                    return True
            elif buffer.bits.is_cpu:
                if not torch.equal(buffer.bits, _bits(buffer.copy)):
                    return True
            elif buffer.maybe_written and self._on_own_stream(buffer):
                verdicts.append((buffer.bits != _bits(buffer.copy)).any())
        if not self._kept:
            if any(b.guarded and b.whole and b.maybe_written for b in self._outputs):
                return True
            for buffer in self._poisoned:
                if buffer.present and buffer.bits.min().item() != _POISON[buffer.bits.itemsize]:
                    return True
        return torch.stack(verdicts).any() if verdicts else False

    def _on_own_stream(self, buffer: _Buffer) -> bool:
        return private.current_stream(buffer.bits.device) == self.call.stream

    def deliver(self) -> None:
        """The call is complete: put its result where the user expects it."""
        poisoned, self._poisoned = self._poisoned, []
        with torch.inference_mode():
            for buffer in poisoned:
                if buffer.copy is not None and buffer.present:
                    buffer.bits.copy_(_bits(buffer.copy))

    @property
    def runs_on_copies(self) -> bool:
        return bool(self._originals)

    def originals(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [self._originals.get(tensor.data_ptr(), tensor) for tensor in tensors]
