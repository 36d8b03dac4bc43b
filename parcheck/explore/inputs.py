"""On the ranks: a check's inputs under a variation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from parcheck.core.observation import Inputs
from parcheck.errors import UsageError
from parcheck.explore.variation import VALUES, InputOutline, Variation
from parcheck.layouts import Grid, Layout, Placement, trees
from parcheck.layouts.strides import strided_like
from parcheck.layouts.trees import Layouts, Path

# exp() overflows float32 from 89, and float16 from 12; products of these stay finite.
_LARGE, _LARGE_IN_FLOAT16 = 100.0, 8.0


def varied(
    values: Any, layouts: Layouts, grid: Grid, variation: Variation, outline: InputOutline
) -> Any:
    """The inputs as the variation has them. What else it could vary is added to `outline`."""
    by_path = trees.broadcast(layouts, values, "input_layouts")
    _outline(trees.leaves(values), by_path, grid, outline)

    def vary(path: Path, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensor, kind = cut(value, variation).detach(), variation.values
        if kind in _OF_MEMORY and _applies(kind, tensor):
            tensor = _OF_MEMORY[kind](tensor)
        elif kind and _applies(kind, tensor):
            changed = _CHANGES[kind](tensor, _shards(tensor, by_path[path], grid))
            tensor = strided_like(changed, tensor)
        return tensor.requires_grad_(value.requires_grad)

    return trees.rebuild(values, vary)


def varied_gradient(gradient: Tensor, variation: Variation, outline: InputOutline) -> Tensor:
    """Lay an output's full gradient out as the variation has it, and add the ways to `outline`."""
    kinds = {f"{kind}-gradient": kind for kind in _OF_MEMORY if _has_strides(kind, gradient)}
    outline.values |= kinds.keys()
    if variation.values not in kinds:
        return gradient
    return _OF_MEMORY[kinds[variation.values]](gradient)


def cut(values: Any, variation: Variation) -> Any:
    lengths = dict(variation.lengths)

    def shortened(_: Path, value: Any) -> Any:
        if not isinstance(value, Tensor) or lengths.keys().isdisjoint(value.shape):
            return value
        return strided_like(value[tuple(slice(lengths.get(n, n)) for n in value.shape)], value)

    return trees.rebuild(values, shortened)


def refuse_overflow(returned: Any) -> None:
    """Refuse values that the oracle itself cannot take: they do not test the parallel side."""
    for value in trees.leaves(returned).values():
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1
        if is_float and bool((value.isnan() | value.isposinf()).any()):
            raise UsageError("the oracle's own result is not finite for these values")


def refuse_nan(truths: Iterable[Tensor]) -> None:
    """Refuse a truth that is NaN, as a mean over no labels is once a batch is cut short."""
    if any(bool(truth.isnan().any()) for truth in truths):
        raise UsageError("the oracle's own result is NaN for these inputs")


def refuse_unequal_shares(batch: Inputs, grid: Grid, variation: Variation | None) -> None:
    """Refuse shards that count unequally, where a check takes the mean of the ranks' means."""
    for path, tensor in batch.tensors.items():
        shapes = {each.shape for each in _shards(tensor, batch.layouts[path], grid)}
        if len(shapes) > 1 or (variation is not None and variation.values == "masked"):
            raise UsageError("a mean of the ranks' losses needs shards that count equally")


def _outline(
    leaves: Mapping[Path, Any], layouts: Mapping[Path, Layout], grid: Grid, outline: InputOutline
) -> None:
    tensors = {path: value for path, value in leaves.items() if isinstance(value, Tensor)}
    # A length that another input states, as offsets do their total, cannot change by itself.
    stated = {value for value in leaves.values() if type(value) is int}
    stated |= {n for t in tensors.values() if _is_ordered(t) for n in (int(t.max()), len(t))}
    for path, tensor in tensors.items():
        shards = _shards(tensor, layouts[path], grid) if layouts[path].steps else []
        for dim, length in enumerate(tensor.shape):
            is_split = any(each.shape[dim : dim + 1] != (length,) for each in shards if each.cuts)
            if length > 1 and length not in stated:
                ranks = len(shards) if is_split else 1
                outline.lengths[length] = max(ranks, outline.lengths.get(length, 1))
        outline.values |= {kind for kind in VALUES if _applies(kind, tensor)}


