"""What an oracle must not do, since its noise would then hide bugs."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from parcheck.errors import UsageError


def _random_state() -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]


@contextmanager
def no_randomness() -> Iterator[None]:
    before, python_before = _random_state(), random.getstate()
    try:
        yield
        drew = not all(map(torch.equal, before, _random_state()))
        drew = drew or random.getstate() != python_before
    finally:
        random.setstate(python_before)
        torch.set_rng_state(before[0])
        for state in before[1:]:
            torch.cuda.set_rng_state(state)
    if drew:
        raise UsageError(
            "the oracle draws random numbers, and that noise would hide bugs. "
            "Set dropout to 0 or call .eval(), or pass the random values in as inputs"
        )


def graph_nodes(roots: Iterable[Tensor]) -> Iterator[Any]:
    stack = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)


def trainable_leaves(outputs: Iterable[object]) -> list[Tensor]:
    """Every tensor into which a backward pass from these outputs would put a gradient."""
    tensors = [out for out in outputs if isinstance(out, Tensor) and out.requires_grad]
    deeper = [n.variable for n in graph_nodes(tensors) if type(n).__name__ == "AccumulateGrad"]
    return [*(tensor for tensor in tensors if tensor.grad_fn is None), *deeper]


def refuse_hidden(leaves: Iterable[Tensor], known: Iterable[Tensor], side: str) -> None:
    ids = set(map(id, known))
    for leaf in leaves:
        if id(leaf) not in ids:
            raise UsageError(
                f"{side} uses a trainable tensor of shape {list(leaf.shape)} that is neither an "
                "input nor one of its parameters, so its gradient would go unchecked. Pass the "
                "module itself, with call=lambda module, *inputs: ..., or make the tensor an input"
            )
