"""Process groups, and the symmetric memory that they hold."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from parcheck.hooks.patches import wrap

_C: Any = torch._C


def default_store() -> dist.Store:
    return c10d._get_default_store()


def groups() -> dict[Any, str]:
    """This rank's live process groups and their names, oldest first."""
    return dict(c10d._world.pg_names)


def group_count() -> int:
    """The number that names the next group. Ranks must agree on it, and never use one twice."""
    return int(c10d._world.group_count)


def set_group_count(count: int) -> None:
    c10d._world.group_count = count


def global_ranks(group: dist.ProcessGroup) -> tuple[int, ...] | None:
    ranks = c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else tuple(sorted(ranks, key=ranks.__getitem__))


def is_classic_nccl(group: dist.ProcessGroup) -> bool:
    """Whether it is the backend whose communicators we know. torch 2.14 has two more."""
    return type(group._get_backend(torch.device("cuda"))).__name__ == "ProcessGroupNCCL"


def wrap_new_group(around: Callable[..., Any]) -> None:
    """`around(create, ranks, name)`; the default group's ranks are empty."""

    def spell_out(original: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = args[2] if len(args) > 2 else kwargs.get("global_ranks_in_group")
        name = args[5] if len(args) > 5 else kwargs.get("group_name")
        return around(lambda: original(*args, **kwargs), tuple(ranks or ()), str(name))

    wrap(c10d, "_new_process_group_helper", spell_out)


def on_group_with_backend(note: Callable[[Any, str], None]) -> None:
    """`note(group, backend)` follows each new_group that was told which backend to use."""

    def around(original: Any, *args: Any, **kwargs: Any) -> Any:
        group = original(*args, **kwargs)
        if backend := args[2] if len(args) > 2 else kwargs.get("backend"):
            note(group, str(backend).lower())
        return group

    wrap(c10d, "_new_group_with_tag", around)


def symmetric_handle_type() -> Any:
    return _C._distributed_c10d._SymmetricMemory


def symmetric_group(tensor: torch.Tensor, name: str | None) -> dist.ProcessGroup:
    """Find the group of a rendezvous. That of torch's own workspace does not name it."""
    workspaces = symmetric_workspaces()
    name = name or next((group for group, each in workspaces.items() if each is tensor), None)
    return c10d._resolve_process_group(name) if name else c10d._get_default_group()  # type: ignore[arg-type]


def symmetric_workspaces() -> dict[str, torch.Tensor]:
    """Find the buffers that torch keeps for its fused operations, by the names of their groups."""
    module = sys.modules.get("torch.distributed._symmetric_memory")
    return getattr(module, "_group_name_to_workspace_tensor", {})
