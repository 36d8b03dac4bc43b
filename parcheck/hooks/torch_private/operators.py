"""Finding torch's operators, and reading their schemas."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

_C: Any = torch._C


def spellings(name: str) -> list[Any]:
    """The objects by which a function mode may be handed the aten operation of this name."""
    packet = getattr(torch.ops.aten, name)
    return [getattr(torch, name), packet, packet.default]


def op_names(namespace: str) -> list[str]:
    """As in "aten::add.Tensor"."""
    return [name for name in _C._dispatch_get_all_op_names() if name.startswith(namespace + "::")]


def custom_op_names() -> Collection[str]:
    """Of the ops made with torch.library.custom_op or triton_op."""
    return torch._library.custom_ops.OPDEFS


def op_named(name: str) -> Any:
    return torch._library.utils.lookup_op(name)


def describe(op: Any) -> tuple[str, str, list[Any], Callable[..., Any], Callable[..., Any]]:
    """Its namespace, name and arguments; what calls it, and what goes on with it from a key."""
    namespace, _, name = op._schema.name.partition("::")
    return namespace, name, op._schema.arguments, op._op, op._handle.redispatch_boxed


def name_and_writes(op: Any, args: Any, kwargs: Any) -> tuple[str, list[Any]]:
    """The arguments that it writes to. A collective's schema does not say: it is the first."""
    name = op._opname.strip("_")
    if op.namespace == "c10d":
        return name, [] if name == "send" else [args[0]]
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    aliased = [each for each in op._schema.arguments if each.alias_info]
    return name, [given.get(each.name) for each in aliased if each.alias_info.is_write]
