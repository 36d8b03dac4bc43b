"""From the noise to the error allowed. The multiples come from benchmarks/calibration.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parcheck.judge.profile import Profile, Vector

# The limit, as a multiple of the noise. A sum over eight ranks in 16 bits has up to twice the
# noise of one device's sum, and an unfused kernel as much again. At 3, false alarms multiply.
MULTIPLE = 4.0

# The limit in a second opinion, as a multiple of the noise under jitter. It is lower, as that noise
# includes a rounding of the inputs, and is pooled over several runs.
JITTERED_MULTIPLE = 2.5

# How far jitter may widen a large tensor's limit, and a row's. A computation can be far more
# sensitive to its inputs than to its own roundings, and that must not excuse a bug. A few rows hold
# most of the sensitivity, so rows get more.
CAP, LOCAL_CAP = 4.0, 8.0

# A large tensor this far past its limit has failed, whatever more samples show, so none are run.
# It is a row's cap, times 4 for a first sample that was lucky. One row may be further off by
# rounding alone, as where two large logits are nearly tied.
DOUBT = 32.0

# Below this many elements one run says little about the noise: the terms of every element may have
# cancelled, or rounded well, by chance. The caps, which trust that run, do not apply.
SMALL = 256

# Rounding hardly follows the truth, and a wrong factor does. So whatever a second opinion shows,
# the error in proportion to the truth may reach only this many times the first limit. That makes
# the edge known without running one. The room above 1 is for roundings that do share a sign, as
# that of a common divisor does.
FACTOR_REACH = 1.5

# Nor does a second opinion ever excuse a factor that is this far from 1, just under a quarter:
# a missing term or a wrong divisor is rarely closer.
FACTOR_CEILING = 0.24

# Below this many elements every error is in proportion to the truth, so that rule cannot apply.
FEW = 4

# Standard deviations by which rounding may seem to follow the truth.
CHANCE = 4.0

# Values whose noise is above this share of them are as much rounding as value: at MULTIPLE times
# that noise, zeros would pass.
UNRESOLVED = 1 / MULTIPLE

# A quiet part gets this many times the usual limits. It was chosen for its small values, which
# favours elements whose terms have cancelled, and those have more noise than their size suggests.
QUIET = 2.0

# Jitter moves a product by up to two roundings. Rows that it moves by more than this many may be
# those of a saturated softmax, in which a fused kernel leaves the error of the loud rows.
SENSITIVE = 2.5

# An error is a wrong factor if its part in proportion to the truth is this many times the rest.
PURE = 4.0

# Without an oracle, quiet rows up to this share of a tensor are taken to have cancelled.
CANCELLED = 1 / 4

# A truth that is this share of its noise is zero in exact arithmetic: it is far below float32's
# rounding, and far above what float64 leaves of a sum that cancels.
ZERO = 1e-5

FLOAT32 = 2.0**-23  # its eps

# Fused optimizers hold their betas in float32, which moves 1 - 0.999 by about this much.
HYPERPARAMETER_ROUNDING = 1e-5

# The factor by which an optimizer that computes in bfloat16 may err in any case: that dtype's eps.
STEP_FACTOR = 2.0**-7

# How many neighbouring rows share a noise level. One row may be exact by luck, or by the order in
# which one algorithm adds, as the first row of causal attention is.
_NEIGHBOURS = 32

# No row is held to less than this share of its part's noise. Rows that are quieter than that by
# design are a part of their own.
_QUIETEST = 1 / 16

# A jittered run with this many times the usual error has tipped a discrete choice.
_JUMP = 8.0

# The multiples cover a sum of this many terms.
_TERMS = 8


@dataclass
class Limits:
    rms: float
    local: Profile

    def scaled(self, factor: float) -> Limits:
        return Limits(self.rms * factor, self.local.scaled(factor))

    def combined(self, other: Limits, pick: np.ufunc) -> Limits:
        a, b = self.local, other.local
        local = Profile(pick(a.rows, b.rows), pick(a.columns, b.columns), pick(a.peaks, b.peaks))
        return Limits(float(pick(self.rms, other.rms)), local)

    def shares(self, error: Profile) -> dict[str, float]:
        """How much of its allowance each statistic of an error takes."""
        return {
            "tensor": error.rms / self.rms,
            "row": float(np.max(error.rows / self.local.rows)),
            "column": float(np.max(error.columns / self.local.columns)),
            "element": float(np.max(error.peaks / self.local.peaks)),
        }


def least_noise(eps: float) -> float:
    """Relative: one rounding in 16 bits, and a short sum's worth in wider dtypes.

    Some float32 kernels add up in float64, as cumsum does on a CPU, which no parallel code need.
    In float64 there is no wider run to show the noise, so a long sum's worth is assumed.
    """
    return eps / 4 if eps > FLOAT32 else eps if eps == FLOAT32 else 64 * eps


def least_for_norm(eps: float) -> float:
    """Relative, for one number that a run sums in its own order: one sample cannot tell that."""
    return eps / 2 if eps > FLOAT32 else 16 * eps


def least_without_oracle(eps: float) -> float:
    """Relative, where nothing can be run for a sample. Wide dtypes round inside their long sums."""
    return eps / 2 if eps > FLOAT32 else 4 * eps


def least_for_reordering(eps: float, count: int) -> float:
    """Relative, for a sum of `count` terms whose truth is no more precise than its sample.

    Jitter is far below the last bit of a long sum, and so leaves its roundings as they were.
    Another order of the terms does not: they add up as a random walk.
    """
    return min(eps, FLOAT32) / 4 * math.sqrt(count)


def step_factor(across: float, rank: int) -> float:
    """The factor that rounding may put on a noisy update, whose other error is `across`.

    Both are relative. Muon errs in each singular value: those errors average out over the `rank`,
    but for those of a null space, which make the noise large.
    """
    return STEP_FACTOR + across * (6 / rank + across)


def growth(terms: int, share: float) -> float:
    """Each addition of a rank's term rounds again, and those errors add like a random walk.

    `share` is how much of the noise one rounding accounts for.
    """
    return math.sqrt(1 + max(0.0, terms / _TERMS - 1) * share**2)


def few_elements(count: float) -> float:
    """An RMS over few elements is a poor estimate, of the error and of the noise."""
    return 1 + 3 / math.sqrt(max(1, count))


def without_jumps(samples: Sequence[Profile]) -> list[Profile]:
    """Drops the runs in which jitter tipped a discrete choice: that is not rounding."""
    sizes = sorted(sample.rms for sample in samples)
    return [sample for sample in samples if sample.rms <= _JUMP * sizes[len(sizes) * 2 // 3]]


def expected(truth: Profile, samples: Sequence[Profile], level: float, tiny: float) -> Limits:
    """What rounding alone does to each statistic, where `level` is its RMS over the tensor."""
    relative = level / max(truth.rms, level)
    height, width = len(truth.rows), len(truth.columns)
    by_row = _levels(truth.rows, [s.rows for s in samples], relative, level, tiny)
    by_column = _levels(truth.columns, [s.columns for s in samples], relative, level, tiny)
    peaks = [np.maximum(relative * truth.peaks, s.peaks) for s in samples] or [
        relative * truth.peaks
    ]
    local = Profile(
        by_row * _tail(by_row, [s.rows for s in samples], height, width),
        by_column * _tail(by_column, [s.columns for s in samples], width, height),
        by_row * _tail(by_row, peaks, height * width, 1),
    )
    return Limits(level, local)


def _pooled(samples: Sequence[Vector]) -> Vector:
    return np.sqrt(sum(map(np.square, samples), np.zeros(1)) / max(1, len(samples)))


def _levels(
    truth: Vector, samples: Sequence[Vector], relative: float, level: float, tiny: float
) -> Vector:
    """Each row's typical noise, so that a quiet part of a tensor cannot hide behind a loud one.

    Neighbours count, since a row may be exact by luck or by one algorithm's order of operations.
    """
    noise = np.broadcast_to(_pooled(samples), truth.shape)
    size = min(_NEIGHBOURS, len(truth))

    def blocks(values: Vector) -> Vector:
        return np.concatenate([values[: len(values) // size * size], values[-size:]]).reshape(
            -1, size
        )

    # A median, so that rare large errors (a flipped ReLU) show up in the tail and count everywhere.
    typical = np.sort(blocks(noise), axis=1)[:, size // 2]
    typical = np.maximum(typical, relative * np.sqrt(np.square(blocks(truth)).mean(axis=1)))
    padded = np.concatenate([typical[:1], typical, typical[-1:]])
    around = np.maximum(typical, np.maximum(padded[:-2], padded[2:]))
    own = np.maximum(np.repeat(around, size)[: len(truth)], relative * truth)
    return np.maximum(own, max(_QUIETEST * level, tiny))


def _tail(levels: Vector, samples: Sequence[Vector], count: int, length: int) -> float:
    """How far the worst of `count` RMS values, each of `length` elements, exceeds its level."""
    gaussian = math.sqrt(math.log(count) / length)
    by_chance = math.sqrt(1 + gaussian + 1.5 * gaussian**2)
    worst = sorted(float(np.max(sample / levels)) for sample in samples)
    return max([by_chance, *worst[: len(worst) - len(worst) // 4]])  # many runs must not loosen it
