"""A script's account in words, which are the same in the terminal and on the page."""

import re
from collections import Counter

from rich.console import Console

from parcheck.report import terminal
from parcheck.report.text import duration
from parcheck.results import Account, Cell, Kind

_KINDS: dict[str, str] = {
    Kind.WEIGHT: "initial weights ({})",
    Kind.OUTPUT: "outputs ({})",
    Kind.LOSS: "losses ({})",
    Kind.GRADIENT: "gradients ({})",
    Kind.NORM: "norms ({})",
    Kind.CLIPPED_GRADIENT: "clipped gradients ({})",
    Kind.UPDATE: "updates ({})",
    Kind.BUFFER: "buffers ({})",
    Kind.SAMPLES: "samples",
    Kind.SCHEDULE: "learning rates",
}
_MATCHING_IN_STEP = re.compile(r"\n  matching  .*(\n {12}.*)*")


def headline(account: Account) -> str:
    return ": ".join(filter(None, [account.verdict, account.summary]))


def lines(cell: Cell, account: Account) -> list[tuple[str, str]]:
    """What ran and what was compared, each after its label."""
    passed = Counter(c.kind for c in cell.comparisons if c.verdict == "pass")
    matching = [words.format(passed[kind]) for kind, words in _KINDS.items() if passed[kind]]
    left_out = (
        f"{c.kind}: {c.note or '--ignore'}" for c in cell.comparisons if c.verdict == "ignored"
    )
    labelled = [
        ("ran", account.parallelism),
        *(("adapted", words) for words in account.stand_ins),
        ("oracle", account.oracle),
        ("data", account.data),
        ("matching", ", ".join(matching)),
        *(("left out", words) for words in dict.fromkeys(left_out)),
        *(("note", words) for words in cell.warnings if words not in account.stand_ins),
    ]
    return [(label, words) for label, words in labelled if words]


def message(cell: Cell) -> str:
    """The cell's message, less its list of what matched in one step: `lines` has all steps'."""
    return _MATCHING_IN_STEP.sub("", cell.message)


def print_account(console: Console, cell: Cell, account: Account) -> None:
    console.print()
    for label, words in lines(cell, account):
        terminal.print_labelled(console, label, words)
    if cell.message:
        console.print()
        terminal.print_verbatim(console, message(cell))
    style = {"fail": "red", "pass": "green"}.get(cell.status, "yellow")
    title = f"{headline(account)}  [{duration(cell.seconds)}]"
    terminal.print_heading(console, title, f"bold {style}")
