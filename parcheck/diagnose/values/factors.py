"""A result that is the truth times something, or plus something."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import torch
from torch import Tensor

from parcheck.diagnose.values.finding import (
    Clues,
    Finding,
    actual,
    axis_argument,
    axis_sets,
    explains,
    name_axes,
    truth,
)
from parcheck.judge.case import Case
from parcheck.layouts import Grid
from parcheck.layouts.pieces import widened

_LEAST = 4  # elements for each number fitted: any scalar is a multiple of any other
_SHARP = 1e-3  # a relative limit below which a ratio of two axes is no coincidence


def ratio(values: Tensor, unit: Tensor) -> float:
    """The multiple of `unit` that is nearest to `values`."""
    product = (unit.conj() * values).sum().real / unit.abs().square().sum()
    return float(product)


def scaled(case: Case, clues: Clues) -> Finding | None:
    values, full = actual(case), truth(case)
    fitted = ratio(values, full)
    if not math.isfinite(fitted) or not fitted:
        return None
    is_tiny = int(full.count_nonzero()) < _LEAST
    blunt = is_tiny and case.baseline.limit > _SHARP * case.baseline.size
    named = [
        (factor, words)
        for factor, words in _named_factors(case.sharded.grid, ratios=not blunt)
        if abs(fitted / factor - 1) < 0.1 and explains(case, values / factor)
    ]
    count = clues.microbatches
    for factor in (count, 1 / count) if count > 1 and not named else ():
        if explains(case, values / factor):
            words = f"it is {_times(factor)} the oracle's, and there are {count} micro-batches."
            return Finding("accumulation", f"{words} Divide by their number exactly once.")
    if named:
        factor = min(named, key=lambda each: abs(fitted / each[0] - 1))[0]
        first, *rest = [words for other, words in named if other == factor][:2]
        meanings = first + "".join(
            f", and of {each.split(' size of ')[-1]}" for each in rest if " is the size of " in each
        )
        if count in (factor, round(1 / factor, 6)) and count > 1:
            meanings += ", and the number of micro-batches"
        words = f"it is {_times(factor)} the oracle's: {meanings}. {_advice(case, clues, factor)}"
        return Finding("scaled", words.strip(), firm=not is_tiny)
    # Noise alone has some component along the truth, and the wrong values may be nothing like it.
    if is_tiny or not explains(case, values / fitted) or not _says_much(case):
        return None
    words = f"it is {_times(fitted)} the oracle's, which is no axis's size."
    return Finding("scaled", words, firm=False)


def _says_much(case: Case) -> bool:
    """Whether a match within the noise is unlikely by chance, given how few values carry it."""
    squares = truth(case).abs().square()
    carriers = float(squares.sum().square() / squares.square().sum())
    return (carriers - 1) * math.log(max(case.measure.used, 1.0)) > 7


def _named_factors(grid: Grid, ratios: bool) -> Iterator[tuple[float, str]]:
    yield -1.0, "its sign is wrong"
    sets = [(grid.size(axes), axes, name_axes(grid, axes)) for axes in axis_sets(grid)]
    for size, _, name in sets:
        yield size, f"{size} is the size of {name}"
        yield 1 / size, f"{size} is the size of {name}"
    if ratios:
        for (above, axes, top), (below, others, bottom) in permutations(sets, 2):
            if above != below and not set(axes) & set(others):
                yield above / below, f"the size of {top} ({above}) over that of {bottom} ({below})"
        for size, _, name in sets:
            yield size**2, f"the square of the size of {name}"
            yield 1 / size**2, f"the square of the size of {name}"


def _advice(case: Case, clues: Clues, factor: float) -> str:
    grid = case.sharded.grid
    if clues.averaged is not None:
        divisor = grid.size(clues.averaged) / factor
        fitting = [axes for axes in axis_sets(grid) if math.isclose(grid.size(axes), divisor)]
        if math.isclose(divisor, 1):
            return "It is summed, not averaged: if that is meant, leave grad_average= out."
        if fitting:
            options = [f"grad_average={axis_argument(grid, axes) or True}" for axes in fitting]
            return f"If it is meant to be averaged, as by DDP and FSDP, say {' or '.join(options)}."
    if factor == case.sharded.placements[0].terms > 1:
        return "Each rank's term is as large as the whole: is it reduced already, or a mean?"
    if factor < 0:
        return ""
    if factor > 1:
        return "Look for a sum that should be a mean, or a reduction done twice."
    return "Look for a mean that should be a sum, or a division done twice."


def _times(factor: float) -> str:
    if 0 < factor < 1 and math.isclose(1 / factor, round(1 / factor), rel_tol=1e-9):
        return f"1/{round(1 / factor)} of"
    digits = 4 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
    return f"{factor:.{digits}g} times"


def scaled_part(case: Case, parts: Mapping[str, Tensor]) -> tuple[str, Finding] | None:
    """The result is a sum, and one of these `parts` is in it too often or too seldom."""
    values, full = actual(case), truth(case)
    error = values - full
    for name, part in parts.items() if full.numel() >= 2 * _LEAST else ():
        if part.shape != full.shape or not part.is_floating_point():
            continue
        part = widened(part).to(full.device)
        extra = ratio(error, part)
        if abs(extra + 1) > 0.02 and explains(case, values - extra * part):
            named = _named_factors(case.sharded.grid, ratios=True)
            factor, words = min(named, key=lambda each: abs(each[0] - 1 - extra))
            if explains(case, values - (factor - 1) * part):
                words = f": {words}. " + "Is it reduced by itself and again by its caller?" * (
                    factor > 1
                )
            else:
                factor, words = 1 + extra, "."
            text = f"the share of {name} in it is {_times(factor)} what it should be{words}"
            return name, Finding("scaled", text.strip())
    return None


def offset_along(error: Tensor, kept: Sequence[int]) -> Tensor:
    """The mean over every dimension but these."""
    others = [d for d in range(error.dim()) if d not in [k % error.dim() for k in kept]]
    return error.mean(others, keepdim=True) if others else error


def bias(case: Case, clues: Clues) -> Finding | None:
    """The usual offsets, which reach most of the tensor on every rank."""
    full = truth(case)
    choices: list[list[int]] = [[], [full.dim() - 1]] if full.dim() > 1 else [[]]
    for kept in choices:
        if (offset := _offset(case, kept)) is not None:
            felt = (offset.abs() > case.baseline.limit / 4).expand(full.shape)
            shards = [case.sharded.placements[member].take(felt) for member in case.members]
            if felt.float().mean() > 0.5 and all(s.any() for s in shards if s.numel()):
                return _word_offset(case, clues, offset, kept)
    return None


def any_offset(case: Case, clues: Clues) -> Finding | None:
    dims = range(case.baseline.truth.dim())
    for kept in [[], *([dim] for dim in reversed(dims)), list(dims[1:]), list(dims[-2:])]:
        if (offset := _offset(case, kept)) is not None:
            return _word_offset(case, clues, offset, kept)
    return None


def _offset(case: Case, kept: list[int]) -> Tensor | None:
    values, full = actual(case), truth(case)
    fitted = math.prod(full.size(dim) for dim in kept)
    spare = full.numel() - fitted
    if spare < fitted or spare * math.log(max(case.measure.used, 1.0)) < 12:
        return None
    offset = offset_along(values - full, kept)
    residual = case.baseline.measure(values - offset).error
    clear = 3 * residual < case.measure.error
    return offset if clear and explains(case, values - offset) else None


def _word_offset(case: Case, clues: Clues, offset: Tensor, kept: list[int]) -> Finding:
    advice = "Is a bias added on every rank before the reduction? Add it once."
    if not kept:
        return Finding("constant-offset", f"every element is off by {offset.item():.4g}. {advice}")
    along = " and ".join(f"dim {dim}" for dim in kept)
    words = f"it is off by the same amounts in every row: they vary along {along} only"
    for name, vector in clues.known.items():
        if vector.numel() == offset.numel() and vector.is_floating_point():
            vector = widened(vector).to(offset.device).reshape(offset.shape)
            times = ratio(offset, vector)
            count = round(times) if math.isfinite(times) else 0
            if count and explains(case, torch.sub(actual(case), vector, alpha=count)):
                words += f", and are {count} times {name}"
                advice = advice if count > 0 else "Is it left out?"
                break
    return Finding("constant-offset", f"{words}. {advice}")
