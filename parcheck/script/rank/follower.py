"""At one rank: put the ranks' weights, data, gradients and learning rates in place of its own.

So each stage of a step starts from what the ranks had, and no difference carries over to the next.
"""

from __future__ import annotations

import random
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parcheck.judge.case import coarsest
from parcheck.oracle.precision import jitter
from parcheck.script import CannotTell
from parcheck.script.rank.data import Data, Drawn
from parcheck.script.rank.models import Models
from parcheck.script.rank.weights import Weights
from parcheck.script.recording import DealtStep, Key, Plan
from parcheck.script.store import Store

_OUT_OF_STEP = (
    "at one rank the script does not take its batches in the same way from run to run, so the "
    "ranks' data cannot be dealt to it. Name the function that makes them with --batches."
)


class RankFollower:
    def __init__(self, plan: Plan, store: Store, models: Models, data: Data):
        self._plan, self._store, self._models, self._data = plan, store, models, data
        self._number = self._microbatch = 0
        self._weights = Weights()
        self._own_rates: list[tuple[dict[str, Any], Any, float]] = []
        self._generator = cache(lambda on: torch.Generator(on).manual_seed(plan.jitter_seed or 0))
        self._dtype: torch.dtype = getattr(torch, plan.dtype)
        data.load = self._load
        self._deal()

    @property
    def _step(self) -> DealtStep:
        return self._plan.steps[min(self._number, len(self._plan.steps) - 1)]

    def begin(self, number: int, weights: Weights) -> None:
        self._number, self._microbatch, self._weights = number, 0, weights
        self.restore_rates()
        for name, tensor in self._models.tensors.items():
            self._give_weight(name, tensor, jittered=name not in self._models.buffers)
        torch.clear_autocast_cache()
        self._deal()
        if self._plan.reseed:
            random.seed(number)
            np.random.seed(number)

    def _give_weight(self, name: str, tensor: Tensor, jittered: bool) -> None:
        pieces = [state.get(name) for state in self._step.state]
        shape = list(getattr(tensor, "ds_shape", tensor.shape))
        if any(pieces) and next(filter(None, pieces)).full_shape == shape:
            value = self._store.full(pieces).to(tensor.device)
            with torch.no_grad():
                self._weights.write(tensor, self._jittered(value) if jittered else value)

    def _deal(self) -> None:
        arguments = self._step.arguments
        self._data.dealt = arguments[self._microbatch] if self._microbatch < len(arguments) else {}

    def _load(self, key: Key) -> Tensor:
        return self._jittered(self._store.get(key).clone())

    def shares(self) -> list[int]:
        """In backward too, which may compute the forward pass again."""
        shares = self._step.shares
        return shares[min(self._microbatch, len(shares) - 1)] if torch.is_grad_enabled() else []

    def end_microbatch(self, draws: list[Drawn]) -> None:
        if any(drawn.step != self._number for drawn in draws):
            raise CannotTell(_OUT_OF_STEP)
        self._microbatch += 1
        self._deal()

    def give_gradient(self, name: str, weight: Tensor, clipped: bool) -> None:
        is_early = self._microbatch < len(self._step.arguments)  # a clip between micro-batches
        if is_early or self._plan.gradients_only:
            return
        pieces = [
            step.clipped[name] if clipped and name in step.clipped else step.gradients.get(name)
            for step in self._step.recorded
        ]
        value = self._store.full(pieces).to(weight.device) if any(pieces) else None
        if value is not None and self._plan.jitter_seed is not None:
            value = jitter(value, self._generator(value.device))
            self._give_weight(name, weight, jittered=False)  # an update starts from the ranks' own
        with torch.no_grad():
            self._weights.write_gradient(weight, value)

    def give_rate(self, group: dict[str, Any], names: list[str]) -> None:
        rates = (step.rates[n] for n in names for step in self._step.recorded if n in step.rates)
        if (rate := next(rates, None)) is not None and rate != group["lr"]:
            self._own_rates.append((group, group["lr"], rate))
            group["lr"] = rate

    def restore_rates(self) -> None:
        """A scheduler may work out the next rate from the last."""
        while self._own_rates:
            group, own, given = self._own_rates.pop()
            if group["lr"] is given:
                group["lr"] = own

    def _jittered(self, value: Tensor) -> Tensor:
        """Moved as if rounded another way, in the dtype that the model computes in."""
        if self._plan.jitter_seed is None or not value.is_floating_point():
            return value
        rounded = value.to(coarsest(value.dtype, self._dtype))
        moved = (
            (jitter(rounded, self._generator(value.device)) - rounded).nan_to_num(0).to(value.dtype)
        )
        return value + moved * self._plan.jitter_size
