"""Draws that fill a tensor and depend on no values: `randn`, `bernoulli_` and their kin.

They are recognised by an anchor, the tensor whose shape they were given. One that has none, such as
a random start in an optimizer, is matched by its shape and its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from parcheck.oracle.replay.draws import Bernoulli, Draw
from parcheck.oracle.replay.operations import Reader, is_readable, local

# The parameters of each distribution, with their defaults.
_UNIFORM = "uniform draw", {"from": 0.0, "to": 1.0}
_NORMAL = "normal draw", {"mean": 0.0, "std": 1.0}
_EXPONENTIAL = "exponential draw", {"lambd": 1.0}
_COIN = "bernoulli draw", {"p": 0.5}
_INTEGERS = "draw of integers"
Distribution = tuple[str, Mapping[str, float]]


class Filling(Draw):
    """`blank` gives the tensor to fill, and `shape` is that of this rank's part of it."""

    def __init__(
        self,
        kind: str,
        parameters: Iterable[float],
        shape: Sequence[int],
        blank: Callable[[], Tensor],
    ):
        self.kind, self.parameters = kind, [float(each) for each in parameters]
        self._shape, self._blank = torch.Size(shape), blank
        self.anchor: Tensor | None = None
        self.filled: Tensor | None = None  # in place
        self.is_like = False  # as from randn_like

    def find_anchor(self, recent: Iterable[Tensor]) -> None:
        """Take the first of these tensors whose leading dimensions are the draw's."""
        if self.anchor is None and self._shape:
            self.anchor = next(filter(self._fits, recent), None)

    def _fits(self, tensor: Tensor) -> bool:
        if not is_readable(tensor) or (held := local(tensor)).dim() < len(self._shape):
            return False
        if self.filled is not None and held.data_ptr() == local(self.filled).data_ptr():
            return False
        is_freed = not held.untyped_storage().size()  # as FSDP leaves a weight
        sizes = zip(self._shape, held.shape, strict=False)
        return not is_freed and all(size in (1, full) for size, full in sizes)

    @cached_property
    def values(self) -> Tensor:
        return torch.ones(self._shape, device="cpu") if self.anchor is None else local(self.anchor)

    @property
    def _aligned(self) -> tuple[int, ...]:
        return *self._shape, *[1] * (self.values.dim() - len(self._shape))

    def read(self, result: Tensor) -> Tensor:
        drawn = local(result).to(self.values.device, copy=True)
        return drawn.reshape(self._aligned).expand(self.values.shape)

    def apply(self, outcome: Tensor) -> Tensor:
        drawn = outcome.view(self.values.shape)[tuple(map(slice, self._aligned))]
        result = self._blank()
        result.detach().copy_(drawn.reshape(self._shape))
        return result

    def omit(self) -> Tensor:
        """A constant that is safe to index with, or to take the logarithm of."""
        result = self._blank()
        result.detach().fill_(self.parameters[0] if self.kind == _INTEGERS else 0.5)
        return result

    def surprise(self, outcome: Tensor) -> float:
        if self.anchor is None or self.kind in (_COIN[0], _INTEGERS):
            return 0.0
        return 4.0 * self._shape.numel()  # even bfloat16 has some hundred likely values


def _sized(kind: str, parameters: Iterable[float], size: Any, options: Any) -> Filling | None:
    options.pop("generator", None)
    if options.get("out") is not None or not torch.Size(size).numel():
        return None
    return Filling(kind, parameters, size, partial(torch.empty, size, **options))


def _shaped(kind: str, parameters: Iterable[float], like: Tensor, options: Any) -> Filling | None:
    options.pop("generator", None)
    if options.get("out") is not None or not is_readable(like, any_dtype=True):
        return None
    blank = partial(torch.empty_like, like, **options)
    filling = Filling(kind, parameters, local(like).shape, blank)
    filling.anchor, filling.is_like = like if is_readable(like) else None, True
    return filling


def _new(distribution: Distribution, _: Any, *size: Any, **options: Any) -> Filling | None:
    size = options.pop("size", size[0] if size and isinstance(size[0], Sequence) else size)
    return _sized(distribution[0], distribution[1].values(), size, options)


def _like(distribution: Distribution, _: Any, input: Any, **options: Any) -> Filling | None:
    return _shaped(distribution[0], distribution[1].values(), input, options)


def _bounds(args: Sequence[int], options: dict[str, Any]) -> tuple[int, int]:
    given = [options.pop("low", 0), *args]
    return (given[-1], options.pop("high")) if "high" in options else (given[-2], given[-1])


def _integers(_: Any, *args: Any, **options: Any) -> Filling | None:
    *bounds, size = (*args, options.pop("size")) if "size" in options else args
    parameters = _bounds(bounds, options)
    options["dtype"] = options.get("dtype") or torch.int64
    return _sized(_INTEGERS, parameters, size, options)


def _integers_like(_: Any, input: Any, *bounds: Any, **options: Any) -> Filling | None:
    return _shaped(_INTEGERS, _bounds(bounds, options), input, options)


def _in_place(
    distribution: Distribution, _: Any, tensor: Any, *args: Any, generator: Any = None, **named: Any
) -> Draw | None:
    kind, defaults = distribution
    given = [*{**defaults, **dict(zip(defaults, args, strict=False)), **named}.values()]
    if not is_readable(tensor, any_dtype=True):
        return None
    if isinstance(given[0], Tensor) and given[0].dim():
        return Bernoulli(given[0].expand_as(tensor), tensor) if is_readable(given[0]) else None
    filling = Filling(kind, given, local(tensor).shape, lambda: tensor)
    filling.filled = tensor
    return filling


def _bernoulli(_: Any, input: Any, p: float | None = None, **options: Any) -> Draw | None:
    if p is not None:
        return _shaped(_COIN[0], [p], input, options)
    return Bernoulli(input) if options.keys() <= {"generator"} and is_readable(input) else None


READERS: dict[Any, Reader] = {
    torch.rand: partial(_new, _UNIFORM),
    torch.randn: partial(_new, _NORMAL),
    torch.randint: _integers,
    torch.rand_like: partial(_like, _UNIFORM),
    torch.randn_like: partial(_like, _NORMAL),
    torch.randint_like: _integers_like,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    Tensor.uniform_: partial(_in_place, _UNIFORM),
    Tensor.normal_: partial(_in_place, _NORMAL),
    Tensor.exponential_: partial(_in_place, _EXPONENTIAL),
    Tensor.bernoulli_: partial(_in_place, _COIN),
}
