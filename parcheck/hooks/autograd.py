"""Walks autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node


def nodes_behind(roots: Iterable[Tensor | GradientEdge | Node | None]) -> Iterator[Node]:
    """Every node that a backward pass from these roots would reach, once each."""
    pending = list(map(_node_of, roots))
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def _node_of(root: Tensor | GradientEdge | Node | None) -> Node | None:
    if isinstance(root, Tensor):
        return root.grad_fn
    return root.node if isinstance(root, GradientEdge) else root