def _shards(tensor: Tensor, layout: Layout, grid: Grid) -> list[Placement]:
    with suppress(UsageError):  # the check itself refuses it
        return list(
            dict.fromkeys(layout.placement(tensor.shape, grid, m) for m in range(len(grid)))
        )
    return []


def _is_ordered(tensor: Tensor) -> bool:
    """Whether these are offsets or document numbers, whose order the code relies on."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return False
    return tensor.dim() == 1 and len(tensor) > 1 and bool((tensor[1:] >= tensor[:-1]).all())


def _has_strides(kind: str, tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.numel() < 2:
        return False
    return kind != "transposed" or tensor.squeeze().dim() > 1


def _applies(kind: str, tensor: Tensor) -> bool:
    if kind not in _CHANGES:
        return kind in _OF_MEMORY and _has_strides(kind, tensor)
    if (
        tensor.layout != torch.strided
        or not tensor.dim()
        or not tensor.numel()
        or tensor.is_complex()
    ):
        return False
    if tensor.is_floating_point():
        # Only signed, drawn values: probabilities, masks and scales have a range to keep to.
        if kind.startswith("repeated") or tensor.itemsize < 2:
            return False
        if kind == "masked":
            return bool(tensor.isneginf().any())
        return bool(tensor.isfinite().all() and tensor.min() < 0 < tensor.max())
    if kind == "masked":
        return tensor.dtype == torch.bool or bool(tensor.min() < 0)
    return kind.startswith("repeated") and tensor.dtype != torch.bool and not _is_ordered(tensor)


def _owners(tensor: Tensor, shards: list[Placement]) -> Tensor:
    """The number of each element's shard. If the ranks cut it themselves, halves stand in."""
    owners = torch.zeros(tensor.shape, dtype=torch.int64, device=tensor.device)
    if len([each for each in shards if each.cuts]) < 2:
        owners[(len(tensor) + 1) // 2 :] = 1
        return owners
    for number, each in enumerate(shards):
        each.put(owners, owners.new_full(each.shape, number))
    return owners


def _large(tensor: Tensor) -> float:
    return _LARGE_IN_FLOAT16 if tensor.dtype == torch.float16 else _LARGE


def _by_shard(tensor: Tensor, shards: list[Placement]) -> Tensor:
    level = _owners(tensor, shards) % 3
    return (tensor * 3.0**level + level).to(tensor.dtype)


def _repeated(tensor: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """Make all labels the picked one, but for the negative ones, which mean "ignore"."""
    return torch.where(tensor < 0, tensor, pick(tensor.clamp(min=0)))


_CHANGES: dict[str, Callable[[Tensor, list[Placement]], Tensor]] = {
    "repeated": lambda t, _: _repeated(t, torch.min),
    "repeated-high": lambda t, _: _repeated(t, torch.max),
    "masked": lambda t, shards: t.masked_fill(
        _owners(t, shards) == 0, t.min().item() if t.dtype != torch.bool else False
    ),
    "large": lambda t, _: t * _large(t),
    "negative": lambda t, _: -t.abs() - 1,
    "very-negative": lambda t, _: -t.abs() - 2 * _large(t),
    "by-shard": _by_shard,
}


def _sliced(tensor: Tensor) -> Tensor:
    """As the middle one of q, k and v is, in a fused projection."""
    wider = tensor.new_empty(*tensor.shape[:-1], 3, tensor.size(-1))
    return wider.select(-2, 1).copy_(tensor)


def _transposed(tensor: Tensor) -> Tensor:
    opposite = list(reversed(range(tensor.dim())))
    return tensor.permute(opposite).contiguous().permute(opposite)


_OF_MEMORY: dict[str, Callable[[Tensor], Tensor]] = {
    "strided": _sliced,
    "transposed": _transposed,
    "expanded": lambda tensor: tensor.flatten()[0].expand(tensor.shape),
}
