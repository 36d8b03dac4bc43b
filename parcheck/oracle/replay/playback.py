"""One run of the oracle under replay. Each class is one of the runs that settling.py describes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from parcheck.hooks.interception import aside
from parcheck.layouts.matching import rows_of
from parcheck.oracle.replay.choices import Choice, Rectifier, Rounding, Selection
from parcheck.oracle.replay.deviations import Deviation, Site, Unmatched
from parcheck.oracle.replay.draws import Draw
from parcheck.oracle.replay.handlers import Call, Listener
from parcheck.oracle.replay.operations import Operation
from parcheck.oracle.replay.pool import Offer
from parcheck.oracle.replay.randomness import Generators
from parcheck.oracle.replay.ties import Noise

if TYPE_CHECKING:
    from parcheck.oracle.replay.settling import Replay

Key = tuple[str, int]  # the kind of a call, and how many of that kind came before it


@dataclass
class Decision:
    """How one call of the oracle comes out, in the rows that are `bound`."""

    site: Site
    shape: torch.Size
    outcome: Tensor
    bound: Tensor
    offer: Offer | None = None
    rounded: Tensor | None = None  # the noise run's values, until the truth has measured them
    noise: Noise | None = None


class Playback(Listener):
    """One run of the oracle."""

    def __init__(self, replay: Replay, choices: bool = True):
        self._replay, self._choices = replay, choices
        self._calls = Counter[str]()
        self.generators = Generators(replay.step)
        self.names: dict[int, str] = {}  # of the run's modules, by id

    @property
    def heard_any(self) -> bool:
        return bool(self._calls)

    def on_draw(self, draw: Draw, call: Call) -> Any:
        with aside():
            decision = self._draw(draw, self._next(draw))
        if draw.is_dropout and not self._replay.dropout:
            return draw.omit()
        if decision is not None:
            return draw.apply(decision.outcome)
        if draw.generator is None:
            return draw.omit()
        # The ranks may have a twin of this generator, and so the same numbers without replay.
        state = draw.generator.get_state()
        result = call()
        draw.generator.set_state(state)
        return result

    def on_choice(self, choice: Choice, call: Call) -> Any:
        with aside():
            key = self._next(choice)
            decision = self._choice(choice, key) if self._choices else None
            if decision is not None:
                own = choice.own()
                outcome = decision.outcome.to(own.dtype).where(decision.bound, own)
                flipped = outcome != own
        if decision is None or not flipped.any():
            return call()
        return choice.apply(outcome, flipped)

    def _draw(self, draw: Draw, key: Key) -> Decision | None:
        self.generators.ticket()
        return self._decided(draw, key)

    def _choice(self, choice: Choice, key: Key) -> Decision | None:
        return self._decided(choice, key)

    def _next(self, call: Operation) -> Key:
        self._calls[call.kind] += 1
        return call.kind, self._calls[call.kind]

    def _decided(self, call: Operation, key: Key) -> Decision | None:
        decision = self._replay.decisions.get(key)
        return decision if decision is not None and decision.shape == call.values.shape else None


Maker = Callable[[], Playback]


class Matching(Playback):
    def __init__(self, replay: Replay):
        super().__init__(replay)
        replay.restart()
        self._by_ticket: dict[tuple[str, str, torch.Size], Decision | None] = {}

    def _draw(self, draw: Draw, key: Key) -> Decision | None:
        replay, ticket = self._replay, self.generators.ticket()
        same = ticket, draw.kind, draw.values.shape  # as when it is recomputed
        if same not in self._by_ticket:
            site = Site.here(self.names)
            if offer := replay.pool.for_draw(draw, ticket, site):
                decision = Decision(site, draw.values.shape, offer.outcome, offer.found)
                if draw.is_of_values:
                    decision.offer, decision.rounded = offer, rows_of(draw.values).clone()
                self._by_ticket[same] = decision
            else:
                listed = replay.pool.guessed if draw.generator else replay.unmatched_draws
                listed.append(Unmatched(draw.kind, site, draw.is_dropout))
        if found := self._by_ticket.setdefault(same, None):
            replay.decisions[key] = found
        return found

    def _choice(self, choice: Choice, key: Key) -> Decision | None:
        replay, offer = self._replay, self._replay.pool.for_choice(choice)
        if offer is None and choice.is_mild:
            return None
        site, rows, own = Site.here(self.names), rows_of(choice.values), choice.own()
        found = offer.found if offer else own.new_zeros(len(own), 1, dtype=torch.bool)
        outcome = offer.outcome.to(own.dtype).where(found, own) if offer else own
        if not choice.is_mild and not found.all():
            replay.unmatched_choices.append(Unmatched(choice.kind, site))
        # Where nothing was found the truth follows this run, so that the noise holds no flips.
        bound = found if choice.is_mild or replay.free else torch.ones_like(found)
        replay.decisions[key] = Decision(
            site, choice.values.shape, outcome, bound, offer, rows.clone()
        )
        return replay.decisions[key]


class Measuring(Playback):
    def __init__(self, replay: Replay):
        super().__init__(replay)
        replay.doubted = []

    def _measured(self, call: Operation, key: Key) -> Decision | None:
        decision = self._decided(call, key)
        if decision is not None and decision.rounded is not None:
            decision.noise = Noise.between(decision.rounded, rows_of(call.values))
            if decision.noise is None:
                del self._replay.decisions[key]
                return None
        return decision

    def _draw(self, draw: Draw, key: Key) -> Decision | None:
        self.generators.ticket()
        decision, replay = self._measured(draw, key), self._replay
        if decision is None and not (
            replay.unmatched_draws or draw.generator
        ):  # the truth went another way
            replay.unmatched_draws.append(
                Unmatched(draw.kind, Site.here(self.names), draw.is_dropout)
            )
        if decision is not None and decision.offer and decision.noise:
            wrong = ~decision.noise.admits(rows_of(draw.values), decision.offer.theirs)
            if wrong.any():
                words = (
                    f"the ranks' probabilities differ from the oracle's by more than rounding in "
                    f"{int(wrong.sum())} of {len(wrong)} rows of the {draw.kind} {decision.site}."
                )
                replay.doubted.append(Deviation("draw", words, decision.site, decisive=True))
        return decision

    def _choice(self, choice: Choice, key: Key) -> Decision | None:
        decision = self._measured(choice, key)
        if decision is not None and (far := _beyond_a_tie(choice, decision)).any():
            count = f"{int(far.sum())} of {far.numel()} {'rows' if choice.by_row else 'values'}"
            words = (
                f"for {count}, the ranks' {choice.kind} {decision.site} is not the oracle's, and "
                "is no near-tie. What it is computed from is wrong."
            )
            self._replay.doubted.append(
                Deviation("sign" if choice.is_mild else "choice", words, decision.site)
            )
        return decision


class Correcting(Playback):
    def _choice(self, choice: Choice, key: Key) -> Decision | None:
        decision, own = self._decided(choice, key), choice.own()
        if decision is not None:
            far = _beyond_a_tie(choice, decision)
            decision.outcome = own.where(far, decision.outcome.to(own.dtype))
        elif (
            not choice.is_mild and not self._replay.free
        ):  # an earlier correction changed its shape
            everywhere = own.new_ones(len(own), 1, dtype=torch.bool)
            decision = Decision(Site.here(self.names), choice.values.shape, own, everywhere)
            self._replay.decisions[key] = decision
        return decision


def _beyond_a_tie(choice: Choice, decision: Decision) -> Tensor:
    """Where the decision is not what the truth would choose, and rounding cannot be why."""
    truth, own, noise = rows_of(choice.values), choice.own(), decision.noise
    flipped = (decision.outcome != own) & decision.bound
    flipped = flipped.any(1, keepdim=True) if choice.by_row else flipped
    if noise is None or not flipped.any():
        return flipped
    theirs = decision.offer.theirs if decision.offer else None
    near = choice.is_near(
        decision.outcome, noise.tolerance(truth, theirs, isinstance(choice, Rectifier))
    )
    # Taking a rounded value takes its error along, so the ranks' must be right as a whole too.
    if theirs is not None and isinstance(choice, Rounding):
        near &= noise.admits(truth, theirs)
    if theirs is not None and isinstance(choice, Selection):
        near &= noise.admits_order(truth, theirs)
    return flipped & ~near
