"""What a rank tells the monitor: a file of JSON lines, each a kind of event and its values.

A line is written before the call that it describes, so it outlives a backend that aborts.

    call     the fields of a `Call`; a test's calls are numbered from 0
    wait     call, stream      that CUDA stream now waits for the call; with none, the host does
    unconnected  group         NCCL would not have connected this gloo group yet
    unseen   call              its future was taken, so its wait will not be seen
    refused  call              the backend raised
    broke    call              it failed in the middle of a send or receive
    still    the fields of a `Stillness`; repeated for as long as it lasts
    moved                      it no longer does
    found    cause, message    a fault that the rank found by itself
    hint     cause, message    the same, but it counts only if the test then fails on this rank
    moment   the fields of a `Moment`; all of a test's come just before its end, if at all
    blind    text              something that this rank cannot see
    end      failed
    dropped                    a send or receive was left without its wait
    late                       a call was made after the end
"""

from __future__ import annotations

import json
import os
from enum import StrEnum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

Shapes = tuple[tuple[int, ...], ...]
Waiting = Literal["blocking", "async", "unseen"]
MOMENTS_KEPT = 20_000  # by a rank, in one test
TOO_MANY_MOMENTS = (
    "parcheck did not look for races on symmetric memory or behind flags: "
    f"a rank made more than {MOMENTS_KEPT:,} accesses and signals. Run fewer steps"
)
SPARSE = "sparse "  # in front of the dtype of a sparse tensor


class Call(NamedTuple):
    """One rank's part in a collective. Ranks are global."""

    op: str
    group: str  # torch's name for it, the same on all its members
    ranks: tuple[int, ...]
    label: str = ""  # the mesh axis, if the group is one
    stream: int | None = None  # set where the backend only queues the call on a CUDA stream
    waiting: Waiting = "blocking"
    site: str = ""
    backward: bool = False
    handling: str = ""  # the exception that was being handled
    dtype: str = ""
    shapes: Shapes = ()  # those that every member must agree on
    reduce: str = ""
    peer: int | None = None  # the root, or the other end of a send or receive
    tag: int = 0
    gives: tuple[int, ...] = ()  # of an all-to-all: elements to each member
    takes: tuple[int, ...] = ()  # and from each
    order: Shapes | None = None  # dims from outer to inner, where the backend moves raw memory
    # Which of the group's NCCL communicators it uses, or would use where gloo stands in for NCCL:
    # the "group"'s own, or that of the "pair" of ranks. Empty if that is not known.
    communicator: str = ""
    batch: int = 0  # its place in a batch, from 1

    def communicator_of(self, rank: int) -> tuple[str, tuple[int, ...], str]:
        """That communicator's group, members and kind."""
        if self.communicator == "pair" and self.peer is not None:
            return self.group, tuple(sorted((rank, self.peer))), "pair"
        return self.group, self.ranks, "group"

    @property
    def is_p2p(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def group_text(self) -> str:
        members = ", ".join(map(str, self.ranks))
        return f'group "{self.label or self.group}" (ranks {members})'

    @property
    def where(self) -> str:
        return f"at {self.site}" + (", in backward" if self.backward else "")

    def __str__(self) -> str:
        parts = [self.dtype] if self.dtype else []
        if self.shapes:
            shown = [str(list(shape)) for shape in self.shapes[:4]]
            parts[0] += " ".join(shown + ["..."] * (len(self.shapes) > 4))
        elif self.gives:
            parts.append(f"sends {list(self.gives)}, expects {list(self.takes)}")
        if self.reduce:
            parts.append(self.reduce)
        if self.is_p2p:
            other = "any rank" if self.peer is None else f"rank {self.peer}"
            parts.append(f"to {other}" if self.op == "send" else f"from {other}")
        elif self.peer is not None:
            parts.append(f"root {self.peer}")
        if self.tag:
            parts.append(f"tag {self.tag}")
        return f"{self.op}({', '.join(parts)})"


class Stillness(NamedTuple):
    """No thread of a rank has moved since the last look."""

    calls: tuple[int, ...]  # those that its threads are known to be blocked on
    channel: tuple[int, ...]  # the ranks that a check is waiting for
    in_torch: bool  # it stands in torch's own code, which may be waiting unseen
    in_operation: bool = False  # it stands in a tensor operation, which may be waiting for the GPU


class Act(StrEnum):
    ACCESS = auto()  # of a symmetric buffer, whose owner is in `ranks`
    SIGNAL = auto()
    WAIT = auto()  # for the signal of the same key from each of `ranks`
    SPIN = auto()  # until a flag is set, by signals of the same key
    SUSPECT = auto()  # one of two accesses that race, unless a flag orders them


class Moment(NamedTuple):
    """A point on one of a rank's streams that matters to other ranks, or to spinning kernels."""

    act: Act
    stream: str  # no other rank's has this name
    time: int
    clock: tuple[tuple[str, int], ...]  # how far each of the rank's streams has surely come
    key: str
    ranks: tuple[int, ...] = ()
    details: tuple[Any, ...] = ()


def encode(*event: Any) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"


@lru_cache(maxsize=4096)
def encode_call(call: Call) -> bytes:
    return encode("call", *call)


@lru_cache(maxsize=4096)
def decode(line: bytes) -> tuple[Any, ...]:
    kind, *values = _frozen(json.loads(line))
    if kind == "call":
        return kind, Call(*values)
    if kind == "still":
        return kind, Stillness(*values)
    return kind, *values


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def open_log(folder: Path, rank: int) -> int:
    return os.open(Path(folder) / f"calls{rank}.log", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)


class Tail:
    """Reads a rank's log as it grows."""

    def __init__(self, folder: Path, rank: int):
        self._file = open_log(folder, rank)
        self._offset = 0

    def read(self) -> bytes:
        data = os.pread(self._file, os.fstat(self._file).st_size - self._offset, self._offset)
        self._offset += len(data)
        return data

    def clear(self) -> None:
        """Forget everything so far. The rank must be between tests."""
        self._offset = os.fstat(self._file).st_size
        if self._offset > 1 << 20:
            os.ftruncate(self._file, 0)
            self._offset = 0

    def close(self) -> None:
        os.close(self._file)
