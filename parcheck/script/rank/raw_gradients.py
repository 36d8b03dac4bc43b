"""Gradients as backward makes them, for a script that steps by hand or on slices of its weights.

Wherever the script then puts, reduces or clips them is judged by the update alone.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from parcheck.engines.base import Placed
from parcheck.layouts import dtensor
from parcheck.script.rank.follower import RankFollower
from parcheck.script.rank.models import Models
from parcheck.script.recording import BARE


class RawGradients:
    """At one rank, the last backward pass of a step gives the ranks' in place of all its own."""

    def __init__(self, models: Models, follower: RankFollower | None):
        self._models, self._follower = models, follower
        self._names = [n for n, weight in models.weights.items() if weight.tensor.requires_grad]
        self._sums: dict[str, Tensor] = {}  # of what the hooks have seen in this step
        self._sizes: dict[str, Tensor] = {}  # and of its magnitudes
        self._left: dict[str, Placed] = {}  # what backward left with a weight, past its hook
        self._given: set[str] = set()
        self._hooks = ExitStack()
        for name in self._names:
            weight = models.weights[name]
            if weight.tensor.is_leaf and not dtensor.is_dtensor(weight.tensor):
                hook = weight.tensor.register_hook(partial(self._add, name))
                self._hooks.callback(hook.remove)

    def close(self) -> None:
        self._hooks.close()

    def begin(self) -> None:
        self._sums, self._sizes, self._left, self._given = {}, {}, {}, set()

    def gradients(self) -> dict[str, Placed]:
        weights = self._models.weights
        summed = {n: weights[n].read()._replace(values=each) for n, each in self._sums.items()}
        return summed | self._left

    def _add(self, name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.shape != self._models.weights[name].read().values.shape:
            return None
        earlier, wide = self._sums.get(name), torch.promote_types(gradient.dtype, torch.float32)
        own = dtensor.local(gradient.detach()).to(wide)
        self._sums[name] = own.clone() if earlier is None else earlier + own
        follower = self._follower
        if follower is None or not follower.gives_updates or gradient.is_sparse:
            return None
        self._sizes[name] = own.abs() + self._sizes.get(name, 0)
        # Without an optimizer, an earlier pass may have ended in a step at a rate of 0.
        keeps_earlier = not self._models.has_optimizer
        if not follower.gives_gradients and keeps_earlier:
            return None
        if not follower.gives_gradients or name in self._given:
            return torch.zeros_like(gradient)
        if (given := follower.gradient(name, terms=self._sizes[name])) is None:
            return None
        self._given.add(name)
        return (given - earlier if keeps_earlier and earlier is not None else given).to(
            gradient.dtype
        )

    def end_backward(self) -> None:
        follower = self._follower if self._follower and self._follower.gives_gradients else None
        for name in self._names:
            weight, own = self._models.weights[name], self._sums.get(name)
            is_seen = own is not None and (weight.own_gradient() is None or bool(own.any()))
            if not (is_seen or name.endswith(BARE)) and (left := weight.gradient()):
                self._left[name] = left._replace(values=left.values.clone())
            elif name in self._left:
                del self._left[name]
            if follower:
                if name not in self._given and weight.own_gradient() is not None:
                    weight.write_gradient(follower.gradient(name, terms=self._sizes.get(name)))
                follower.unjitter(name)
