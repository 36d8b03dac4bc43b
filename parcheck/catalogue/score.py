"""How a run of the catalogue went, and whether that keeps parcheck's promises."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from parcheck.catalogue import CORRECT
from parcheck.results import Cause, Cell

CAUGHT, CAUGHT_IN_16_BITS, NAMED = 1.0, 0.95, 0.9  # the least shares

_16_BITS = ("bfloat16", "float16")
_NO_VERDICT = (
    Cause.CRASH,
    Cause.TIMEOUT,
    Cause.EXCEPTION,
    Cause.USAGE,
)  # the test broke: parcheck saw nothing


def expected(cell: Cell) -> str:
    return cell.test.rpartition("[")[2].removesuffix("]")


@dataclass
class Score:
    """Of the cells of one dtype."""

    dtype: str
    cells: Sequence[Cell]

    @property
    def faults(self) -> list[Cell]:
        """In 16 bits, a 16-bit rounding is not a fault that must show."""
        aside = {CORRECT, "precision"} if self.dtype in _16_BITS else {CORRECT}
        return [cell for cell in self.cells if expected(cell) not in aside]

    @property
    def caught(self) -> list[Cell]:
        return [c for c in self.faults if c.status == "fail" and c.cause not in _NO_VERDICT]

    @property
    def named(self) -> list[Cell]:
        return [cell for cell in self.caught if cell.cause == expected(cell)]

    @property
    def twins(self) -> list[Cell]:
        return [cell for cell in self.cells if expected(cell) == CORRECT]

    @property
    def false_alarms(self) -> list[Cell]:
        return [cell for cell in self.twins if cell.status not in ("pass", "weak")]

    def broken_promises(self) -> Iterator[str]:
        least = CAUGHT_IN_16_BITS if self.dtype in _16_BITS else CAUGHT
        if len(self.caught) < least * len(self.faults):
            yield f"fewer than {least:.0%} of the faults were caught in {self.dtype}"
        if len(self.named) < NAMED * len(self.faults):
            yield f"fewer than {NAMED:.0%} of the faults were given their cause in {self.dtype}"
        if self.false_alarms:
            yield f"correct code failed in {self.dtype}"


def by_dtype(cells: Sequence[Cell]) -> list[Score]:
    dtypes = dict.fromkeys(cell.dtype for cell in cells)
    return [Score(dtype, [cell for cell in cells if cell.dtype == dtype]) for dtype in dtypes]
