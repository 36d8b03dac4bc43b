"""One tensor of a parallel run, as the ranks hold it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from parcheck.judge.baseline import Baseline
from parcheck.judge.parts import FILLS, Measure
from parcheck.judge.regions import GAP
from parcheck.layouts import Grid, Placement
from parcheck.layouts.shards import assemble, versions, widened
from parcheck.results import Cause, Comparison, Kind, Verdict

_UNRESOLVED = (
    "{} of {} are wrong on their own scale, but within the rounding of the larger values, as those "
    "of a sum that cancels or of a saturated softmax would be. Run check in float32 to tell, or "
    "give tolerance=Fixed(rtol, atol)."
)


@dataclass(frozen=True)
class Subject:
    """What a tensor is. `of` is the parameter, input or output that it belongs to."""

    kind: Kind
    of: str

    @property
    def name(self) -> str:
        if self.kind in (Kind.GRADIENT, Kind.CLIPPED_GRADIENT, Kind.UPDATE):
            return f"{self.kind} of {self.of}"
        if self.kind in (Kind.WEIGHT, Kind.BUFFER):
            return f"{self.kind} {self.of}"
        return f"{self.of} afterwards" if self.kind == Kind.INPUT else self.of


@dataclass
class Sharded:
    """Every member's shard. Shards with the same bits are one object."""

    subject: Subject
    layout: str
    grid: Grid
    placements: list[Placement]
    shards: list[Tensor | None]
    stored: torch.dtype | None = None  # the ranks' dtype, where the shards are derived in another
    is_none: bool = False  # a gradient that no rank has, given as zeros

    def to(self, device: torch.device) -> Sharded:
        moved = {id(shard): shard.to(device) for shard in self.shards if shard is not None}
        return replace(self, shards=[moved.get(id(shard)) for shard in self.shards])

    def misfit(self) -> tuple[Cause, str] | None:
        """The cause and the words, if the shards cannot make up the full tensor."""
        for rank, placement, shard in zip(
            self.grid.ranks, self.placements, self.shards, strict=True
        ):
            where = (
                f"{self.layout} of {list(placement.full_shape)} gives it {list(placement.shape)}"
            )
            if placement.held and shard is None:
                return Cause.MISSING_TENSOR, f"rank {rank} has none, but {where}."
            if shard is not None and shard.shape != placement.shape:
                return Cause.WRONG_SHAPE, f"rank {rank} has shape {list(shard.shape)}, but {where}."
        if all(shard is None for shard in self.shards):
            return Cause.MISSING_TENSOR, "no rank holds it."
        return None

    def versions(self) -> list[list[int]]:
        return list(versions(self.placements, self.shards))

    def full(self, members: list[int] | None = None) -> Tensor:
        return assemble(self.placements, self.shards, members or self.versions()[0])

    @property
    def dtype(self) -> torch.dtype | None:
        return self.stored or next((p.dtype for p in self.shards if p is not None), None)


@dataclass
class Case:
    """A tensor beside its baseline. Where replicas differ, `actual` is the worst version."""

    sharded: Sharded
    baseline: Baseline
    measure: Measure
    actual: Tensor | None = None  # None if the shards do not fit
    members: list[int] = field(default_factory=list)  # whose shards make up `actual`
    versions: list[Measure] = field(default_factory=list)

    @classmethod
    def judged(cls, sharded: Sharded, baseline: Baseline) -> Case:
        sharded = sharded.to(baseline.truth.device)
        case = cls(sharded, baseline, Measure(torch.inf, torch.inf))
        for members in [] if sharded.misfit() else sharded.versions():
            actual = sharded.full(members)
            measure = baseline.measure(actual)
            if case.actual is None or not measure.used <= case.measure.used:
                case.measure, case.actual, case.members = measure, actual, members
            case.versions.append(measure)
        return case

    def without_fills(self) -> Case:
        """With zeros for a mask's fills on both sides, unless it is the fills that are wrong."""
        fills = self.baseline.fills
        if fills is None or not fills.any() or self.measure.part == FILLS:
            return self
        least = float(self.baseline.truth[fills].abs().min())
        cleared = {}
        for shard in self.sharded.shards:
            if shard is not None:
                is_fill = widened(shard).abs() >= min(least, torch.finfo(shard.dtype).max) / GAP
                cleared[id(shard)] = widened(shard).masked_fill(is_fill, 0).to(shard.dtype)
        shards = [cleared.get(id(shard)) for shard in self.sharded.shards]
        return Case.judged(replace(self.sharded, shards=shards), self.baseline.without_fills())

    def record(self) -> Comparison:
        baseline, subject = self.baseline, self.sharded.subject
        detects, fixed, note = baseline.detects, baseline.equivalent, ""
        if self.actual is not None:
            detects = max(detects, baseline.let_through(self.actual, self.measure))
        verdict: Verdict = "fail" if not self.measure.passes else "pass" if detects < 1 else "blind"
        if verdict == "pass" and self.measure.unresolved:
            verdict, note = "weak", _UNRESOLVED.format(self.measure.unresolved, subject.name)
        return Comparison(
            name=subject.name,
            kind=subject.kind,
            verdict=verdict,
            note=note,
            shape=list(baseline.truth.shape),
            dtype=dtype_name(self.sharded.dtype),
            layout=self.sharded.layout,
            error=self.measure.error,
            noise=self.measure.noise or baseline.noise,
            limit=self.measure.limit or baseline.limit,
            used=self.measure.used,
            statistic=self.measure.statistic,
            detects=detects,
            rtol=fixed.rtol,
            atol=fixed.atol,
            tolerance=tolerance_name(baseline.tolerance),
        )


def judge(sharded: Sharded, baseline: Baseline) -> Case:
    """The verdict on one tensor, with a second opinion on the noise if it fails narrowly."""
    case = Case.judged(sharded, baseline)
    has_more = True
    while has_more and baseline.resample is not None and case.measure.in_doubt:
        has_more = bool(baseline.resample(case.measure))
        case = Case.judged(sharded, baseline)
    return case


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype | None:
    floats = [dtype for dtype in dtypes if dtype and (dtype.is_floating_point or dtype.is_complex)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype or "").removeprefix("torch.")


def tolerance_name(tolerance: object) -> str:
    return f"{tolerance:g}x noise" if isinstance(tolerance, int | float) else str(tolerance or "")
