"""Every operation of a pass: its line, the tensors that it read, and what made those."""

from __future__ import annotations

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from parcheck.hooks import frames, torch_private
from parcheck.layouts import trees

MOST_ELEMENTS = 1 << 24  # kept of one side's pass: 64 MiB of float32
_MOST_OPERATIONS = 20_000  # a second or two, to record and to walk through
_MOST_CALLERS = 4  # an argument may be wrong some calls before it is used
_KERNELS = str(Path(__file__).parents[2] / "kernels")
# These only allocate, copy or communicate.
_PLUMBING = re.compile(
    r"(new_)?(empty|zero|one|full)s?(_like)?|to_copy|clone|copy|lift_fresh.*|scalar_tensor"
    r"|send|recv|all_?reduce|wait_tensor"
)
T = TypeVar("T")
RESULT = "result"  # stands for an operation that reads the wrong tensor


class Line(NamedTuple):
    file: str
    number: int
    function: int  # the line on which its function begins
    settings: tuple[str, ...]  # the arguments of that function that are numbers or flags

    @property
    def is_kernel(self) -> bool:
        return self.file.startswith(_KERNELS)

    @property
    def site(self) -> str:
        return f"{frames.short(self.file)}:{self.number}"


class TracedOperation(NamedTuple):
    name: str
    lines: list[Line]  # in backward, those of its forward operation
    reads: list[tuple[int, str]]  # a tensor's number, and the key of the operation that made it
    is_backward: bool
    is_view: bool

    @property
    def computes(self) -> bool:
        return not (self.is_view or _PLUMBING.fullmatch(self.name))


@dataclass
class OperationTrace:
    """A pass's operations, by keys that ranks share, and its tensors as they were when read."""

    operations: dict[str, TracedOperation] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)

    def packed(self) -> PackedTrace:
        is_double = any(each.dtype == torch.float64 for each in self.tensors)
        dtype = torch.float64 if is_double else torch.float32
        flat = [each.detach().to("cpu", dtype).flatten() for each in self.tensors]
        shapes = [list(each.shape) for each in self.tensors]
        return PackedTrace(self.operations, shapes, torch.cat([torch.zeros(0, dtype=dtype), *flat]))


@dataclass
class PackedTrace:
    """A trace for the channel, with its tensors joined: a message for each would take seconds."""

    operations: dict[str, TracedOperation]
    shapes: list[list[int]]
    flat: Tensor

    def unpacked(self) -> OperationTrace:
        parts = self.flat.split(list(map(math.prod, self.shapes)))
        return OperationTrace(self.operations, list(map(Tensor.view, parts, self.shapes)))


@dataclass
class _Storage:
    """What has happened to one shard of memory since it was last written."""

    writer: str = ""
    views: dict[Any, str] = field(default_factory=dict)  # by geometry, the operation that made it
    read: dict[Any, int] = field(default_factory=dict)  # by geometry, its number


