"""Joins the ranks' batches along their first dimension, padding them where their lengths differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from parcheck.errors import CannotTell, Reason

Tensors = dict[str, Tensor]

_IGNORED_LABEL = -100  # cross_entropy's
_WAY_OUT = (
    "Name the function that makes the batches with --batches module:function, or give "
    "--one-rank-args with which one rank takes as many micro-batches as all the ranks together."
)


def unjoinable(words: str) -> CannotTell:
    return CannotTell(Reason.UNJOINABLE_BATCHES, f"{words} {_WAY_OUT}")


def equal_share(samples: int, count: int) -> int:
    if samples % count:
        raise unjoinable(
            f"the ranks' {samples} samples of a step cannot be made into the {count} micro-batches "
            "that one rank takes."
        )
    return samples // count


def refuse_split(name: str, theirs: list[list[int]], ours: list[list[int]]) -> None:
    """Refuse samples of a fixed size that is another at one rank: the ranks have cut them."""
    sizes, own = ({tuple(shape[1:]) for shape in shapes} for shapes in (theirs, ours))
    if len(sizes) == len(own) == 1 and sizes != own:
        raise CannotTell(
            Reason.SPLIT_SAMPLES,
            f"the batch's {name} is {theirs[0]} on a rank and {ours[0]} at one rank, so the ranks "
            "split something other than its first dimension, such as the sequence. Name a function "
            "that returns the batch before it is split, with --batches module:function.",
        )


def rows_of(batch: Tensors) -> int:
    return next((len(tensor) for tensor in batch.values() if tensor.dim()), 1)


class Joiner:
    """Joins batches, padded as those of the whole `pool` are, and then by `extra`."""

    def __init__(self, pool: Sequence[Tensors], extra: int = 0):
        self._pool, self._extra = pool, extra
        self.has_padded = False

    @property
    def is_ragged(self) -> bool:
        shapes = ({b[name].shape[1:] for b in self._pool if name in b} for name in self._pool[0])
        return any(len(each) > 1 for each in shapes)

    def refuse_split(self, own: Sequence[Tensors]) -> None:
        """Hold the shapes of the pool's samples to those of one rank's `own` batches."""
        for name in self._pool[0].keys() & own[0].keys():
            shapes = ([list(b[name].shape) for b in p if name in b] for p in (self._pool, own))
            refuse_split(name, *shapes)

    def pad(self, batch: Tensors) -> Tensors:
        return {name: self._join_one(name, [batch]) for name in batch}

    def rebatch(self, batches: Sequence[Tensors], count: int) -> list[Tensors]:
        """Make `count` equal batches of these."""
        if len(batches) % count == 0:
            size = len(batches) // count
            return [self._join(batches[at : at + size]) for at in range(0, len(batches), size)]
        whole = self._join(batches)
        equal_share(rows_of(whole), count)
        parts = {n: t.tensor_split(count) if t.dim() else [t] * count for n, t in whole.items()}
        return [{name: each[at] for name, each in parts.items()} for at in range(count)]

    def _join(self, batches: Sequence[Tensors]) -> Tensors:
        if len(batches) == 1:
            return batches[0]
        if any(batch.keys() != batches[0].keys() for batch in batches):
            raise unjoinable("the ranks' batches do not hold the same tensors.")
        return {name: self._join_one(name, batches) for name in batches[0]}

    def _join_one(self, name: str, batches: Sequence[Tensors]) -> Tensor:
        tensors = [batch[name] for batch in batches]
        if not tensors[0].dim():
            if all(torch.equal(tensor, tensors[0]) for tensor in tensors):
                return tensors[0]
            raise unjoinable(
                f"the batch's {name} is one number, and the ranks' differ: they cannot be joined."
            )
        shaped = [_by_sample(batch, name) for batch in batches]
        if len({tensor.shape[1:] for tensor in shaped}) == 1 and not self._extra:
            return torch.cat(tensors)
        if len({tensor.shape[2:] for tensor in shaped}) > 1:
            shapes = " and ".join(dict.fromkeys(str(list(tensor.shape)) for tensor in tensors))
            raise unjoinable(
                f"the batch's {name} has the shapes {shapes}, and only the second dimension is "
                f"padded."
            )
        known = [_by_sample(batch, name) for batch in self._pool if name in batch]
        if len({tensor.shape[1:] for tensor in known}) == 1:
            return torch.cat(tensors)
        self.has_padded = True
        left = self._pads_left()
        length = max(tensor.shape[1] for tensor in shaped) + self._extra
        fill = _fill(name, known, left)
        joined = torch.cat([_padded(tensor, length, fill, left) for tensor in shaped])
        return joined if joined.dim() == tensors[0].dim() else joined.flatten(0, 1)

    def _pads_left(self) -> bool:
        for name in self._pool[0]:
            masks = [batch[name] for batch in self._pool if name in batch]
            if all(mask.dim() == 2 and _is_binary(mask) for mask in masks):
                # The longest row shows which value is real, unless that is padded too.
                rows = [row for mask in masks for row in mask]
                real = int(any(row.all() for row in rows) or all(row.any() for row in rows))
                first, last = (sum(int((m[:, at] != real).sum()) for m in masks) for at in (0, -1))
                if first or last:
                    return not last
        return False


def _by_sample(batch: Tensors, name: str) -> Tensor:
    """Give labels their rows again, for padding: they reach a loss flattened."""
    tensor, rows = batch[name], rows_of(batch)
    return (
        tensor.unflatten(0, (rows, -1)) if len(tensor) > rows and not len(tensor) % rows else tensor
    )


def _is_binary(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _fill(name: str, known: list[Tensor], left: bool) -> float:
    """Guess the value that the script pads with. Before a failure is believed, it is tested."""
    if any((tensor == _IGNORED_LABEL).any() for tensor in known if tensor.dtype == torch.long):
        return _IGNORED_LABEL
    rows = [(row.flip(0) if left else row).reshape(len(row), -1)[:, 0] for t in known for row in t]
    if all(map(_is_binary, rows)):  # a mask: the longest row of a batch has no padding
        is_padding_mask = known[0].dtype == torch.bool and not any(row.all() for row in rows)
        return float(is_padding_mask and any(not row.any() for row in rows))
    runs = Counter(row[-1].item() for row in rows if len(row) > 1 and row[-1] == row[-2])
    if runs:
        return runs.most_common(1)[0][0]
    return _IGNORED_LABEL if "label" in name else 0


def _padded(tensor: Tensor, length: int, fill: float, left: bool) -> Tensor:
    padding = tensor.new_full((len(tensor), length - tensor.shape[1], *tensor.shape[2:]), fill)
    return torch.cat([padding, tensor] if left else [tensor, padding], 1)
