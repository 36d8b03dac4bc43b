"""On the root: the ranks' events, from which each of the oracle's calls takes its own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from parcheck.core.draws import Event, Recording
from parcheck.hashing import digest
from parcheck.layouts.matching import Match, Sought, covered, locate, paste, rows_of
from parcheck.oracle.replay.choices import Choice, Selection
from parcheck.oracle.replay.deviations import Deviation, Site, Unmatched
from parcheck.oracle.replay.draws import Draw
from parcheck.oracle.replay.fillings import Filling
from parcheck.oracle.replay.operations import Operation

_NO_CHANCE = 25.0  # minus the log of a probability that is too small to come up in any test
_SAME = 1e-5  # relative: two parameters of a distribution that are one number, but for float32


@dataclass(eq=False)
class Entry:
    event: Event
    rank: int
    differs_at: Site | None = None  # where it was a replica of other values with another outcome

    def __post_init__(self) -> None:
        self.shard = Sought(self.event.values)
        self.spent = torch.zeros(self.shard.height, dtype=torch.bool, device="cpu")
        self.is_left = True

    @cached_property
    def digest(self) -> str:
        return digest(self.event.outcome.cpu())

    @cached_property
    def picks(self) -> Sought:
        """The values that a selection took."""
        return Sought((self.event.outcome > 0).view(self.event.values.shape))

    def spend(self, rows: Tensor) -> None:
        self.spent[rows] = True
        self.is_left = not self.spent.all()


@dataclass
class Offer:
    """What the ranks did at one of the oracle's calls, in the oracle's rows."""

    outcome: Tensor
    theirs: Tensor  # their values
    found: Tensor  # the rows for which they have anything, in a column


class DrawUse(NamedTuple):
    """A rank's draw, and the oracle's for which it stood."""

    rank: int
    step: int
    ticket: str
    site: Site


Drawn = MutableMapping[str, DrawUse]
"""The first use of each state of a rank's generator, and of each mask."""


