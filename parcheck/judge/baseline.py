"""What one tensor is held to: its truth, and how far rounding can take a result from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.judge import limits, regions
from parcheck.judge.extremes import Extremes
from parcheck.judge.limits import Limits
from parcheck.judge.parts import FILLS, WHOLE, Measure, Part, Rule
from parcheck.judge.profile import along_and_across, as_rows, from_rows, profile
from parcheck.judge.regions import Region
from parcheck.layouts.shards import is_inexact, widened

# A sum that is zero in exact arithmetic leaves up to this many steps of its terms' dtype.
_RESIDUE_STEPS = 16
# Halvings of the 24 binades in which `detects` is searched. Six leave it at most 30% too high.
_BISECTIONS = 6


@dataclass(frozen=True)
class Fixed:
    """A tolerance as in torch.allclose: |result - truth| <= atol + rtol * |truth|."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        if not all(
            isinstance(x, int | float) and 0 <= x < math.inf for x in (self.rtol, self.atol)
        ):
            raise UsageError(f"{self}: rtol and atol must be finite numbers, 0 or more")


Tolerance = float | Fixed | None


@dataclass(eq=False)
class Baseline:
    """`dtype` is the precision expected; None, or a truth of integers, demands equality."""

    truth: Tensor
    dtype: torch.dtype | None
    terms: int = 1  # how many partial results were added up, at most
    tolerance: Tolerance = None
    slack: Tensor | None = None  # each element's error is forgiven this much first
    least: float = 0.0  # a relative noise to assume, where it is above the dtype's least
    samples: list[Tensor] = field(default_factory=list)  # results that are known to be right
    # Adds jittered samples for a result that is in doubt, and says whether it could add more yet.
    resample: Callable[[Measure], bool | None] | None = None
    # An update whose sample is the optimizer's on the ranks' own gradients, so they may match it.
    is_step: bool = False

    def __post_init__(self) -> None:
        if self.truth.is_floating_point() and self.truth.element_size() == 1:
            self.truth = self.truth.float()  # few operations take fp8

    @property
    def exact(self) -> bool:
        return self.dtype is None or not is_inexact(self.truth) or not self.truth.numel()

    def observe(self, sample: Tensor) -> None:
        """Learn the noise from a result that is known to be right, before any is measured."""
        if not self.exact and sample.shape == self.truth.shape:
            self.samples.append(sample.to(self.truth.device))

    def observe_jittered(self, sample: Tensor, own_truth: Tensor | None = None) -> None:
        """Learn from the oracle run on jittered values, and on the truth for those same values."""
        if self.exact or sample.shape != self.truth.shape:
            return
        matrix = self._matrix(sample)
        has_truth = own_truth is not None and own_truth.shape == self.truth.shape
        # In one dtype the two are the same run.
        is_wider = own_truth is not None and has_truth and own_truth.dtype != sample.dtype
        against = self._matrix(own_truth) if own_truth is not None and is_wider else None
        for part in self._parts:
            part.jittered.append(noise := part.noise_of(matrix))
            if has_truth:
                part.resampled.append(noise if against is None else part.noise_of(matrix, against))

    def measure(self, actual: Tensor) -> Measure:
        """The whole tensor's measure, unless only a part fails or a part is nearer to failing."""
        actual = actual.to(self.truth.device)
        if actual.is_complex() != self.truth.is_complex():
            return Measure(math.inf, math.inf)
        if self.exact:
            actual, truth = widened(actual), widened(self.truth)
            common = torch.promote_types(actual.dtype, truth.dtype)
            if bool((actual.to(common) == truth.to(common)).all()):
                return Measure(0.0, 0.0)
            return Measure(profile(actual, truth).rms, math.inf, "element")
        matrix, rule = self._matrix(actual), self._rule
        if isinstance(self.tolerance, Fixed):
            error = self._whole.measure(matrix, rule).error
            used = float(self.excess(actual).max())
            return Measure(error, used, "element", WHOLE, self.noise, self.limit)
        measures = [part.measure(matrix, rule) for part in self._parts]
        if self._is_noisy_step and measures[0].passes:
            along, across = self._from_nearest(matrix)
            used = along / limits.step_factor(across, min(matrix.shape))
            if used > measures[0].used:
                measures[0] = replace(measures[0], used=used, statistic="factor")
        failures = [measure for measure in measures if not measure.passes]
        if not failures:
            worst = max(measures, key=lambda measure: measure.used)
            passed = replace(measures[0], used=worst.used, statistic=worst.statistic)
            for part, measure in zip(self._parts, measures, strict=True):
                is_few = part.region.count <= limits.CANCELLED * self._whole.region.count
                if measure.unresolved and not (part.may_cancel and is_few):
                    passed.unresolved = measure.unresolved
            return passed
        return next((failure for failure in failures if not failure.in_doubt), failures[0])

    def let_through(self, actual: Tensor, measure: Measure) -> float:
        """The relative error of a result that passes where `detects` speaks of factors alone."""
        if self.exact or self._is_zero or not measure.passes:
            return 0.0
        if self._is_noisy_step:
            return math.hypot(*self._from_nearest(self._matrix(actual)))
        return measure.error / self.size if self._whole.jittered else 0.0

    def accepts(self, candidate: Tensor) -> bool:
        return candidate.shape == self.truth.shape and self.measure(candidate).passes

    def excess(self, actual: Tensor) -> Tensor:
        """Each element's error over the RMS error allowed in its part, or its own tolerance."""
        actual = actual.to(self.truth.device)
        if self.exact:
            return (widened(actual) != widened(self.truth)).double() * 2
        error = (widened(self._cleared(actual)) - self._truth).abs()
        if self.slack is not None:
            error = (error - self.slack).clamp(min=0)
        allowed: Tensor | float = self.limit
        if isinstance(self.tolerance, Fixed):
            allowed = self.tolerance.atol + self.tolerance.rtol * self._truth.abs()
        elif len(self._parts) > 1:
            allowed = self._by_part([part.limits(self._rule).rms for part in self._parts])
        return torch.where(error == 0, 0, error / allowed).nan_to_num(math.inf, math.inf)

    def element_shares(self, actual: Tensor, measure: Measure) -> Tensor:
        """Each element's error over its own limit, in the parts that `measure` speaks of."""
        if self.exact:
            return torch.where(self.excess(actual) > 0, math.inf, 0.0)
        if isinstance(self.tolerance, Fixed):
            return self.excess(actual)
        matrix, rule = self._matrix(actual), self._rule
        if len(self._parts) == 1:
            return self._by_element(self._whole.element_shares(matrix, rule))
        places = self._places()
        shares = torch.zeros(places.numel() + 1, dtype=torch.float64, device=places.device)
        for part in self._parts:
            is_named = (part.name, part.limits(rule).rms) == (measure.part, measure.limit)
            if is_named or not part.is_quiet:
                own = part.region.of(places)
                shares[own] = shares[own].maximum(part.element_shares(matrix, rule))
        return self._by_element(shares[1:])

    @cached_property
    def fills(self) -> Tensor | None:
        """Where the truth holds a mask's fill, of any size."""
        if self.exact:
            return None
        found = None if self._extremes is None else self._extremes.where
        if any(part.name == FILLS for part in self._parts):
            finite = self._by_part([part.name == FILLS for part in self._parts]) > 0
            found = finite if found is None else found | finite
        return found

    def without_fills(self) -> Baseline:
        """This baseline, with all that it has learnt, for tensors with zeros for the fills."""
        if self.fills is None:
            return self
        twin = replace(self, truth=self.truth.masked_fill(self.fills, 0), resample=None)
        twin._parts = [part for part in self._parts if part.name != FILLS]
        return twin

    @property
    def size(self) -> float:
        """The truth's RMS. Like the noise and the limit, it leaves a mask's fills out."""
        if self.exact:
            return profile(self.truth).rms if self.truth.numel() else 0.0
        return self._whole.size

    @property
    def noise(self) -> float:
        return 0.0 if self.exact else self._whole.noise(self._rule)

    @property
    def limits(self) -> Limits:
        return self._whole.limits(self._rule)

    @property
    def limit(self) -> float:
        """The RMS error allowed."""
        if self.exact:
            return 0.0
        if isinstance(self.tolerance, Fixed):
            return self.tolerance.atol + self.tolerance.rtol * self.size
        return self.limits.rms

    @property
    def equivalent(self) -> Fixed:
        """A fixed tolerance that admits what this baseline admits."""
        if isinstance(self.tolerance, Fixed):
            return self.tolerance
        if self.exact or not math.isfinite(self.size + self.limit):
            return Fixed()
        rtol = self.limit / max(self.size, self.limit)
        rest = self.limits.local.peaks - rtol * self._whole.region.profile.rows
        return Fixed(rtol, max(0.0, float(rest.max())))

    @property
    def detects(self) -> float:
        """The relative error from which a result fails, second opinion included.

        From 1 up, zeros would pass. It is 0 for a truth that is zero in exact arithmetic.
        """
        if self.exact or self._is_zero:
            return 0.0
        if self.slack is not None:
            return self._bisected()
        if isinstance(self.tolerance, Fixed):
            return 1 / self.measure(self._scaled(0)).used
        edge = 1 / max(self.limits.shares(self._whole.region.profile).values())
        if self._whole.jittered:
            return min(edge, self._whole.factor_limit(self._rule) / self.size)
        if self.resample is None or edge >= 1:
            return edge
        return self._whole.reach(self._rule) / self.size

    @property
    def _is_zero(self) -> bool:
        if self.dtype in (torch.float64, torch.complex128) and self._whole.is_noise(self._rule):
            return True
        return not self.size > limits.ZERO * self.noise * (self.noise > self._rule.tiny)

    @cached_property
    def _is_noisy_step(self) -> bool:
        """Whether the optimizer's own rounding, as in Muon, would hide a wrong rate."""
        if not self.is_step or self.tolerance is not None or self.slack is None or self._is_zero:
            return False
        edge = limits.STEP_FACTOR * self.size
        is_matrix = min(self._unsplit.truth.shape) >= limits.FEW
        return is_matrix and self.limit > edge and profile(self.slack).rms < edge / limits.MULTIPLE

    def _from_nearest(self, matrix: Tensor) -> tuple[float, float]:
        """The relative error along and across the truth or a sample, whichever is more like it."""
        right = map(self._matrix, [self.truth, *self.samples])
        along, across = min((along_and_across(matrix, each) for each in right), key=itemgetter(1))
        return along / self.size, across / self.size

    def _bisected(self) -> float:
        """With slack, the error is not linear in the factor."""
        low, high = -24.0, 0.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            passes = self.accepts(self._scaled(1 - 2**middle))
            low, high = (middle, high) if passes else (low, middle)
        return 1.0 if high == 0 and self.accepts(self._scaled(0)) else min(2**high, 0.99)

    def _scaled(self, factor: float) -> Tensor:
        scaled = widened(self.truth) * factor
        return scaled if self.fills is None else torch.where(self.fills, self.truth, scaled)

    @property
    def _rule(self) -> Rule:
        assert self.dtype is not None
        multiple = self.tolerance if isinstance(self.tolerance, int | float) else None
        is_same_run = torch.finfo(self.truth.dtype).eps >= torch.finfo(self.dtype).eps
        return Rule(self.dtype, self.terms, multiple, self.least, is_same_run)

    # The parts: the whole tensor less its fills comes first, then the fills and the quiet regions.

    @property
    def _whole(self) -> Part:
        return self._parts[0]

    @cached_property
    def _parts(self) -> list[Part]:
        rest = everything = self._unsplit if self._extremes is None else _region(self._truth)
        fills = []
        while selection := regions.fill_of(rest):
            fills.append(self._part(FILLS, rest.narrowed(selection)))
            rest = rest.narrowed(~selection)
        if fills and not rest.profile.rms:  # a mask alone, whose zeros are added to scores near 1
            zeros = replace(self._part("the mask's zeros", rest), least_noise=self._rule.rounding)
            return [self._part(WHOLE, everything), zeros]
        whole = self._part(WHOLE, rest)
        return [whole, *fills, *self._quiet_parts(rest), *self._strewn_parts(whole)]

    def _part(self, name: str, region: Region) -> Part:
        part = Part(name, region, None if self.slack is None else region.of(as_rows(self.slack)))
        part.samples = [part.noise_of(self._matrix(sample)) for sample in self.samples]
        return part

    def _quiet_parts(self, whole: Region) -> Iterator[Part]:
        """Leaves out what is only a residue of rounding: correct code has another, or none."""
        # Samples show the test's own rounding, which leaves only the truth's to allow for.
        eps = torch.finfo(self.truth.dtype if self.samples else self._rule.dtype).eps
        summed = min(eps, limits.FLOAT32)  # kernels add up in float32 at least
        for region in regions.quiet_regions(whole, _RESIDUE_STEPS * summed, bool(self.samples)):
            axis = region.path[-1].axis
            part = self._part(f"the quiet {axis}", region)
            part.least_noise = summed / 4 * min(whole.profile.rms, regions.LARGEST_TERM)
            has_lines = any(cut.axis != "elements" for cut in region.path)
            part.may_cancel = has_lines and not self.samples
            noise = part.noise(self._rule)
            if axis == "elements" and not self.samples:
                # Scattered small values may be sums that cancel, as off the diagonal of Q.T @ Q.
                noise = max(noise, limits.UNRESOLVED * eps * min(whole.profile.rms, 1.0))
            if noise <= limits.UNRESOLVED * part.size:
                yield part

    def _strewn_parts(self, whole: Part) -> Iterator[Part]:
        """Find the small rows that the oracle computes as well as the others, for their size."""
        rule = self._rule
        if self.resample is None or rule.is_unmeasured or rule.rounding <= limits.FLOAT32:
            return  # in float32 the limits of the whole reach down to the residues
        for region in regions.strewn_rows(whole.region, _RESIDUE_STEPS * limits.FLOAT32):
            part = replace(self._part("the quiet rows", region), is_strewn=True)
            usual = min(limits.MULTIPLE * whole.noise(rule) / whole.size, limits.UNRESOLVED)
            if part.noise(rule) <= usual * part.size:
                yield part

    def _by_part(self, values: list[float]) -> Tensor:
        """For each element, the value of the last part that it lies in."""
        places = self._places()
        spread = torch.empty(places.numel() + 1, dtype=torch.float64, device=places.device)
        spread.fill_(values[0])
        for part, value in zip(self._parts, values, strict=True):
            spread[part.region.of(places)] = float(value)
        return from_rows(spread[1:], self.truth)

    def _places(self) -> Tensor:
        """The matrix's elements numbered from 1, as a region has zeros for what it leaves out."""
        matrix = self._unsplit.truth
        return torch.arange(1, matrix.numel() + 1, device=matrix.device).view(matrix.shape)

    def _by_element(self, shares: Tensor) -> Tensor:
        """From the matrix to the tensor. A complex element is as wrong as its worse half."""
        if self.truth.is_complex():
            shares = shares.reshape(-1, 2).amax(1).repeat_interleave(2)
        return from_rows(shares, self.truth)

    @cached_property
    def _unsplit(self) -> Region:
        with np.errstate(over="ignore"):
            return _region(self.truth)

    @cached_property
    def _extremes(self) -> Extremes | None:
        if self.truth.is_complex():
            return None
        peak, sample = float(self._unsplit.profile.peaks.max()), next(iter(self.samples), None)
        return Extremes.find(self.truth, peak, sample, self._rule.dtype)

    @cached_property
    def _truth(self) -> Tensor:
        extremes = self._extremes
        return self.truth if extremes is None else self.truth.masked_fill(extremes.where, 0)

    def _cleared(self, actual: Tensor) -> Tensor:
        return actual if self._extremes is None else self._extremes.cleared(actual)

    def _matrix(self, tensor: Tensor) -> Tensor:
        return as_rows(self._cleared(tensor.to(self.truth.device)))


def _region(truth: Tensor) -> Region:
    matrix = as_rows(truth)
    return Region(matrix, profile(matrix), truth.numel())
