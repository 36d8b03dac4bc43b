"""Nested values (tuples, lists, dicts, dataclasses) and the trees of layouts that match them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from parcheck.errors import UsageError
from parcheck.layouts.kinds import Layout, as_layout

if TYPE_CHECKING:
    from torch.distributed.tensor import placement_types

Path = tuple[str, ...]
# One of our layouts or of torch's placements, or a nest of those that matches the values.
Layouts: TypeAlias = (
    "Layout | placement_types.Placement | Sequence[Layouts] | Mapping[Any, Layouts] | None"
)


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, path: Path = ()) -> dict[Path, Any]:
    children = _children(value)
    if children is None:
        return {path: value}
    nested = (leaves(child, (*path, str(key))) for key, child in children.items())
    return {at: leaf for found in nested for at, leaf in found.items()}


def rebuild(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of the containers, with `change(path, leaf)` for each leaf."""
    children = _children(value)
    if children is None:
        return change(path, value)
    new = {key: rebuild(child, change, (*path, str(key))) for key, child in children.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(**new)
    if isinstance(value, tuple | list):
        return type(value)(list(new.values()))
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return new
    twin = copy.copy(value)
    for key, child in new.items():
        if isinstance(value, Mapping):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # frozen dataclasses too
    return twin


def outline(value: Any) -> Any:
    """The containers alone, as nested dicts that JSON can carry."""
    children = _children(value)
    return None if children is None else {str(k): outline(child) for k, child in children.items()}


def broadcast(layouts: Any, value: Any, option: str, path: Path = ()) -> dict[Path, Layout]:
    """Each leaf's layout. One layout covers all below it, and a dict may leave keys out."""
    if not isinstance(layouts, Mapping | tuple | list):
        return dict.fromkeys(leaves(value, path), as_layout(layouts))
    where = option + "".join(f"[{key}]" for key in path)
    children = {str(key): child for key, child in (_children(value) or {"": value}).items()}
    if isinstance(layouts, Mapping):
        given = {str(key): layout for key, layout in layouts.items()}
        if unknown := given.keys() - children.keys():
            known = ", ".join(children) or "a single value"
            raise UsageError(f"{where} names {min(unknown)!r}, but there is only {known}")
    elif len(layouts) == len(children):
        given = dict(zip(children, layouts, strict=True))
    else:
        raise UsageError(
            f"{where} has {len(layouts)} layouts for {len(children)} value(s). A sequence matches "
            'values, never mesh axes: for those write Shard(0, axis="dp") & Shard(1, axis="tp")'
        )
    found: dict[Path, Layout] = {}
    for key, child in children.items():
        found |= broadcast(given.get(key), child, option, (*path, key) if key else path)
    return found
