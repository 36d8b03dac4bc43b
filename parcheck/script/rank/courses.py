"""The further course of the learning rate: a scheduler's, or that of the script's own function."""

from __future__ import annotations

import inspect
import math
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from msgspec import msgpack
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from parcheck.hooks import dynamo, frames
from parcheck.oracle.optimizers import coming_rates
from parcheck.script.recording import Course
from parcheck.watch import recorder

# Each of the next thousand steps, and then 1% apart up to twenty million.
_AHEAD = [*range(1000), *(round(1000 * 1.01**power) for power in range(1000))]
_MOST_SECONDS = 5
_NOT_PLAIN = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
)
_NUMBERS = (int, float)


def of_scheduler(scheduler: Any) -> Course:
    """Foresee the first group's rate, by the scheduler's own steps."""
    if type(scheduler) is LambdaLR:  # a function of the step, which can be asked far ahead
        factor, base = scheduler.lr_lambdas[0], float(scheduler.base_lrs[0])
        return _foreseen(lambda ahead: base * factor(scheduler.last_epoch + ahead))
    with suppress(Exception):  # a schedule of the script's own, which may end
        rates = coming_rates(scheduler, scheduler.optimizer)
        return Course({ahead: first for ahead, (first, *_) in enumerate(rates)})
    return Course()


@dataclass
class _Call:
    """A call of one of the script's functions, which can be made again with other numbers."""

    code: CodeType
    scopes: dict[str, dict[str, Any]]  # its arguments, cells, globals, and each argument's fields
    numbers: dict[tuple[str, str], float]  # by scope and name: those that it may read
    result: float = 0.0  # what it returned, or else the rate that it set

    @classmethod
    def of(cls, frame: FrameType) -> _Call:
        code, given = frame.f_code, frame.f_locals
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        scopes = {
            "arguments": {name: given.get(name) for name in names},
            "cells": {name: given.get(name) for name in code.co_freevars},
            "globals": frame.f_globals,
        }
        for name, value in scopes["arguments"].items():
            with suppress(AttributeError):  # and past any __getattr__ of the script's
                scopes[f"{name}."] = object.__getattribute__(value, "__dict__")
        numbers = {
            (where, name): scope[name]
            for where, scope in scopes.items()
            for name in (*names, *code.co_freevars, *code.co_names)
            if type(scope.get(name)) in _NUMBERS
        }
        return cls(code, scopes, numbers)

    def strides_since(self, earlier: _Call) -> dict[tuple[str, str], float]:
        """Find its counters: the numbers that have risen."""
        changes = {at: each - earlier.numbers.get(at, each) for at, each in self.numbers.items()}
        return {at: change for at, change in changes.items() if change > 0}

    def again(self, added: dict[tuple[str, str], float]) -> Any:
        for (where, name), change in added.items():
            self.scopes[where][name] = self.numbers[where, name] + change
        cells = tuple(map(CellType, self.scopes["cells"].values()))
        function = FunctionType(self.code, self.scopes["globals"], closure=cells)
        return function(**self.scopes["arguments"])


class RateFunctions:
    """Finds the function from which the script takes its rate, by the calls of two steps."""

    def __init__(self) -> None:
        self._calls: dict[CodeType, _Call] = {}  # of each function, the last in this step
        self._steps: list[tuple[dict[CodeType, _Call], float]] = []  # each with its rate
        self._optimizer: Any = None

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
        self._stop()
        if len(self._steps) == 2:
            (before, first), (after, second) = self._steps
            for code, call in after.items():
                if code in before and _gives(before[code].result, call.result, first, second):
                    strides = call.strides_since(before[code])
                    if strides and (course := self._extrapolated(call, strides, second)).rates:
                        course.strides = list(strides.values())
                        return course
        return Course()

    def _extrapolated(self, call: _Call, strides: dict[Any, float], rate: float) -> Course:
        def rate_at(ahead: int) -> float:
            result = call.again({at: (ahead + 1) * each for at, each in strides.items()})
            return float(self._rate if result is None else result) * rate / call.result

        return _foreseen(rate_at)

    @property
    def _rate(self) -> Any:
        return self._optimizer.param_groups[0].get("lr")

    def _stop(self) -> None:
        if sys.gettrace() == self._enter:
            sys.settrace(None)

    @dynamo.uncompiled
    def _enter(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if frames.owner_of(code.co_filename) is not frames.Owner.USER or code.co_flags & _NOT_PLAIN:
            return None
        if not (call := _Call.of(frame)).numbers:
            return None
        calls, rate = self._calls, self._rate

        @dynamo.uncompiled
        def leave(frame: FrameType, event: str, result: Any) -> None:
            if result is None and self._rate is not rate:
                result = self._rate
            # One that has taken the optimizer's step does much more than work out a rate.
            if event == "return" and issubclass(type(result), _NUMBERS) and calls is self._calls:
                calls[code], call.result = call, result

        frame.f_trace_lines = False
        return leave


def _gives(earlier: float, later: float, first: float, second: float) -> bool:
    """Whether a function's two results are the two steps' rates, or factors of one rate."""
    if first == second:
        return earlier == later and later in (second, 1)
    return bool(later and second) and math.isclose(earlier / later, first / second)


def _foreseen(rate_at: Callable[[int], float]) -> Course:
    """Ask in a fork, which is thrown away: the script's function may keep state, or never end."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_MOST_SECONDS)
            with open(writing, "wb") as pipe:
                pipe.write(msgpack.encode(_until_it_rises_again(rate_at)))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return msgpack.decode(answer, type=Course) if answer else Course()


def _until_it_rises_again(rate_at: Callable[[int], float]) -> Course:
    """Past the last step that it was written for, a formula means nothing."""
    rates: dict[int, float] = {}
    highest = last = 0.0
    with suppress(Exception), recorder.forbidden():
        for ahead in _AHEAD:
            rate = float(rate_at(ahead))
            if not 0 <= rate < math.inf or last < min(rate, highest):
                return Course(rates, has_ended=True)
            rates[ahead], last, highest = rate, rate, max(highest, rate)
    return Course(rates)
