"""An update that the oracle's optimizer gives too, with another rate or part of its state lost.

The steps are recorded once, and then replayed on one parameter at a time.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.diagnose.from_oracle.updates import replay
from parcheck.diagnose.from_values.factors import ratio
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import WrongTensor
from parcheck.judge.case import dtype_name
from parcheck.results import Cause

_AHEAD = 32  # steps of the schedule past the failed one, among which its rate is looked for
_ANOTHER_RATE = 0.05  # relative: nobody sets a rate closer than this to the one that is meant
_SAME = 1e-5  # relative: two learning rates, or a replay and the truth, that count as equal
_ROUND = 1e-4  # relative: a number this close to one of two digits is that number
_AS_GOOD = 1.5  # times the best fit's error: the noise cannot tell such fits apart
_FOR_EVER = 10**7  # steps, after which Adam's bias correction is 1


@dataclass
class _Step:
    """One parameter, as a step begins."""

    weight: Tensor
    gradient: Tensor | None
    settings: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)
    is_last: bool = False


Alter = Callable[[_Step], object]


def _as_it_is(step: _Step) -> None:
    pass


class _Guess(NamedTuple):
    alter: Alter
    facts: list[Fact]


class _Record:
    def __init__(self, search: Search):
        self.steps: dict[str, list[_Step]] = defaultdict(list)
        self.rates: list[float] = []  # of the leading parameter, and on past the failed step
        self._names = {wrong.subject.of for wrong in search.failures}
        self._lead, self._is_past = search.wrong.subject.of, False
        follower, _ = replay(search, self._watch)
        self.keys = set(follower.state(self._lead))  # of its state
        self._is_past = True
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # a schedule may end
            for _ in range(_AHEAD):
                follower.step({}, {}, 1.0)
        self._hook.remove()

    def _watch(self, follower: Any) -> None:
        self._optimizer, names = follower.optimizer, {id(w): n for n, w in follower.weights.items()}

        def note(*_: Any) -> None:
            for group in self._optimizer.param_groups:
                settings = {key: value for key, value in group.items() if key != "params"}
                for weight in group["params"]:
                    if (name := names.get(id(weight))) == self._lead:
                        self.rates.append(float(group.get("lr", math.nan)))
                    if name in self._names and not self._is_past:
                        # Later steps work out their own state.
                        state = {} if self.steps[name] else self._optimizer.state.get(weight, {})
                        step = _Step(weight.detach(), weight.grad, settings, state)
                        self.steps[name].append(copy.deepcopy(step))

        self._hook = self._optimizer.register_step_pre_hook(note)

    def update(self, name: str, alter: Alter) -> Tensor:
        """Replay the steps with `alter` applied as each begins, and return the last update."""

        steps, twin = self.steps[name], object.__new__(type(self._optimizer))
        vars(twin).update({k: v for k, v in vars(self._optimizer).items() if k != "step"})
        weight = nn.Parameter(steps[0].weight.clone())
        twin.state = defaultdict(dict, {weight: copy.deepcopy(steps[0].state)})
        for step in steps:
            own = replace(copy.deepcopy(step), state=twin.state[weight], is_last=step is steps[-1])
            alter(own)
            weight.detach().copy_(own.weight)
            weight.grad, twin.param_groups = own.gradient, [own.settings | {"params": [weight]}]
            with warnings.catch_warnings(action="ignore"):
                twin.step()
        return weight.detach() - own.weight


def _recorded(search: Search) -> _Record | None:
    """Record the steps. None unless a replay with nothing changed gives the truth."""
    updates, wrong = search.updates, search.wrong
    if updates is None or search.history[0].step != 1 or search.seen.skipped[0]:
        return None
    if not isinstance(updates.follower({}, None).optimizer, torch.optim.Optimizer):
        return None
    record = _Record(search)
    is_faithful = wrong.subject.of in record.steps and wrong.fits(
        record.update(wrong.subject.of, _as_it_is)
    )
    return record if is_faithful else None


def _best(search: Search, guesses: Callable[[_Record], Iterator[_Guess]]) -> Finding | None:
    """The guess that gives the wrong update most nearly, with the others that do as well."""
    wrong, record, fitting = search.wrong, search.recall(_recorded), []
    if record is None:
        return None
    for guess in guesses(record):
        if (repaired := _repaired(record, wrong, guess.alter)) is not None:
            fitting.append((float((repaired - wrong.truth).norm()), guess))
    if not fitting:
        return None
    least = min(error for error, _ in fitting)
    first, *others = [guess for error, guess in fitting if error <= _AS_GOOD * least]
    facts = [Claim.STEP_WITH(change=first.facts[0]), *first.facts[1:]]
    if others:
        facts.append(Claim.ALSO_WITH(changes=[each.facts[0] for each in others]))
    covers = [w.subject for w in search.failures if _repaired(record, w, first.alter) is not None]
    return Finding(Cause.WRONG_UPDATE, facts, covers)


def _repaired(record: _Record, wrong: WrongTensor, alter: Alter) -> Tensor | None:
    with suppress(Exception):  # many a guess is no state that the optimizer could be in
        repaired = wrong.minus(record.update(wrong.subject.of, alter))
        return repaired if wrong.explains(repaired) else None
    return None


def none_or_zero(search: Search) -> Finding | None:
    def to_none(step: _Step) -> None:
        step.gradient = step.gradient if step.gradient is not None and step.gradient.any() else None

    def to_zero(step: _Step) -> None:
        step.gradient = torch.zeros_like(step.weight) if step.gradient is None else step.gradient

    guesses = [_Guess(to_none, [Claim.NONE_FOR_ZERO(), Claim.NONE_IS_SKIPPED()])]
    guesses += [_Guess(to_zero, [Claim.ZERO_FOR_NONE(), Claim.NONE_IS_SKIPPED()])]
    return _best(search, lambda _: iter(guesses))


def altered(search: Search) -> Finding | None:
    """Guess one change to the optimizer, or else lost state together with another rate."""

    def singly(record: _Record) -> Iterator[_Guess]:
        yield from _rate(search, record, _Guess(_as_it_is, []))
        yield from _lost_state(search, record)

    def both(record: _Record) -> Iterator[_Guess]:
        for lost in _lost_state(search, record):
            with suppress(Exception):
                yield from _rate(search, record, lost)

    # A rate that had always been wrong would have shown by the second step.
    is_sudden = search.seen.resumed or len(search.history) > 2
    lost = _best(search, partial(_lost_state, search)) if is_sudden else None
    return lost or _best(search, singly) or _best(search, both)


def _lost_state(search: Search, record: _Record) -> Iterator[_Guess]:
    """Guess what happened to the optimizer's state just before the last step."""

    def lose(keys: set[str], step: _Step) -> None:
        for key in keys & step.state.keys():
            step.state[key] = step.state[key] * 0

    def miscount(by: int, step: _Step) -> None:
        fresh = {key: torch.zeros_like(step.weight) for key in record.keys}
        count = torch.zeros((), device=step.weight.device)  # where a fused Adam needs it
        step.state |= {**fresh, "step": count} | step.state
        step.state["step"] = step.state["step"] + by

    def narrow(dtype: torch.dtype, step: _Step) -> None:
        for key in step.state.keys() - {"step"}:
            step.state[key] = step.state[key].float().to(dtype).to(step.state[key])

    def guess(alter: Alter, fact: Fact) -> _Guess:
        may_be_resume = search.seen.resumed and fact.claim is not Claim.UNCORRECTED
        facts = [fact, Claim.OVER_RESUME()] if may_be_resume else [fact]
        return _Guess(lambda step: alter(step) if step.is_last else None, facts)

    for dtype in (torch.bfloat16, torch.float16):
        yield guess(partial(narrow, dtype), Claim.STATE_ROUNDED(dtype=dtype_name(dtype)))
    yield guess(lambda step: step.state.clear(), Claim.STATE_LOST())
    if "step" not in record.keys:  # as for SGD, whose one moment is all of its state
        return
    moments = record.keys - {"step"}
    yield guess(partial(lose, moments), Claim.MOMENTS_LOST())
    yield guess(partial(lose, {"step"}), Claim.COUNT_LOST())
    for by in (1, -1):
        yield guess(partial(miscount, by), Claim.COUNT_OFF(by=by))
    yield guess(partial(miscount, _FOR_EVER), Claim.UNCORRECTED())
    for key in sorted(moments):
        yield guess(partial(lose, {key}), Claim.MOMENT_LOST(key=key))


