"""The discrete choices that are replayed: where a rounding error can change a result by a lot."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parcheck.hooks.operations import EXTREMES, ROUNDINGS, SORTS, TOP_K
from parcheck.layouts.matching import rows_of
from parcheck.oracle.precision import is_fp8
from parcheck.oracle.replay.operations import (
    Operation,
    Reader,
    at_least_float32,
    is_readable,
    local,
    spellings,
)

# Sums of a few 16-bit values tie by chance, and other roundings untie them. This many are meant.
_TIED_SHARE, _FEWEST_TIES = 1 / 16, 4


class Choice(Operation):
    """A discrete choice, with outcomes in rows. It has flipped where it is not its `own`."""

    is_mild = False  # a flip changes no value by more than a rounding, only a gradient or a mask

    def own(self) -> Tensor:
        return self.step(rows_of(self.values))

    def recorded(self) -> Tensor:
        """The outcome with an element for each value, so that shards of it can be put together."""
        return self.own()

    def step(self, values: Tensor) -> Tensor:
        """The outcome for each value. It never falls as the value rises."""
        return values > 0

    def is_near(self, outcome: Tensor, tolerance: Tensor) -> Tensor:
        """Where values within the tolerance of ours would give this outcome."""
        values = rows_of(self.values)
        return (self.step(values - tolerance) <= outcome) & (
            outcome <= self.step(values + tolerance)
        )

    def exact_ties(self, outcome: Tensor, rounded: Tensor, theirs: Tensor) -> Tensor:
        """Where our values tie whatever the rounding, so that the operation's own rule decides.

        `rounded` are the values of the noise run, and `theirs` the ranks'.
        """
        return outcome.new_zeros(len(outcome), 1, dtype=torch.bool)

    def apply(self, outcome: Tensor, flipped: Tensor) -> Any:
        raise NotImplementedError


class Rectifier(Choice):
    kind, is_mild = "sign", True

    def __init__(self, x: Tensor, slope: float, in_place: bool):
        super().__init__(x)
        self._slope, self._in_place = slope, in_place

    def apply(self, outcome: Tensor, flipped: Tensor) -> Tensor:
        x = self.tensor
        result = x.where(outcome.view(x.shape) | x.isnan(), self._slope * x if self._slope else 0)
        return x.copy_(result) if self._in_place else result


class Threshold(Choice):
    """A comparison, as the sign of a difference so that `x > 0` and ReLU match each other."""

    kind, is_mild = "sign", True

    def __init__(self, function: Any, left: Tensor, right: Any):
        super().__init__(left)
        self._function, self._right = function, right
        self._mirrored, self._negated = _COMPARISONS[function]

    @cached_property
    def values(self) -> Tensor:
        difference = at_least_float32(local(self.tensor)) - local(self._right)
        return -difference if self._mirrored else difference

    def own(self) -> Tensor:
        return rows_of(self._function(local(self.tensor), local(self._right)) ^ self._negated)

    def exact_ties(self, outcome: Tensor, rounded: Tensor, theirs: Tensor) -> Tensor:
        ties = (rows_of(self.values) == 0) & (rounded == 0)
        by_design = max(_TIED_SHARE * ties.numel(), _FEWEST_TIES)
        if isinstance(self._right, Tensor):  # each threshold may be one of the values
            by_design = min(by_design, self._right.numel())
        # At a near-tie for the k-th place the ranks have the exact tie too, at another value.
        own_ties = theirs == 0
        have_moved = int(own_ties.sum()) >= by_design and bool(own_ties[~ties].any())
        return ties & (int(ties.sum()) >= by_design and not have_moved)

    def apply(self, outcome: Tensor, flipped: Tensor) -> Tensor:
        return outcome.view(self.values.shape) ^ self._negated


class Rounding(Choice):
    """A rounding to a grid. `call` makes it on another tensor, and `exact` rounds as it does."""

    def __init__(
        self, kind: str, x: Tensor, exact: Callable[[Tensor], Tensor], call: Callable[[Tensor], Any]
    ):
        super().__init__(x)
        self.kind, self._exact, self._call = kind, exact, call

    def step(self, values: Tensor) -> Tensor:
        return self._exact(values).to(values.dtype)

    def apply(self, outcome: Tensor, flipped: Tensor) -> Any:
        x = self.tensor
        moved = outcome.view(x.shape).to(x.dtype) + (x - x.detach())  # with the gradient of x
        return self._call(moved.where(flipped.view(x.shape), x))


class Selection(Choice):
    """top-k, argmax, sort and their kin. The outcome is a row of indices, the best first."""

    by_row = True

    def __init__(
        self,
        x: Tensor,
        dim: int | None,
        count: int,
        largest: bool,
        call: Callable[[Tensor, int], Any],
        ordered: bool = True,
        is_stable: bool = False,  # of equal values it takes the first
    ):
        super().__init__(x)
        self._dim, self._largest, self._call, self.ordered = dim, largest, call, ordered
        self._wanted, self._is_stable = count, is_stable
        self.kind = f"choice of the {'largest' if largest else 'smallest'}"

    @cached_property
    def values(self) -> Tensor:
        """The values, with the dimension that is chosen from last."""
        x = local(self.tensor)
        return x.flatten() if self._dim is None else x.movedim(self._dim, -1)

    @property
    def count(self) -> int:
        return min(self._wanted, self.values.size(-1))  # a shard may hold fewer

    def own(self) -> Tensor:
        result = self._call(local(self.tensor), self.count)
        indices = result if isinstance(result, Tensor) else result.indices
        if self._dim is not None and indices.dim() == self.tensor.dim():
            indices = indices.movedim(self._dim, -1)
        return indices.reshape(-1, self.count)

    def recorded(self) -> Tensor:
        """Zero for the values that were left, and for the others their place from the end."""
        indices = self.own()
        dtype = torch.uint8 if self.count < 256 else torch.int32
        places = torch.arange(self.count, 0, -1, dtype=dtype, device=indices.device)
        nothing = places.new_zeros(rows_of(self.values).shape)
        return nothing.scatter(1, indices, places.expand_as(indices))

    def among(self, places: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """The best of those that the ranks picked by `theirs`, and the rows that have enough.

        Ranks that choose from shards of a row each pick their own best.
        """
        picked = (places > 0).sum(1)
        indices = places.topk(max(self.count, int(picked.max()))).indices.sort().values
        orders = [places.long()]
        if self.ordered or indices.size(1) > self.count:
            orders += [theirs if self._largest else -theirs, (places > 0).long()]
        for order in orders:
            ranked = order.gather(1, indices).argsort(dim=1, descending=True, stable=True)
            indices = indices.gather(1, ranked)
        return indices[:, : self.count], picked >= self.count

    def is_near(self, outcome: Tensor, tolerance: Tensor) -> Tensor:
        values = rows_of(self.values)
        best = values.topk(self.count, largest=self._largest).values
        taken, allowed = values.gather(1, outcome), tolerance.gather(1, outcome)
        if not self.ordered:
            taken, order = taken.sort(descending=self._largest)
            allowed = allowed.gather(1, order)
        return ((taken == best) | ((taken - best).abs() <= allowed)).all(1, keepdim=True)

    def exact_ties(self, outcome: Tensor, rounded: Tensor, theirs: Tensor) -> Tensor:
        if not self._is_stable:
            return super().exact_ties(outcome, rounded, theirs)
        own = self.own()

        def ties_in(values: Tensor) -> Tensor:
            return values.gather(1, outcome) == values.gather(1, own)

        ties = ties_in(rows_of(self.values)) & ties_in(rounded) & (outcome != own)
        if self.count > 1 or ties.sum() < max(_TIED_SHARE * len(ties), _FEWEST_TIES):
            ties &= ties_in(theirs) | (rounded == rows_of(self.values)).all()
        return ties.any(1, keepdim=True)

    def apply(self, outcome: Tensor, flipped: Tensor) -> Any:
        own = self._call(self.tensor, self.count)
        indices = outcome.clone().view(*self.values.shape[:-1], -1).movedim(-1, self._dim or 0)
        if isinstance(own, Tensor):
            return indices.reshape(own.shape)
        values = self.tensor.gather(self._dim or 0, indices)
        return type(own)([each.reshape(own.indices.shape) for each in (values, indices)])


def _rectifier(function: Any, input: Any, inplace: bool = False) -> Choice | None:
    in_place = inplace or function.__name__.endswith("_")
    return Rectifier(input, 0, in_place) if is_readable(input) else None


def _leaky(
    _: Any, input: Any, negative_slope: float = 0.01, inplace: bool = False
) -> Choice | None:
    return Rectifier(input, negative_slope, inplace) if is_readable(input) else None


def _comparison(function: Any, input: Any = None, other: Any = None, **out: Any) -> Choice | None:
    if out or not is_readable(input):
        return None
    alike = is_readable(other) and _placements(input) == _placements(other)
    return Threshold(function, input, other) if alike or type(other) in (int, float) else None


def _placements(tensor: Tensor) -> Any:
    return getattr(tensor, "placements", None)


def _to_whole(function: Any, input: Any, **other: Any) -> Choice | None:
    if other or not is_readable(input):
        return None
    name = function.__name__.removesuffix("_")
    call = function if name == function.__name__ else lambda x: function(input.copy_(x))
    return Rounding(name, input, getattr(torch, name), call)


def _cast(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Choice | None:
    given = (getattr(each, "dtype", each) for each in (*args, *kwargs.values()))
    dtype = _FIXED_CASTS.get(function) or next((d for d in given if type(d) is torch.dtype), None)
    return _to_one_byte(dtype, input, lambda x: function(x, *args, **kwargs))


def _copy(function: Any, into: Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _to_one_byte(into.dtype, other, lambda x: function(into, x, *args, **kwargs))


def _to_one_byte(dtype: Any, x: Any, call: Callable[[Tensor], Tensor]) -> Choice | None:
    if dtype in (torch.int8, torch.uint8) and is_readable(x):
        return Rounding("trunc", x, torch.trunc, call)
    if not is_fp8(dtype) or not is_readable(x):
        return None
    largest = torch.finfo(dtype).max
    kind = f"rounding to {str(dtype).removeprefix('torch.')}"
    return Rounding(kind, x, lambda values: values.clamp(-largest, largest).to(dtype), call)


def _top(
    function: Any, input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Choice | None:
    def call(x: Tensor, count: int) -> Any:
        return function(x, count, dim, largest, sorted)

    possible = is_readable(input) and input.dim() and 0 < k <= input.size(dim)
    return Selection(input, dim, k, largest, call, sorted) if possible else None


def _extreme(function: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Choice | None:
    name = function.__name__
    has_index = type(dim) is int or (dim is None and name.startswith("arg"))
    if not (has_index and is_readable(input) and input.dim()):
        return None
    return Selection(
        input, dim, 1, "max" in name, lambda x, _: function(x, dim, keepdim), is_stable=True
    )


def _sort(
    function: Any, input: Any, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Choice | None:
    def call(x: Tensor, _: int) -> Any:
        return function(x, dim=dim, descending=descending, stable=bool(stable))

    possible = is_readable(input) and input.dim()
    if not possible:
        return None
    return Selection(input, dim, input.size(dim), descending, call, is_stable=bool(stable))


def round_gradient(upcast: Tensor, dtype: torch.dtype) -> None:
    """Round an fp8 tensor's gradient where replay can see it, before autograd does so unseen."""
    upcast.register_hook(partial(_there_and_back, dtype))


