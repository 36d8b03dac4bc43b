"""What the ranks were given in one pass or training step, and what they made of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from parcheck.core.draws import Recording
from parcheck.core.pairing import Pairing
from parcheck.engines.optimizers import GroupSettings
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid, Layout, Placement, trees
from parcheck.layouts.shards import Partials
from parcheck.layouts.trees import Path
from parcheck.results import Kind

LOSS, NORM = Subject(Kind.LOSS, "loss"), Subject(Kind.NORM, "gradient norm")
AFTER_THE_PASS = Kind.UPDATE, Kind.OPTIMIZER_STATE  # what an optimizer makes of the gradients


@dataclass
class Inputs:
    """Full values, in any nest of tuples, lists and dicts, with their layouts and partials."""

    values: Any = ()
    layouts: dict[Path, Layout] = field(default_factory=dict)
    partials: dict[Path, Partials] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> dict[Path, Tensor]:
        return {at: v for at, v in trees.leaves(self.values).items() if isinstance(v, Tensor)}

    def name(self, path: Path) -> str:
        joined = ".".join(path)
        return joined if isinstance(self.values, Mapping) else f"input {joined}".strip()

    def totals(self, exact: bool) -> dict[Path, Tensor]:
        """Add up each input that the ranks got as partial sums."""
        return {
            path: partials.total(exact)
            for path, partials in self.partials.items()
            if partials.is_split
        }


class Rescaling(NamedTuple):
    """The factors by which a loop scaled its gradients by hand, between backward and the step."""

    reference: float
    members: Sequence[float]


@dataclass(kw_only=True)
class Observation:
    """Plain data, complete on the root only. Parameters go by the oracle's names."""

    grid: Grid
    results: dict[Subject, Sharded]  # the outputs or the loss, and the gradients
    pairing: Pairing = field(default_factory=Pairing)
    # The buffers, and a training step's weights, before and after; and the caches among the inputs
    # afterwards. Where only its values can tell a tensor's layout, that is still empty here.
    before: dict[Subject, Sharded] = field(default_factory=dict)
    after: dict[Subject, Sharded] = field(default_factory=dict)

    # Only a check has these. A script's data stays with its reference.
    is_check: bool = True
    inputs: Inputs = field(default_factory=Inputs)
    outputs: dict[Subject, Path] = field(default_factory=dict)  # in what the oracle returns
    grad_outputs: dict[Path, Partials] = field(default_factory=dict)  # each output's gradient
    # Each member's, of each input and weight.
    placements: dict[Subject, list[Placement]] = field(default_factory=dict)
    averaged: tuple[str, ...] = ()  # the axes over which the weights' gradients are averaged
    declared: dict[str, Layout] = field(default_factory=dict)  # the buffers' layouts
    recordings: list[Recording] = field(default_factory=list)  # each member's draws and choices

    # Only a training step has these.
    step: int | None = None  # from 1
    microbatches: int = 1
    # The parameters whose gradient surely reached the optimizer: an engine may show None as zeros.
    stepped: Collection[str] = ()
    resumed: bool = False  # it is the first after resume=
    # The weights that the model computes with, where those are not the masters.
    computing: dict[Subject, Sharded] = field(default_factory=dict)
    # The norms that clipping returned, and then the clipped gradients, where those can be seen.
    clipping: dict[Subject, Sharded] = field(default_factory=dict)
    rescaling: Rescaling | None = None
    settings: Mapping[str, GroupSettings] = field(default_factory=dict)  # of the optimizer, by name
    step_recordings: list[Recording] = field(default_factory=list)  # the optimizers' draws
    # The optimizer's state that no update shows, afterwards. None if the ranks do not show it.
    idle_state: dict[Subject, Sharded | None] = field(default_factory=dict)
    skipped: Sequence[bool] = (False,)  # by member

    @property
    def gradients(self) -> dict[str, Sharded]:
        return by_name(self.results, Kind.GRADIENT)


def optimizer_state(name: str, key: str) -> Subject:
    return Subject(Kind.OPTIMIZER_STATE, f"{key} of {name}")


def by_name(tensors: Mapping[Subject, Sharded], kind: Kind) -> dict[str, Sharded]:
    """Pick the tensors of one kind whose shards fit together."""
    return {s.of: each for s, each in tensors.items() if s.kind == kind and not each.misfit()}
