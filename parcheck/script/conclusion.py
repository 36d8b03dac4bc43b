"""Puts a script's verdict in words. The command imports this, so it loads no torch."""

from __future__ import annotations

import shlex
from dataclasses import replace

from parcheck.report import overview
from parcheck.report.text import plural, share
from parcheck.results import Account, Cause, Cell
from parcheck.script.request import Request

_VERDICTS = {"pass": "PASS", "weak": "WEAK", "fail": "FAIL", "error": "CANNOT TELL"}


def conclude(account: Account, request: Request, cell: Cell) -> Account:
    """Complete the account, once the cell has its final status."""
    return replace(
        account,
        verdict=_VERDICTS[cell.status],
        summary=_summary(account, request, cell),
        oracle=_oracle(account, request) if account.parallelism else "",
    )


def _oracle(account: Account, request: Request) -> str:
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


def _summary(account: Account, request: Request, cell: Cell) -> str:
    taken = plural(account.steps, "call" if account.is_inference else "optimizer step")
    verb, doing = ("compute", "inference") if account.is_inference else ("train", "training")
    if account.has_ended_epoch:
        taken += " and the end of an epoch"
    if account.is_dropout_off:
        taken += ", with dropout off"
    if request.is_change:
        same, other = f"{verb}s the same within rounding", f"{doing} has changed"
    else:
        same = f"{verb}s the same on {cell.world} ranks as on one"
        other = f"it does not {verb} the same on {cell.world} ranks"
    if cell.status == "error":
        return ""
    if cell.cause == Cause.WEAK:
        return "no difference was found, but --strict does not accept this pass"
    if cell.status == "fail":
        return f"{other} ({cell.cause})"
    if cell.status == "weak":
        return f"it {same}, as far as can be seen"
    if account.has_same_bits:
        return f"it has the same bits for {taken}"
    used = share(overview.most_used([cell]))
    return f"it {same} for {taken}, using {used} of the error allowed"
