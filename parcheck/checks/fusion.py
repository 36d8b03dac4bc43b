"""A weight that joins several of the oracle's along dimension 0, as a fused QKV does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from parcheck.errors import UsageError


class Rows(NamedTuple):
    """The length of one part."""

    full: int
    own: int | None  # on this rank, if its layout is declared


def parts(name: str, fused: Tensor, rows: Mapping[str, Rows]) -> dict[str, Tensor]:
    """Split this rank's tensor into views. Those of a parameter are parameters, with gradients."""
    if any(each.is_shard(0) for each in getattr(fused, "placements", ())):
        raise UsageError(
            f"{name} is a DTensor that is cut along dimension 0, across its parts, and names= "
            "needs each part cut by itself. Give the oracle the fused weight too"
        )
    lengths = _lengths(name, len(fused) if fused.dim() else 0, rows)
    views = list(fused.detach().split(lengths))
    if isinstance(fused, nn.Parameter):
        views = [nn.Parameter(view, fused.requires_grad) for view in views]
        if fused.grad is not None:
            for view, gradient in zip(views, fused.grad.split(lengths), strict=True):
                view.grad = gradient
    return dict(zip(rows, views, strict=True))


def _lengths(name: str, total: int, rows: Mapping[str, Rows]) -> list[int]:
    """The parts with no declared layout share the remaining rows, in proportion to their sizes."""
    left = total - sum(each.own or 0 for each in rows.values())
    undeclared = sum(each.full for each in rows.values() if each.own is None) or 1
    lengths = [
        each.full * left // undeclared if each.own is None else each.own for each in rows.values()
    ]
    if left < 0 or sum(lengths) != total:
        listed = " and ".join(f"{part} ({each.full} rows in all)" for part, each in rows.items())
        raise UsageError(
            f"this rank's {name} has {total} rows, which are not its shards of {listed}. "
            "Declare the layout of each part in param_layouts"
        )
    return lengths
