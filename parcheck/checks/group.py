"""The ranks that take part in a check, and the ways in which they stay in step."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from parcheck.channel import Channel, among, require_process_group
from parcheck.checks import scope
from parcheck.errors import Mismatch, UsageError
from parcheck.layouts import Grid

Mesh = DeviceMesh | dist.ProcessGroup | Mapping[str, DeviceMesh | dist.ProcessGroup] | None


@dataclass
class Group:
    grid: Grid
    channel: Channel

    @classmethod
    def of(cls, mesh: Mesh) -> Group:
        """From a DeviceMesh, a group or {axis: group}; else the test's mesh, or the world."""
        require_process_group()
        grid = _grid(scope.current().mesh() if mesh is None else mesh)
        return cls(grid, among(grid.ranks))

    @property
    def me(self) -> int:
        return self.channel.me

    @property
    def is_root(self) -> bool:
        return self.channel.is_root

    def on_each(self, work: Callable[[], Any]) -> list[Any]:
        """Every member's result. An exception on any rank is raised on all."""
        __tracebackhide__ = True
        result, error = _attempt(work)
        answers = self.channel.all_gather([result, _described(error)])
        _raise_first(error, [words for _, words in answers])
        return [result for result, _ in answers]

    def on_root(self, work: Callable[[], Any]) -> Any:
        """The root's result, on every member, and likewise its exception."""
        __tracebackhide__ = True
        result, error = _attempt(work) if self.is_root else (None, None)
        result, words = self.channel.broadcast([result, _described(error)])
        _raise_first(error, [words])
        return result


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _described(error: Exception | None) -> list[Any] | None:
    if isinstance(error, Mismatch):
        return ["mismatch", str(error), error.cause, error.tensors, error.line]
    if error is None or isinstance(error, UsageError):
        return error and ["usage", str(error)]  # type: ignore[return-value]
    return [
        "other",
        f"rank {dist.get_rank()} raised:\n{''.join(traceback.format_exception(error))}",
    ]


def _raise_first(own: Exception | None, errors: list[list[Any] | None]) -> None:
    __tracebackhide__ = True
    match next(filter(None, errors), None):
        case ["usage", words]:
            raise UsageError(words) from (own.__cause__ if own else None)
        case ["mismatch", *fields]:
            raise own or Mismatch(*fields)
        case [_, words]:
            raise own or RuntimeError(words)


def _grid(mesh: Any) -> Grid:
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


def _ranks(group: Any) -> tuple[int, ...]:
    if isinstance(group, DeviceMesh):
        return tuple(group.mesh.flatten().tolist())
    if isinstance(group, dist.ProcessGroup):
        return tuple(dist.get_process_group_ranks(group))
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError(f"rank {dist.get_rank()} is not in this group, so it must skip the check")
    raise UsageError(f"mesh= takes a DeviceMesh, a process group or {{axis: group}}, not {group!r}")
