"""A result that is the truth times something, or plus something."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import permutations

from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.diagnose.evidence import rms
from parcheck.diagnose.from_values.places import confined
from parcheck.diagnose.wording import axis_argument
from parcheck.diagnose.wrong_tensor import WrongTensor, axis_sets
from parcheck.layouts import Grid
from parcheck.layouts.shards import widened
from parcheck.results import Cause, Kind

LEAST_FOR_FIT = 4  # elements for each number fitted: any scalar is a multiple of any other
_SHARP = 1e-3  # a relative limit below which a ratio of two axes is no coincidence
_NEAR = 0.1  # a named factor is tried only this close to the fitted one, which saves time
_ABSENT = 0.02  # a part that counts less than this is left out, not scaled
_ODDS_OF_FACTOR, _ODDS_OF_OFFSET = 7, 12  # against a fit by chance, as logs; more offsets are tried
_CLEARLY = 3  # an offset must leave this many times less error, as a mean takes some noise away too
_FELT = 0.25  # of the limit: an offset this large has reached an element


def ratio(values: Tensor, unit: Tensor) -> float:
    """The multiple of `unit` that is nearest to `values`."""
    unit = unit.flatten()
    return float(unit.vdot(values.flatten()).real / unit.vdot(unit).real)


def fitted_factor(wrong: WrongTensor) -> float:
    return ratio(wrong.actual, wrong.truth)


def _is_tiny(wrong: WrongTensor) -> bool:
    return int(wrong.truth.count_nonzero()) < LEAST_FOR_FIT


def named_factor(wrong: WrongTensor) -> Finding | None:
    """A factor that the mesh or the micro-batches account for."""
    fitted, count, baseline = wrong.recall(fitted_factor), wrong.clues.microbatches, wrong.baseline
    blunt = _is_tiny(wrong) and baseline.limit > _SHARP * baseline.size
    named = [
        (factor, meaning)
        for factor, meaning in _named_factors(wrong.grid, ratios=not blunt)
        if abs(fitted / factor - 1) < _NEAR and wrong.explains(wrong.actual / factor)
    ]
    by_microbatches = (count, 1 / count) if count > 1 else ()
    if named:
        factor = min(named, key=lambda each: abs(fitted / each[0] - 1))[0]
        meanings = _meanings(named, factor)
        if factor in by_microbatches:
            meanings.append(Claim.MICROBATCHES())
        facts = _with_meaning(Claim.TIMES(factor=factor), factor, meanings)
        facts += _advice(wrong, factor)
        return Finding(Cause.SCALED, facts, proven=not _is_tiny(wrong))
    for factor in by_microbatches:
        if wrong.explains(wrong.actual / factor):
            fact = Claim.TIMES_MICROBATCHES(factor=factor, count=count)
            return Finding(Cause.ACCUMULATION, [fact])
    return None


def any_factor(wrong: WrongTensor) -> Finding | None:
    fitted = wrong.recall(fitted_factor)
    if _is_tiny(wrong) or not fitted or not wrong.explains(wrong.actual / fitted):
        return None
    # Noise alone has some component along the truth, the more so the fewer values carry it.
    squares = wrong.truth.abs().square()
    carriers = float(squares.sum().square() / squares.square().sum())
    if wrong.odds(carriers - 1) < _ODDS_OF_FACTOR:
        return None
    return Finding(Cause.SCALED, [Claim.TIMES_ANY(factor=fitted)], proven=False)


def nearest_named(grid: Grid, fitted: float) -> float:
    factors = [factor for factor, _ in _named_factors(grid, ratios=True)]
    return min(factors, key=lambda factor: abs(factor - fitted))


def _named_factors(grid: Grid, ratios: bool) -> Iterator[tuple[float, Fact]]:
    yield -1.0, Claim.SIGN()
    sets = [(grid.size(axes), axes) for axes in axis_sets(grid)]
    for size, axes in sets:
        yield from ((each, Claim.AXIS_SIZE(size=size, axes=axes)) for each in (size, 1 / size))
    if not ratios:
        return
    for (above, top), (below, bottom) in permutations(sets, 2):
        if above != below and not set(top) & set(bottom):
            yield above / below, Claim.AXIS_RATIO(top=top, above=above, bottom=bottom, below=below)
    for size, axes in sets:
        yield from ((each, Claim.AXIS_SQUARED(axes=axes)) for each in (size**2, 1 / size**2))


def _meanings(named: Sequence[tuple[float, Fact]], factor: float) -> list[Fact]:
    """A factor's simplest meaning, and every axis of that size: nothing tells them apart."""
    first, *rest = [meaning for other, meaning in named if other == factor]
    return [first, *(each for each in rest if each.claim is Claim.AXIS_SIZE)]


def _with_meaning(times: Fact, factor: float, meanings: list[Fact]) -> list[Fact]:
    """Say what a factor may mean. One of 2 has too many sources to be put down to an axis."""
    if 2 in (factor, 1 / factor) and meanings[0].claim is Claim.AXIS_SIZE:
        also = Claim.OR_MICROBATCHES() if Claim.MICROBATCHES() in meanings else None
        axes = [Claim.AXES(**each.values) for each in meanings if each.claim is Claim.AXIS_SIZE]
        return [times, Claim.MAY_BE_TWO(axes=axes, also=also)]
    return [times, Claim.MEANINGS(meanings=meanings)]


