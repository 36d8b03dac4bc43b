"""What goes into and out of every submodule, and the gradients that come back there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from parcheck.layouts import dtensor, trees
from parcheck.oracle.names import unwrapped

_MOST_ELEMENTS = 1 << 25  # kept of one pass, and as many again for the gradients


class Spot(NamedTuple):
    module: str  # the oracle's name for it
    call: int
    side: str  # input or output


class Activations:
    """The first floating tensor at each spot, in the order in which they were reached."""

    def __init__(self, wanted: Collection[Spot] | None = None):
        self._wanted, self._room = wanted and set(wanted), _MOST_ELEMENTS
        self.calls = Counter[str]()
        self.reached: list[Spot] = []
        self.returned: list[Spot] = []
        self.values: dict[Spot, Tensor] = {}
        self.gradients: dict[Spot, Tensor] = {}
        self.nodes: dict[Spot, Any] = {}

    @property
    def is_whole(self) -> bool:
        return self._room >= 0

    @contextmanager
    def following(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        """Around a forward pass only, so that recomputation is not counted."""
        with ExitStack() as hooks:
            for name, module in modules.items():
                before = partial(self._before, name)
                hook = module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                hooks.callback(hook.remove)
                hooks.callback(module.register_forward_hook(partial(self._after, name)).remove)
            yield

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.calls[name] += 1
        first = _first_float([*args, *kwargs.values()])
        if first is None:
            return None
        # A view, so that its gradient is this module's share and not that of every reader.
        own = first.view_as(first) if first.requires_grad else first
        self._keep(Spot(name, self.calls[name], "input"), own)
        swap: Callable[[Any], Any] = lambda value: own if value is first else value  # noqa: E731
        return tuple(map(swap, args)), {key: swap(value) for key, value in kwargs.items()}

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if (first := _first_float(list(trees.leaves(output).values()))) is not None:
            self._keep(Spot(name, self.calls[name], "output"), first)

    def _keep(self, spot: Spot, tensor: Tensor) -> None:
        if self._wanted is not None and spot not in self._wanted:
            return
        self.reached.append(spot)
        self.nodes[spot] = tensor.grad_fn
        self._room -= tensor.numel() * (self._wanted is None)
        if self.is_whole:
            self.values[spot] = _snapshot(tensor)
        if tensor.grad_fn is not None:
            tensor.register_hook(partial(self._keep_gradient, spot))

    def _keep_gradient(self, spot: Spot, gradient: Tensor | None) -> None:
        self.returned.append(spot)
        if gradient is not None and self.is_whole:
            self.gradients[spot] = _snapshot(gradient)

    def backward_order(self) -> list[Spot]:
        """Spots that share a tensor return together; the one reached last comes first."""
        first = {id(self.nodes[spot]): at for at, spot in enumerate(self.returned)}
        reached = {spot: at for at, spot in enumerate(self.reached)}
        return sorted(self.returned, key=lambda spot: (first[id(self.nodes[spot])], -reached[spot]))

    def caller(self, spot: Spot) -> str:
        """The innermost submodule that is running when `spot` is reached."""
        running: list[str] = []
        for each in self.reached[: self.reached.index(spot)]:
            if each.side == "input":
                running.append(each.module)
            elif each.module in running:
                del running[running.index(each.module) :]
        return next((name for name in reversed(running) if name != spot.module), "")

    def feeds(self, early: Spot, late: Spot) -> bool:
        """Whether the tensor at `late` is computed from the one at `early`."""
        goal, start = self.nodes.get(early), self.nodes.get(late)
        stack, seen = [start] if start and goal else [], set()
        while stack:
            for node, _ in stack.pop().next_functions:
                if node is goal:
                    return True
                if node is not None and node not in seen:
                    seen.add(node)
                    stack.append(node)
        return False


def submodules(
    root: Any, rename: Callable[[str, nn.Module], str] = lambda name, _: unwrapped(name)
) -> dict[str, nn.Module]:
    """A wrapper and what it wraps have one name, which goes to the outer."""
    found: dict[str, nn.Module] = {}
    for name, module in root.named_modules() if isinstance(root, nn.Module) else ():
        found.setdefault(rename(name, module), module)
    found.pop("", None)
    return found


def _first_float(values: list[Any]) -> Tensor | None:
    return next((v for v in values if isinstance(v, Tensor) and v.is_floating_point()), None)


def _snapshot(tensor: Any) -> Tensor:
    plain = tensor.detach()
    return dtensor.local(plain.to_local() if dtensor.is_dtensor(plain) else plain).clone()
