"""parcheck explore on the controller: run a test's variations, and report what they show."""

from __future__ import annotations

import dataclasses
import math
import shlex
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from parcheck.errors import UsageError
from parcheck.explore.search import Explorer, Trial
from parcheck.explore.variation import InputOutline, Variation
from parcheck.launch.failure import Failure, failure_of
from parcheck.launch.supervisor import Attempt
from parcheck.plugin.marker import Variant
from parcheck.plugin.reporting import run_results
from parcheck.results import Cause, Cell, Comparison, Exploration, Kind, TriedVariation

_LOUD = (Cause.EXCEPTION, Cause.ASSERTION, Cause.CRASH, Cause.TIMEOUT)
# A result this near its limit may only have lost precision. So may one that is this little off,
# relatively, on values that were made hard to round.
_NEAR, _SLIGHT = 8.0, 0.01
_CANCELLED = 0.25  # the most that cancellation is taken to leave wrong of an output
_ROUNDED_AWAY = 1e-4  # of an error: float64's roundings are 2e-9 of float32's
_STRAINING = ("large", "very-negative", "negative", "by-shard")
_OF_FIXED_VALUES = (
    Kind.TENSOR,
    Kind.DISTINCT,
)  # assertions that were written for the test's own inputs
_MOST_LISTED = 6
_OUTCOMES = {
    "passed": "passed",
    "silent": "went wrong without raising",
    "slight": "came out slightly wrong",
    "imprecise": "lost precision",
    "loud": "raised an error",
    "dropped": "did not fit the test",
}
_SLIGHT_ERROR = "the {} is slightly wrong, and no run in float64 showed that to be rounding. See {}"
_FIXED_SIZES = (
    "If the test itself fixes a size or the world, take that from its inputs or narrow --vary.\n"
)


class Ending(NamedTuple):
    attempt: Attempt
    failure: Failure | None


def explore(
    item: pytest.Item,
    variant: Variant,
    cell: Cell,
    first: Ending,
    run: Callable[[Variant, Cell, Variation], Attempt],
) -> Ending:
    """How the test ends: as it did, or as its smallest failing variation does."""
    config, mesh = item.config, tuple(variant.axes.values())
    as_written = _trial(Variation(), first.attempt)

    def command(variation: Variation) -> str:
        words = [word.replace("--parcheck-", "--", 1) for word in shlex.split(cell.rerun)[1:]]
        return shlex.join(["parcheck", "explore", *words, "--only", str(variation)])

    def vary(variation: Variation) -> Trial[Ending]:
        if variation.mesh and len(variation.mesh) != len(mesh):
            return Trial("dropped")
        sizes = variation.mesh or mesh
        axes = tuple(zip(variant.axes, sizes, strict=True)) if variant.mesh else ()
        try:
            other = dataclasses.replace(variant, world=math.prod(sizes), mesh=axes)
            attempt = run(other, dataclasses.replace(cell, rerun=command(variation)), variation)
        except UsageError:  # the machine cannot hold that world
            return Trial("dropped")
        trial = _trial(variation, attempt)
        may_cancel = trial.result == "silent" and _may_cancel(variation, trial)
        if may_cancel or (trial.result == "slight" and not variation.in_float64):
            control = vary(replace(variation, in_float64=True))
            if _was_rounding(trial, control):
                trial.result = "imprecise"
        return trial

    if only := config.getoption("parcheck_only"):
        trial = vary(Variation.parse(only))
        return trial.details or Ending(
            first.attempt, Failure(Cause.USAGE, f"{only} does not fit this test")
        )
    kinds, tries = config.getoption("parcheck_vary").split(","), config.getoption("parcheck_tries")
    explorer = Explorer(vary, mesh, as_written.outline, kinds, tries, f"{cell.seed} {item.nodeid}")
    if first.failure is None and as_written.result == "passed":
        found = explorer.find()
        smallest = found and explorer.shrink(found)
        opening = f"It passes as written, but fails {found and explorer.condition(found)}."
    elif first.failure and first.failure.expected is None and as_written.result == "silent":
        explorer.tried[Variation()] = as_written
        smallest, opening = explorer.shrink(Variation()), "It fails as written."
    else:
        return first
    cell.explored = _summary(explorer)
    cell.exploration = Exploration(tried=[_tried(*each) for each in explorer.tried.items()])
    if smallest is None or smallest == Variation():
        slight = [each for each, trial in explorer.tried.items() if trial.result == "slight"]
        if slight and first.failure is None:
            note = _SLIGHT_ERROR.format(
                _wrong(explorer.tried[slight[0]])[0].name, command(slight[0])
            )
            first.attempt.doubts.append(
                Comparison(slight[0].describe(), Kind.VARIATION, "weak", note=note)
            )
        return first
    ended, cell.rerun = explorer.tried[smallest].details, command(smallest)
    assert ended is not None and ended.failure is not None
    failure = ended.failure
    advice = _FIXED_SIZES if first.failure is None and (smallest.lengths or smallest.mesh) else ""
    cell.exploration.finding, cell.exploration.smallest = opening, str(smallest)
    case = f"Smallest failing case: {smallest.describe()} ({smallest})"
    failure.text = f"{opening}\n{case}\n{advice}\n{failure.text}"
    failure.headline = f"{opening} {failure.headline}"
    return ended


