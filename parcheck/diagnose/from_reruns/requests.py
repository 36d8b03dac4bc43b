"""What the diagnosis may ask of the ranks: their pass once more, with one thing changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.autograd.function import BackwardCFunction

from parcheck.diagnose.from_reruns.activations import Spot
from parcheck.judge.case import Sharded, Subject


@dataclass(frozen=True)
class Change:
    results: Sequence[str]  # the names of those to bring back
    wide: bool = False  # run it in float32, whatever casts its author wrote
    spots: Sequence[Spot] = ()  # the activations to bring back
    backward: bool = False  # bring back their gradients instead
    sum_before: str = ""  # sum the gradients that reach this autograd function...
    sum_over: tuple[str, ...] = ()  # ...over these axes

    @classmethod
    def decode(cls, data: list[Any]) -> Change:
        results, wide, spots, backward, function, axes = data
        return cls(results, wide, [Spot(*spot) for spot in spots], backward, function, tuple(axes))


@dataclass
class Rerun:
    results: dict[Subject, Sharded]
    activations: dict[Spot, Sharded]  # their placements are not known
    # For each member: how often it called each submodule, the digests of its discrete choices, and
    # the names of the autograd functions in its graph.
    calls: list[dict[str, int]]
    choices: list[list[str]]
    functions: list[list[str]]


Reruns = Callable[[Change], Rerun | None]  # None if a rank raised, or the ranks fell out of step


def function_name(node: Any) -> str:
    """Of a custom function, or of a cat that joins this rank's tensor to others without a graph."""
    if isinstance(node, BackwardCFunction):
        return type(node).__name__.removesuffix("Backward")
    inputs = [earlier is not None for earlier, _ in node.next_functions]
    joins = node.name().startswith(("CatBackward", "StackBackward")) and sum(inputs) == 1
    return "the torch.cat of the gathered pieces" if joins and len(inputs) > 1 else ""
