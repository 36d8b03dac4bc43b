"""What one tensor is held to: its truth, and how far rounding can take a result from it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.judge import limits
from parcheck.judge.limits import Limits
from parcheck.judge.profile import Profile, profile
from parcheck.layouts.pieces import is_inexact, widened

# Far below float32's noise and far above float64's: a truth this small is zero in exact arithmetic.
_ZERO = 1e-5
_SMALLEST = 1e-150  # its square is still a float64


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


@dataclass
class Measure:
    """How far one result is from the truth."""

    error: float  # RMS
    used: float  # of the allowance, by the worst statistic
    statistic: str = "tensor"  # which that is: tensor, row, column or element

    @property
    def passes(self) -> bool:
        return self.used <= 1  # false for NaN


@dataclass(eq=False)
class Baseline:
    """`dtype` is the precision expected; None, or a truth of integers, demands equality."""

    truth: Tensor
    dtype: torch.dtype | None
    terms: int = 1  # how many partial results were added up, at most
    tolerance: Tolerance = None
    slack: Tensor | None = None  # each element's error is forgiven this much first
    least: float = 0.0  # a relative noise to assume, where it is above the dtype's least
    samples: list[Profile] = field(default_factory=list)
    jittered: list[Profile] = field(default_factory=list)  # from this truth
    resampled: list[Profile] = field(default_factory=list)  # each from its own
    resample: Callable[[], None] | None = None  # adds jittered samples; a clear pass needs none

    @property
    def exact(self) -> bool:
        return self.dtype is None or not is_inexact(self.truth) or not self.truth.numel()

    def observe(self, sample: Tensor) -> None:
        """Learn the noise from a result that is known to be right."""
        self._learn(self.samples, sample, self)

    def observe_jittered(self, sample: Tensor, own_truth: Tensor | None = None) -> None:
        """Learn from the oracle run on jittered values, and on the truth for those same values."""
        self._learn(self.jittered, sample, self)
        if own_truth is not None and own_truth.shape == self.truth.shape:
            is_wider = own_truth.dtype != sample.dtype  # or else the two are the same run
            against = Baseline(own_truth, self.dtype) if is_wider else self
            self._learn(self.resampled, sample, against)

    def _learn(self, samples: list[Profile], sample: Tensor, against: Baseline) -> None:
        if self.exact or sample.shape != self.truth.shape:
            return
        noise = against._error(sample)
        if not math.isfinite(noise.rms):  # an overflow in the oracle earns no allowance
            finite = torch.where(sample.isfinite(), widened(sample), against.truth)
            noise = profile((widened(finite) - against.truth).nan_to_num(0, 0, 0))
        samples.append(noise)
        self.__dict__.pop("limits", None)

    def measure(self, actual: Tensor) -> Measure:
        actual = actual.to(self.truth.device)
        if actual.is_complex() != self.truth.is_complex():
            return Measure(math.inf, math.inf)
        if self.exact:
            common = torch.promote_types(widened(actual).dtype, widened(self.truth).dtype)
            if bool((actual.to(common) == self.truth.to(common)).all()):
                return Measure(0.0, 0.0)
            return Measure(profile(actual, self.truth).rms, math.inf, "element")
        error = self._error(actual)
        if not math.isfinite(error.rms):
            return Measure(error.rms, math.inf, "element")
        if isinstance(self.tolerance, Fixed):
            return Measure(error.rms, float(self.excess(actual).max()), "element")
        statistic, used = max(self.limits.shares(error).items(), key=lambda share: share[1])
        return Measure(error.rms, used, statistic)

    def in_doubt(self, measure: Measure) -> bool:
        """Whether jittered samples could turn this failure into a pass."""
        reach = math.inf if self.truth.numel() < limits.SMALL else limits.DOUBT
        return 1 < measure.used < reach and not isinstance(self.tolerance, Fixed)

    def accepts(self, candidate: Tensor) -> bool:
        return candidate.shape == self.truth.shape and self.measure(candidate).passes

    def excess(self, actual: Tensor) -> Tensor:
        """Each element's error over the RMS error allowed, or over its own fixed tolerance."""
        actual = actual.to(self.truth.device)
        if self.exact:
            return (actual != self.truth).double() * 2
        error = (widened(self._without_extremes(actual)) - self._finite_truth).abs()
        if self.slack is not None:
            error = (error - self.slack).clamp(min=0)
        allowed: Tensor | float = self.limit
        if isinstance(self.tolerance, Fixed):
            allowed = self.tolerance.atol + self.tolerance.rtol * self._finite_truth.abs()
        return torch.where(error == 0, 0, error / allowed).nan_to_num(math.inf, math.inf)

    @property
    def size(self) -> float:
        """The truth's RMS."""
        return self._truth_profile.rms if self.truth.numel() else 0.0

    @property
    def noise(self) -> float:
        return 0.0 if self.exact else self._level(self.samples)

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
        rest = self.limits.local.peaks - rtol * self._truth_profile.rows
        return Fixed(rtol, max(0.0, float(rest.max())))

    @property
    def detects(self) -> float:
        """The smallest relative error that fails. From 1 up, zeros would pass."""
        if self.exact or not self.size > _ZERO * self.noise * (self.noise > self._tiny):
            return 0.0
        if self.slack is None and not isinstance(self.tolerance, Fixed):
            return 1 / max(self.limits.shares(self._truth_profile).values())
        if self.slack is None:
            return 1 / self.measure(torch.zeros_like(self.truth)).used
        if self.accepts(torch.zeros_like(self.truth)):
            return 1.0
        low, high = -24.0, 0.0  # with slack the error is not linear in the factor: bisect
        for _ in range(5):
            middle = (low + high) / 2
            passes = self.accepts(self.truth * (1 - 2**middle))
            low, high = (middle, high) if passes else (low, middle)
        return min(2**high, 0.99)

    @cached_property
    def limits(self) -> Limits:
        count = self.truth.numel()
        allowed = self._allowed(self.samples, limits.MULTIPLE)
        if self.jittered:
            multiple = limits.JITTERED_MULTIPLE * limits.few_elements(count)
            wider = self._allowed(limits.without_jumps(self.jittered), multiple)
            if count >= limits.SMALL:
                plain = limits.without_jumps(self.samples + self.resampled)
                usual = self._allowed(plain, limits.MULTIPLE)
                cap = Limits(usual.rms * limits.CAP, usual.local.scaled(limits.LOCAL_CAP))
                wider = wider.combined(cap, np.minimum)
            allowed = allowed.combined(wider, np.maximum)
        return allowed

    def _allowed(self, samples: list[Profile], multiple: float) -> Limits:
        noise = self._expected(samples)
        if isinstance(self.tolerance, int | float):
            return noise.scaled(multiple * self.tolerance / limits.MULTIPLE)
        # A small tensor's terms may be much larger than their sum by chance.
        share = 1.0 if self.truth.numel() < limits.SMALL else self._level([]) / noise.rms
        return noise.scaled(multiple * limits.growth(self.terms, share))

    def _expected(self, samples: list[Profile]) -> Limits:
        return limits.expected(self._truth_profile, samples, self._level(samples), self._tiny)

    def _level(self, samples: list[Profile]) -> float:
        """The samples' RMS error, and at least the least noise of the dtype."""
        assert self.dtype is not None
        rounding = max(limits.least_noise(torch.finfo(self.dtype).eps), self.least)
        measured = math.sqrt(sum(sample.rms**2 for sample in samples) / max(1, len(samples)))
        return max(measured, rounding * self.size, self._tiny)

    @property
    def _tiny(self) -> float:
        """One rounding among the subnormal numbers."""
        info = torch.finfo(self.dtype or torch.float64)
        return max(info.smallest_normal * info.eps / 4, _SMALLEST)

    def _error(self, actual: Tensor) -> Profile:
        actual = self._without_extremes(actual.to(self.truth.device))
        return profile(actual, self._finite_truth, self.slack)

    # Masks fill with -inf or the dtype's least value. Such elements must match, and have no noise.

    @cached_property
    def _raw_profile(self) -> Profile:
        with np.errstate(over="ignore"):
            return profile(self.truth)

    @cached_property
    def _extremes(self) -> Tensor | None:
        if self.exact or self.truth.is_complex():
            return None
        largest = torch.finfo(self.dtype).max  # type: ignore[arg-type]
        return None if self._raw_profile.peaks.max() < largest else self.truth.abs() >= largest

    @cached_property
    def _finite_truth(self) -> Tensor:
        return self.truth if self._extremes is None else self.truth.masked_fill(self._extremes, 0)

    @cached_property
    def _truth_profile(self) -> Profile:
        return self._raw_profile if self._extremes is None else profile(self._finite_truth)

    def _without_extremes(self, actual: Tensor) -> Tensor:
        if self._extremes is None:
            return actual
        largest = torch.finfo(self.dtype).max  # type: ignore[arg-type]
        actual = actual.double()
        is_fill = self.truth.abs() > 1e38  # anything less is an overflow, which verifies nothing
        alike = (actual == self.truth) | (is_fill & (actual * self.truth.sign() >= largest))
        return torch.where(self._extremes, torch.where(alike, 0.0, math.inf), actual)
