"""What goes into and out of every submodule, and the gradients that come back there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct
from torch import Tensor, nn
from torch.autograd.graph import Node

from parcheck.layouts import dtensor, trees

_MOST_ELEMENTS = 1 << 25  # kept of one pass, and as many again for the gradients


class Spot(NamedTuple):
    module: str  # the oracle's name for it
    call: int
    side: str  # input or output


class Flow(Struct):
    """The way that one pass took through the submodules."""

    calls: dict[str, int]
    forward: list[Spot]  # in the order in which they were reached
    backward: list[Spot]  # and in which their gradients came back
    sources: list[list[int]]  # for each of `forward`, the nearest that it is computed from
    is_whole: bool  # or else the later tensors were too many to keep

    def caller(self, spot: Spot) -> str:
        """Name the innermost submodule that is running when `spot` is reached."""
        running: list[str] = []
        for each in self.forward[: self.forward.index(spot)]:
            if each.side == "input":
                running.append(each.module)
            elif each.module in running:
                del running[running.index(each.module) :]
        return next((name for name in reversed(running) if name != spot.module), "")

    def feeds(self, early: Spot, late: Spot) -> bool:
        """Whether the tensor at `late` is computed from the one at `early`."""
        waiting, seen = [self.forward.index(late)], set[int]()
        while waiting:
            new = set(self.sources[waiting.pop()]) - seen
            seen |= new
            waiting += new
        return self.forward.index(early) in seen


@dataclass
class ActivationTrace:
    flow: Flow
    values: Mapping[Spot, Tensor]
    gradients: Mapping[Spot, Tensor]


class Activations:
    """Keeps the first floating tensor at each spot of one pass, or at those that are `wanted`."""

    def __init__(self, wanted: Collection[Spot] | None = None):
        self._wanted, self._room = wanted and set(wanted), _MOST_ELEMENTS
        self.calls = Counter[str]()
        self.values: dict[Spot, Tensor] = {}
        self.gradients: dict[Spot, Tensor] = {}
        self._nodes: dict[Spot, Node | None] = {}  # in the order in which they were reached
        self.returned: list[Spot] = []  # as their gradients have come back

    @contextmanager
    def following(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        """Listen to these modules in the forward pass only, so as to miss a recomputation."""
        with ExitStack() as hooks:
            for name, module in modules.items():
                before = partial(self._before, name)
                hook = module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                hooks.callback(hook.remove)
                hooks.callback(module.register_forward_hook(partial(self._after, name)).remove)
            yield

    def trace(self) -> ActivationTrace:
        reached = {spot: at for at, spot in enumerate(self._nodes)}
        # Spots that share a tensor return together; the one reached last comes first.
        returned = {self._nodes[spot]: at for at, spot in enumerate(self.returned)}
        backward = sorted(self.returned, key=lambda s: (returned[self._nodes[s]], -reached[s]))
        flow = Flow(dict(self.calls), list(reached), backward, self._sources(), self._room >= 0)
        return ActivationTrace(flow, self.values, self.gradients)

    def _sources(self) -> list[list[int]]:
        spots: dict[Node | None, list[int]] = {}
        for at, node in enumerate(self._nodes.values()):
            spots.setdefault(node, []).append(at)
        found = []
        for start in self._nodes.values():
            waiting, seen = [start] if start else [], set[Node]()
            while waiting:
                new = {node for node, _ in waiting.pop().next_functions if node} - seen
                seen |= new
                waiting += new - spots.keys()
            found.append([at for node in seen for at in spots.get(node, ())])
        return found

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.calls[name] += 1
        first = _first_float([*args, *kwargs.values()])
        if first is None:
            return None
        # A view, so that its gradient is this module's share and not that of every reader.
        own = first.view_as(first) if first.requires_grad else first
        self._keep(Spot(name, self.calls[name], "input"), own)

        def swapped(value: object) -> object:
            return own if value is first else value

        return tuple(map(swapped, args)), {key: swapped(value) for key, value in kwargs.items()}

    def _after(self, name: str, module: nn.Module, args: object, output: object) -> None:
        if (first := _first_float(list(trees.leaves(output).values()))) is not None:
            self._keep(Spot(name, self.calls[name], "output"), first)

    def _keep(self, spot: Spot, tensor: Tensor) -> None:
        if self._wanted is None:
            self._room -= tensor.numel()
        elif spot not in self._wanted:
            return
        self._nodes[spot] = tensor.grad_fn
        if self._room >= 0:
            self.values[spot] = _snapshot(tensor)
        if tensor.grad_fn is not None:
            tensor.register_hook(partial(self._keep_gradient, spot))

    def _keep_gradient(self, spot: Spot, gradient: Tensor | None) -> None:
        self.returned.append(spot)
        if gradient is not None and self._room >= 0:
            self.gradients[spot] = _snapshot(gradient)


def _first_float(values: list[object]) -> Tensor | None:
    return next((v for v in values if isinstance(v, Tensor) and v.is_floating_point()), None)


def _snapshot(tensor: Any) -> Tensor:
    plain = tensor.detach()
    return dtensor.local(plain.to_local() if dtensor.is_dtensor(plain) else plain).clone()
