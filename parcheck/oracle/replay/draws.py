"""The random operations that are replayed. Only the draw is taken: rates stay the oracle's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from parcheck.hooks.interception import without_autocast
from parcheck.oracle import fused
from parcheck.oracle.replay.operations import (
    Operation,
    Reader,
    at_least_float32,
    is_readable,
    local,
    spellings,
)

_NEGLIGIBLE = 1e-6  # a probability below this may underflow on one side only


class Draw(Operation):
    is_dropout = False
    is_of_values = False  # whether the values are its probabilities, and so have to be right
    generator: torch.Generator | None = None  # if the call names one
    parameters: Sequence[float] = ()  # of its distribution, such as a dropout's rate

    @property
    def size(self) -> int:
        return self.values.numel()

    def read(self, result: Tensor) -> Tensor:
        """What was drawn. The generators are back where they were before the call."""
        return local(result).clone()

    def apply(self, outcome: Tensor) -> Tensor:
        """The result of the call, had it drawn this."""
        raise NotImplementedError

    def omit(self) -> Tensor:
        """A result for which nothing is drawn."""
        raise NotImplementedError

    def impossible(self, truth: Tensor, theirs: Tensor) -> Tensor:
        """The rows in which the ranks' values allow an outcome that the truth's rule out."""
        return truth.new_zeros(len(truth), 1, dtype=torch.bool)

    def all_kept(self) -> Tensor:
        """The outcome that stands for a dropout that is turned off."""
        return torch.ones_like(self.values, dtype=torch.bool)

    def surprise(self, outcome: Tensor) -> float:
        """Minus the log of the chance that another call draws the same, or less."""
        return 0.0


class Dropout(Draw):
    is_dropout = True

    def __init__(self, again: Callable[[Tensor], Tensor], x: Tensor, p: float, in_place: bool):
        super().__init__(x)
        self._again, self.rate, self._in_place = again, p, in_place
        self.kind, self.shared_dims, self.parameters = "dropout", 0, [p]

    @cached_property
    def values(self) -> Tensor:
        return local(self.tensor).clone() if self._in_place else local(self.tensor)

    def read(self, result: Tensor) -> Tensor:
        kept = local(result) != 0
        if self.values.all():
            return kept
        # The result does not show whether a zero was dropped.
        return kept.where(self.values != 0, local(self._again(torch.ones_like(self.tensor))) != 0)

    def apply(self, outcome: Tensor) -> Tensor:
        kept = outcome.view(self.tensor.shape)
        for dim in range(-self.shared_dims, 0):
            kept = kept.narrow(dim, 0, 1)
        result = self.tensor * kept / (1 - self.rate)
        return self.tensor.copy_(result) if self._in_place else result

    def omit(self) -> Tensor:
        return self.tensor if self._in_place else self.tensor.clone()

    def surprise(self, outcome: Tensor) -> float:
        return 0.0 if self.shared_dims else _all_kept_again(outcome, self.rate)


class AttentionDropout(Draw):
    """Dropout inside attention. Its mask is over the weights, with a row for each query."""

    is_dropout = by_row = True

    def __init__(self, function: Callable[..., Tensor], arguments: dict[str, Any]):
        super().__init__(arguments["query"])
        self._function = function
        self._arguments, self.rate = arguments, arguments["dropout_p"]
        self.parameters = [self.rate]
        self._length = local(arguments["key"]).size(-2)
        self.kind = f"dropout in attention to {self._length} keys"

    @property
    def size(self) -> int:
        return self.values.shape[:-1].numel() * self._length

    @cached_property
    def values(self) -> Tensor:
        """The queries, plus a sum of the keys that depends on their order."""
        query, key = (at_least_float32(local(self._arguments[name])) for name in ("query", "key"))
        seeded = torch.Generator().manual_seed(0)
        weights = torch.randn(1, self._length, generator=seeded, dtype=torch.float32, device="cpu")
        keys = weights.to(key) @ key / self._length**0.5
        if self._arguments.get("enable_gqa"):
            keys = keys.repeat_interleave(query.size(-3) // keys.size(-3), -3)
        return query + keys

    def read(self, result: Tensor) -> Tensor:
        """Recover the mask: zero queries make all weights equal, and an identity shows them."""
        given = self._arguments
        flat = {name: _zeros_like(given[name]) for name in ("query", "key")}
        if type(mask := given.get("attn_mask")) is Tensor:
            flat["attn_mask"] = _zeros_like(mask) if mask.is_floating_point() else mask
        value, before, parts = given["value"], random_state(), []
        # A GPU picks its kernel, and so its mask, by the size of a head. A CPU has only one.
        width = value.size(-1) if value.is_cuda else self._length
        for start in range(0, self._length, width):
            shown = torch.zeros_like(value) if value.is_cuda else _widened(value, width)
            torch.diagonal(local(shown)[..., start:, :], 0, -2, -1).fill_(1)
            set_random_state(before)
            with torch.set_grad_enabled(result.requires_grad), _as(result), _unsaved():
                shown.requires_grad_(value.requires_grad)
                parts.append(local(self._function(**given | flat | {"value": shown})) != 0)
        return torch.cat(parts, -1)[..., : self._length]

    def apply(self, outcome: Tensor) -> Tensor:
        given, kept = self._arguments, outcome.view(*self.values.shape[:-1], -1)
        if self.tensor.dtype == torch.float64:
            return fused.attention(**given, kept=kept)
        # The noise has to be the real kernel's, whose backward errs in a pattern of its own. It
        # takes no mask, so it runs without dropout, and the mask's effect is added in float32.
        without = self.omit()
        wide = given | {name: given[name].float() for name in ("query", "key", "value")}
        with without_autocast():
            effect = fused.attention(**wide, kept=kept) - fused.attention(**wide)
        return (without + effect).to(without.dtype)

    def omit(self) -> Tensor:
        return self._function(**self._arguments | {"dropout_p": 0.0})

    def surprise(self, outcome: Tensor) -> float:
        return _all_kept_again(outcome, self.rate)


def _all_kept_again(kept: Tensor, rate: float) -> float:
    return -int(kept.sum()) * math.log(1 - rate)


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor).requires_grad_(tensor.requires_grad)


def _widened(value: Tensor, width: int) -> Tensor:
    return torch.zeros_like(value[..., :1].expand(*value.shape[:-1], width)).contiguous()


def _as(result: Tensor) -> torch.autocast:
    """The autocast, if any, under which the call gave this result."""
    is_half = result.element_size() == 2
    return torch.autocast(result.device.type, result.dtype if is_half else None, enabled=is_half)


def _unsaved() -> saved_tensors_hooks:
    """Keeps our own calls from the user's hooks, such as a checkpoint's."""
    return saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))


class Bernoulli(Draw):
    kind, is_of_values = "bernoulli", True

    def __init__(self, chances: Tensor, into: Tensor | None = None):
        super().__init__(chances)
        self._into = into

    def apply(self, outcome: Tensor) -> Tensor:
        result = torch.empty_like(self.tensor) if self._into is None else self._into
        return result.copy_(outcome.view(result.shape))

    def omit(self) -> Tensor:
        return self.apply(self.values > 0.5)


class Sampling(Draw):
    by_row = is_of_values = True

    def __init__(self, weights: Tensor, count: int, replacement: bool):
        super().__init__(weights)
        self._count = count
        manner = " with replacement" if replacement and count > 1 else ""
        self.kind = f"sampling of {count} from {weights.size(-1)}{manner}"

    @cached_property
    def values(self) -> Tensor:
        """The probabilities as logarithms, since rounding is about equally large in all logits."""
        weights = at_least_float32(local(self.tensor))
        return (weights / weights.sum(-1, keepdim=True) / _NEGLIGIBLE).log1p()

    def apply(self, outcome: Tensor) -> Tensor:
        return outcome.clone().view(*self.tensor.shape[:-1], self._count)

    def omit(self) -> Tensor:
        return self.tensor.topk(min(self._count, self.tensor.size(-1))).indices

    def impossible(self, truth: Tensor, theirs: Tensor) -> Tensor:
        return ((truth == 0) & (theirs > math.log(2))).any(1, keepdim=True)  # more than negligible


def random_state() -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]


def set_random_state(state: list[Tensor]) -> None:
    torch.set_rng_state(state[0])
    for on_gpu in state[1:]:
        torch.cuda.set_rng_state(on_gpu)


def _dropout(
    function: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Draw | None:
    if not (training and 0 < p < 1 and is_readable(input)):
        return None
    dropout = Dropout(lambda ones: function(ones, p, True), input, p, inplace)
    if function in _CHANNELS:
        dropout.kind, dropout.shared_dims = function.__name__, _CHANNELS[function]
    return dropout


def _torch_dropout(function: Any, input: Any, p: float, train: bool) -> Draw | None:
    return _dropout(function, input, p, train, function is torch.dropout_)


def _attention(function: Any, *args: Any, **kwargs: Any) -> Draw | None:
    given = fused.attention_arguments(args, kwargs)
    readable = 0 < given.get("dropout_p", 0) < 1 and is_readable(given["query"])
    return AttentionDropout(function, given) if readable and is_readable(given["key"]) else None


def _multinomial(
    _: Any, input: Any, num_samples: int, replacement: bool = False, **options: Any
) -> Draw | None:
    plain = options.keys() <= {"generator"} and is_readable(input)
    return Sampling(input, num_samples, replacement) if plain else None


_CHANNELS = {F.dropout1d: 1, F.dropout2d: 2, F.dropout3d: 3}  # how many dimensions share a draw

READERS: dict[Any, Reader] = {
    **dict.fromkeys([F.dropout, *_CHANNELS], _dropout),
    **dict.fromkeys([torch.dropout, torch.dropout_], _torch_dropout),
    fused.SDPA: _attention,
    **dict.fromkeys(spellings("multinomial"), _multinomial),
}
