"""--layouts: read on a rank, where the user's code is contained, and sent on as plain data."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import product

from parcheck.errors import CannotTell, Reason, UsageError
from parcheck.layouts import (
    Flat,
    Grid,
    Layout,
    Packed,
    Replicate,
    Shard,
    Striped,
    Zigzag,
    as_layout,
)
from parcheck.layouts.kinds import Chain, PerRank
from parcheck.script.recording import DeclaredStep

_KINDS: dict[str, type] = {
    each.__name__: each for each in (Flat, Packed, PerRank, Replicate, Shard, Striped, Zigzag)
}


def load(option: str, own_names: Container[str]) -> dict[str, list[DeclaredStep]]:
    """Read the dict that `module:name` names. The script itself has any of `own_names`."""
    module, _, name = option.partition(":")
    module = module.removesuffix(".py")
    try:
        owner = importlib.import_module("__main__" if module in own_names else module)
        layouts = functools.reduce(getattr, name.split("."), owner)
        if not isinstance(layouts, Mapping):
            raise UsageError(f"{option} is no dict of layouts by name")
        return {str(glob): list(_described(as_layout(each))) for glob, each in layouts.items()}
    except Exception as error:  # of the user's module
        raise CannotTell(Reason.BAD_OPTION, f"--layouts: {error}.") from None


def _described(layout: Layout) -> Iterator[DeclaredStep]:
    for step in layout.steps:
        if type(step) not in _KINDS.values():
            raise UsageError(f"a script's layouts are {', '.join(_KINDS)}, and not {step}")
        values = {each.name: getattr(step, each.name) for each in fields(step)}
        yield DeclaredStep(type(step).__name__, values | {"grad": None})


def layouts_for(steps: Sequence[DeclaredStep], grid: Grid) -> Iterator[Layout]:
    """Rebuild a layout. A step that names no axis is tried along each, and along all."""
    choices = []
    for each in steps:
        values = {k: tuple(v) if isinstance(v, list) else v for k, v in each.fields.items()}
        step = _KINDS[each.kind](**values)
        axes = [*map(grid.argument, grid.wide_axes), grid.names]
        choices.append([step] if step.axis else [replace(step, axis=axis) for axis in axes])
    return (Chain(chosen) for chosen in product(*choices))
