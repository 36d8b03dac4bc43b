"""What ran and what was compared, which a verdict is only as good as."""

from __future__ import annotations

import shlex
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console

from parcheck.report import overview, terminal
from parcheck.report.text import duration, plural, share
from parcheck.results import Cause, Cell, Kind
from parcheck.script.request import Request

if TYPE_CHECKING:  # which loads torch
    from parcheck.script.step import Recordings

_KINDS = {
    Kind.WEIGHT: "initial weights ({})",
    Kind.LOSS: "losses ({})",
    Kind.GRADIENT: "gradients ({})",
    Kind.NORM: "norms ({})",
    Kind.CLIPPED_GRADIENT: "clipped gradients ({})",
    Kind.UPDATE: "updates ({})",
    Kind.BUFFER: "buffers ({})",
    Kind.SAMPLES: "samples",
    Kind.SCHEDULE: "learning rates",
}


@dataclass
class Account:
    parallelism: str = ""
    data: str = ""  # where it was taken from, in words
    steps: int = 0
    is_dropout_off: bool = False
    has_ended_epoch: bool = False
    has_same_bits: bool = False

    @classmethod
    def of(cls, runs: Recordings, replays_dropout: bool) -> Account:
        first, world, grid = runs.ranks[0], len(runs.ranks), runs.grid
        ways = list(first.parallelism)
        if runs.peers > 1:
            ways.append(f"tensor parallelism over {runs.peers}")
        words = " with ".join(ways) or ("its own collectives" if world > 1 else "one process")
        if world > 1:
            axes = [f"{name}={size}" for name, size in zip(grid.names, grid.sizes, strict=True)]
            words += f" on {world} ranks" + (f" ({', '.join(axes)})" if axes[1:] else "")
        if first.compiles:
            words += ", compiled"
        has_dropout = any(each.dropout_rates for each in (runs.own, *runs.ranks))
        return cls(words, "", len(first.steps), has_dropout and not replays_dropout)


def print_verdict(console: Console, request: Request, cell: Cell, account: Account) -> None:
    console.print()
    passed = Counter(c.kind for c in cell.comparisons if c.verdict == "pass")
    matching = [words.format(passed[kind]) for kind, words in _KINDS.items() if passed[kind]]
    left_out = (
        f"{c.kind}: {c.note or '--ignore'}" for c in cell.comparisons if c.verdict == "ignored"
    )
    lines = [
        ("ran", account.parallelism),
        ("oracle", account.parallelism and _oracle(request, account)),
        ("data", account.data),
        ("matching", ", ".join(matching)),
        *(("left out", words) for words in dict.fromkeys(left_out)),
        *(("note", words) for words in cell.warnings),
    ]
    for label, words in lines:
        if words:
            terminal.print_labelled(console, label, words)
    if cell.message:
        console.print()
        terminal.print_verbatim(console, cell.message)
    style = {"fail": "red", "pass": "green"}.get(cell.status, "yellow")
    title = f"{_headline(request, cell, account)}  [{duration(cell.seconds)}]"
    terminal.print_heading(console, title, f"bold {style}")


def _oracle(request: Request, account: Account) -> str:
    parts = ["the script" if request.world == 1 else "the script at one rank"]
    if request.checkout:
        parts.append(f"from commit {request.checkout.commit}")
    if request.python:
        parts.append(f"under {request.python.executable}")
    if request.one_rank_arguments != request.arguments:
        parts.append(f"with {shlex.join(request.one_rank_arguments) or 'no arguments'}")
    if account.data:
        whose = "the tested side's" if request.world == 1 else "the ranks'"
        parts.append(f"on {whose} weights and data")
    return ", ".join(parts)


def _headline(request: Request, cell: Cell, account: Account) -> str:
    taken = plural(account.steps, "optimizer step")
    if account.has_ended_epoch:
        taken += " and the end of an epoch"
    if account.is_dropout_off:
        taken += ", with dropout off"
    if request.is_change:
        same, other = "trains the same within rounding", "training has changed"
    else:
        same = f"trains the same on {cell.world} ranks as on one"
        other = f"it does not train the same on {cell.world} ranks"
    if cell.status == "error":
        return "CANNOT TELL"
    if cell.cause == Cause.WEAK:
        return "FAIL: no difference was found, but --strict does not accept this pass"
    if cell.status == "fail":
        return f"FAIL: {other} ({cell.cause})"
    if cell.status == "weak":
        return f"WEAK: it {same}, as far as can be seen"
    if account.has_same_bits:
        return f"PASS: it has the same bits for {taken}"
    used = share(overview.most_used([cell]))
    return f"PASS: it {same} for {taken}, using {used} of the error allowed"
