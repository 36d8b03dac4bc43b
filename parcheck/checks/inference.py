"""Agree on the layouts of the parameters that the user has not declared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.errors import UsageError
from parcheck.hashing import digest
from parcheck.layouts import Layout, Placement
from parcheck.layouts.cuts import Spans
from parcheck.layouts.fit import Shapes, candidates
from parcheck.layouts.spans import find_spans, from_spans


def infer_layouts(
    group: Group,
    full: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    shapes: Mapping[str, Shapes],
) -> dict[str, Layout]:
    """Find the layout of each parameter in `shapes`, which has every member's shape of it.

    Each rank tries the candidates on its own shard, so that no weights travel.
    """
    options = {n: candidates(group.grid, tuple(full[n].shape), shapes[n]) for n in shapes}

    def marks_of(name: str) -> list[str | None]:
        return _marks(
            [each.placements[group.me] for each in options[name]], full[name], own.get(name)
        )

    said = group.on_each(lambda: {name: marks_of(name) for name in shapes})
    found: dict[str, list[Layout]] = {}
    for name in shapes:
        # Layouts that put the same elements on the same ranks are one answer.
        answers: dict[tuple[str, ...], Layout] = {}
        for option, *marks in zip(options[name], *(each[name] for each in said), strict=True):
            if None not in marks:
                answers.setdefault(tuple(marks), option.layout)
        found[name] = list(answers.values()) or [_by_spans(group, name, full[name], own.get(name))]
    if unclear := {name: layouts for name, layouts in found.items() if len(layouts) > 1}:
        lines = [f'    "{n}": {first},  # or {other}' for n, (first, other, *_) in unclear.items()]
        raise UsageError(
            f"the layout of {', '.join(list(unclear)[:4])} is ambiguous: the values repeat, so "
            "several layouts fit. Call parcheck.randomize(oracle) before sharding it, or declare:\n"
            + "\n".join(["param_layouts={", *lines, "}"])
        )
    return {name: layouts[0] for name, layouts in found.items()}


def _comparable(full: Tensor, shard: Tensor) -> tuple[Tensor, Tensor]:
    """Bring both to the narrower dtype, as either may be the other's rounding."""
    dtype = min(full.dtype, shard.dtype, key=lambda dtype: dtype.itemsize)
    return full.detach().to(shard.device, dtype), shard.detach().to(dtype)


def _marks(placements: Sequence[Placement], full: Tensor, shard: Tensor | None) -> list[str | None]:
    """Hash the positions of each placement that gives this rank's shard; None for the others."""
    if shard is None:
        return [""] * len(placements)
    full, shard = _comparable(full, shard)
    return [digest(p.positions()) if torch.equal(p.take(full), shard) else None for p in placements]


def _by_spans(group: Group, name: str, full: Tensor, shard: Tensor | None) -> Layout:
    def search() -> tuple[int, Spans] | None:
        return (0, ()) if shard is None else find_spans(*_comparable(full, shard))

    answers = group.on_each(search, tuple[int, Spans])
    found = [answer for answer in answers if answer is not None]
    dims = {dim for dim, spans in found if spans}
    if len(found) == len(answers) and len(dims) == 1:
        spans = [own for _, own in found]
        if layout := from_spans(group.grid, tuple(full.shape), dims.pop(), spans):
            return layout
    raise UsageError(
        f"the ranks' values of {name} are not pieces that make up the oracle's, so its layout "
        f'cannot be worked out. Declare it, as in param_layouts={{"{name}": Shard(0)}}, and pass '
        "load=True to have the oracle's weights copied in"
    )
