"""Looks into autograd's graph during a rerun, and changes what its functions are given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from parcheck.checks.reruns.lockstep import Lockstep
from parcheck.diagnose.from_reruns.requests import Change, GradOutput, function_name
from parcheck.hooks.autograd import nodes_behind

Gradients = tuple[Tensor | None, ...]


class BackwardProbe:
    """Makes a `Change` to one backward pass, and notes what `RankReport` tells of its graph."""

    def __init__(self, change: Change, lockstep: Lockstep):
        self._change, self._lockstep = change, lockstep
        self.functions: set[str] = set()
        self.plain_collectives: dict[str, tuple[str, str]] = {}
        self._leaves: dict[str, Node] = {}
        self._in_graph: set[Node] = set()
        self._given: dict[GradOutput, list[Node]] = {}  # those that were not zero

    def attach(self, roots: Iterable[Tensor], leaves: Mapping[str, Tensor]) -> None:
        """Call between forward and backward. `leaves` are the inputs and parameters."""
        self._leaves = {n: get_gradient_edge(t).node for n, t in leaves.items() if t.requires_grad}
        self._in_graph = set(nodes_behind(roots))
        for node in self._in_graph:
            if name := function_name(node):
                self.functions.add(name)
                node.register_prehook(partial(self._before, name, node))
        for call, inputs in self._lockstep.unrecorded.items():
            nodes = [get_gradient_edge(e).node if isinstance(e, Tensor) else e for e in inputs]
            for name in self._behind(nodes):
                self.plain_collectives.setdefault(name, call)

    def grad_outputs(self) -> dict[str, list[GradOutput]]:
        """After backward, list the nonzero grad_outputs that each gradient should depend on."""
        # A function may write gradients by itself, for weights that the graph does not have.
        outside = [name for name, node in self._leaves.items() if node not in self._in_graph]
        found: dict[str, list[GradOutput]] = {}
        for grad_output, nodes in self._given.items():
            for name in [*self._behind(nodes), *outside]:
                found.setdefault(name, []).append(grad_output)
        return found

    def _behind(self, nodes: Iterable[Node]) -> list[str]:
        reached = set(nodes_behind(nodes))
        return [name for name, node in self._leaves.items() if node in reached]

    def _before(self, name: str, node: Node, gradients: Gradients) -> Gradients:
        change, changed = self._change, list(gradients)
        for index, gradient in enumerate(gradients):
            if type(gradient) is not Tensor:
                continue
            if name == change.sum_before:
                changed[index] = self._lockstep.summed(gradient, change.sum_over)
            elif GradOutput(name, index) == change.zeroed:
                changed[index] = torch.zeros_like(gradient)
            elif isinstance(node, BackwardCFunction) and gradient.any():
                self._given.setdefault(GradOutput(name, index), []).append(node)
        return tuple(changed)
