"""Fills in a script's `Account`: what ran and what was compared, which a verdict rests on."""

from __future__ import annotations

import re

from parcheck.results import Account, Axis, Holders
from parcheck.script.batches.rebatching import model_inputs, readers
from parcheck.script.recording import Habit, StoredShard
from parcheck.script.step import Recordings


def account_of(runs: Recordings, replays_dropout: bool) -> Account:
    """Begin the account with what the recordings show, before anything is compared."""
    has_dropout = any(each.dropout_rates for each in (runs.own, *runs.ranks))
    replays_dropout &= not any(
        Habit.DROPS_UNSEEN in each.habits for each in (runs.own, *runs.ranks)
    )
    return Account(
        parallelism=_parallelism(runs),
        mesh=[Axis(name, runs.grid.groups([name])) for name in runs.grid.wide_axes],
        stand_ins=list(dict.fromkeys(note for rank in runs.ranks for note in rank.notes)),
        steps=len(runs.ranks[0].steps),
        is_dropout_off=has_dropout and not replays_dropout,
        is_inference=runs.own.infers,
        weights=_weights(runs),
    )


def _parallelism(runs: Recordings) -> str:
    first, world, grid = runs.ranks[0], len(runs.ranks), runs.grid
    ways = [*first.parallelism]
    for way, size in runs.ways.items():
        ways.append(f"{way} parallelism" + (f" over {size}" if size else ""))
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
