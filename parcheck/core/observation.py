"""What the ranks were given in one pass or training step, and what they made of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from parcheck.core.draws import Recording
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid, Layout, Placement, trees
from parcheck.layouts.pieces import Terms
from parcheck.layouts.trees import Path
from parcheck.results import Kind

LOSS, NORM = Subject(Kind.LOSS, "loss"), Subject(Kind.NORM, "gradient norm")


@dataclass
class Inputs:
    """Full values, in any nest of tuples, lists and dicts, and each tensor's layout and terms."""

    values: Any
    layouts: dict[Path, Layout]
    terms: dict[Path, Terms]

    @cached_property
    def tensors(self) -> dict[Path, Tensor]:
        return {at: v for at, v in trees.leaves(self.values).items() if isinstance(v, Tensor)}

    def name(self, path: Path) -> str:
        joined = ".".join(path)
        return joined if isinstance(self.values, Mapping) else f"input {joined}".strip()

    def totals(self, exact: bool) -> dict[Path, Tensor]:
        """What the inputs that the ranks got as terms add up to."""
        return {path: terms.total(exact) for path, terms in self.terms.items() if terms.is_split}


@dataclass
class Observation:
    """Plain data, complete on the root only. Parameters go by the oracle's names."""

    grid: Grid
    inputs: Inputs
    outputs: dict[Subject, Path]  # where each one is in what the oracle returns
    upstream: dict[Path, Terms]  # the gradient that was sent back through each output
    results: dict[Subject, Sharded]  # the outputs or the loss, and the gradients
    placements: dict[Subject, list[Placement]]  # each member's, of each input and weight
    averaged: tuple[str, ...] = ()  # the axes over which the weights' gradients are averaged
    # The buffers, and a training step's weights, before and after; and the caches among the inputs
    # afterwards. Where only its values can tell a tensor's layout, that is still empty here.
    before: dict[Subject, Sharded] = field(default_factory=dict)
    after: dict[Subject, Sharded] = field(default_factory=dict)
    declared: dict[str, Layout] = field(default_factory=dict)  # the buffers' layouts
    # The members on which each parameter is frozen, and the parameters that only the ranks tie.
    frozen: Mapping[str, list[int]] = field(default_factory=dict)
    tied: Sequence[list[str]] = ()
    recordings: list[Recording] = field(default_factory=list)  # each member's draws and choices

    # Only a training step has these.
    step: int | None = None  # from 1
    microbatches: int = 1
    # The parameters whose gradient surely reached the optimizer: an engine may show None as zeros.
    stepped: Collection[str] = ()
    resumed: bool = False  # it is the first after resume=
    computing: dict[Subject, Sharded] = field(
        default_factory=dict
    )  # the weights, if masters differ
    norm: Sharded | None = None
    skipped: list[bool] = field(default_factory=list)  # by member

    @property
    def gradients(self) -> dict[str, Sharded]:
        return by_name(self.results, Kind.GRADIENT)


def by_name(tensors: Mapping[Subject, Sharded], kind: Kind) -> dict[str, Sharded]:
    """Those of one kind whose pieces fit together."""
    return {s.of: each for s, each in tensors.items() if s.kind == kind and not each.misfit()}
