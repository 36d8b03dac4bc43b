"""Where a tensor outside the model comes from, and which of those have led to a loss."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from parcheck.hooks import frames, operations
from parcheck.hooks.autograd import nodes_behind
from parcheck.layouts import dtensor
from parcheck.script.recording import (
    Argument,
    LoadedBatch,
)

_MARK = "parcheck"


@dataclass(eq=False)
class PendingBatch:
    """A loaded batch that training may yet use. Its tensors are stored when it does."""

    batch: LoadedBatch
    tensors: dict[str, Tensor]
    samples: bytes
    step: int | None  # in which the plan wants it used
    order: int = field(default_factory=itertools.count().__next__)
    used: bool = False


@dataclass(frozen=True)
class Lineage:
    batches: frozenset[PendingBatch] = frozenset()
    detached: frozenset[Node] = frozenset()  # of the outputs that it is computed from
    random: bool = False
    computed: bool = False  # from the model's outputs or weights
    callers: tuple[tuple[int, str], ...] = ()  # the script's frames when it was first made
    calls: int = 0  # how many calls of a model came before it
    reduced: frozenset[int] = frozenset()  # how many rows each of its local statistics was taken of

    @classmethod
    def joined(cls, origins: list[Lineage]) -> Lineage:
        return cls(
            frozenset().union(*(origin.batches for origin in origins)),
            frozenset().union(*(origin.detached for origin in origins)),
            any(origin.random for origin in origins),
            any(origin.computed for origin in origins),
            max((origin.callers for origin in origins), key=len, default=()),
            max((origin.calls for origin in origins), default=0),
            frozenset().union(*(origin.reduced for origin in origins)),
        )


@dataclass(eq=False)
class DataEntry:
    """A tensor's entry into the model or the loss. It is recorded once a backward pass needs it."""

    origin: Lineage
    # With its values, and the number of backward passes before it.
    unrecorded: tuple[Argument, Tensor, int] | None = None
    model: str | None = None  # the top module that it enters
    rows: int = 0  # of the script's own tensor
    order: int = field(default_factory=itertools.count().__next__)


def node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view of a weight that was made and changed without gradients
        return None


def has_origin(tensor: Tensor) -> bool:
    """Track plain data only. Autograd tracks the rest, and a weakref breaks `swap_tensors`."""
    may_be_weight = isinstance(tensor, torch.nn.Parameter) or dtensor.is_dtensor(tensor)
    return not may_be_weight and node_of(tensor) is None


def is_trained(tensor: Tensor) -> bool:
    is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    return is_weight or node_of(tensor) is not None


def reduced_rows(name: str, operands: list[Tensor], made: list[Tensor]) -> frozenset[int]:
    """Count the rows of the tensor that this operation takes a statistic over, if it does."""
    if name not in operations.STATISTICS or len(operands) != 1:
        return frozenset()
    rows = operands[0].shape[:1] if operands[0].is_floating_point() else ()
    return frozenset(rows) - {1, *(size for each in made for size in each.shape[:1])}


def user_callers() -> tuple[tuple[int, str], ...]:
    """List the functions that --batches could name. Inner ones are, in the script alone."""
    return tuple(
        (id(frame), f"{module}:{name}")
        for frame in frames.stack(frames.Owner.USER)
        for module, name in [(frame.f_globals.get("__name__"), frame.f_code.co_qualname)]
        if module in ("__main__", "__mp_main__") or "<" not in name
    )


def entries_of(losses: list[Tensor]) -> set[DataEntry]:
    entries: set[DataEntry] = set()
    roots: list[Tensor | Node] = list(losses)
    while roots:  # what is detached from one graph leads on to another
        marks = (cast(Any, node).metadata.get(_MARK, ()) for node in nodes_behind(roots))
        new = {entry for marked in marks for entry in marked} - entries
        entries |= new
        roots = [node for entry in new for node in entry.origin.detached]
    return entries


def mark(made: Iterable[Tensor], entries: list[DataEntry]) -> None:
    """Note on their autograd nodes that these tensors come from these entries."""
    for tensor in made:
        if entries and (node := node_of(tensor)):
            node.metadata.setdefault(_MARK, []).extend(entries)
