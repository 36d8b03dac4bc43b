"""From the noise to the error allowed. The multiples come from benchmarks/calibration.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parcheck.judge.profile import Profile, Vector

MULTIPLE = 4.0  # of the noise
JITTERED_MULTIPLE = 2.5  # of the noise under jitter, which includes a rounding of the inputs
CAP = 4.0  # jitter widens a large tensor's limit this much at most, however sensitive it is
LOCAL_CAP = 8.0  # and a row's, since a few rows hold most of the sensitivity
DOUBT = 32.0  # a large tensor this far past its limit has failed, whatever more samples show
SMALL = 256  # elements: below this, one run says little about the noise

_NEIGHBOURS = 32  # rows that share a noise level
_QUIETEST = 1 / 16  # of the tensor's noise: no row is held to less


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
    """
    return eps / 4 if eps > 1e-6 else eps


def growth(terms: int, share: float) -> float:
    """Each addition of a rank's term rounds again, and those errors add like a random walk.

    The multiples cover eight terms. `share` is how much of the noise one rounding accounts for.
    """
    return math.sqrt(1 + max(0.0, terms / 8 - 1) * share**2)


def few_elements(count: int) -> float:
    """An RMS over few elements is a poor estimate, of the error and of the noise."""
    return 1 + 3 / math.sqrt(count)


def without_jumps(samples: Sequence[Profile]) -> list[Profile]:
    """Drops the runs in which jitter tipped a discrete choice: that is not rounding."""
    sizes = sorted(sample.rms for sample in samples)
    return [sample for sample in samples if sample.rms <= 8 * sizes[len(sizes) * 2 // 3]]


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