def _advice(wrong: WrongTensor, factor: float) -> list[Fact]:
    grid, is_of_pass = wrong.grid, wrong.kind not in (Kind.UPDATE, Kind.WEIGHT, Kind.RESUMED)
    if wrong.clues.averaged is not None:
        divisor = grid.size(wrong.clues.averaged) / factor
        if math.isclose(divisor, 1):
            return [Claim.NOT_AVERAGED()]
        if fitting := [axes for axes in axis_sets(grid) if math.isclose(grid.size(axes), divisor)]:
            options = [f"grad_average={axis_argument(grid, axes) or True}" for axes in fitting]
            return [Claim.SAY_AVERAGED(options=options)]
    if factor == wrong.sharded.placements[0].partials > 1:
        return [Claim.WHOLE_TERMS()]
    if factor > 0 and is_of_pass:
        return [Claim.TOO_LARGE() if factor > 1 else Claim.TOO_SMALL()]
    return []


def scaled_part(wrong: WrongTensor, name: str, part: Tensor) -> Finding | None:
    """Test whether the result is a sum that has this part in it too often or too seldom."""
    values, full = wrong.actual, wrong.truth
    if part.shape != full.shape or full.numel() < 2 * LEAST_FOR_FIT:
        return None
    part = widened(part).to(full.device)
    fitted = 1 + ratio(wrong.error, part)
    if not (abs(fitted) > _ABSENT and wrong.explains(values - (fitted - 1) * part)):
        return None
    named, factor = list(_named_factors(wrong.grid, True)), nearest_named(wrong.grid, fitted)
    if not wrong.explains(values - (factor - 1) * part):
        return Finding(Cause.SCALED, [Claim.OFF_BY_PART(name=name, times=fitted - 1)])
    facts = _with_meaning(
        Claim.PART_TIMES(name=name, factor=factor), factor, _meanings(named, factor)
    )
    if factor > 1:
        facts.append(Claim.REDUCED_TWICE())
    return Finding(Cause.SCALED, facts)


def offset_along(error: Tensor, kept: Sequence[int]) -> Tensor:
    """The mean over every dimension but these."""
    others = [d for d in range(error.dim()) if d not in [k % error.dim() for k in kept]]
    return error.mean(others, keepdim=True) if others else error


def bias(wrong: WrongTensor) -> Finding | None:
    """The usual offsets, which reach most of the tensor on every rank."""
    last = wrong.truth.dim() - 1
    choices: list[list[int]] = [[], [last]] if last > 0 else [[]]
    for kept in choices:
        if (offset := _offset(wrong, kept)) is not None:
            felt = (offset.abs() > _FELT * wrong.baseline.limit).expand(wrong.truth.shape)
            shards = [wrong.sharded.placements[member].take(felt) for member in wrong.case.members]
            if 2 * felt.sum() > felt.numel() and all(s.any() for s in shards if s.numel()):
                return _offset_found(wrong, offset, kept)
    return None


def any_offset(wrong: WrongTensor) -> Finding | None:
    """An offset along any dimension, unless it is confined to some ranks or rows."""
    dims = range(wrong.truth.dim())
    for kept in [[], *([dim] for dim in reversed(dims)), list(dims[1:]), list(dims[-2:])]:
        if (offset := _offset(wrong, kept)) is not None:
            return None if wrong.recall(confined) else _offset_found(wrong, offset, kept)
    return None


def _offset(wrong: WrongTensor, kept: list[int]) -> Tensor | None:
    # Adam's steps are all of one size, so any error looks like an offset.
    if wrong.kind == Kind.UPDATE:
        return None
    fitted = math.prod(wrong.truth.size(dim) for dim in kept)
    spare = wrong.truth.numel() - fitted
    # Where the truth is nearly constant, a factor fits as well as an offset.
    if spare < fitted or wrong.odds(spare) < _ODDS_OF_OFFSET or wrong.recall(any_factor):
        return None
    offset = offset_along(wrong.error, kept)
    # It must be most of the error, which is quicker to tell.
    if 2 * rms(offset) < wrong.case.measure.error:
        return None
    repaired = wrong.actual - offset
    if not wrong.explains(repaired):
        return None
    clear = _CLEARLY * wrong.baseline.measure(repaired).error < wrong.case.measure.error
    return offset if clear else None


def _offset_found(wrong: WrongTensor, offset: Tensor, kept: list[int]) -> Finding:
    if not kept:
        return Finding(Cause.CONSTANT_OFFSET, [Claim.OFFSET(offset=offset.item())])
    name, count = _known_multiple(wrong, offset)
    known = Claim.TIMES_KNOWN(count=count, name=name) if count else None
    facts = [Claim.ROW_OFFSET(dims=[f"dim {dim}" for dim in kept], known=known)]
    if count + 1 in map(wrong.grid.size, axis_sets(wrong.grid)):
        facts.append(Claim.BIAS_EVERYWHERE())
    if count == -1:
        facts.append(Claim.LEFT_OUT())
    return Finding(Cause.CONSTANT_OFFSET, facts)


def _known_multiple(wrong: WrongTensor, offset: Tensor) -> tuple[str, int]:
    """Find the input or weight of which an offset is a whole multiple. The count is 0 if none."""
    for name, vector in wrong.clues.known.items():
        if vector.numel() == offset.numel() and vector.is_floating_point():
            vector = widened(vector).to(offset.device).reshape(offset.shape)
            times = ratio(offset, vector)
            count = round(times) if math.isfinite(times) else 0
            if count and wrong.explains(wrong.actual - count * vector):
                return name, count
    return "", 0
