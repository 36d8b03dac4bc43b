"""The ranks that take part in a check, and the ways in which they stay in step."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch.distributed as dist
from msgspec import Struct
from torch.distributed.device_mesh import DeviceMesh

from parcheck.channel import Channel, among, require_process_group
from parcheck.checks import scope
from parcheck.errors import Mismatch, UsageError
from parcheck.layouts import Grid

Mesh = DeviceMesh | dist.ProcessGroup | Mapping[str, DeviceMesh | dist.ProcessGroup] | None
T = TypeVar("T")


class _Misuse(Struct, tag=True):
    text: str


class _Mismatch(Struct, tag=True):
    text: str
    cause: str
    tensors: tuple[str, ...]
    line: str


class _Crash(Struct, tag=True):
    text: str


_Raised = _Misuse | _Mismatch | _Crash | None


@dataclass
class Group:
    grid: Grid
    channel: Channel

    @classmethod
    def of(cls, mesh: Mesh) -> Group:
        """The group of a DeviceMesh, a process group or {axis: group}; by default the test's."""
        require_process_group()
        grid = _grid(scope.current().mesh() if mesh is None else mesh)
        return cls(grid, among(grid.ranks))

    @property
    def me(self) -> int:
        return self.channel.me

    @property
    def is_root(self) -> bool:
        return self.channel.is_root

    def on_each(self, work: Callable[[], T], kind: Any = Any) -> list[T]:
        """Run `work` on every member and share the results, which are messages of type `kind`.

        An exception on any member is raised on all.
        """
        __tracebackhide__ = True
        result, error = _attempt(work)
        answers = self.channel.all_gather((result, _described(error)), tuple[kind | None, _Raised])
        _raise_first(error, [raised for _, raised in answers])
        return [cast(T, result) for result, _ in answers]

    def on_root(self, work: Callable[[], T], kind: Any = Any) -> T:
        """Run `work` on the root, and give every member its result or its exception."""
        __tracebackhide__ = True
        result, error = _attempt(work) if self.is_root else (None, None)
        answer = result, _described(error)
        result, raised = self.channel.broadcast(answer, tuple[kind | None, _Raised])
        _raise_first(error, [raised])
        return cast(T, result)

    def raise_on_all(self, error: Exception) -> None:
        """Have the root answer the others' next `on_root` with this error."""
        self.channel.broadcast((None, _described(error)), tuple[None, _Raised])


def _attempt(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _described(error: Exception | None) -> _Raised:
    if error is None:
        return None
    if isinstance(error, Mismatch):
        return _Mismatch(str(error), error.cause, error.tensors, error.line)
    if isinstance(error, UsageError):
        return _Misuse(str(error))
    return _Crash(f"rank {dist.get_rank()} raised:\n{''.join(traceback.format_exception(error))}")


def _raise_first(own: Exception | None, raised: list[_Raised]) -> None:
    __tracebackhide__ = True
    match next(filter(None, raised), None):
        case _Misuse(text):
            raise UsageError(text) from (own.__cause__ if own else None)
        case _Mismatch(text, cause, tensors, line):
            raise own or Mismatch(text, cause, tensors, line)
        case _Crash(text):
            raise own or RuntimeError(text)


def _grid(mesh: Mesh) -> Grid:
    if mesh is None:
        return Grid.of(world=dist.get_world_size())
    if isinstance(mesh, DeviceMesh):
        if mesh.get_coordinate() is None:
            raise UsageError(
                f"rank {dist.get_rank()} is not in this mesh, so it must skip the check"
            )
        unnamed = ("world",) if mesh.ndim == 1 else tuple(map(str, range(mesh.ndim)))
        ranks = tuple(mesh.mesh.flatten().tolist())
        return Grid(tuple(mesh.mesh_dim_names or unnamed), tuple(mesh.shape), ranks)
    groups = mesh if isinstance(mesh, Mapping) and mesh else {"world": mesh}
    lines = {str(name): _ranks(group) for name, group in groups.items()}
    # A rank knows only its own group on each axis; its peers know the rest.
    ranks = (dist.get_rank(),)
    for line in reversed(lines.values()):
        if len(ranks) == 1:
            ranks = line
        else:
            ranks = tuple(r for block in among(line).all_gather(ranks) for r in block)
    if len(set(ranks)) < len(ranks):
        raise UsageError(f"the groups {lines} are not the axes of a mesh: they overlap")
    return Grid(tuple(lines), tuple(map(len, lines.values())), ranks)


def _ranks(group: object) -> tuple[int, ...]:
    if isinstance(group, DeviceMesh):
        return tuple(group.mesh.flatten().tolist())
    if isinstance(group, dist.ProcessGroup):
        return tuple(dist.get_process_group_ranks(group))
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError(f"rank {dist.get_rank()} is not in this group, so it must skip the check")
    raise UsageError(f"mesh= takes a DeviceMesh, a process group or {{axis: group}}, not {group!r}")