def _there_and_back(dtype: torch.dtype, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.to(dtype).to(gradient.dtype)


# Whether the difference is taken the other way round, and whether the result is "not above zero".
_COMPARISONS = {
    function: manner
    for names, manner in [
        (("gt", "__gt__", "greater"), (False, False)),
        (("le", "__le__", "less_equal"), (False, True)),
        (("lt", "__lt__", "less"), (True, False)),
        (("ge", "__ge__", "greater_equal"), (True, True)),
    ]
    for function in spellings(*names)
}
_FIXED_CASTS = {Tensor.char: torch.int8, Tensor.byte: torch.uint8}
_WHOLE = [name + suffix for name in ROUNDINGS for suffix in ("", "_")]

CASTS = [*spellings("to", "type_as"), Tensor.type, Tensor.float, Tensor.half, Tensor.bfloat16]
READERS: dict[Any, Reader] = {
    **dict.fromkeys([F.relu, *spellings("relu", "relu_")], _rectifier),
    F.leaky_relu: _leaky,
    **dict.fromkeys(_COMPARISONS, _comparison),
    **dict.fromkeys(spellings(*_WHOLE), _to_whole),
    **dict.fromkeys([*CASTS, *_FIXED_CASTS], _cast),
    Tensor.copy_: _copy,
    **dict.fromkeys(spellings(*TOP_K), _top),
    **dict.fromkeys(spellings(*EXTREMES), _extreme),
    **dict.fromkeys(spellings(*SORTS), _sort),
}