class OperationTracer(torch_private.DispatchMode):
    """Traces a pass. A tensor is copied just before it is overwritten, when async work is done.

    With `copies` it copies each as it is read, for memory that is freed or refilled unseen. A pass
    that is too large leaves an empty recording.
    """

    def __init__(self, copies: bool = False) -> None:
        super().__init__()
        self._copies = copies
        self.recording, self._room = OperationTrace(), MOST_ELEMENTS
        self._storages: dict[int, _Storage] = defaultdict(_Storage)
        self._alive: list[Tensor] = []  # so that no address is used twice
        self._counts = Counter[str]()
        self._forward_lines: dict[int, list[Line]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(torch_private.is_wrapper(kind) for kind in types):
            return NotImplemented  # DTensor and its like come back with their local tensors
        if self._room < 0:
            return func(*args, **kwargs)
        name, written = torch_private.name_and_writes(func, args, kwargs)
        given = _plain([*args, *kwargs.values()])
        reads = list(map(self._read, given))
        for tensor in (written := _plain(written)):
            for number in self._storage(tensor).read.values():
                self.recording.tensors[number] = self.recording.tensors[number].clone()
        result = func(*args, **kwargs)
        made = _plain([result])
        shared = {id(self._storage(each)) for each in given}
        is_view = not written and bool(made) and id(self._storage(made[0])) in shared
        key = self._add(name, reads, is_view)
        for tensor in [*written, *made]:
            if not is_view and (written or id(self._storage(tensor)) not in shared):
                self._storages[tensor.untyped_storage().data_ptr()] = _Storage(key)
                self._alive.append(tensor)
            elif _geometry(tensor) not in self._storage(tensor).read:
                self._storage(tensor).views[_geometry(tensor)] = key
        if self._room < 0 or len(self.recording.operations) > _MOST_OPERATIONS:
            self.recording, self._room, self._alive = OperationTrace(), -1, []
        return result

    def finish(self, results: Iterable[Any]) -> OperationTrace:
        if self._room >= 0 and RESULT not in self.recording.operations:
            reads = list(map(self._read, _plain(list(results))))
            self.recording.operations[RESULT] = TracedOperation(RESULT, [], reads, True, True)
        return self.recording

    def _storage(self, tensor: Tensor) -> _Storage:
        return self._storages[tensor.untyped_storage().data_ptr()]

    def _read(self, tensor: Tensor) -> tuple[int, str]:
        storage, geometry = self._storage(tensor), _geometry(tensor)
        if geometry not in storage.read:
            storage.read[geometry] = len(self.recording.tensors)
            self.recording.tensors.append(
                tensor.detach().clone() if self._copies else tensor.detach()
            )
            self._alive.append(tensor)
            self._room -= tensor.numel()
        return storage.read[geometry], storage.views.get(geometry, storage.writer)

    def _add(self, name: str, reads: list[tuple[int, str]], is_view: bool) -> str:
        lines, (number, is_backward) = _lines(sys._getframe()), torch_private.autograd_node()
        if is_backward:
            lines = lines or self._forward_lines.get(number, [])
        else:
            self._forward_lines.setdefault(number, lines)
        # The n-th send and the n-th receive have one key wherever they stand, which links them.
        is_message = name in ("send", "recv")
        place = name if is_message else f"{name} {lines[0].number if lines else 0} {is_backward}"
        self._counts[place] += 1
        key = f"{place} {self._counts[place]}"
        if name == "recv":
            reads = [(-1, f"send {self._counts[place]}")]
        self.recording.operations[key] = TracedOperation(name, lines, reads, is_backward, is_view)
        return key


def _plain(values: list[Any]) -> list[Tensor]:
    """The tensors that have real numbers in memory."""
    return [
        each
        for each in trees.leaves(values).values()
        if type(each) in (Tensor, nn.Parameter)
        and each.layout == torch.strided
        and not (each.is_meta or each.is_complex())
        and each.numel()
        and each.untyped_storage().nbytes()  # FSDP frees it under its tensors
    ]


def _geometry(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def under_test(work: Callable[[], T]) -> T:
    """Call `work`. Only lines that run inside it count as the code under test."""
    return work()


def _lines(frame: FrameType | None) -> list[Line]:
    """The calling lines, the innermost first, but a caller of parcheck's kernels before those."""
    found: list[Line] = []
    while frame is not None and frame.f_code is not under_test.__code__:
        code = frame.f_code
        if code is torch.autograd.backward.__code__:  # the line that calls it tells nothing
            break
        if frames.owner_of(code.co_filename) in (frames.Owner.USER, frames.Owner.LIBRARY):
            arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            held = frame.f_locals
            settings = tuple(n for n in arguments if isinstance(held.get(n), int | float | str))
            found.append(Line(code.co_filename, frame.f_lineno, code.co_firstlineno, settings))
        frame = frame.f_back
    return sorted(found, key=lambda line: line.is_kernel)[:_MOST_CALLERS]


def site_of(frame: FrameType) -> str:
    return next((line.site for line in _lines(frame)), "")
