"""What a run comes to: its verdict, what broke and why, and what came closest to a limit."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from parcheck.report.text import duration, moment, one_line, plural, printable, short_dtype
from parcheck.results import Cause, Cell, Comparison, Fault, Kind, Results, RunInfo

# Worst first, each with the word that follows its count.
STATUSES = {
    "fail": "failed",
    "error": "errored",
    "untold": "without a verdict",  # an error that says "cannot tell", as `outcome` names it
    "weak": "weak",
    "pass": "passed",
    "xfail": "xfailed",
    "skip": "skipped",
}
BROKEN = ("fail", "error")
PASSING = ("pass", "weak")
WEAK_MEANS = "passed, but verified too little to rule out a bug"
_NO_TF32 = "TF32: each test starts with it off, so what it does to a real run was not tested."
_WEAK_VERDICTS = ("weak", "blind")
_MOST_LISTED = 3  # of tensors that share a reason, say: a model may have hundreds
_STATISTICS = {
    "tensor": "whole tensor",
    "row": "worst row",
    "column": "worst column",
    "element": "worst element",
}

_ERROR_LINE = re.compile(r"^E +(\S.*)", re.MULTILINE)


@dataclass
class Verdict:
    tone: Literal["good", "doubtful", "bad"]
    title: str
    counts: str
    caveat: str = ""


@dataclass
class Survivor:
    """A fault that an audit injected unnoticed, and the tests that let it through."""

    fault: Fault
    cells: list[Cell]


def verdict(results: Results) -> Verdict:
    counts = Counter(map(outcome, results.cells))
    caveat = _caveat(results.runs)
    words = tally(counts)
    audited = (fault for cell in results.cells if cell.audit for fault in cell.audit.faults)
    if survived := sum(fault.outcome == "survived" for fault in audited):
        words += f"; {plural(survived, 'injected fault')} survived"
    if counts["fail"] or counts["error"]:
        return Verdict("bad", "Failed", words, caveat)
    if survived:
        return Verdict("bad", "Audit failed", words, caveat)
    if counts["untold"]:
        return Verdict("doubtful", "Cannot tell", words, caveat)
    if caveat:
        return Verdict("doubtful", "Incomplete", words, caveat)
    if counts["skip"] == len(results.cells):
        return Verdict("doubtful", "Nothing ran", words)
    if counts["weak"]:
        return Verdict("doubtful", "Passed, with weak checks", words)
    return Verdict("good", "Passed", words)


def outcome(cell: Cell) -> str:
    """A cell's status, but for a script of which parcheck cannot tell: that is no failure."""
    return "untold" if cell.cause == Cause.CANNOT_TELL else cell.status


def _caveat(runs: list[RunInfo]) -> str:
    endings = {"running": "was killed, or is still going", "interrupted": "was interrupted"}
    said = [
        f"{f'run {number}' if len(runs) > 1 else 'the run'} {endings[run.state]}"
        for number, run in enumerate(runs, 1)
        if run.state in endings
    ]
    which = _first_few(said, "; ").capitalize()
    return which and f"{which}: only the tests that finished are here."


def by_run(results: Results) -> list[tuple[RunInfo, Verdict]]:
    """Each run of merged results, with a verdict of its own."""
    cells = defaultdict(list)
    for cell in results.cells:
        cells[cell.run].append(cell)
    return [(run, verdict(Results([run], cells[index]))) for index, run in enumerate(results.runs)]


def name_runs(cells: Iterable[Cell], results: Results) -> str:
    """Where some cells came from, as "run 2" or "runs 1, 3"; empty unless runs were merged."""
    if len(results.runs) < 2:
        return ""
    numbers = sorted({cell.run + 1 for cell in cells})
    listed = ", ".join(map(str, numbers[:4])) + (", ..." if len(numbers) > 4 else "")
    return f"runs {listed}" if len(numbers) > 1 else f"run {listed}"


def tally(counts: Counter[str]) -> str:
    parts = [f"{counts[status]:,} {word}" for status, word in STATUSES.items() if counts[status]]
    return ", ".join(parts) or "no tests"


