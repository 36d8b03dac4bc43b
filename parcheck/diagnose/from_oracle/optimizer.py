"""An update that the oracle's optimizer gives too, with one setting or part of its state changed.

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

_SAMPLE = 4096  # elements on which a setting is fitted, if the optimizer is element-wise
_STARTS = [0.0, 0.5, 0.8, 0.9, 0.95, 0.99, 0.999, *(10.0**-n for n in range(1, 11))]  # usual values
_ITERATIONS, _NUDGE = 8, 1e-6  # of Gauss-Newton, and its relative step for a derivative
_AHEAD = 32  # steps of the schedule past the failed one, among which its rate is looked for
_ANOTHER_RATE = 0.05  # relative: nobody sets a rate closer than this to the one that is meant
_SAME = 1e-5  # relative: two learning rates, or a replay and the truth, that count as equal
_ROUND = 1e-4  # relative: a number this close to one of two digits is that number
_AS_GOOD = 1.5  # times the best fit's error: the noise cannot tell such fits apart
_FOR_EVER = 10**7  # steps, after which Adam's bias correction is 1
_MECHANICS = {"lr", "initial_lr", "foreach", "fused", "capturable", "differentiable"}


@dataclass
class _Step:
    """One parameter, as a step begins."""

    weight: Tensor
    gradient: Tensor | None
    settings: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)
    is_last: bool = False


Alter = Callable[[_Step], object]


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

    def update(self, name: str, alter: Alter, rows: Any = ...) -> Tensor:
        """The last step's, with `alter` applied as each step begins."""

        def part(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return (value[rows] if value.shape == steps[0].weight.shape else value).clone()

        steps, twin = self.steps[name], object.__new__(type(self._optimizer))
        vars(twin).update({k: v for k, v in vars(self._optimizer).items() if k != "step"})
        weight = nn.Parameter(part(steps[0].weight))
        twin.state = defaultdict(dict, {weight: {k: part(v) for k, v in steps[0].state.items()}})
        for step in steps:
            own = _Step(
                part(step.weight), part(step.gradient), dict(step.settings), twin.state[weight]
            )
            alter(own := replace(own, is_last=step is steps[-1]))
            weight.detach().copy_(own.weight)
            weight.grad, twin.param_groups = own.gradient, [own.settings | {"params": [weight]}]
            with warnings.catch_warnings(action="ignore"):
                twin.step()
        return weight.detach() - own.weight


def _recorded(search: Search) -> _Record | None:
    """If a replay with nothing changed gives the truth."""
    updates, wrong = search.updates, search.wrong
    if updates is None or search.history[0].step != 1 or search.seen.skipped[0]:
        return None
    if not isinstance(updates.follower({}, None).optimizer, torch.optim.Optimizer):
        return None
    record = _Record(search)
    is_faithful = wrong.subject.of in record.steps and wrong.fits(
        record.update(wrong.subject.of, id)
    )
    return record if is_faithful else None


def _best(search: Search, guesses: Callable[[_Record], Iterator[_Guess]]) -> Finding | None:
    wrong, record, fitting = search.wrong, search.recall(_recorded), []
    for guess in guesses(record) if record else ():
        if record and (repaired := _repaired(record, wrong, guess.alter)) is not None:
            fitting.append((float((repaired - wrong.truth).norm()), guess))
    if not record or not fitting:
        return None
    least = min(error for error, _ in fitting)
    first, *others = [guess for error, guess in fitting if error <= _AS_GOOD * least]
    facts = [Claim.STEP_WITH(change=first.facts[0]), *first.facts[1:]]
    facts += [Claim.ALSO_WITH(changes=[each.facts[0] for each in others])] * bool(others)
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
    """One thing. Failing that, a loss of state with another rate, as when nothing is restored."""

    def singly(record: _Record) -> Iterator[_Guess]:
        yield from _rate(search, record, _Guess(id, []))
        yield from _settings(search, record)
        yield from _lost_state(search, record)

    def both(record: _Record) -> Iterator[_Guess]:
        for lost in _lost_state(search, record):
            with suppress(Exception):
                yield from _rate(search, record, lost)

    # A setting that had always been wrong would have shown by the second step.
    is_sudden = search.seen.resumed or len(search.history) > 2
    lost = _best(search, partial(_lost_state, search)) if is_sudden else None
    return lost or _best(search, singly) or _best(search, both)


def _lost_state(search: Search, record: _Record) -> Iterator[_Guess]:
    def lose(is_lost: Callable[[str], bool], step: _Step) -> None:
        for key in filter(is_lost, step.state) if step.is_last else ():
            step.state[key] = step.state[key] * 0

    def miscount(by: int, step: _Step) -> None:
        if step.is_last:
            fresh = {key: torch.zeros_like(step.weight) for key in record.keys}
            count = torch.zeros((), device=step.weight.device)  # where a fused Adam needs it
            step.state |= {**fresh, "step": count} | step.state
            step.state["step"] = step.state["step"] + by

    def narrow(dtype: torch.dtype, step: _Step) -> None:
        for key in step.state.keys() - {"step"} if step.is_last else ():
            step.state[key] = step.state[key].float().to(dtype).to(step.state[key])

    advice = [Claim.OVER_RESUME()] * search.seen.resumed
    for dtype in (torch.bfloat16, torch.float16):
        yield _Guess(
            partial(narrow, dtype), [Claim.STATE_ROUNDED(dtype=dtype_name(dtype)), *advice]
        )
    yield _Guess(
        lambda step: step.state.clear() if step.is_last else None, [Claim.STATE_LOST(), *advice]
    )
    if "step" not in record.keys:  # as for SGD, whose one moment is all of its state
        return
    yield _Guess(partial(lose, lambda key: key != "step"), [Claim.MOMENTS_LOST(), *advice])
    yield _Guess(partial(lose, lambda key: key == "step"), [Claim.COUNT_LOST(), *advice])
    for by in (1, -1):
        yield _Guess(partial(miscount, by), [Claim.COUNT_OFF(by=by), *advice])
    yield _Guess(partial(miscount, _FOR_EVER), [Claim.UNCORRECTED()])
    for key in sorted(record.keys - {"step"}):
        yield _Guess(partial(lose, key.__eq__), [Claim.MOMENT_LOST(key=key), *advice])


def _rate(search: Search, record: _Record, other: _Guess) -> Iterator[_Guess]:
    """Updates are linear in the learning rate, so one trial rate gives the fit."""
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
    facts += [Claim.OVER_RESUME()] * (search.seen.resumed and not other.facts)
    yield _Guess(partial(alter, rate), facts)


def _settings(search: Search, record: _Record) -> Iterator[_Guess]:
    wrong, name = search.wrong, search.wrong.subject.of
    rows: Any = ...
    with suppress(Exception):
        some = slice(max(1, _SAMPLE * len(wrong.truth) // wrong.truth.numel()))
        if record.update(name, id, some).allclose(record.update(name, id)[some], _SAME, 0):
            rows = some

    def alter(key: str, value: Any, step: _Step) -> None:
        if step.is_last or not search.seen.resumed:  # from the start, or from a resume
            step.settings[key] = value

    def residual(key: str, values: list[float]) -> Tensor:
        value = tuple(values) if len(values) > 1 else values[0]
        return record.update(name, partial(alter, key, value), rows) - wrong.actual[rows]

    for key, own in record.steps[name][-1].settings.items():
        numbers = list(own) if isinstance(own, tuple | list) else [own]
        if key in _MECHANICS or {type(each) for each in numbers} - {bool, int, float}:
            continue
        with suppress(Exception):
            values = (
                [not own] if isinstance(own, bool) else _fitted(partial(residual, key), numbers)
            )
            value = tuple(values) if len(values) > 1 else values[0]
            said = "weight decay" if key == "weight_decay" else key
            yield _Guess(
                partial(alter, key, value), [Claim.SETTING(name=said, value=value, own=own)]
            )


def _fitted(misfit: Callable[[list[float]], Tensor], own: list[float]) -> list[float]:
    """The values, as round as may be, that make `misfit` least. `own` are the oracle's."""

    def residual(values: list[float]) -> Tensor:
        return misfit(values).flatten().cpu()

    def error(values: list[float]) -> float:
        with suppress(ArithmeticError, RuntimeError, TypeError, ValueError):
            return float(residual(values).norm().nan_to_num(math.inf))
        return math.inf

    def but(at: int, value: float) -> list[float]:
        return [*best[:at], value, *best[at + 1 :]]

    best = list(map(float, own))
    best = min((but(at, start) for at in range(len(own)) for start in _STARTS), key=error)
    for _ in range(_ITERATIONS):
        now, nudges = residual(best), [_NUDGE * (abs(value) or 1) for value in best]
        slopes = [(residual(but(at, best[at] + h)) - now) / h for at, h in enumerate(nudges)]
        moves = torch.linalg.lstsq(torch.stack(slopes, 1), now[:, None]).solution[:, 0].tolist()
        trials = [[b - share * m for b, m in zip(best, moves, strict=True)] for share in (1, 0.25)]
        if (nearer := min(best, *trials, key=error)) is best:
            break
        best = nearer
    allowed = _AS_GOOD * error(best)
    for at, usual in enumerate(own):
        best[at] = next(v for v in [usual, *_rounded(best[at])] if error(but(at, v)) <= allowed)
    return best


def _rounded(value: float) -> list[float]:
    """The simplest first."""
    return [0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 7)), value]
