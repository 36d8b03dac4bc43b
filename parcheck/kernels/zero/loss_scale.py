"""The factor that keeps small float16 gradients from rounding to zero."""

import math
from dataclasses import dataclass


@dataclass
class LossScale:
    """Halved by an overflow, down to `minimum`; doubled after `growth_interval` steps with none."""

    value: float = 2.0**16
    growth_interval: int = 2000
    minimum: float = 1.0
    clean_steps: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.minimum <= self.value < math.inf:
            raise ValueError(
                f"a loss scale must be finite and at least its minimum, which must be positive: "
                f"got value={self.value}, minimum={self.minimum}"
            )
        if self.growth_interval < 1:
            raise ValueError(f"growth_interval must be at least 1, not {self.growth_interval}")

    def update(self, overflow: bool) -> None:
        self.clean_steps = 0 if overflow else self.clean_steps + 1
        if overflow:
            self.value = max(self.value / 2, self.minimum)
        elif self.clean_steps >= self.growth_interval:
            self.value *= 2
            self.clean_steps = 0
