"""How the truth is computed: in float64 if the oracle allows it, and else as widely as it does."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from parcheck.errors import UsageError
from parcheck.judge.case import dtype_name
from parcheck.oracle.precision import HALVES, is_out_of_memory

T = TypeVar("T")


class OracleRaised(UsageError):
    """The oracle raised an exception, which is this one's cause."""


@dataclass
class TruthPrecision:
    """The widest dtype in which the oracle runs. One oracle keeps it through all its runs."""

    dtype: torch.dtype | None = torch.float64  # None is the oracle itself, in its own dtype
    is_declared: bool = False  # by truth=, and so not left
    own: torch.dtype | None = None
    narrowed: dict[str, torch.dtype] = field(default_factory=dict)  # single operations, by name

    @property
    def lower(self) -> list[torch.dtype]:
        """The dtypes to try for one operation that refuses the truth's, the finest first."""
        halves = [self.own] if self.own in HALVES else list(HALVES)
        return [torch.float32, *halves] if self.dtype == torch.float64 else halves

    def descend(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` in ever narrower dtypes, until the oracle runs."""
        while True:
            try:
                return attempt()
            except OracleRaised as error:
                assert error.__cause__ is not None
                if self.is_declared or self.dtype is None or is_out_of_memory(error.__cause__):
                    raise
            is_half = self.own is not None and self.own.itemsize == 2
            self.dtype = torch.float32 if is_half and self.dtype == torch.float64 else None
            self.narrowed.clear()

    def __str__(self) -> str:
        if self.dtype is None:
            return f"the oracle itself, in {dtype_name(self.own)}"
        lower = [f"{name} in {dtype_name(dtype)}" for name, dtype in self.narrowed.items()]
        return ", but ".join([dtype_name(self.dtype), *filter(None, [" and ".join(lower)])])


def refusal(error: Exception, truth: torch.dtype | None) -> OracleRaised:
    """Word the oracle's exception. `truth` is the dtype of the run, if it was widened."""
    if not is_out_of_memory(error):
        hint = (
            f" when run in {truth} for the truth. Leave truth= out, or pass a dtype, a function "
            "or a module that works"
        )
        return OracleRaised(
            f"the oracle raised {type(error).__name__}: {error}{hint if truth else ''}"
        )
    asked = re.search(r"ried to allocate ([\d.]+ \w+)", str(error))
    need = f"it asked for {asked[1]} more" if asked else "it ran out"
    if isinstance(error, torch.OutOfMemoryError):
        held, total = torch.cuda.memory_allocated() / 2**30, torch.cuda.mem_get_info()[1] / 2**30
        need += f" while holding {held:.1f} GiB of the GPU's {total:.1f}"
    return OracleRaised(
        f"the oracle does not fit in memory{f' in {truth}' if truth else ''}: {need}. Use smaller "
        "inputs, write attention with scaled_dot_product_attention, which runs in blocks, or in a "
        "16-bit test pass truth=torch.float32"
    )