def _rate(search: Search, record: _Record, other: _Guess) -> Iterator[_Guess]:
    """Guess another learning rate. Updates are linear in it, so one trial gives the fit."""
    wrong, name = search.wrong, search.wrong.subject.of

    def alter(rate: float, step: _Step) -> None:
        other.alter(step)
        if step.is_last and step.gradient is not None:
            step.settings["lr"] = rate

    own = record.rates[len(record.steps[name]) - 1]
    rate = ratio(wrong.actual, record.update(name, partial(alter, 1.0)))
    if not (rate > 0 and math.isfinite(own)):
        return
    fitting = (r for r in _rounded(rate) if _repaired(record, wrong, partial(alter, r)) is not None)
    if math.isnan(rate := next(fitting, math.nan)):
        return
    at = [n for n, each in enumerate(record.rates, 1) if math.isclose(each, rate, rel_tol=_SAME)]
    # Any small error that is nearly a factor would fit a rate close to the oracle's.
    if math.isclose(rate, own, rel_tol=_SAME if at else _ANOTHER_RATE):
        return
    # Without a schedule, a rate that nobody would write down is some other factor in the step.
    written = (rate, rate / own, own / rate) if own else (rate,)
    is_round = any(math.isclose(each, float(f"{each:.2g}"), rel_tol=_ROUND) for each in written)
    if len(set(record.rates)) == 1 and not is_round:
        return
    facts = [Claim.RATE(rate=rate, own=own)]
    if other.facts:
        facts = [Claim.BOTH(one=other.facts[0], other=facts[0]), *other.facts[1:]]
    if at and len(record.steps[name]) not in at:
        facts.append(Claim.SCHEDULE_AT(position=at[0], step=len(record.steps[name])))
    elif own:
        facts.append(Claim.OR_FACTOR(factor=rate / own))
    if search.seen.resumed and not other.facts:
        facts.append(Claim.OVER_RESUME())
    yield _Guess(partial(alter, rate), facts)


def _rounded(value: float) -> list[float]:
    """The value rounded to ever more digits."""
    return [0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 7)), value]
