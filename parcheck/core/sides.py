"""The two sides of a verification: a step of the parallel code, and its single-device reference.

A test and a script each have their own `Step` and `Reference`. All else is shared.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from parcheck.core.activations import ActivationTrace
from parcheck.core.observation import Observation
from parcheck.core.outcome import Outcome
from parcheck.engines.optimizers import GroupSettings
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject

Tensors = Mapping[Subject, Tensor]


class Step(Protocol):
    """One pass or training step of the parallel code."""

    def observe(self) -> Observation:
        """Collect what the ranks were given, and what they made of it."""


@dataclass
class Expectation:
    """What one observation is held to."""

    # None for a norm or an update that is not to be compared. It may be worked out on demand.
    baseline: Callable[[Subject], Baseline | None]
    coarsest: Callable[[], torch.dtype | None]  # of the dtypes that the reference computes in
    # The ranks' side of each buffer and cache that the reference changes, and its value before.
    state: Mapping[Subject, Sharded] = field(default_factory=dict)
    earlier: Tensors = field(default_factory=dict)
    remarks: Sequence[Outcome] = ()  # on what cannot be compared by its values
    # Whether a parameter gets no gradient, and its optimizer would tell that from a zero one.
    needs_none: Callable[[str], bool] = lambda name: False
    doubt: str = ""  # why a pass against this expectation is only weak
    # For the diagnosis.
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    settings: Callable[[str], GroupSettings] = lambda name: {}  # of each parameter's optimizer


class Reference(Protocol):
    """The single-device side. It follows the ranks, so that no difference carries over."""

    history: list[Observation]  # the steps that it remembers, up to the last that it expected

    def expect(self, observation: Observation) -> Expectation:
        """Work out the truth and the noise of a step, from the ranks' weights and data."""

    def reconsider(self, outcomes: Sequence[Outcome]) -> Expectation | None:
        """After a failure, offer to allow for near-ties that rounding may have tipped."""

    def review(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Add what the reference itself saw. Raise if it was no fair copy of the ranks."""

    def rerun(self, weights: Mapping[str, Tensor]) -> Tensors:
        """Take the last step again, with these weights in place of some of the ranks'."""

    def rerun_on_shards(self) -> list[Tensors]:
        """For each micro-batch, average the results that its shards of the data give alone."""

    def activations(self) -> tuple[ActivationTrace, ActivationTrace] | None:
        """Trace the last step's submodules twice: for the truth, and for a sample of the noise."""
