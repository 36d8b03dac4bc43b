"""The further course of the learning rate: a scheduler's, or that of the script's own function."""

from __future__ import annotations

import copy
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from parcheck.hooks import dynamo, frames
from parcheck.oracle.optimizers import coming_rates
from parcheck.watch import recorder

Course = dict[int, float]  # by how many steps ahead

# Each of the next thousand steps, and then 1% apart up to twenty million.
_AHEAD = [*range(1000), *(round(1000 * 1.01**power) for power in range(1000))]
_NOT_PLAIN = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
)
_NUMBERS = (int, float)


def of_scheduler(scheduler: Any) -> Course:
    """Foresee the first group's rate, by the scheduler's own steps."""
    if type(scheduler) is LambdaLR:  # a function of the step, which can be asked far ahead
        factor, base = copy.copy(scheduler.lr_lambdas[0]), float(scheduler.base_lrs[0])
        return _course(lambda ahead: base * factor(scheduler.last_epoch + ahead))
    with suppress(Exception):  # a schedule of the script's own, which may end
        return {at: own[0] for at, own in enumerate(coming_rates(scheduler, scheduler.optimizer))}
    return {}


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    result: float


class RateFunctions:
    """Finds the function from which the script takes its rate, by the calls of two steps."""

    def __init__(self) -> None:
        self._calls: dict[CodeType, _Call] = {}  # of each function, the last in this step
        self._steps: list[tuple[dict[CodeType, _Call], float]] = []  # each with its rate
        self._optimizer: Optimizer | None = None

    def stepped(self, optimizer: Optimizer, rate: float) -> None:
        if self._optimizer is None and sys.gettrace() is None:
            self._optimizer = optimizer
            sys.settrace(self._enter)
        elif optimizer is self._optimizer and len(self._steps) < 2:
            self._steps.append((self._calls, rate))
            self._calls = {}
            if len(self._steps) == 2:
                self._stop()

    def course(self) -> Course:
        """Call that function with its arguments moved on. It may set the rates, too."""
        self._stop()
        if len(self._steps) < 2 or self._optimizer is None:
            return {}
        (before, first), (after, second) = self._steps
        settings = [(group, dict(group)) for group in self._optimizer.param_groups]
        found: Course = {}
        for code in filter(before.__contains__, after):
            if not found and _gives(before[code].result, after[code].result, first, second):
                found = _extrapolated(before[code], after[code], second)
        for group, own in settings:
            group.update(own)
        return found

    def _stop(self) -> None:
        if sys.gettrace() == self._enter:
            sys.settrace(None)

    @dynamo.uncompiled
    def _enter(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if frames.owner_of(code.co_filename) is not frames.Owner.USER or code.co_flags & _NOT_PLAIN:
            return None
        given = frame.f_locals
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = {name: given.get(name) for name in names}
        if not any(type(each) in _NUMBERS for each in arguments.values()):
            return None
        cells = tuple(CellType(given.get(name)) for name in code.co_freevars)

        @dynamo.uncompiled
        def leave(frame: FrameType, event: str, result: Any) -> None:
            if event == "return" and issubclass(type(result), _NUMBERS):
                function = FunctionType(code, frame.f_globals, closure=cells)
                self._calls[code] = _Call(function, arguments, float(result))

        frame.f_trace_lines = False
        return leave


def _gives(earlier: float, later: float, first: float, second: float) -> bool:
    """Whether a function's two results are the two steps' rates, or factors of one rate."""
    if first == second:
        return earlier == later and later in (second, 1)
    return bool(later and second) and math.isclose(earlier / later, first / second)


def _extrapolated(earlier: _Call, later: _Call, rate: float) -> Course:
    strides = {
        name: value - earlier.arguments[name]
        for name, value in later.arguments.items()
        if type(value) in _NUMBERS and type(earlier.arguments[name]) in _NUMBERS
    }
    if min(strides.values(), default=0) < 0 or not any(strides.values()):
        return {}

    def rate_at(ahead: int) -> float:
        moved = {n: later.arguments[n] + (ahead + 1) * each for n, each in strides.items()}
        return float(later.function(**later.arguments | moved)) * rate / later.result

    return _course(rate_at)


def _course(rate_at: Callable[[int], float]) -> Course:
    """Follow a rate until it rises again or ends: past its last step, a formula means nothing."""
    course: Course = {}
    highest = last = 0.0
    with suppress(Exception), recorder.forbidden():  # the script's own code
        for ahead in _AHEAD:
            rate = float(rate_at(ahead))
            if not 0 <= rate < math.inf or last < min(rate, highest):
                break
            course[ahead], last, highest = rate, rate, max(highest, rate)
    return course
