"""At one rank: put the ranks' weights, data, gradients and learning rates in place of its own.

So each stage of a step starts from what the ranks had, and no difference carries over to the next.
"""

from __future__ import annotations

import random
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parcheck.errors import CannotTell, Reason
from parcheck.judge.case import Sharded, Subject, coarsest
from parcheck.oracle.precision import jitter
from parcheck.results import Kind
from parcheck.script.rank.data import Data
from parcheck.script.rank.lineage import PendingBatch
from parcheck.script.rank.models import Models
from parcheck.script.recording import Plan, PlannedStep
from parcheck.script.store import Store

_SUM_ROUNDINGS = 4
_OUT_OF_STEP = (
    "at one rank the script used a batch in another step than the ranks did, so their data "
    "cannot be given to it. Name the function that makes them with --batches."
)


class RankFollower:
    def __init__(self, plan: Plan, store: Store, models: Models, data: Data):
        self._plan, self._store, self._models, self._data = plan, store, models, data
        self._number = self._microbatch = 0
        self._own_rates: list[tuple[dict[str, Any], Any, float]] = []
        self._generator = cache(lambda on: torch.Generator(on).manual_seed(plan.jitter_seed or 0))
        self._dtype: torch.dtype = getattr(torch, plan.dtype)
        data.jittered = self._jittered
        self._give_arguments()

    @property
    def _step(self) -> PlannedStep:
        return self._plan.steps[min(self._number, len(self._plan.steps) - 1)]

    @property
    def number_on_ranks(self) -> int:
        return self._step.number

    def begin(self, number: int, with_weights: bool) -> None:
        self._number, self._microbatch = number, 0
        self.restore_rates()
        buffers = set(self._models.buffers)
        for name in self._models.weights if with_weights else ():
            self._give_weight(name, jittered=name not in buffers)
        torch.clear_autocast_cache()
        self._give_arguments()
        if self._plan.reseed:
            random.seed(number)
            np.random.seed(number)

    def _give_weight(self, name: str, jittered: bool) -> None:
        weight, shards = self._models.weights[name], [state.get(name) for state in self._step.state]
        if any(shards) and next(filter(None, shards)).placement.full_shape == weight.shape:
            value = self._store.full(shards).to(weight.tensor.device)
            with torch.no_grad():
                weight.write(self._jittered(value) if jittered else value)

    def _give_arguments(self) -> None:
        arguments = self._step.arguments
        self._data.given = arguments[self._microbatch] if self._microbatch < len(arguments) else {}

    def shares(self) -> list[int]:
        """Count each rank's rows in this micro-batch, also for a recomputation in backward."""
        shares = self._step.shares
        return shares[min(self._microbatch, len(shares) - 1)] if torch.is_grad_enabled() else []

    def end_microbatch(self, batches: list[PendingBatch]) -> None:
        if self._plan.batches and any(batch.step != self._number for batch in batches):
            raise CannotTell(Reason.UNJOINABLE_BATCHES, _OUT_OF_STEP)
        self._microbatch += 1
        self._give_arguments()

    @property
    def gives_updates(self) -> bool:
        return not self._plan.gradients_only

    @property
    def gives_gradients(self) -> bool:
        """Whether the step's last backward pass has begun, and its update is of interest."""
        return self._microbatch >= len(self._step.arguments) and self.gives_updates

    def give_gradient(self, name: str, clipped: bool) -> None:
        if self.gives_gradients:
            self._models.weights[name].write_gradient(self.gradient(name, clipped))
            self.unjitter(name)

    def unjitter(self, name: str) -> None:
        """Have an update start from the ranks' own weight."""
        if self._plan.jitter_seed is not None:
            self._give_weight(name, jittered=False)

    def gradient(
        self, name: str, clipped: bool = False, terms: Tensor | None = None
    ) -> Tensor | None:
        """Load the ranks' gradient. `terms` adds up the magnitudes of its micro-batches."""
        shards = [
            step.clipped[name] if clipped and name in step.clipped else step.gradients.get(name)
            for step in self._step.recorded
        ]
        if not any(shards):
            return None
        held = self._store.sharded(Subject(Kind.GRADIENT, name), shards)
        tensor = self._models.weights[name].tensor
        held = held.to(tensor.device)
        value = held.full().to(held.dtype)
        if self._plan.jitter_seed is None:
            return value
        if self._plan.steps_unseen or held.placements[0].partials > 1:
            value = _nearer_zero(
                value, held, terms, coarsest(tensor.dtype, value.dtype) or value.dtype
            )
        return jitter(value, self._generator(value.device))

    def give_rate(self, group: dict[str, Any], names: list[str]) -> None:
        rates = (step.rates[n] for n in names for step in self._step.recorded if n in step.rates)
        if (rate := next(rates, None)) is not None and rate != group["lr"]:
            self._own_rates.append((group, group["lr"], rate))
            group["lr"] = rate

    def restore_rates(self) -> None:
        """Put the script's own rates back, as a scheduler may work out the next from them."""
        while self._own_rates:
            group, own, given = self._own_rates.pop()
            if group["lr"] is given:
                group["lr"] = own

    def _jittered(self, value: Tensor) -> Tensor:
        """Move values as if rounded another way, in the dtype that the model computes in."""
        if self._plan.jitter_seed is None or not value.is_floating_point():
            return value
        rounded = value.to(coarsest(value.dtype, self._dtype))
        moved = (
            (jitter(rounded, self._generator(value.device)) - rounded).nan_to_num(0).to(value.dtype)
        )
        return value + moved * self._plan.jitter_size


def _nearer_zero(total: Tensor, held: Sharded, terms: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Move a sum as far as its rounding may have, in the way to which Adam is most sensitive."""
    sizes = replace(held, shards=[None if s is None else s.abs() for s in held.shards]).full()
    sizes = sizes if terms is None else sizes + terms
    roundings = _SUM_ROUNDINGS if dtype.itemsize > 2 else 1
    return (total - total.sign() * sizes * roundings * torch.finfo(dtype).eps).to(total.dtype)