class Candidates:
    def __init__(self, recordings: Sequence[Recording], close: float, step: int, drawn: Drawn):
        self._close, self._step, self._drawn = close, step, drawn
        self.deviations: list[Deviation] = []
        self.warnings: list[str] = []
        self.guessed: list[Unmatched] = []
        self._by_kind: dict[str, list[Entry]] = {}
        self._recomputed: list[Entry] = []
        turns = []
        for recording in recordings:
            calls = Counter[str]()
            for event in recording.events:
                if not event.recomputed:
                    calls[event.kind] += 1
                turns.append((calls[event.kind], Entry(event, recording.rank)))
        for _, entry in sorted(turns, key=lambda turn: turn[0]):
            if entry.event.recomputed:
                self._recomputed.append(entry)
            else:
                self._by_kind.setdefault(entry.event.kind, []).append(entry)

    def for_choice(self, choice: Choice) -> Offer | None:
        entries = self._by_kind.get(choice.kind, [])
        if not entries:
            return None
        shards = [entry.shard for entry in entries]
        matches = locate(choice.values, shards, self._close)
        if not matches and isinstance(choice, Selection):
            # Logits and their probabilities are unlike, but the same of them are picked.
            picks = (choice.recorded() > 0).view(choice.values.shape)
            if not picks.all():
                matches = locate(picks, [entry.picks for entry in entries], self._close, rows=False)
        if not matches:
            return None
        offer = _offer(choice, entries, matches, rows_of(choice.values).size(1))
        if isinstance(choice, Selection):
            offer.outcome, enough = choice.among(offer.outcome, offer.theirs)
            offer.found &= enough[:, None]
        return offer

    def for_draw(self, draw: Draw, ticket: str, site: Site) -> Offer | None:
        """Find the ranks' draws for one of the oracle's. None of them is used twice."""
        width = rows_of(draw.values).size(1)
        left = [entry for entry in self._by_kind.get(draw.kind, []) if entry.is_left]
        left = [entry for entry in left if not draw.by_row or entry.shard.width == width]
        if isinstance(draw, Filling) and draw.anchor is None:  # it is each rank's next, or none
            nexts = {entry.rank: entry for entry in reversed(left)}.values()
            left = [entry for entry in left if entry in nexts]
            left = [
                entry for entry in left if entry.event.values.shape == draw.values.shape
            ] or left
        # A copy goes last, so that where blocks look alike it takes the place of no other draw.
        firsts = {entry.digest: entry for entry in reversed(left)}
        entries = sorted(left, key=lambda entry: firsts[entry.digest].rank != entry.rank)
        matches = locate(draw.values, [entry.shard for entry in entries], self._close)
        placed = [(entries[match.shard], match) for match in matches if not match.replica]
        if not placed or any(entry.spent[match.taken].any() for entry, match in placed):
            return None
        columns = rows_of(placed[0][0].event.outcome).size(1) if draw.by_row else width
        offer = _offer(draw, entries, matches, columns)
        if not offer.found.all():
            return None
        for entry, match in placed:
            entry.spend(match.taken)
            self._check_parameters(draw, entry, site)
            self._check_fresh(draw, entry, ticket, site)
        self._spend_replicas(placed, [(entries[m.shard], m) for m in matches if m.replica], site)
        loose = draw.is_dropout and any(match.distance > self._close for _, match in placed)
        if loose or any(match.ambiguous for _, match in placed):
            self.guessed.append(Unmatched(draw.kind, site, draw.is_dropout, is_guess=True))
        return offer

    def _spend_replicas(
        self, placed: list[tuple[Entry, Match]], copies: list[tuple[Entry, Match]], site: Site
    ) -> None:
        """Use up one copy from each other rank. Any more are for later calls on the same values."""
        for first, place in placed:
            ranks = {first.rank}
            for entry, match in copies:
                if entry.rank in ranks or match.column != place.column:
                    continue
                if match.rows.equal(place.rows):
                    ranks.add(entry.rank)
                    if entry.digest == first.digest:
                        entry.spend(match.taken)
                    else:
                        entry.differs_at = site

    def _check_parameters(self, draw: Draw, entry: Entry, site: Site) -> None:
        theirs, ours = entry.event.parameters, list(draw.parameters)
        if all(math.isclose(a, b, rel_tol=_SAME) for a, b in zip(theirs, ours, strict=True)):
            return
        if draw.is_dropout:
            words = (
                f"rank {entry.rank} drops {theirs[0]:g} of the values, where the oracle's "
                f"dropout {site} drops {ours[0]:g}."
            )
        else:
            words = (
                f"rank {entry.rank}'s {draw.kind} has the parameters {theirs}, where the "
                f"oracle's {site} has {ours}."
            )
        self.deviations.append(_at(entry, site, words, decisive=True))

    def _check_fresh(self, draw: Draw, entry: Entry, ticket: str, site: Site) -> None:
        """Note a draw that repeats another's numbers, since the oracle's are independent."""
        if entry.is_left or not entry.event.state:
            return
        use = DrawUse(entry.rank, self._step, ticket, site)
        own = self._drawn.setdefault(f"{entry.rank}/{entry.event.state}", use)
        # An oracle that seeds itself in every step has the same ticket in every step.
        if own is not use and (own.ticket != ticket or own.step == self._step):
            words = (
                f"rank {entry.rank} draws the same numbers for the {draw.kind} {site} as it did "
                f"before {own.site}, where the oracle draws new ones. Is a generator seeded again, "
                "or restored and never advanced?"
            )
            self.deviations.append(_at(entry, site, words, decisive=True))
        if self.warnings or draw.surprise(entry.event.outcome) < _NO_CHANCE:
            return
        if (rank := self._drawn.setdefault(entry.digest, use).rank) != entry.rank:
            self.warnings.append(
                f"ranks {rank} and {entry.rank} draw the same numbers for different values in the "
                f"{draw.kind} {site}, where one device would not. Seed them differently."
            )

    def draws_left(self) -> list[Entry]:
        """The draws that no call of the oracle has taken, nor another rank's copy of them."""
        draws = [each for kind in self._by_kind.values() for each in kind if each.event.is_draw]
        taken = {(id(e.event.values), e.digest): e.rank for e in draws if not e.is_left}
        left = (each for each in draws if each.is_left)
        return [e for e in left if taken.get((id(e.event.values), e.digest), e.rank) == e.rank]

    def redrawn(self) -> Iterator[Deviation]:
        for entry in self._recomputed:
            firsts = [e for e in self._by_kind.get(entry.event.kind, []) if e.rank == entry.rank]
            is_restored = entry.event.state in {first.event.state for first in firsts} - {""}
            if firsts and not is_restored and all(e.digest != entry.digest for e in firsts):
                words = (
                    f"the {entry.event.kind} at {entry.event.line} draws new numbers when it is "
                    "recomputed, so the gradients are those of another forward pass. Save and "
                    "restore the generators (preserve_rng_state=True)."
                )
                yield _at(entry, Site(), words)


def _at(entry: Entry, site: Site, words: str, decisive: bool = False) -> Deviation:
    """Make a deviation at the rank's line, as that is the code to mend."""
    return Deviation("draw", words, Site(entry.event.line, site.module), decisive)


def _offer(call: Operation, entries: list[Entry], matches: list[Match], columns: int) -> Offer:
    rows, first = rows_of(call.values), entries[matches[0].shard].event
    outcome = torch.zeros(len(rows), columns, dtype=first.outcome.dtype, device=rows.device)
    theirs = rows.to(first.values.dtype, copy=True)
    found = covered(rows, [entry.shard for entry in entries], matches)
    return Offer(
        paste(outcome, [entry.event.outcome for entry in entries], matches),
        paste(theirs, [entry.event.values for entry in entries], matches),
        found.to(rows.device)[:, None],
    )
