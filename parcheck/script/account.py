"""Fills in a script's `Account`: what ran and what was compared, which a verdict rests on."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from parcheck.report import overview
from parcheck.report.text import plural, share
from parcheck.results import Account, Axis, Cause, Cell, Holders
from parcheck.script.request import Request

if TYPE_CHECKING:  # these load torch
    from parcheck.script.recording import StoredShard
    from parcheck.script.step import Recordings

_VERDICTS = {"pass": "PASS", "weak": "WEAK", "fail": "FAIL", "error": "CANNOT TELL"}


def account_of(runs: Recordings, replays_dropout: bool) -> Account:
    """Begin the account with what the recordings show, before anything is compared."""
    has_dropout = any(each.dropout_rates for each in (runs.own, *runs.ranks))
    replays_dropout &= not any("drops_unseen" in each.habits for each in (runs.own, *runs.ranks))
    return Account(
        parallelism=_parallelism(runs),
        mesh=[Axis(name, runs.grid.groups([name])) for name in runs.grid.wide_axes],
        stand_ins=list(dict.fromkeys(note for rank in runs.ranks for note in rank.notes)),
        steps=len(runs.ranks[0].steps),
        is_dropout_off=has_dropout and not replays_dropout,
        is_inference=runs.own.infers,
        weights=_weights(runs),
    )


def conclude(account: Account, request: Request, cell: Cell) -> Account:
    """Complete the account, once the cell has its final status."""
    return replace(
        account,
        verdict=_VERDICTS[cell.status],
        summary=_summary(account, request, cell),
        oracle=_oracle(account, request) if account.parallelism else "",
    )


def _parallelism(runs: Recordings) -> str:
    from parcheck.script.batches.rebatching import model_inputs, readers

    first, world, grid = runs.ranks[0], len(runs.ranks), runs.grid
    ways = [*first.parallelism, *runs.ways]
    if runs.ways and (copies := len(readers(runs.ranks, model_inputs, 1))) > 1:
        ways.append(f"{copies} shares of the data")
    words = ", ".join(ways) or ("its own collectives" if world > 1 else "one process")
    if world > 1:
        axes = [f"{name}={size}" for name, size in zip(grid.names, grid.sizes, strict=True)]
        words += f"{',' if runs.ways else ''} on {world} ranks" + (
            f" ({', '.join(axes)})" if axes[1:] else ""
        )
    return f"{words}, compiled" if first.compiles else words


def _weights(runs: Recordings) -> list[Holders]:
    held: dict[str, dict[int, StoredShard]] = {}
    for rank, recording in enumerate(runs.ranks):
        for name, shard in (recording.states or [{}])[0].items():
            has_elements = shard.placement.held and all(shard.placement.shape)
            if has_elements and name not in recording.buffers:
                held.setdefault(name, {})[rank] = shard
    order = {name: at for at, name in enumerate(runs.own.holdings)}
    found = [holders_of(name, held[name]) for name in sorted(held, key=lambda n: order.get(n, -1))]
    for each in found:
        each.is_assumed = each.name in runs.assumed
        each.stages = [runs.stages[rank].get(each.name, 0) for rank in each.ranks if runs.stages]
    return found


def holders_of(name: str, shards: dict[int, StoredShard]) -> Holders:
    """Describe one weight, from the shard of each rank that has one."""
    placements = [shard.placement for shard in shards.values()]
    distinct = list(dict.fromkeys(placements))
    is_whole = len(distinct) == 1 and distinct[0].shape == distinct[0].full_shape
    layout = "whole" if is_whole else in_words(next(iter(shards.values())).layout)
    return Holders(name, list(shards), layout, shards=[*map(distinct.index, placements)])


def in_words(layout: str) -> str:
    """Turn "DTensor Shard(0, axis='tp')" into "Shard(0) over tp"."""
    words = re.sub(r"(?:, )?axis='([^']*)'\)", r") over \1", layout.removeprefix("DTensor "))
    return words.replace(" & ", ", then ")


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
