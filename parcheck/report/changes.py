"""What changed between two runs."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from parcheck.report import overview
from parcheck.report.overview import BROKEN, PASSING
from parcheck.report.text import share
from parcheck.results import Cell, Comparison, Results


@dataclass
class CellChange:
    cell: Cell
    note: str = ""


@dataclass
class Changes:
    new_failures: list[CellChange] = field(default_factory=list)
    grown: list[CellChange] = field(default_factory=list)
    weakened: list[CellChange] = field(default_factory=list)
    fixed: list[CellChange] = field(default_factory=list)
    still_failing: list[CellChange] = field(default_factory=list)
    not_run: list[CellChange] = field(default_factory=list)
    in_common: int = 0
    added: int = 0

    @property
    def regressions(self) -> int:
        return len(self.new_failures) + len(self.grown) + len(self.weakened)


def compare(old: Results, new: Results, growth: float) -> Changes:
    """Pair tests by node id, on the same device where the old results have it."""
    earlier = defaultdict(list)
    for cell in old.cells:
        earlier[cell.nodeid].append(cell)
    changes = Changes()
    paired: set[int] = set()
    for cell in new.cells:
        namesakes = earlier.get(cell.nodeid, [])
        alike = [one for one in namesakes if one.device == cell.device] or namesakes
        paired.update(map(id, alike))
        if alike:
            changes.in_common += 1
            same_seed = [one for one in alike if one.seed == cell.seed]
            _classify((same_seed or alike)[-1], cell, growth, changes)
        else:
            changes.added += 1
            if cell.status in BROKEN:
                changes.new_failures.append(CellChange(cell, f"{_outcome(cell)}; a new test"))
    changes.not_run += [
        CellChange(cell, f"absent; was {_outcome(cell)}")
        for cell in old.cells
        if id(cell) not in paired
    ]
    return changes


def _classify(old: Cell, new: Cell, growth: float, changes: Changes) -> None:
    turn = CellChange(new, f"{_outcome(new)}; was {_outcome(old)}")
    if new.status in BROKEN:
        (changes.still_failing if old.status in BROKEN else changes.new_failures).append(turn)
    elif new.status not in PASSING:
        if old.status not in (new.status, "skip"):
            changes.not_run.append(turn)
    elif old.status in (*BROKEN, "xfail"):
        changes.fixed.append(turn)
    elif old.status in PASSING:
        if (old.status, new.status) == ("pass", "weak"):
            changes.weakened.append(CellChange(new, f"weak: {overview.why_weak(new)}"))
        elif fault := _new_survivor(old, new):
            changes.weakened.append(CellChange(new, f"no longer catches {fault}"))
        if note := _growth_note(old, new, growth):
            changes.grown.append(CellChange(new, note))


def _outcome(cell: Cell) -> str:
    return f"{cell.status} ({cell.cause})" if cell.cause else cell.status


def _new_survivor(old: Cell, new: Cell) -> str:
    if not old.audit or not new.audit:
        return ""
    known = {overview.describe_fault(survivor.fault) for survivor in overview.survivors([old])}
    faults = [survivor.fault for survivor in overview.survivors([new])]
    fresh = [fault for fault in faults if overview.describe_fault(fault) not in known]
    return f"{overview.describe_fault(fresh[0])}, at {fresh[0].line}" if fresh else ""


def _growth_note(old: Cell, new: Cell, growth: float) -> str:
    earlier = _by_identity(old)
    pairs = [(earlier[key], now) for key, now in _by_identity(new).items() if key in earlier]
    grown = [pair for pair in pairs if _growth(*pair) > growth]
    if not grown:
        return ""
    was, now = max(grown, key=lambda pair: _growth(*pair))
    step = "" if now.step is None else f", step {now.step}"
    others = f"; and {len(grown) - 1} more" if len(grown) > 1 else ""
    return (
        f"{overview.tensor_name(now)}{step}: error {was.error:.2g} -> {now.error:.2g}, "
        f"{share(was.used)} -> {share(now.used)} of its limit{others}"
    )


def _by_identity(cell: Cell) -> dict[tuple[object, ...], Comparison]:
    """Key comparisons by name and occurrence, so that a check of another tensor unpairs none."""
    seen = Counter[tuple[object, ...]]()
    found: dict[tuple[object, ...], Comparison] = {}
    for comparison in overview.counted(cell):
        key = (comparison.name, comparison.kind, comparison.step)
        seen[key] += 1
        found[*key, seen[key]] = comparison
    return found


def _growth(was: Comparison, now: Comparison) -> float:
    """How many times an error has grown, beyond luck near the noise and the noise's own growth."""
    scatter = 1 + 2 / math.sqrt(max(1, math.prod(now.shape)))  # few elements, much luck
    rescale = max(1.0, now.noise / was.noise) if was.noise > 0 else 1.0
    expected = max(was.error * rescale, now.noise * scatter)
    if expected > 0:
        return now.error / expected
    return math.inf if now.error > 0 else 0.0
