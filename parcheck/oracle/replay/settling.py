"""On the root: the oracle's runs, each taking the draws and choices that were settled for it.

1. The noise run looks up each call among the ranks' and does as they did.
2. The truth does the same. The two differ by rounding only, which gives each input's noise, and
   so tells which choices were near-ties.
3. If some were not, the truth runs again and keeps its own there, and the noise run follows it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from parcheck.core.draws import Recording
from parcheck.oracle.replay.deviations import Deviation, Site, Unmatched
from parcheck.oracle.replay.playback import (
    Correcting,
    Decision,
    Key,
    Maker,
    Matching,
    Measuring,
    Playback,
)
from parcheck.oracle.replay.pool import Candidates, Drawn, Entry

T = TypeVar("T")


@dataclass
class Replay:
    """Settles one pass's draws and choices. With no recordings, choices are the oracle's own."""

    recordings: Sequence[Recording] = ()
    close: float = 0.0  # the relative distance within which rounding leaves a tensor
    step: int = 0
    dropout: bool = True  # or else it keeps everything, as it did on the ranks
    free: bool = False  # an unmatched choice is each run's own, so that its flips count as noise
    drawn: dict[int, Drawn] = field(default_factory=dict)  # in each step of a training run
    lasting: set[torch.Generator] = field(default_factory=set)  # those of the oracle's first runs
    has_tables: bool = True  # or else what it draws from a generator that it seeds is replayed too

    def __post_init__(self) -> None:
        self.drew_unseen = not self.recordings or any(r.drew_unseen for r in self.recordings)
        self.pool = Candidates((), self.close, self.step, {})
        self.decisions: dict[Key, Decision] = {}
        self.unmatched_draws: list[Unmatched] = []
        self.unmatched_choices: list[Unmatched] = []
        self.doubted: list[Deviation] = []
        self.own_signs: dict[Key, Tensor] = {}  # the noise run's, where the ranks have none

    def of(self, recordings: Sequence[Recording], close: float, step: int) -> Replay:
        return replace(self, recordings=recordings, close=close, step=step)

    def settle(self, rounded: Callable[[Maker], T], exact: Callable[[Maker], T]) -> tuple[T, T]:
        """The noise run and the truth. Each function makes one run, or tries several."""
        sample = rounded(lambda: Matching(self))
        truth = exact(lambda: Measuring(self))
        if any(deviation.kind in ("choice", "sign") for deviation in self.doubted):
            del sample, truth
            truth = exact(lambda: Correcting(self))
            sample = rounded(self.following)
        for decision in self.decisions.values():
            decision.offer = decision.rounded = None
        return sample, truth

    def following(self) -> Playback:
        """Replay everything, for another run on the same values or on jittered ones."""
        return Playback(self)

    def draws_only(self) -> Playback:
        """Replay the draws alone, for a run on other values, which makes its own choices."""
        return Playback(self, choices=False)

    def matching_draws(self) -> Playback:
        """Look the draws up among the ranks', for a run that cannot be made twice."""
        return Matching(self, choices=False)

    def restart(self) -> None:
        self.__post_init__()
        self.drawn[self.step] = {}
        drawn = ChainMap(self.drawn[self.step], *self.drawn.values())
        self.pool = Candidates(self.recordings, self.close, self.step, drawn)

    @property
    def _lacks_draws(self) -> bool:
        """Whether the ranks provably make no draw where the oracle makes one."""
        is_known = not self.drew_unseen and all(each.is_whole for each in self.recordings)
        return is_known and not self.pool.draws_left()

    @property
    def deviations(self) -> list[Deviation]:
        """What the ranks drew or chose that the oracle would not have, the firmest first."""
        found = [*self.pool.deviations, *self.pool.redrawn()]
        for entry in self.pool.draws_left():
            kind, site = entry.event.kind, Site(entry.event.line)
            if entry.differs_at is not None:
                words = (
                    f"the ranks hold the same values, but rank {entry.rank} draws other numbers "
                    f"for the {kind} {entry.differs_at}. Replicas need equally seeded generators."
                )
                found.append(Deviation("replicas", words, Site(site.line, entry.differs_at.module)))
            elif not self.unmatched_draws and not entry.spent.any() and self._counts(entry):
                words = f"rank {entry.rank} has a {kind} {site}, and the oracle has none there."
                found.append(Deviation("extra", words, site))
        for call in self.unmatched_draws[:1]:
            if self._lacks_draws:
                words = f"the ranks draw nothing for {call}. Is it left out, or in eval mode?"
                found.append(Deviation("draw", words, call.site, decisive=True))
            elif not call.is_dropout and (others := self._others(call)):
                words = f"the probabilities at {others} are unlike those of {call}."
                found.append(Deviation("draw", words, Site(others, call.site.module), True))
        # After a dropout that was not found, nothing is computed from the ranks' values.
        is_lost = self.dropout and any(call.is_dropout for call in self.unmatched_draws)
        doubted = [] if is_lost else self.doubted
        firm = [each for each in doubted if each.decisive]
        return sorted(dict.fromkeys([*firm, *found, *doubted]), key=lambda d: not d.decisive)

    def _counts(self, left: Entry) -> bool:
        """With dropout off, another draw that is left may be a dropout written by hand."""
        return self.dropout or left.event.is_dropout

    @property
    def may_still_drop(self) -> bool:
        """Whether the ranks may have a dropout that could not be turned off."""
        return self.drew_unseen or not all(map(self._counts, self.pool.draws_left()))

    def _others(self, call: Unmatched) -> str:
        """The line at which the ranks sample likewise, but from values that were not found."""
        alike = (e.event for e in self.pool.draws_left() if e.event.kind == call.kind)
        return next((event.line for event in alike if event.kind.startswith("sampling")), "")

    def obstacle(self, failed: bool) -> Unmatched | None:
        """A draw for want of which the verdict on the tensors means nothing."""
        if any(each.kind in ("draw", "replicas", "extra") for each in self.deviations):
            return None
        draws = self.unmatched_draws + (self.pool.guessed if failed else [])
        return next((draw for draw in draws if self.dropout or not draw.is_dropout), None)
