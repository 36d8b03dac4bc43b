"""Agree on the layouts of the parameters that the user has not declared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.errors import UsageError
from parcheck.hashing import digest
from parcheck.layouts import Layout, infer
from parcheck.layouts.cuts import Shape

Shapes = tuple[Shape | None, ...]


def infer_layouts(
    group: Group,
    full: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    shapes: Mapping[str, Shapes],
) -> dict[str, Layout]:
    """For each parameter in `shapes`, which has every member's shape of it."""
    options = {
        name: infer.candidates(group.grid, tuple(full[name].shape), shapes[name]) for name in shapes
    }
    fits = group.on_each(
        lambda: {name: _fits(group, options[name], full[name], own.get(name)) for name in shapes}
    )
    found: dict[str, list[Layout]] = {}
    for name in shapes:
        # Layouts that put the same elements on the same ranks are one answer.
        answers: dict[tuple[str, ...], Layout] = {}
        for layout, *marks in zip(options[name], *(each[name] for each in fits), strict=True):
            if None not in marks:
                answers.setdefault(tuple(marks), layout)
        found[name] = list(answers.values())
    if unnamed := [name for name in shapes if not found[name]]:
        spans = group.on_each(lambda: {n: _spans(full[n], own.get(n)) for n in unnamed})
        for name in unnamed:
            found[name] = [_from_spans(group, name, full[name], [each[name] for each in spans])]
    if unclear := {name: layouts for name, layouts in found.items() if len(layouts) > 1}:
        lines = [f'    "{n}": {first},  # or {other}' for n, (first, other, *_) in unclear.items()]
        raise UsageError(
            f"the layout of {', '.join(list(unclear)[:4])} is ambiguous: the values repeat, so "
            "several layouts fit. Call parcheck.randomize(oracle) before sharding it, or declare:\n"
            + "\n".join(["param_layouts={", *lines, "}"])
        )
    return {name: layouts[0] for name, layouts in found.items()}


def _comparable(full: Tensor, piece: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the narrower dtype: either may be the other's rounding."""
    dtype = min(full.dtype, piece.dtype, key=lambda dtype: dtype.itemsize)
    return full.detach().to(piece.device, dtype), piece.detach().to(dtype)


def _fits(group: Group, layouts: Sequence[Layout], full: Tensor, piece: Tensor | None) -> list[Any]:
    """For each layout, None if it is not this rank's; else a mark of the positions it gives."""
    if piece is None:
        return [""] * len(layouts)
    full, piece = _comparable(full, piece)
    placements = [layout.placement(full.shape, group.grid, group.me) for layout in layouts]
    return [digest(s.positions()) if torch.equal(s.take(full), piece) else None for s in placements]


def _spans(full: Tensor, piece: Tensor | None) -> Any:
    return [None, []] if piece is None else infer.find_spans(*_comparable(full, piece))


def _from_spans(group: Group, name: str, full: Tensor, answers: list[Any]) -> Layout:
    dims = {answer and answer[0] for answer in answers if answer != [None, []]}
    if len(dims) == 1 and (dim := dims.pop()) is not None:
        spans = [tuple(map(tuple, answer[1])) for answer in answers]
        if layout := infer.from_spans(group.grid, tuple(full.shape), dim, spans):
            return layout
    raise UsageError(
        f"the ranks' values of {name} are not pieces that make up the oracle's, so its layout "
        f'cannot be worked out. Declare it, as in param_layouts={{"{name}": Shard(0)}}, and pass '
        "load=True to have the oracle's weights copied in"
    )
