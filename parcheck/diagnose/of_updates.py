"""On the root: why a step from the right gradients is wrong.

The oracle's optimizer goes through the steps again, as one rank would with a supposed fault.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from parcheck.diagnose.diagnosis import Diagnosis, best_effort
from parcheck.diagnose.values import Finding
from parcheck.diagnose.values.finding import actual, as_predicted, explains, fits, truth
from parcheck.diagnose.what_if import blame_if_predicted
from parcheck.judge.case import Case, Sharded, Subject
from parcheck.layouts.pieces import assemble
from parcheck.observation import NORM, Observation, by_name
from parcheck.oracle.updates import Updates

Gradients = Mapping[str, Sharded]
Norm = Callable[[Gradients, int], float]  # as one member works it out


def _squares(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else float(tensor.abs().double().square().sum())


def _true_norm(gradients: Gradients, member: int) -> float:
    return math.sqrt(sum(_squares(sharded.full()) for sharded in gradients.values()))


def _own_norm(gradients: Gradients, member: int) -> float:
    return math.sqrt(sum(_squares(sharded.pieces[member]) for sharded in gradients.values()))


def _overcounted_norm(gradients: Gradients, member: int) -> float:
    return math.sqrt(sum(_squares(p) for sharded in gradients.values() for p in sharded.pieces))


_WRONG_NORMS: dict[str, Norm] = {
    "each rank clips by the norm of its own gradients alone. Add up the squares over the ranks.": (
        _own_norm
    ),
    "replicated gradients are counted once for each rank in the norm. Count each element once.": (
        _overcounted_norm
    ),
}


@dataclass
class WrongUpdates:
    """`steps` are those still remembered, the failed one last."""

    diagnosis: Diagnosis
    updates: Updates
    steps: Sequence[Observation]

    def try_all(self) -> None:
        lead = self.diagnosis.leading
        if lead.record.name == NORM.name:
            hypotheses = [self._wrong_norm]
        elif (
            self.steps[0].step == 1
            and not self.steps[-1].skipped[0]
            and lead.record.kind == "update"
        ):
            hypotheses = [self._clipping, self._on_shards, self._never_gathered]
        else:
            return
        for hypothesis in hypotheses:
            with best_effort():
                if hypothesis():
                    return

    @cached_property
    def _cases(self) -> list[Case]:
        cases = [failure.case for failure in self.diagnosis.failures if failure.case]
        return [case for case in cases if case.actual is not None]

    def _wrong_norm(self) -> bool:
        lead, gradients = self.diagnosis.leading, self.updates.once(self.steps[-1].gradients)
        (case,) = self._cases
        for words, norm in _WRONG_NORMS.items():
            told = [(m, piece) for m, piece in enumerate(case.sharded.pieces) if piece is not None]
            if all(fits(case, truth(case) + piece - norm(gradients, m)) for m, piece in told):
                lead.blame("clipping", words)
                return True
        # A norm that is right on some ranks is no miscount: the others did not take part.
        if any(
            version.used < case.measure.used / 64 and version.passes for version in case.versions
        ):
            words = "it is right on some ranks only, so they clip differently and drift apart."
            lead.blame("replicas-differ", words)
        return True

    def _updates(self, norm: Norm, on_shards: bool = False) -> list[dict[Subject, Tensor]]:
        """Each member's piece of each update."""
        found = []
        for member in range(len(self.steps[-1].grid)):
            follower = None
            for step in (step for step in self.steps if not step.skipped[0]):
                before = self.updates.once(by_name(step.before, "weight"))
                gradients = self.updates.once(step.gradients)
                cut = {name: sharded.placements[member].take for name, sharded in before.items()}
                first = cut if on_shards else dict.fromkeys(cut, lambda full: full)
                weights = {name: first[name](sharded.full()) for name, sharded in before.items()}
                own = self.updates.oracle.parameters
                follower = follower or self.updates.follower(weights, torch.float64)
                scale = self.updates.clipping(norm(gradients, member))
                given = {
                    n: first[n](g.full()) for n, g in gradients.items() if own[n].requires_grad
                }
                after = follower.step(weights, given, scale)
            changes = {name: after[name] - weights[name] for name in before}
            found.append(
                {
                    Subject("update", before[name].subject.of): each
                    if on_shards
                    else cut[name](each)
                    for name, each in changes.items()
                }
            )
        return found

    def _blame(self, updates: list[dict[Subject, Tensor]], finding: Finding) -> bool:
        predictions = {}
        for case in self._cases:
            pieces = [each[case.sharded.subject] for each in updates]
            predictions[case.sharded.subject] = assemble(
                case.sharded.placements, pieces, case.members
            )
        return blame_if_predicted(self.diagnosis.failures, predictions, finding)

    def _clipping(self) -> bool:
        # Where some replicas are right, the fault is that the others are not.
        if self.updates.clip is None or any(
            v.passes for case in self._cases for v in case.versions
        ):
            return False
        norms = _WRONG_NORMS | {"the step is that of the unclipped gradients.": lambda *_: 0.0}
        return (
            any(
                self._blame(self._updates(norm), Finding("clipping", words))
                for words, norm in norms.items()
            )
            or self._clipped_otherwise()
        )

    def _clipped_otherwise(self) -> bool:
        """Each tensor by its own norm. Only an update that is linear in the gradient shows it."""
        gradients = self.updates.once(self.steps[-1].gradients)
        clip = self.updates.clip or math.inf
        norms = {s.subject.of: math.sqrt(_squares(s.full())) for s in gradients.values()}
        right = min(1.0, clip / _true_norm(gradients, 0))
        predictions = {
            case.sharded.subject: truth(case)
            * min(1.0, clip / norms[case.sharded.subject.of])
            / right
            for case in self._cases
        }
        finding = Finding("clipping", "each tensor is clipped by its own norm, not by that of all.")
        return blame_if_predicted(self.diagnosis.failures, predictions, finding)

    def _on_shards(self) -> bool:
        if not any(placement.cuts for case in self._cases for placement in case.sharded.placements):
            return False
        words = (
            "it is the step that the optimizer takes on each rank's shard alone. Its norms span "
            "the whole tensor: add up their squares over the ranks."
        )
        return self._blame(
            self._updates(_true_norm, on_shards=True), Finding("local-statistic", words)
        )

    def _never_gathered(self) -> bool:
        lead = self.diagnosis.leading
        if (case := lead.case) is None or any(version.passes for version in case.versions):
            return False
        still = actual(case) == 0
        if not still.any() or still.all():
            return False
        if not explains(case, as_predicted(case, truth(case).masked_fill(still, 0))):
            return False
        words = (
            f"{int(still.sum())} of {still.numel()} elements did not change, and the others are "
            "right. Are the other ranks' shards gathered after the step, and the last one whole?"
        )
        lead.blame("wrong-update", words)
        return True
