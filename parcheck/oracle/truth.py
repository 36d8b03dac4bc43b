"""How the truth is computed: in float64 if the oracle allows it, and else as widely as it does."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any, TypeVar

import torch

from parcheck.errors import UsageError
from parcheck.hooks import frames, patches
from parcheck.judge.case import dtype_name
from parcheck.oracle.precision import HALVES, is_out_of_memory

T = TypeVar("T")
Place = tuple[CodeType, int]  # of a call: its function and instruction

_SMALL_CONSTANTS = "eps", "tiny", "smallest_normal", "resolution"
_RANGE = "min", "max", "bits", "dtype"


class OracleRaised(UsageError):
    """The oracle raised an exception, which is this one's cause."""


@dataclass
class TruthPrecision:
    """The widest dtype in which the oracle runs. One oracle keeps it through all its runs."""

    dtype: torch.dtype | None = torch.float64  # None is the oracle itself, in its own dtype
    is_declared: bool = False  # by truth=, and so not left
    own: torch.dtype | None = None
    narrowed: dict[str, torch.dtype] = field(default_factory=dict)  # single operations, by name
    # The dtypes whose finfo each place in the oracle asked for, in its last run in its own dtype.
    asked: dict[Place, list[torch.dtype]] = field(default_factory=dict)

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

    @contextmanager
    def same_constants(self, wide: torch.dtype | None) -> Iterator[None]:
        """Give a run that is widened to `wide` the `torch.finfo` of the oracle's own runs.

        An eps that shrank with the dtype would make another function of the truth. The ends of the
        range stay wide: a mask's fill must swallow the scores that it is added to.
        """
        finfo, calls = torch.finfo, dict[Place, list[torch.dtype]]()

        def answer(type: torch.dtype | None = None) -> Any:
            dtype, caller = type or torch.get_default_dtype(), sys._getframe(1)
            place, info = (caller.f_code, caller.f_lasti), finfo(dtype)
            if frames.owner_of(caller.f_code.co_filename) is frames.Owner.HARNESS:
                return info
            calls.setdefault(place, []).append(dtype)
            if dtype != wide or not (earlier := self.asked.get(place)):
                return info
            own = finfo(earlier[min(len(calls[place]), len(earlier)) - 1])
            small = {name: getattr(own, name) for name in _SMALL_CONSTANTS}
            return SimpleNamespace(**small, **{name: getattr(info, name) for name in _RANGE})

        patch = patches.replace(torch, "finfo", answer if self.own else finfo)
        try:
            yield
        finally:
            patch.undo()
        if wide is None:
            self.asked |= calls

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
