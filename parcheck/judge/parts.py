"""One region of a tensor with its own noise, and so with its own limits."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from parcheck.judge import limits
from parcheck.judge.limits import Limits
from parcheck.judge.profile import Profile, along_and_across, profile
from parcheck.judge.regions import Region

WHOLE, FILLS = "", "the mask's fills"

_SMALLEST = 1e-150  # its square is still a float64
_NOT_BLIND = 0.99  # an estimate alone does not make a comparison blind


@dataclass(frozen=True)
class Rule:
    """What the limits depend on besides the values."""

    dtype: torch.dtype
    terms: int
    multiple: float | None  # the user's own, of the noise
    least: float
    is_unmeasured: bool  # the truth is no more precise than the sample, so it shows no noise

    @property
    def rounding(self) -> float:
        """The least relative noise."""
        return max(limits.least_noise(torch.finfo(self.dtype).eps), self.least)

    @property
    def tiny(self) -> float:
        """One rounding among the subnormal numbers."""
        info = torch.finfo(self.dtype)
        return max(info.smallest_normal * info.eps / 4, _SMALLEST)


@dataclass
class Measure:
    """How far one result is from the truth."""

    error: float  # RMS
    used: float  # of the allowance, by the worst statistic
    statistic: str = "tensor"  # which that is: tensor, row, column, element or factor
    part: str = WHOLE  # where, in words, if it is not the whole tensor
    noise: float = 0.0  # that part's
    limit: float = 0.0
    in_doubt: bool = False  # it fails, but jittered samples could turn that into a pass
    unresolved: str = ""  # a part that is past its limit, as it might be in correct code too

    @property
    def passes(self) -> bool:
        return self.used <= 1  # false for NaN


@dataclass(eq=False)
class Part:
    name: str
    region: Region
    slack: Tensor | None = None
    least_noise: float = 0.0
    is_strewn: bool = False  # its rows may be small because they are saturated
    may_cancel: bool = False  # and these because they cancel, which no oracle is there to show
    samples: list[Profile] = field(default_factory=list)
    jittered: list[Profile] = field(default_factory=list)  # from this truth
    resampled: list[Profile] = field(default_factory=list)  # each from its own
    _limits: dict[tuple[Rule, int], Limits] = field(default_factory=dict)

    @property
    def size(self) -> float:
        return self.region.profile.rms

    @property
    def is_quiet(self) -> bool:
        return self.name not in (WHOLE, FILLS)

    def noise_of(self, sample: Tensor, truth: Tensor | None = None) -> Profile:
        """The error of a result that is known to be right. Both are the whole tensor's matrix."""
        sample = self.region.of(sample)
        truth = self.region.truth if truth is None else self.region.of(truth)
        noise = self._error(sample, truth)
        if math.isfinite(noise.rms):
            return noise
        # An overflow in the oracle earns no allowance.
        return profile((sample.double() - truth).nan_to_num(0, 0, 0))

    def measure(self, actual: Tensor, rule: Rule) -> Measure:
        actual = self.region.of(actual)
        error, allowed = self._error(actual, self.region.truth), self.limits(rule)
        noise = self.noise(rule)
        if not math.isfinite(error.rms):
            return Measure(error.rms, math.inf, "element", self.name, noise, allowed.rms)
        shares = allowed.shares(error)
        if self.jittered and error.rms > (edge := self.factor_limit(rule)):
            shares["factor"] = self._along_the_truth(actual) / edge
        statistic = max(shares, key=shares.__getitem__)
        if shares[statistic] > 1 and self._may_be_residue(actual, rule):
            return Measure(error.rms, 0.0, unresolved=self.name)
        # The few rows that make up a tensor may all be saturated, and so have any noise.
        is_far = shares["tensor"] >= limits.DOUBT and self._weighty >= limits.SMALL
        in_doubt = shares[statistic] > 1 and (self._is_open(rule) or not is_far)
        return Measure(
            error.rms, shares[statistic], statistic, self.name, noise, allowed.rms, in_doubt
        )

    def element_shares(self, actual: Tensor, rule: Rule) -> Tensor:
        """Each element's error over its limit. The largest is the share that `measure` finds."""
        error = self._without_strays(self.region.of(actual), self.region.truth)
        if self.slack is not None:
            error.sub_(self.slack).clamp_(min=0)
        allowed = torch.as_tensor(self.limits(rule).local.peaks, device=error.device)
        return error.div_(allowed[:, None]).nan_to_num_(math.inf, math.inf)

    def noise(self, rule: Rule) -> float:
        return self._level(self.samples, rule)

    def is_noise(self, rule: Rule) -> bool:
        """Whether jitter has shown the truth to be as much rounding as value."""
        return rule.is_unmeasured and self._is_mostly(self.jittered, rule)

    def limits(self, rule: Rule) -> Limits:
        if not self.jittered:
            return self._first(rule)
        if (key := (rule, len(self.jittered))) not in self._limits:
            self._limits[key] = self._widened(rule)
        return self._limits[key]

    def reach(self, rule: Rule) -> float:
        """How far a second opinion may let the error go in proportion to the truth, as an RMS."""
        first = self._first(rule).rms
        widest = first * limits.FACTOR_REACH * limits.few_elements(self._weighty)
        ceiling = limits.FACTOR_CEILING if self.region.count >= limits.FEW else _NOT_BLIND
        return max(first, min(widest, ceiling * self.size))

    def factor_limit(self, rule: Rule) -> float:
        is_bound = self.name == WHOLE and self.region.count >= limits.FEW
        is_zero = self.size <= limits.ZERO * self.noise(rule) or self.is_noise(rule)
        # Where rounding alone is as large as the values, it may follow them. Zeros then pass too.
        is_lost = bool(self.resampled) and self._is_mostly(self.resampled, rule)
        return self.reach(rule) if is_bound and not (is_zero or is_lost) else math.inf

    @cached_property
    def _weighty(self) -> float:
        """How many elements carry the truth's weight, at least."""
        if not 0 < self.size < math.inf:
            return 1.0
        rows, peaks = self.region.profile.rows / self.size, self.region.profile.peaks / self.size
        return self.region.truth.numel() / float(np.mean(np.square(rows * peaks)))

    def _error(self, actual: Tensor, truth: Tensor) -> Profile:
        if not self.region.strays:
            return profile(actual, truth, self.slack)
        return profile(self._without_strays(actual, truth), slack=self.slack)

    def _without_strays(self, actual: Tensor, truth: Tensor) -> Tensor:
        """The worst few elements of a quiet part may be strays, which the whole tensor judges."""
        error = (actual.double() - truth.double()).abs_().contiguous()
        if strays := min(self.region.strays, self.region.count // 2):
            error.view(-1)[error.view(-1).topk(strays).indices] = 0
        return error

    def _along_the_truth(self, actual: Tensor) -> float:
        """The RMS of the error that a factor explains, less what rounding would show by chance."""
        along, across = along_and_across(actual, self.region.truth)
        return along - limits.CHANCE * across / math.sqrt(self._weighty)

    def _may_be_residue(self, actual: Tensor, rule: Rule) -> bool:
        """Whether the error may be the loud elements' rounding, which is no factor of the truth."""
        if self.is_strewn:
            if self._level(self.jittered, rule) <= limits.SENSITIVE * rule.rounding * self.size:
                return False
            along, across = along_and_across(actual, self.region.truth)
            return along < limits.PURE * across
        # One row may be a sum that cancels times a vector, and so be off by some factor.
        least = limits.FACTOR_CEILING * self.size if 1 in self.region.truth.shape else 0.0
        return self.may_cancel and self._along_the_truth(actual) < max(self._first(rule).rms, least)

    def _is_mostly(self, noise: list[Profile], rule: Rule) -> bool:
        shown = limits.without_jumps(noise) if noise else []
        return self._level(shown, rule) > limits.UNRESOLVED * self.size

    def _is_open(self, rule: Rule) -> bool:
        """Whether one sample says so little that the second opinion has no bound."""
        return self.region.count < limits.SMALL or self.is_quiet or rule.is_unmeasured

    def _first(self, rule: Rule) -> Limits:
        if (rule, 0) not in self._limits:
            self._limits[rule, 0] = self._allowed(self.samples, limits.MULTIPLE, rule)
        return self._limits[rule, 0]

    def _widened(self, rule: Rule) -> Limits:
        multiple = limits.JITTERED_MULTIPLE * limits.few_elements(self.region.count)
        wider = self._allowed(limits.without_jumps(self.jittered), multiple, rule)
        if not self._is_open(rule):
            plain = limits.without_jumps(self.samples + self.resampled)
            usual = self._allowed(plain, limits.MULTIPLE, rule)
            cap = Limits(usual.rms * limits.CAP, usual.local.scaled(limits.LOCAL_CAP))
            wider = wider.combined(cap, np.minimum)
        return self._first(rule).combined(wider, np.maximum)

    def _allowed(self, samples: list[Profile], multiple: float, rule: Rule) -> Limits:
        level = self._level(samples, rule)
        noise = limits.expected(self.region.profile, samples, level, rule.tiny)
        if self.is_quiet:
            multiple *= limits.QUIET
        if rule.multiple is not None:
            return noise.scaled(multiple * rule.multiple / limits.MULTIPLE)
        # A small tensor's terms may be much larger than their sum by chance.
        share = 1.0 if self.region.count < limits.SMALL else self._level([], rule) / level
        return noise.scaled(multiple * limits.growth(rule.terms, share))

    def _level(self, samples: list[Profile], rule: Rule) -> float:
        """The samples' RMS error, and at least the least noise of the dtype."""
        measured = math.sqrt(sum(sample.rms**2 for sample in samples) / max(1, len(samples)))
        return max(measured, rule.rounding * self.size, self.least_noise, rule.tiny)