def worst_status(cells: Iterable[Cell]) -> str:
    present = {cell.status for cell in cells}
    return next(status for status in STATUSES if status in present)


def scripts(cells: Iterable[Cell]) -> list[Cell]:
    """The cells of `parcheck script`, the worst first."""
    order = list(STATUSES)
    return sorted((c for c in cells if c.account), key=lambda cell: order.index(outcome(cell)))


def by_cause(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    """The failures and errors, the commonest cause first."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.status in BROKEN:
            groups[cell.cause or cell.status].append(cell)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def by_test(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.test].append(cell)
    return dict(groups)


def setting(cell: Cell, results: Results) -> str:
    """What tells a cell from its test's others: "w4 bf16"."""
    run = name_runs([cell], results)
    if cell.world is None:
        return run
    words = [f"w{cell.world}", cell.mesh, short_dtype(cell.dtype), run and cell.device, run]
    return " ".join(filter(None, words))


def run_facts(run: RunInfo) -> dict[str, str]:
    when = [moment(run.started), duration(run.seconds) if run.state != "running" else ""]
    when.append({"running": "did not finish", "interrupted": "interrupted"}.get(run.state, ""))
    facts = {
        "Run": ", ".join(filter(None, when)),
        "Machine": run.machine,
        "Ranks": run.placement,
        "Versions": ", ".join(f"{name} {version}" for name, version in run.versions.items()),
        "Seed": str(run.seed),
        "Commit": run.commit,
        "Command": run.command,
    }
    return {name: fact for name, fact in facts.items() if fact}


def describe_run(run: RunInfo) -> str:
    """One line that tells a run from the others that it was merged with."""
    return "; ".join(filter(None, [moment(run.started), run.placement, run.command]))


def severity(used: float) -> float:
    """`used` as a sort key, in which NaN is as bad as can be."""
    return math.inf if math.isnan(used) else used


def counted(cell: Cell) -> list[Comparison]:
    """A test's comparisons, but for those not judged and the mismatches that it expected."""
    unwanted = ("ignored", "unjudged") + (() if cell.status in BROKEN else ("fail",))
    return [one for one in cell.comparisons if one.verdict not in unwanted and not one.expected]


def is_measured(comparison: Comparison) -> bool:
    """Whether it is a distance between two tensors. The others have a verdict and no figures."""
    return bool(comparison.statistic or comparison.error or comparison.limit)


def tensor_name(comparison: Comparison) -> str:
    """A tensor's name as people say it: "initial value of bias", and not "weight bias"."""
    name = comparison.name.removeprefix("weight ")
    if name == comparison.name or comparison.kind not in (Kind.WEIGHT, Kind.REPLICAS):
        return comparison.name
    is_compared = comparison.kind == Kind.WEIGHT and comparison.verdict in ("pass", "fail")
    return f"initial value of {name}" if is_compared else f"parameter {name}"


def statistic_name(comparison: Comparison) -> str:
    """The part of the tensor that `used` speaks of."""
    return _STATISTICS.get(comparison.statistic, comparison.statistic)


def tightest(cell: Cell) -> Comparison | None:
    """The comparison that used most of its allowance."""
    return max(counted(cell), key=lambda comparison: severity(comparison.used), default=None)


def most_used(cells: Iterable[Cell]) -> float | None:
    shares = (comparison.used for comparison in map(tightest, cells) if comparison)
    return max(shares, key=severity, default=None)


def closest_to_limit(cells: Iterable[Cell], count: int) -> list[tuple[Cell, Comparison]]:
    """The passing tests with the least room left."""
    pairs = ((cell, tightest(cell)) for cell in cells if cell.status in PASSING)
    judged = [(cell, worst) for cell, worst in pairs if worst and worst.used > 0]
    return sorted(judged, key=lambda pair: -pair[1].used)[:count]


def headline(cell: Cell) -> str:
    """The line of a failure's message that says most."""
    message = printable(cell.message).strip()
    raised = _ERROR_LINE.search(message)  # pytest's mark on the exception in a traceback
    line = raised[1] if raised else message.partition("\n")[0]
    line = re.sub(r"^(parcheck\.)?Mismatch: |\s+\[world .*\]$", "", line)
    return one_line(line if len(line) <= 200 else line[:197] + "...")


def what_and_why(cell: Cell) -> str:
    """The headline, and the first sentence of the diagnosis if there is one."""
    for comparison in counted(cell):
        if comparison.evidence and comparison.cause == cell.cause != Cause.UNEXPLAINED:
            why = comparison.evidence.explanation.partition(". ")[0].removesuffix(".")
            return ": ".join(filter(None, [headline(cell).removesuffix("."), one_line(why)]))
    return headline(cell)


def weak_reasons(comparisons: Iterable[Comparison]) -> list[str]:
    """Each reason why a pass with these comparisons is weak, after the tensors it holds for."""
    return _notes(each for each in comparisons if each.verdict in _WEAK_VERDICTS)


def trusted(comparisons: Iterable[Comparison]) -> list[str]:
    """List what a pass with these comparisons rests on, but has not verified."""
    return _notes(each for each in comparisons if each.verdict == "unjudged" and each.note)


def by_trust(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    groups = defaultdict(list)
    for cell in (each for each in cells if each.status in PASSING):
        for words in trusted(cell.comparisons):
            groups[words].append(cell)
        if cell.device == "cuda" and cell.dtype == "float32" and cell.comparisons:
            groups[_NO_TF32].append(cell)
    return dict(groups)


def _notes(comparisons: Iterable[Comparison]) -> list[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for comparison in comparisons:
        names[doubt(comparison)][tensor_name(comparison)] = None
    return [f"{_first_few(list(own), ', ')}: {why}" for why, own in names.items()]


def doubt(comparison: Comparison) -> str:
    """Why a comparison says too little; empty if it does not."""
    is_weak = comparison.verdict in _WEAK_VERDICTS
    return comparison.note or ("the comparison could not have failed" if is_weak else "")


def why_weak(cell: Cell) -> str:
    reasons = weak_reasons(cell.comparisons) or cell.message.splitlines()
    return one_line(_first_few([reason.rstrip(".") for reason in reasons], "; "))


def _first_few(items: list[str], separator: str) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return separator.join(items[:_MOST_LISTED]) + more


def loosened(cells: Iterable[Cell]) -> list[Cell]:
    """The passing tests that set their own tolerance or left a tensor out."""
    return [
        cell
        for cell in cells
        if cell.status in PASSING
        and any(c.tolerance or c.verdict == "ignored" for c in cell.comparisons)
    ]


def by_warning(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        for warning in dict.fromkeys(cell.warnings):
            groups[warning].append(cell)
    return dict(groups)


def survivors(cells: Iterable[Cell]) -> list[Survivor]:
    found: dict[tuple[str, ...], Survivor] = {}
    for cell in cells:
        if cell.audit is None:
            continue
        for fault in cell.audit.faults:
            if fault.outcome == "survived":
                key = (fault.line, fault.collective, fault.phase, fault.kind)
                survivor = found.setdefault(key, Survivor(fault, []))
                if not survivor.cells or survivor.cells[-1] is not cell:
                    survivor.cells.append(cell)
    return [found[key] for key in sorted(found)]


def explored(cells: Iterable[Cell]) -> list[Cell]:
    """The explored tests, first those with most to say of what the code does not support."""
    return sorted((cell for cell in cells if cell.explored), key=lambda cell: -len(cell.explored))


def audit_sample(cells: Iterable[Cell]) -> str:
    """What an audit tried and what came of it; empty if there was none."""
    audits = [cell.audit for cell in cells if cell.audit]
    if not audits:
        return ""
    outcomes = Counter(fault.outcome for audit in audits for fault in audit.faults)
    possible = plural(sum(audit.possible for audit in audits), "possible fault")
    return (
        f"Injected {outcomes.total():,} of {possible} into {plural(len(audits), 'test')}: "
        f"{outcomes['caught']:,} caught, {outcomes['survived']:,} survived, "
        f"{outcomes['harmless']:,} changed no value."
    )


def describe_fault(fault: Fault) -> str:
    return f"{fault.collective} {fault.kind}, in {fault.phase}"
