"""What an oracle must not do, since its noise would then hide bugs."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.hooks.autograd import nodes_behind
from parcheck.hooks.interception import Interception
from parcheck.layouts import trees
from parcheck.layouts.shards import is_inexact, widened
from parcheck.oracle.state import is_dense, same_bits

_ATOMICS = 100  # roundings: as far as sums of 10,000 terms differ when their order does


class HiddenDraw(UsageError):
    def __init__(self, where: str = "", who: str = "the oracle"):
        super().__init__(
            f"{who} draws random numbers{where and f' with {where}'} in a way that cannot be "
            "replayed, and that noise would hide bugs. Use F.dropout, torch.multinomial, "
            "bernoulli, rand, randn or randint; or call .eval(); or pass the values in as inputs"
        )


@contextmanager
def no_randomness() -> Iterator[None]:
    """Refuse a draw from Python's generator. Replay looks after torch's."""
    before = random.getstate()
    try:
        yield
        drew = random.getstate() != before
    finally:
        random.setstate(before)
    if drew:
        raise HiddenDraw("Python's random module")


def require_repeatable(first: Any, second: Any, exact: Callable[[], Any]) -> None:
    """Refuse an oracle whose two runs returned different values: that would count as noise.

    Atomic additions differ too, but only by a rounding, which is tiny in the truth's dtype.
    """
    if _distance(first, second) > 0 and _distance(exact(), exact()) > _ATOMICS:
        raise UsageError(
            "the oracle gives another result each time, and that noise would hide bugs. It draws "
            "random numbers outside torch, or keeps state that parcheck cannot copy, as in a "
            "closure. Pass such values in as inputs, or keep them in the module's buffers"
        )


def differ(first: Any, second: Any) -> bool:
    """Whether two results are further apart than the order of a sum can explain."""
    return _distance(first, second) > _ATOMICS


def _distance(first: Any, second: Any) -> float:
    """The largest distance between two results, in roundings of their own dtype."""
    ours, theirs, found = trees.leaves(first), trees.leaves(second), 0.0
    for path, a in ours.items():
        b = theirs.get(path)
        if not (is_dense(a) and is_dense(b)) or same_bits(a, b):
            continue
        if a.shape != b.shape or not is_inexact(a):
            return math.inf
        error, size = (
            widened(t).abs().nan_to_num(0, 0, 0).norm() for t in (widened(a) - widened(b), a)
        )
        found = max(found, float(error / size.clamp(min=1e-300)) / torch.finfo(a.dtype).eps)
    return found


def dtypes_made(work: Callable[[], object]) -> set[torch.dtype]:
    """The dtypes of all the tensors that torch's functions return during `work`."""
    found: set[torch.dtype] = set()

    def note(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            found.add(result.dtype)
        return result

    with Interception({}, note):
        work()
    return found


def trainable_leaves(outputs: Iterable[object]) -> list[Tensor]:
    """Every tensor into which a backward pass from these outputs would put a gradient."""
    tensors = [out for out in outputs if isinstance(out, Tensor) and out.requires_grad]
    nodes: Iterator[Any] = nodes_behind(tensors)
    deeper = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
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
