"""One run of the oracle under replay. Each class is one of the runs that settling.py describes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from parcheck.hooks.interception import aside
from parcheck.layouts.matching import rows_of
from parcheck.oracle.replay.choices import Choice, Rectifier, Rounding, Selection
from parcheck.oracle.replay.deviations import Deviation, Site, Unmatched
from parcheck.oracle.replay.draws import Draw
from parcheck.oracle.replay.fillings import Filling
from parcheck.oracle.replay.handlers import Call, Listener
from parcheck.oracle.replay.operations import Operation
from parcheck.oracle.replay.pool import Offer
from parcheck.oracle.replay.randomness import Generators
from parcheck.oracle.replay.ties import Noise

if TYPE_CHECKING:
    from parcheck.oracle.replay.settling import Replay

Key = tuple[str, int]  # the kind of a call, and how many of that kind came before it

_NO_TIE = ", and is no near-tie. What it is computed from is wrong."
_EXACT_TIE = ". The oracle's values tie exactly there, and the ranks break the tie the other way."
_OWN_SIGN = (
    "the oracle's ReLU or comparison {} matches none of the ranks', and rounding flips it. That "
    "counts as noise, which hides small errors. Make it with the same function of torch on both "
    "sides, outside compiled code, or test in float32."
)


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
        self.generators = Generators(replay.step, replay.lasting)
        self.names: dict[int, str] = {}  # of the run's modules, by id

    @property
    def heard_any(self) -> bool:
        return bool(self._calls)

    def look_into(self, module: nn.Module) -> None:
        """Learn the names of the run's modules, and the generators that they hold."""
        for name, each in module.named_modules():
            self.names[id(each)] = name
            held = (value for value in vars(each).values() if type(value) is torch.Generator)
            self.generators.lasting.update(held)

    def on_draw(self, draw: Draw, call: Call) -> Any:
        with aside():
            key, ticket = self._next(draw), self.generators.ticket(draw.generator)
            decision = None if self._is_constant(draw) else self._draw(draw, key, ticket)
            if decision is not None:
                self.generators.advance(draw.generator)
        if draw.is_dropout and not self._replay.dropout:
            return draw.omit()
        if decision is not None:
            return draw.apply(decision.outcome)
        # The ranks may have a twin of its generator, and so the same numbers without replay.
        return draw.omit() if draw.generator is None else call()

    def _is_constant(self, draw: Draw) -> bool:
        """Whether the oracle seeds a generator of its own to make a table, such as a projection."""
        if draw.generator is None:
            return False
        if self._replay.step <= 1:
            self._replay.lasting.add(draw.generator)
        is_table = isinstance(draw, Filling) and not draw.is_like
        return (
            is_table and self._replay.has_tables and draw.generator not in self.generators.lasting
        )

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

    def _draw(self, draw: Draw, key: Key, ticket: str) -> Decision | None:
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
    def __init__(self, replay: Replay, choices: bool = True):
        super().__init__(replay, choices)
        replay.restart()
        self._by_ticket: dict[tuple[str, str, torch.Size], Decision | None] = {}

    def _draw(self, draw: Draw, key: Key, ticket: str) -> Decision | None:
        replay = self._replay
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
            if replay.recordings:
                replay.own_signs[key] = choice.own()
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

    def _draw(self, draw: Draw, key: Key, ticket: str) -> Decision | None:
        decision, replay = self._measured(draw, key), self._replay
        if decision is None and not (replay.unmatched_draws or draw.generator):
            site = Site.here(self.names)  # where the truth went another way
            replay.unmatched_draws.append(Unmatched(draw.kind, site, draw.is_dropout))
        replay.doubted += _from_other_chances(draw, decision)
        return decision

    def _choice(self, choice: Choice, key: Key) -> Decision | None:
        decision, sign = self._measured(choice, key), self._replay.own_signs.pop(key, None)
        if sign is not None and not self._replay.pool.warnings and not sign.equal(choice.own()):
            self._replay.pool.warnings.append(_OWN_SIGN.format(Site.here(self.names)))
        if decision is not None and (far := _beyond_a_tie(choice, decision)).any():
            count = f"{int(far.sum())} of {far.numel()} {'rows' if choice.by_row else 'values'}"
            is_tie = bool((far & _exact_ties(choice, decision)).any())
            words = f"for {count}, the ranks' {choice.kind} {decision.site} is not the oracle's"
            words += _EXACT_TIE if is_tie else _NO_TIE
            is_mild = choice.is_mild and not is_tie
            self._replay.doubted.append(
                Deviation("sign" if is_mild else "choice", words, decision.site)
            )
        return decision


class Correcting(Playback):
    def _draw(self, draw: Draw, key: Key, ticket: str) -> Decision | None:
        """Look again: the ranks' wrong choices, such as of a top-k, are no longer in its values."""
        decision = self._decided(draw, key)
        self._replay.doubted += _from_other_chances(draw, decision)
        return decision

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


def _from_other_chances(draw: Draw, decision: Decision | None) -> Iterator[Deviation]:
    if decision is None or decision.offer is None or decision.noise is None:
        return
    truth, theirs = rows_of(draw.values), decision.offer.theirs
    if (wrong := ~decision.noise.admits(truth, theirs) | draw.impossible(truth, theirs)).any():
        words = (
            f"the ranks' probabilities differ from the oracle's by more than rounding in "
            f"{int(wrong.sum())} of {len(wrong)} rows of the {draw.kind} {decision.site}."
        )
        yield Deviation("draw", words, decision.site, decisive=True)


def _exact_ties(choice: Choice, decision: Decision) -> Tensor:
    if decision.offer is None or decision.rounded is None:
        return torch.zeros_like(decision.bound)
    return choice.exact_ties(decision.outcome, decision.rounded, decision.offer.theirs)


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
    near &= ~_exact_ties(choice, decision)
    # Taking a rounded value takes its error along, so the ranks' must be right as a whole too.
    if theirs is not None and isinstance(choice, Rounding):
        near &= noise.admits(truth, theirs)
    if theirs is not None and isinstance(choice, Selection):
        near &= noise.admits_order(truth, theirs)
    return flipped & ~near
