"""Run the parallel side's training steps, and bring what it does to the root."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parcheck.checks.group import Group
from parcheck.checks.inputs import LocalInputs
from parcheck.checks.parameters import Parameters
from parcheck.checks.passes import Pass
from parcheck.checks.reruns.server import RerunServer
from parcheck.checks.trainer import ModuleTrainer, StepInfo, Trainer
from parcheck.checks.transfer import LocalShard, gather
from parcheck.errors import UsageError
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Layout, OnRank, Partial, Replicate, Select, as_layout, dtensor, trees
from parcheck.layouts.pieces import Terms
from parcheck.layouts.trees import Layouts
from parcheck.observation import LOSS, NORM, Observation

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # the gradient of the loss


class Loop:
    def __init__(
        self, group: Group, trainer: Trainer, weights: Parameters, accumulate: int, loss: Layouts
    ):
        self._group, self._trainer, self._weights = group, trainer, weights
        self._accumulate, self._declared_loss = accumulate, loss
        self._current = self._gather_weights()
        self.infos: list[StepInfo] = []

    def observe(self, batch: LocalInputs) -> Observation:
        """Take one step."""
        group, microbatches = self._group, []
        group.on_each(lambda: microbatches.extend(_split(batch.pieces()[0][0], self._accumulate)))
        loss = self._loss(batch, self._trainer.backward(microbatches))
        gradients = self._weights.gradients(self._weights.rename(self._trainer.grads()), self._own)
        results = gather(group, [*loss, *gradients])

        info = self._trainer.step() or StepInfo()
        norm: Any = info.norm
        norm = norm.full_tensor() if dtensor.is_dtensor(norm) else norm
        self.infos.append(StepInfo(None if norm is None else float(norm), bool(info.skipped)))
        given = gather(group, [self._scalar(NORM, norm, Replicate()), *batch.outline()])
        norm = given.pop(NORM, None)
        skipped = group.channel.gather(bool(info.skipped))
        before, self._current = self._current, self._gather_weights()
        return Observation(
            grid=group.grid,
            inputs=batch.full,
            outputs={LOSS: ()},
            upstream={(): Terms(_ONE, [_ONE])},
            results={s: each for s, each in results.items() if s != LOSS or each.dtype},
            placements={subject: each.placements for subject, each in (given | before).items()},
            step=len(self.infos),
            microbatches=self._accumulate,
            before=before,
            after=self._current,
            norm=norm if norm is not None and norm.dtype else None,
            skipped=skipped,
        )

    def server(self, batch: LocalInputs, step: Observation) -> RerunServer:
        """A rerun takes the step's batch as one micro-batch, and has no optimizer."""
        trainer, shards_of = self._trainer, partial(self._loss, batch)
        if not isinstance(trainer, ModuleTrainer):
            return RerunServer(None)
        module, loss, after_backward = trainer.module, trainer.loss, trainer.after_backward
        run = Pass(self._group, module, loss, batch, self._weights, shards_of, after_backward)
        run.upstream = {(): _ONE}
        return RerunServer(run, step.before, shards_of(None)[0].placement.weight)

    def _gather_weights(self) -> dict[Subject, Sharded]:
        self._own = self._weights.rename(self._trainer.params())
        return gather(self._group, self._weights.weights(self._own))

    def _loss(self, batch: LocalInputs, value: Any) -> list[LocalShard]:
        """By default each rank's loss is the mean over its piece of the batch."""
        grid, axes = self._group.grid, set[str]()
        for step in (step for at in batch.placements for step in batch.full.layouts[at].steps):
            if isinstance(step, Select):
                axes.update(step.axes(grid) or grid.names)
            elif not isinstance(step, Replicate | Partial | OnRank):
                axes.update(step.axes(grid))
        ordered = tuple(name for name in grid.names if name in axes)
        mean = Partial("avg", axis=ordered if len(grid.names) > 1 else None) if ordered else None
        return [self._scalar(LOSS, value, as_layout(self._declared_loss or mean))]

    def _scalar(self, subject: Subject, value: Any, layout: Layout) -> LocalShard:
        """A rank that has none, such as an early pipeline stage, is left out."""
        if not (value is None or isinstance(value, Tensor)):
            value = torch.tensor(value, dtype=torch.float64)
        shard = LocalShard.of(subject, value, layout, (), self._group)
        if shard.piece is None:
            shard.placement = replace(shard.placement, held=False)
        elif shard.piece.numel() == 1:
            shard.piece = shard.piece.reshape(())
        return shard


def _split(batch: Any, count: int) -> list[Any]:
    def part(index: int, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.dim():
            return value
        if len(value) % count:
            raise UsageError(
                f"accumulate={count} cannot split a rank's {len(value)} rows evenly, and a mean "
                "of unequal means is not the batch's mean"
            )
        return value.tensor_split(count)[index]

    if count == 1:
        return [batch]
    return [trees.rebuild(batch, lambda _, value, n=n: part(n, value)) for n in range(count)]  # type: ignore[misc]
