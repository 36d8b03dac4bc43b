"""Intercepting collectives just above the backend, and reading their arguments."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from parcheck.hooks.patches import wrap
from parcheck.hooks.torch_private.autograd import in_backward

_C: Any = torch._C
C10D_FILE = c10d.__file__
unwatched_wait = dist.Work.wait


def c10d_ops(names: Iterable[str]) -> Iterator[tuple[str, list[Any], Callable[..., Any]]]:
    """Of those that this torch has: the name, the schema's arguments and the backend's kernel."""
    for name in names:
        if hasattr(torch.ops.c10d, name):
            op = getattr(torch.ops.c10d, name).default
            yield name, op._schema.arguments, op._handle.redispatch_boxed


def intercept(kernels: dict[str, Callable[..., Any]]) -> Callable[[], None]:
    """Put a kernel `(keys, *args)` just above each op's backend. Returns what removes them."""
    # Each call needs these, so their absence must show now.
    _ = dist.ProcessGroup.unbox, dist.Work.unbox, c10d._world.pg_group_ranks, in_backward()
    library = torch.library.Library("c10d", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library._destroy


def below_interception(keys: Any) -> Any:
    return keys.remove(_C.DispatchKey.BackendSelect)


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(boxed: Any) -> dist.Work:
    return dist.Work.unbox(boxed)


def boxed_work(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def reduce_op(boxed: Any) -> int | None:
    """None on torch 2.8, which does not say."""
    return boxed.op() if boxed._has_method("op") else None


def functional_reduce_op() -> str:
    """Read the reduce op of the functional collective that is running, as "AVG", from its frame."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_functional = frame.f_code.co_filename.endswith("_functional_collectives.py")
        if is_functional and isinstance(name := frame.f_locals.get("reduceOp"), str):
            return name.upper()
    return ""


def boxed_sum() -> Any:
    return torch.classes.c10d.ReduceOp()


def waits_may_be_in_graph() -> bool:
    return bool(_C._distributed_c10d._allow_inflight_collective_as_graph_input())


def wrap_coalescing(start: Callable[..., Any], end: Callable[..., Any]) -> None:
    wrap(dist.ProcessGroup, "_start_coalescing", start)
    wrap(dist.ProcessGroup, "_end_coalescing", end)


def wrap_register_work(around: Callable[..., Any]) -> None:
    wrap(_C._distributed_c10d, "_register_work", around)
