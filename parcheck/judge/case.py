"""One tensor of a parallel run, as the ranks hold it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from parcheck.judge.standard import Measure, Standard
from parcheck.layouts import Grid, Seat
from parcheck.layouts.pieces import assemble, versions
from parcheck.results import Comparison


@dataclass(frozen=True)
class Subject:
    """What a tensor is. `of` is the parameter, input or output that it belongs to."""

    kind: str
    of: str

    @property
    def name(self) -> str:
        if self.kind in ("gradient", "update"):
            return f"{self.kind} of {self.of}"
        return f"weight {self.of}" if self.kind == "weight" else self.of


@dataclass
class Spread:
    """Every member's piece. Pieces with the same bits are one object."""

    subject: Subject
    layout: str
    grid: Grid
    seats: list[Seat]
    pieces: list[Tensor | None]
    stored: torch.dtype | None = None  # the ranks' dtype, where the pieces are derived in another

    def to(self, device: torch.device) -> Spread:
        moved = {id(piece): piece.to(device) for piece in self.pieces if piece is not None}
        return replace(self, pieces=[moved.get(id(piece)) for piece in self.pieces])

    def misfit(self) -> tuple[str, str] | None:
        """The cause and the words, if the pieces cannot make up the full tensor."""
        for rank, seat, piece in zip(self.grid.ranks, self.seats, self.pieces, strict=True):
            where = f"{self.layout} of {list(seat.full_shape)} gives it {list(seat.shape)}"
            if seat.held and piece is None:
                return "missing-tensor", f"rank {rank} has none, but {where}."
            if piece is not None and piece.shape != seat.shape:
                return "wrong-shape", f"rank {rank} has shape {list(piece.shape)}, but {where}."
        if all(piece is None for piece in self.pieces):
            return "missing-tensor", "no rank holds it."
        return None

    def versions(self) -> list[list[int]]:
        return list(versions(self.seats, self.pieces))

    def full(self, members: list[int] | None = None) -> Tensor:
        return assemble(self.seats, self.pieces, members or self.versions()[0])

    @property
    def dtype(self) -> torch.dtype | None:
        return self.stored or next((p.dtype for p in self.pieces if p is not None), None)


@dataclass
class Case:
    """A tensor beside its standard. Where replicas differ, `actual` is the worst version."""

    spread: Spread
    standard: Standard
    measure: Measure
    actual: Tensor | None = None  # None if the pieces do not fit
    members: list[int] = field(default_factory=list)  # whose pieces make up `actual`
    versions: list[Measure] = field(default_factory=list)

    @classmethod
    def judged(cls, spread: Spread, standard: Standard) -> Case:
        spread = spread.to(standard.truth.device)
        case = cls(spread, standard, Measure(torch.inf, torch.inf))
        for members in [] if spread.misfit() else spread.versions():
            actual = spread.full(members)
            measure = standard.measure(actual)
            if case.actual is None or not measure.used <= case.measure.used:
                case.measure, case.actual, case.members = measure, actual, members
            case.versions.append(measure)
        return case

    def record(self) -> Comparison:
        standard, subject = self.standard, self.spread.subject
        detects, fixed = standard.detects, standard.equivalent
        return Comparison(
            name=subject.name,
            kind=subject.kind,
            verdict="fail" if not self.measure.passes else "pass" if detects < 1 else "blind",
            shape=list(standard.truth.shape),
            dtype=dtype_name(self.spread.dtype),
            layout=self.spread.layout,
            error=self.measure.error,
            noise=standard.noise,
            limit=standard.limit,
            used=self.measure.used,
            detects=detects,
            rtol=fixed.rtol,
            atol=fixed.atol,
            tolerance=tolerance_name(standard.tolerance),
        )


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype or "").removeprefix("torch.")


def tolerance_name(tolerance: object) -> str:
    return f"{tolerance:g}x noise" if isinstance(tolerance, int | float) else str(tolerance or "")