def _trial(variation: Variation, attempt: Attempt) -> Trial[Ending]:
    results, failure = run_results(attempt).values(), failure_of(attempt)
    outline = next((each.outline for each in results if each.outline), InputOutline())
    cause, words = (failure.cause, failure.headline.partition("\n")[0]) if failure else ("", "")
    trial = Trial[Ending]("silent", cause, words, outline, Ending(attempt, failure))
    wrong = _wrong(trial)
    changes_inputs = bool(variation.lengths or variation.values)
    if any(result.skipped is not None for result in results) or cause in (Cause.USAGE, Cause.BLIND):
        trial.result = "dropped"
    elif failure is None:
        trial.result = "passed"
    elif cause in _LOUD or (
        attempt.finding and attempt.finding.differs in ("shape", "split sizes")
    ):
        trial.result = "loud"
    elif changes_inputs and wrong and all(each.kind in _OF_FIXED_VALUES for each in wrong):
        trial.result = "dropped"
    elif variation != Variation() and cause == Cause.PRECISION:
        trial.result = "imprecise"
    elif variation != Variation() and (
        (wrong and all(each.used < _NEAR for each in wrong))
        or (wrong and variation.values in _STRAINING and all(map(_is_slight, wrong)))
    ):
        trial.result = "slight"
    return trial


def _is_slight(wrong: Comparison) -> bool:
    """A result that should be zero has no relative error: the run in float64 decides."""
    return wrong.detects > 0 and wrong.used * wrong.detects < _SLIGHT


def _wrong(trial: Trial[Ending]) -> list[Comparison]:
    results = run_results(trial.details.attempt).values() if trial.details else ()
    return [c for result in results for c in result.comparisons if c.verdict == "fail"]


def _may_cancel(variation: Variation, trial: Trial[Ending]) -> bool:
    """Behind a saturated softmax the true gradient is all but zero, and a rounding dwarfs it.

    An output that is wholly wrong has underflowed or overflowed, which float64 would hide.
    """
    wrong = _wrong(trial)
    is_strained = variation.values in _STRAINING and not variation.in_float64
    is_finite = all(math.isfinite(each.error) for each in wrong)
    is_near = all(c.kind == Kind.GRADIENT or c.used * c.detects < _CANCELLED for c in wrong)
    return is_strained and bool(wrong) and is_finite and is_near


def _was_rounding(trial: Trial[Ending], control: Trial[Ending]) -> bool:
    """A fault's error stays when the same code runs in float64."""
    allowed, left = _ROUNDED_AWAY * max(each.error for each in _wrong(trial)), _wrong(control)
    if control.result == "passed":
        return True
    return bool(left) and all(each.error < allowed for each in left)


def _tried(variation: Variation, trial: Trial[Ending]) -> TriedVariation:
    detail = {"silent": trial.cause, "loud": trial.words}.get(trial.result)
    outcome = ": ".join(filter(None, [_OUTCOMES[trial.result], detail]))
    return TriedVariation(str(variation), variation.describe(), outcome, trial.result == "silent")


def _summary(explorer: Explorer[Ending]) -> list[str]:
    """The counts, and then what the code does not support."""
    counts = Counter(trial.result for trial in explorer.tried.values())
    lines = [", ".join(f"{count} {_OUTCOMES[result]}" for result, count in counts.items())]
    apart: dict[str, list[str]] = {}
    for variation, trial in explorer.tried.items():
        if trial.result in ("loud", "imprecise", "slight"):
            words = trial.words if trial.result == "loud" else _OUTCOMES[trial.result]
            apart.setdefault(words, []).append(variation.describe())
    return lines + [
        f"With {'; '.join(cases)}: {words}" for words, cases in list(apart.items())[:_MOST_LISTED]
    ]
