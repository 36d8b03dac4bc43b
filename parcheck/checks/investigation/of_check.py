"""What `check` does after a failure."""

from __future__ import annotations

import copy
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks import scope
from parcheck.checks.investigation.inquiry import inquire, is_worth_it
from parcheck.checks.investigation.isolation import widen
from parcheck.checks.investigation.reruns import Reruns, edges
from parcheck.checks.investigation.what_if import WhatIf, gather_shares
from parcheck.checks.names import Names
from parcheck.checks.parameters import settled_parameters
from parcheck.checks.transfer import LocalShard
from parcheck.checks.trial import Trial
from parcheck.oracle import Oracle
from parcheck.oracle.runs import invoke, with_leaves


def investigate(trial: Trial, names: Names) -> None:
    exam, weights, inputs = trial.exam, trial.parameters, trial.inputs
    if not is_worth_it(exam):
        return
    own = weights.rename(settled_parameters(trial.parallel))
    placements = {
        weights.source[n]: weights.held("weight", n, own.get(n)).placement for n in weights.layouts
    }
    if shares := gather_shares(exam, inputs.placements, placements):
        WhatIf(trial, shares).try_all()
    again = _Again.of(trial)
    inquire(Reruns(exam, trial.parallel, again), trial.oracle, again.run_oracle, names)


class _Again(Trial):
    """A finished trial, able to play this rank's part once more with nothing going on record."""

    @classmethod
    def of(cls, trial: Trial) -> _Again:
        again = cls(**{field.name: getattr(trial, field.name) for field in fields(trial)})
        again.outputs, again.exam = trial.outputs, copy.copy(trial.exam)
        again.exam.scope, again.exam.comparisons = scope.Scope(), []
        return again

    def run_oracle(self, oracle: Oracle, exact: bool) -> None:
        run = oracle.exact if exact else oracle.rounded
        values = self.inputs.exact() if exact else self.inputs.rounded()
        upstream = {at: d.exact() if exact else d.rounded() for at, d in self._dealt.items()}
        run(self.inputs.values, values).backward(upstream)

    def play_forward(self, parallel: Any, wide: bool) -> list[Tensor]:
        self.parallel = parallel
        local, self._leaves = self.inputs.local()
        if wide:
            local, self._leaves = with_leaves(local, lambda _, tensor: widen(tensor))
        self.returned = invoke(self.parallel, self.call, local)
        self._held = self.outputs.held(self.returned)
        self._starts = self._roots()
        return self._starts[0]

    def play_backward(self) -> list[LocalShard]:
        if not self.upstream:
            return self._held
        roots, seeds = self._starts
        if roots:
            # A function has no stand-ins, so whatever else it closes over must get no gradient.
            only = None if isinstance(self.parallel, nn.Module) else edges(self._leaves.values())
            torch.autograd.backward(edges(roots), seeds, inputs=only)
        if self.after_backward is not None:
            self.after_backward(self.parallel)
        return [*self._held, *self._held_gradients()]
