"""A failure in words: the cause first, then where, how much, and how to run it again."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from string import Formatter
from typing import Any

from parcheck.core.claims import Fact
from parcheck.core.outcome import Outcome
from parcheck.judge.case import Case
from parcheck.layouts import Grid
from parcheck.results import Cause, Comparison, Kind

_WIDTH, _LISTED, _SPANS = 110, 4, 6  # characters, names and stretches of numbers: a glance's worth


class Sentences(Formatter):
    """Fills in claims. Each public method is a format that a claim may ask for."""

    def __init__(self, grid: Grid):
        self._grid = grid

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.isidentifier():
            return str(getattr(self, format_spec)(value))
        if isinstance(value, Fact):
            return self.vformat(re.sub(r"\s+", " ", value.claim.value), (), value.values)
        return "" if value is None else format(value, format_spec)

    def clause(self, fact: Fact) -> str:
        """It follows a colon or a comma. A name that it begins with keeps its case."""
        text = self.format_field(fact, "")
        return text if fact.claim.value.startswith("{") else text[:1].lower() + text[1:]

    def commas(self, values: Iterable[Any], joint: str = ", ") -> str:
        return joint.join(self.format_field(value, "") for value in values)

    def and_(self, values: Iterable[Any]) -> str:
        return self.commas(values, " and ")

    def or_(self, values: Iterable[Any]) -> str:
        return self.commas(values, " or ")

    def axes(self, axes: Sequence[str]) -> str:
        if tuple(axes) == self._grid.names and axes[0] in ("", "world"):
            return "the world"
        return " and ".join(f'"{axis}"' for axis in axes)

    def ranks(self, members: Iterable[int]) -> str:
        ranks = sorted(self._grid.ranks[member] for member in members)
        return f"{'ranks' if len(ranks) > 1 else 'rank'} {self.numbers(ranks)}"

    def numbers(self, numbers: Sequence[int]) -> str:
        spans = stretches(numbers)
        return _cut_short(
            [f"{a}{', ' if b == a + 1 else '-'}{b}" if b > a else f"{a}" for a, b in spans]
        )

    def slices(self, numbers: Sequence[int]) -> str:
        return _cut_short([f"{a}:{b + 1}" if b > a else f"{a}" for a, b in stretches(numbers)])

    def times(self, factor: float) -> str:
        if 0 < factor < 1 and math.isclose(1 / factor, round(1 / factor)):
            return f"1/{round(1 / factor)} of"
        digits = 4 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
        return f"{factor:.{digits}g} times"


def sentences(facts: Sequence[Fact], grid: Grid = Grid.of()) -> str:  # noqa: B008 (it is frozen)
    say = Sentences(grid)
    return say.commas([*map(say.clause, facts[:1]), *facts[1:]], " ")


def axis_argument(grid: Grid, axes: Sequence[str]) -> str:
    """As it is written after `axis=`; empty where the mesh needs none."""
    if len(grid.names) == 1:
        return ""
    return f'"{axes[0]}"' if len(axes) == 1 else repr(tuple(axes)).replace("'", '"')


def stretches(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """The first and last of each stretch of consecutive numbers."""
    groups = [list(each) for _, each in groupby(enumerate(numbers), lambda n: n[1] - n[0])]
    return [(group[0][1], group[-1][1]) for group in groups]


def _cut_short(words: list[str]) -> str:
    return ", ".join(words if len(words) <= _SPANS else [*words[:_SPANS], "..."])


def message(
    leading: Outcome,
    comparisons: Sequence[Comparison],
    setting: str,
    rerun: str,
    notes: Mapping[str, Sequence[Fact]],
) -> str:
    """`comparisons` are all of the failed pass or step. `notes` are further lines, by label."""
    first, case, evidence = leading.record, leading.case, leading.record.evidence
    same_step = [each for each in comparisons if each is not first]
    # A pass that detects nothing compared zeros with zeros, as where no gradient was computed.
    matching = [c for c in same_step if c.verdict == "pass" and (c.detects or not c.noise)]
    lines = {
        "cause": f"{first.cause}: {evidence.explanation}" if evidence else first.cause,
        "error": _error(case, first) if case and case.actual is not None else "",
        **{label: sentences(facts) for label, facts in notes.items()},
        "also": _also(first, [c for c in same_step if c.verdict == "fail"], bool(notes["module"])),
        "matching": _listed([each for each in matching if each.kind != Kind.WEIGHT]),
    }
    text = [f"{_headline(first, same_step)}   [{setting}]"]
    for label, words in lines.items():
        for number, paragraph in enumerate(words.splitlines()):
            start = f"  {label if number == 0 else '':<10}"
            if paragraph.startswith("$ "):  # a command, which must stay on one line
                text.append(start + paragraph[2:])
                continue
            text += textwrap.wrap(
                paragraph,
                _WIDTH,
                initial_indent=start,
                subsequent_indent=" " * 12,
                break_on_hyphens=False,
                break_long_words=False,
            )
    unwrapped = {"dump": evidence.dump if evidence else "", "rerun": rerun}  # these get pasted
    return "\n".join(
        text + [f"  {label:<10}{words}" for label, words in unwrapped.items() if words]
    )


def _headline(first: Comparison, others: Sequence[Comparison]) -> str:
    step = "" if first.step is None else f"step {first.step}: "
    if first.kind in (Kind.REPLICAS, Kind.DISTINCT):
        verb = "differs between" if first.kind == Kind.REPLICAS else "is the same on different"
        return f"{step}the {first.name} {verb} ranks"
    forward = [each for each in others if each.kind in (Kind.OUTPUT, Kind.LOSS)]
    fine = ""
    if first.kind == Kind.GRADIENT and {c.verdict for c in forward} & {"pass", "fail"} == {"pass"}:
        is_one_number = all(math.prod(each.shape) == 1 for each in forward)
        fine = f"the {forward[0].name} matches; " if is_one_number else "forward matches; "
    wrong = (
        "cannot be verified" if first.cause in (Cause.BLIND, Cause.MISSING_GOLDEN) else "is wrong"
    )
    if first.kind == Kind.WEIGHT:
        return f"{step}the parameter {first.name.removeprefix('weight ')} {wrong} from the start"
    article = "" if first.kind == Kind.GOLDEN or first.name.startswith("output ") else "the "
    return f"{step}{fine}{article}{first.name} {wrong}"


def _also(first: Comparison, others: Sequence[Comparison], placed: bool) -> str:
    """What follows from the first failure is counted, not listed."""
    follow: list[Comparison] = []
    if first.kind in (Kind.OUTPUT, Kind.LOSS) or placed:
        follow = [c for c in others if c.kind == Kind.GRADIENT]
    if first.kind == Kind.GRADIENT:
        follow = [c for c in follow if c.cause != first.cause or len(follow) > _LISTED]
    if len(follow) < 2:
        follow = []
    listed = _listed([c for c in others if all(c is not each for each in follow)], "wrong: ")
    more = " more" if first.kind == Kind.GRADIENT else ""
    folded = f"{len(follow)}{more} gradients are wrong too" if follow else ""
    return "; ".join(filter(None, [listed, folded]))


def _error(case: Case, record: Comparison) -> str:
    baseline, measure, evidence = case.baseline, case.measure, record.evidence
    if baseline.exact:
        wrong = int((case.actual != baseline.truth).sum())  # type: ignore[union-attr]
        amount = f"{wrong} of {baseline.truth.numel()} elements differ, and none may"
    elif not math.isfinite(measure.error):
        amount = "not finite"
    elif record.tolerance.startswith("Fixed"):
        amount = f"{_times(measure.used)} the tolerance {record.tolerance}"
    else:
        unit = "the oracle's own rounding" if baseline.samples else f"one {record.dtype} rounding"
        limit = _times(record.limit / record.noise)
        amount = f"{_times(record.error / record.noise)} {unit} (limit {limit})"
        if record.error <= record.limit and not measure.passes:
            what = "common" if measure.statistic == "factor" else "worst"
            amount += f", but the {what} {measure.statistic} is {_times(measure.used)} its limit"
        if measure.part:
            amount += f" in {measure.part}"
    if isinstance(multiple := baseline.tolerance, int | float) and multiple < 1:
        amount += (
            f" (tolerance={multiple:g} is a multiple of that noise, not an rtol: "
            f"for that, write Fixed(rtol={multiple:g}))"
        )
    if evidence is None or evidence.value is None or evidence.expected is None:
        return amount
    at = f" at {evidence.index}" if evidence.index else ""
    holder = " in the sum over ranks" if evidence.rank is None else f" on rank {evidence.rank}"
    holder = holder if len(case.sharded.grid) > 1 else ""
    value, expected = _told_apart(evidence.value, evidence.expected)
    return f"{amount}; worst{at}{holder}: {value}, expected {expected}"


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if 100 <= ratio < 1e7 else f"{ratio:.3g}x"


def _told_apart(a: float, b: float) -> tuple[str, str]:
    digits = next((n + 1 for n in range(3, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 4)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def _listed(comparisons: Sequence[Comparison], prefix: str = "") -> str:
    names = [re.sub("^weight ", "parameter ", each.name) for each in comparisons]
    if len(names) > _LISTED + 1:
        names[_LISTED:] = [f"{len(names) - _LISTED} more"]
    return prefix + ", ".join(names) if names else ""
