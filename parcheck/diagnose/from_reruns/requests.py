"""What the diagnosis may ask of the ranks: their pass once more, with one thing changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.autograd.function import BackwardCFunction

from parcheck.core.activations import Spot
from parcheck.diagnose.from_reruns.operations import PackedTrace
from parcheck.hooks import torch_private
from parcheck.judge.case import Sharded, Subject


class GradOutput(NamedTuple):
    """One of the gradients that an autograd function's backward is given."""

    function: str
    output: int


@dataclass(frozen=True)
class Change:
    results: Sequence[str]  # the names of those to bring back
    wide: bool = False  # run it in float32, whatever casts its author wrote
    wide_at: str = ""  # or only this file:line
    spots: Sequence[Spot] = ()  # the activations to bring back
    backward: bool = False  # bring back their gradients instead
    record: str = ""  # bring back every operation that led to the result of this name
    sum_before: str = ""  # sum the gradients that reach this autograd function...
    sum_over: Sequence[str] = ()  # ...over these axes
    zeroed: GradOutput | None = None  # give an autograd function zeros in place of this
    in_place: bool = False  # on the real parameters, with their hooks and the real training loop


@dataclass
class RankReport:
    """What one rank saw of a rerun."""

    operations: PackedTrace
    calls: dict[str, int]  # how often it called each submodule
    casts: list[str]  # the lines at which it rounded to 16 bits
    functions: list[str]  # the autograd functions in its graph
    # By input or parameter: the grad_outputs that its gradient should depend on, and the op and
    # the site of the first plain collective that it goes into.
    grad_outputs: dict[str, list[GradOutput]]
    plain_collectives: dict[str, tuple[str, str]]


@dataclass
class Rerun:
    results: dict[Subject, Sharded]
    activations: dict[Spot, Sharded]  # their placements are not known
    calls: list[dict[str, int]]  # how often each member called each submodule
    ranks: Sequence[RankReport] = ()  # only of a check


class Reruns(NamedTuple):
    ask: Callable[[Change], Rerun | None]  # None if a rank raised, or the ranks fell out of step
    only_in_place: bool  # an engine owns the parameters, so they can have no stand-ins
    may_be_in_place: bool = False


def function_name(node: Any) -> str:
    """Name a node whose backward may lack a sum, or return "".

    That is a custom function, or a cat that joins this rank's tensor to others without a graph.
    """
    if isinstance(node, BackwardCFunction):
        # torch's own, such as DTensor's, are handed tensors that are not plain.
        is_torchs = torch_private.function_of(node).__module__.startswith("torch.")
        return "" if is_torchs else type(node).__name__.removesuffix("Backward")
    inputs = [earlier is not None for earlier, _ in node.next_functions]
    joins = node.name().startswith(("CatBackward", "StackBackward")) and sum(inputs) == 1
    return "the torch.cat of the gathered pieces" if joins and len(inputs) > 1 else ""
