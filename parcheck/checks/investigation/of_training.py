"""What `check_training` does after a failure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.inputs import Inputs
from parcheck.checks.investigation.inquiry import inquire, is_worth_it
from parcheck.checks.investigation.isolation import widen
from parcheck.checks.investigation.of_gradients import WrongGradients
from parcheck.checks.investigation.of_updates import WrongUpdates
from parcheck.checks.investigation.reruns import Reruns, edges
from parcheck.checks.investigation.what_if import gather_shares
from parcheck.checks.names import Names
from parcheck.checks.parameters import Parameters
from parcheck.checks.steps import Step, StepJudge
from parcheck.checks.trainer import ModuleTrainer
from parcheck.checks.transfer import LocalShard
from parcheck.judge.case import dtype_name
from parcheck.layouts import dtensor
from parcheck.oracle.runs import parameters, with_leaves

_REMEMBERED = 1 << 25  # weights times steps


@dataclass
class Investigator:
    """`held_loss` is this rank's side of a loss, as the check compares it."""

    judge: StepJudge
    trainer: Any
    accumulate: int
    names: Names
    held_loss: Callable[[Any], LocalShard]
    _steps: list[Step] = field(default_factory=list)
    _whole: bool = True

    def remember(self, step: Step) -> None:
        """All the steps of a small model, and the present one of a large one."""
        size = sum(weight.numel() for weight in self.judge.parameters.oracle.values())
        self._steps.append(step)
        while len(self._steps) > max(1, _REMEMBERED // max(size, 1)):
            del self._steps[0]
            self._whole = False

    def investigate(self) -> None:
        exam, batch = self.judge.exam, self._steps[-1].batch
        if not is_worth_it(exam):
            if exam.group.is_root:
                WrongUpdates(self.judge, self._steps, self._whole).try_all()
            return
        shares = gather_shares(exam, batch.placements, {})
        gradients = WrongGradients(self.judge, self._steps, shares, self.accumulate)
        if exam.group.is_root:
            gradients.try_all()
        cause = exam.group.on_root(lambda: exam.leading.record.cause)
        of_the_loop = cause in ("accumulation", "wrong-update", "local-statistic")
        if isinstance(self.trainer, ModuleTrainer) and not of_the_loop:
            play = _Pass(self.trainer, batch, self.judge.parameters, self.held_loss)
            reruns = Reruns(exam, self.trainer.module, play)
            if reruns.possible:
                reruns.weights = self._weights_before()
            scale = self.held_loss(None).placement.weight
            inquire(reruns, self.judge.oracle, gradients.run_oracle, self.names, scale)

    def _weights_before(self) -> dict[int, Tensor]:
        """The ranks have stepped since, and only the root has what they held before."""
        line, before = self.judge.exam.group.channel, self._steps[-1].before
        own = self.judge.parameters.rename(self.trainer.params())
        outline = line.broadcast(
            [
                [None if p is None else [p.shape, dtype_name(p.dtype)] for p in s.pieces]
                for s in before
            ]
        )
        found = {}
        for at, name in enumerate(self.judge.parameters.layouts):
            piece = None
            if line.is_root:
                piece, *others = before[at].pieces
                for member, theirs in enumerate(others, 1):
                    if theirs is not None:
                        line.send_tensor(theirs, member)
            elif like := outline[at][line.me]:
                piece = line.receive_tensor(like[0], getattr(torch, like[1]), 0)
            if piece is not None and name in own:
                found[id(own[name])] = piece
        return found


@dataclass
class _Pass:
    """The failed step's batch as one micro-batch, and no optimizer."""

    trainer: ModuleTrainer
    batch: Inputs
    weights: Parameters
    held_loss: Callable[[Any], LocalShard]

    def play_forward(self, parallel: Any, wide: bool) -> list[Tensor]:
        local = self.batch.local()[0]
        if wide:
            local = with_leaves(local, lambda _, tensor: widen(tensor))[0]
        self._module, self._loss = parallel, dtensor.local(self.trainer.loss(parallel, local[0]))
        return [self._loss]

    def play_backward(self) -> list[LocalShard]:
        torch.autograd.backward(edges([self._loss]), [torch.ones_like(self._loss)])
        if self.trainer.after_backward is not None:
            self.trainer.after_backward(self._module)
        own = self.weights.rename(parameters(self._module))
        gradients = [
            self.weights.held("gradient", name, getattr(own.get(name), "grad", None), own.get(name))
            for name in self.weights.layouts
        ]
        return [self.held_loss(self._loss.detach()), *gradients]
