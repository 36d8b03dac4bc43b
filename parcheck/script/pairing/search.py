"""Chooses among the layouts that the shapes allow, by how far one rank repeats the forward pass."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import torch
from msgspec import structs

from parcheck.errors import CannotTell, Reason
from parcheck.script.account import in_words
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.one_rank import OneRank
from parcheck.script.pairing.names import pattern_of
from parcheck.script.pairing.weights import EXPERTS, Guess, WeightPairs
from parcheck.script.recording import INPUT, RecordedStep, RunOptions
from parcheck.script.runs import ScriptRunner
from parcheck.script.step import Recordings, loss_weight

_MOST_TRIALS, _IN_A_RUN = 64, 8  # each is one step at one rank
# A mean magnitude agrees within this share, or within so many of its standard errors in 16 bits.
_SAME, _ERRORS = 2e-5, 4
# Correct code has modules that match nothing, as an embedding that is masked afterwards. After each
# such, a match counts this much: far downstream of a wrong layout it is one by chance.
_DISCOUNT = Fraction(2, 3)
_LAST = 4  # modules, of which half must match
_LOSS = "the loss"

Agreement = dict[str, bool]  # by module, in the order of the forward pass


class LayoutSearch:
    def __init__(self, pairs: WeightPairs, runner: ScriptRunner, one_rank: OneRank):
        self._pairs, self._runner, self._one_rank = pairs, runner, one_rank
        self.guess: Guess = {}
        self.runs = pairs.applied({})
        self._agreement: Agreement = {}

    def search(self) -> Recordings:
        """Change one kind of weight at a time, as long as that takes the forward pass further."""
        if all(kind.options == 1 for kind in self._pairs.open_kinds.values()):
            return self.runs
        data, tried = Rebatcher(self.runs), list[Guess]()
        while len(tried) < _MOST_TRIALS and not _is_whole(self._agreement):
            guesses = [each for each in self._neighbours() if each not in tried][:_IN_A_RUN]
            if not guesses:
                break
            trials = [self._pairs.applied(each) for each in guesses]
            for guess, runs, found in zip(guesses, trials, self._try(data, trials), strict=False):
                tried.append(guess)
                if not self._agreement or _score(found) > _score(self._agreement):
                    self.guess, self.runs, self._agreement = guess, runs, found
        return self.runs

    def describe(self) -> list[str]:
        """Say which layouts were assumed."""
        splits, by_layout = self._pairs.splits(self.guess), dict[str, dict[str, None]]()
        for kind in self._pairs.open_kinds.values():
            for name in kind.names:
                by_layout.setdefault(in_words(splits[name].layout), {})[pattern_of(name)] = None
        words = [f"{layout} for {', '.join(names)}" for layout, names in by_layout.items()]
        if EXPERTS in self._pairs.open_kinds:
            words.append(EXPERTS)
        if not words:
            return []
        return [f"The shards have values of their own, so this was assumed: {'; '.join(words)}."]

    def require_fair(self) -> list[str]:
        """After a failure, raise CannotTell if a layout that was not tried might explain it."""
        own = self.runs.own
        if own.infers and (unsure := self._may_be_fused()):  # it may call the layers one by one
            tried = own.steps[0].magnitudes
            if later := [name for name in unsure if name.rpartition(".")[0] not in tried]:
                words = "the first call does not show how these weights are cut. "
                raise CannotTell(Reason.SHARDED_BY_HAND, words + self._pairs.way_out(later))
        if not self._agreement or _is_whole(self._agreement):
            return []
        module = _first_astray(self._agreement)
        if not (unsure := self._may_be_fused()) or not _is_whole(self._without_layouts(unsure)):
            return [f"No layout makes {module} agree, and none could: the fault is the script's."]
        raise CannotTell(
            Reason.SHARDED_BY_HAND,
            f"no layout that was tried makes {module} agree. The script may have a fault there. "
            + self._pairs.way_out(unsure),
        )

    def _neighbours(self) -> list[Guess]:
        kinds, fused = self._pairs.open_kinds, set(self._may_be_fused())
        changes = [(name, option) for name, kind in kinds.items() for option in range(kind.options)]
        changes.sort(key=lambda c: (c[0] in self.guess, fused.isdisjoint(kinds[c[0]].names), c[1]))
        others = ({**self.guess, name: option} for name, option in changes)
        return [self.guess, *({n: o for n, o in each.items() if o} for each in others)]

    def _may_be_fused(self) -> list[str]:
        """List the guessed weights that are cut along a length which no other kind is cut along."""
        lengths: dict[str, tuple[int, ...]] = {}
        for name, split in self._pairs.splits(self.guess).items():
            held = next(each for each in split.placements if each.held)
            pairs = zip(held.full_shape, held.shape, strict=False)
            lengths[name] = tuple(full for full, own in pairs if full != own)
        modules = {
            (lengths[holding.same_as], tuple(name.split(".")[-2:-1]) or name)
            for name, holding in self.runs.own.holdings.items()
            if holding.same_as in lengths
        }
        counts = Counter(length for length, _ in modules)
        guessed = (name for kind in self._pairs.open_kinds.values() for name in kind.names)
        return [name for name in guessed if counts[lengths[name]] == 1]

    def _try(self, data: Rebatcher, trials: Sequence[Recordings]) -> list[Agreement]:
        """Give one rank the first step again and again, each time with other layouts."""
        # A model that generates would not start over.
        trials = trials[:1] if self.runs.own.infers else trials
        plan = structs.replace(data.plan([0] * len(trials)), gradients_only=True)
        for step, runs in zip(plan.steps, trials, strict=True):
            step.state, step.recorded = [rank.states[0] for rank in runs.ranks], []
        followed = self._one_rank.trying(plan)
        eps = torch.finfo(getattr(torch, plan.dtype)).eps
        return [_compare(*pair, eps) for pair in zip(trials, followed.steps, strict=False)]

    def _without_layouts(self, names: Sequence[str]) -> Agreement:
        """Run both sides on weights that are the same all along the cut, so no layout matters."""
        pairs, store = self._pairs, self.runs.store
        modules = {name.rpartition(".")[0] for name in names}
        weights: list[dict[str, str]] = []
        for rank, own in zip(self.runs.ranks, pairs.names(self.guess), strict=True):
            weights.append({})
            for local, name in own.items():
                if name in self.runs.cut_by_hand and name.rpartition(".")[0] in modules:
                    placement = rank.states[0][name].placement
                    level = full = store.full(
                        [each.states[0].get(name) for each in self.runs.ranks]
                    )
                    for dim, length in enumerate(placement.shape[: full.dim()]):
                        level = level if length == full.shape[dim] else level.narrow(dim, 0, 1)
                    weights[-1][local] = store.put(placement.take(level.expand_as(full)))
        options = RunOptions(steps=1, weights=weights)
        run = self._runner.run("again, with weights that need no layout", options, on_ranks=True)
        if not run.is_complete:
            return {_LOSS: True}
        levelled = self.runs.with_ranks(run.recordings)
        return self._try(Rebatcher(levelled), [levelled])[0]


def _compare(runs: Recordings, own: RecordedStep, eps: float) -> Agreement:
    steps, found = [rank.steps[0] for rank in runs.ranks], {}
    for name, (total, size) in own.magnitudes.items():
        if size and (held := [step.magnitudes[name] for step in steps if name in step.magnitudes]):
            mean = sum(total for total, _ in held) / max(1, sum(size for _, size in held))
            allowed = max(_SAME, _ERRORS * eps / math.sqrt(size))
            found[name] = math.isclose(mean, total / size, rel_tol=allowed)
    if not runs.own.infers:
        loss = loss_weight(runs, steps, own.loss) * sum(step.loss for step in steps)
        found[_LOSS] = math.isclose(loss, own.loss, rel_tol=max(_SAME, eps))
    return found


def _score(agreement: Agreement) -> Fraction:
    score, worth = Fraction(0), Fraction(1)
    for agrees in agreement.values():
        score, worth = (score + worth, worth) if agrees else (score, worth * _DISCOUNT)
    return score


def _is_whole(agreement: Agreement) -> bool:
    """Whether the forward pass agrees to its end."""
    every = list(agreement.values())
    is_most = 3 * sum(every) >= 2 * len(every) > 0 and 2 * sum(every[-_LAST:]) >= len(
        every[-_LAST:]
    )
    return is_most and agreement.get(_LOSS, True)


def _first_astray(agreement: Agreement) -> str:
    """Name the first module after which the forward pass does not come back."""
    names, every = list(agreement), list(agreement.values())
    for at, name in enumerate(names):
        # Padded logits match nothing, so the last module is not told from the loss.
        if not any(every[at : at + 2]) and names[at + 1 : at + 2] != [_LOSS]:
            return (
                f"the input of {name.removesuffix(INPUT)}"
                if name.endswith(INPUT)
                else name or "the model"
            )
    return _LOSS
