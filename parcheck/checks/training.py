"""check_training: the loss, gradients, norm and update of every step, against the oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks import hiding
from parcheck.checks.exam import Exam
from parcheck.checks.group import Group
from parcheck.checks.inputs import Inputs
from parcheck.checks.investigation.of_training import Investigator
from parcheck.checks.names import Names
from parcheck.checks.overrides import Overrides
from parcheck.checks.parameters import Parameters
from parcheck.checks.steps import LOSS, NORM, STEP, Step, StepJudge
from parcheck.checks.trainer import ModuleTrainer, StepInfo, Trainer
from parcheck.checks.transfer import LocalShard, collect
from parcheck.diagnose.values import Clues
from parcheck.errors import UsageError
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Layout, OnRank, Partial, Replicate, Select, as_layout, dtensor, trees
from parcheck.oracle import Oracle
from parcheck.watch import recorder


def check_training(
    parallel: nn.Module | Trainer,
    oracle: nn.Module,
    batches: Iterable[Any],
    *,
    loss: Callable[[Any, Any], Tensor],
    optimizer: Callable[..., Any],
    input_layouts: Any = None,
    param_layouts: Any = None,
    loss_layout: Any = None,
    mesh: Any = None,
    accumulate: int = 1,
    clip: float | None = None,
    parallel_loss: Callable[[Any, Any], Tensor] | None = None,
    parallel_optimizer: Callable[..., Any] | None = None,
    parallel_clip: Callable[..., Any] | None = None,
    after_backward: Callable[[Any], Any] | None = None,
    load: bool = False,
    names: Names = None,
    truth: Any = None,
    compute_dtype: torch.dtype | None = None,
    tolerance: Any = None,
    ignore: str | Iterable[str] | None = None,
) -> list[StepInfo]:
    """Train `parallel` for one step a batch, and hold each step to what `oracle` would do.

    `loss(model, batch)` returns a scalar and `optimizer(params)` builds one. Gradients are judged
    at the run's own weights and the update from its own gradients, so the error allowed does not
    grow from step to step.

    Every rank calls this. It returns each step's StepInfo, or raises Mismatch or UsageError on
    every rank. docs/checks.md describes the options.
    """
    __tracebackhide__ = True
    batches = _validated(oracle, batches, accumulate, clip, parallel_clip)
    if _is_trainer(parallel):
        of_modules = {
            "load": load,
            "parallel_loss": parallel_loss,
            "parallel_optimizer": parallel_optimizer,
        }
        of_modules |= {"parallel_clip": parallel_clip, "after_backward": after_backward}
        if unused := [option for option, value in of_modules.items() if value]:
            raise UsageError(f"{unused[0]}= is for a module: a Trainer does that itself")
        trainer: Any = parallel
    elif isinstance(parallel, nn.Module):
        make = parallel_optimizer or optimizer
        trainer = ModuleTrainer(
            parallel, parallel_loss or loss, make, clip, parallel_clip, after_backward
        )
    else:
        raise UsageError(
            "parallel must be a module, or a Trainer: backward, grads, step and params"
        )

    group = Group.of(mesh)
    exam = Exam(group, Overrides(tolerance, ignore))
    dealt = [
        Inputs(group, (batch,), (input_layouts,), (exam.scope.seed, n))
        for n, batch in enumerate(batches)
    ]
    digests = {f"batch {n}'s {k}": v for n, b in enumerate(dealt) for k, v in b.digests().items()}
    weights = Parameters(exam, oracle, names)
    weights.pair(trainer.params(), param_layouts, digests, load)
    exam.overrides.require_matches([LOSS, NORM, *weights.subjects("weight", "gradient", "update")])
    if load:
        weights.load(parallel, oracle)
    weights.compare_weights(trainer.params(), compute_dtype, masters=True)

    loop = _Loop(group, trainer, weights, accumulate, _loss_layout(group, loss_layout, dealt[0]))
    habits = hiding.Habits(exam, parallel, weights, clip)
    reference = Oracle(oracle, habits.watching(loss), truth, compute_dtype, recorder.forbidden)
    judge = StepJudge(exam, reference, weights, optimizer, clip, len(group.grid) * accumulate)
    investigator = Investigator(judge, trainer, accumulate, names, loop.held_loss)
    exam.clues = lambda subject: Clues(microbatches=accumulate if subject.kind == "gradient" else 1)
    for exam.step, batch in enumerate(dealt, 1):
        step = loop.step(batch)
        investigator.remember(step)
        exam.settle(lambda step=step: judge.judge(step), investigator.investigate)  # type: ignore[misc]
        habits.note(step)
    exam.step = None
    if all(info.skipped for info in loop.infos):
        words = (
            "every step was skipped, so no update was checked. Lower the loss scale or add batches."
        )
        exam.settle(lambda: exam.fail(STEP, "blind", words))
    exam.conclude(habits.doubts)
    return loop.infos


def _is_trainer(parallel: Any) -> bool:
    return all(callable(getattr(parallel, method, None)) for method in Trainer.__abstractmethods__)


def _validated(
    oracle: Any, batches: Any, accumulate: Any, clip: Any, parallel_clip: Any
) -> list[Any]:
    if not isinstance(oracle, nn.Module):
        raise UsageError(f"check_training's oracle must be a module, not {oracle!r}")
    if not isinstance(accumulate, int) or accumulate < 1:
        raise UsageError(
            f"accumulate= takes a number of micro-batches, 1 or more, not {accumulate!r}"
        )
    if not (clip is None or (isinstance(clip, int | float) and clip > 0)):
        raise UsageError(f"clip= takes the largest gradient norm, above 0, not {clip!r}")
    if parallel_clip is not None and clip is None:
        raise UsageError("parallel_clip= needs clip=, the largest gradient norm")
    if isinstance(batches, Mapping) or not (batches := list(batches)):
        raise UsageError("batches must be a list with one full batch for each step")
    return list(batches)


def _loss_layout(group: Group, declared: Any, batch: Inputs) -> Layout:
    """By default each rank's loss is the mean over its piece of the batch."""
    if declared is not None:
        return as_layout(declared)
    axes: set[str] = set()
    for step in (step for path in batch.tensors for step in batch.layouts[path].steps):
        if isinstance(step, Select):
            axes.update(step.axes(group.grid) or group.grid.names)
        elif not isinstance(step, Replicate | Partial | OnRank):
            axes.update(step.axes(group.grid))
    ordered = tuple(name for name in group.grid.names if name in axes)
    if not ordered:
        return Replicate()
    return Partial("avg", axis=ordered if len(group.grid.names) > 1 else None)


class _Loop:
    """Runs the parallel side, and brings what it does to the root."""

    def __init__(
        self, group: Group, trainer: Any, weights: Parameters, accumulate: int, loss_layout: Layout
    ):
        self._group, self._trainer, self._weights = group, trainer, weights
        self._accumulate, self._loss_layout = accumulate, loss_layout
        self._current = self._collect_weights()
        self.infos: list[StepInfo] = []

    def step(self, batch: Inputs) -> Step:
        microbatches: list[Any] = []
        self._group.on_each(
            lambda: microbatches.extend(_split(batch.local()[0][0], self._accumulate))
        )
        loss = self._trainer.backward(microbatches)
        found = self._weights.rename(self._trainer.grads())
        held = [
            self._weights.held("gradient", n, found.get(n), self._own.get(n))
            for n in self._weights.layouts
        ]
        gathered = collect(self._group, [self.held_loss(loss), *held])

        info = self._trainer.step() or StepInfo()
        norm: Any = info.norm
        norm = norm.full_tensor() if dtensor.is_dtensor(norm) else norm
        self.infos.append(StepInfo(None if norm is None else float(norm), bool(info.skipped)))
        norms = collect(self._group, [self._scalar(NORM, norm, Replicate())])
        skipped = self._group.channel.gather(bool(info.skipped))
        before, self._current = self._current, self._collect_weights()
        return Step(
            batch,
            before,
            _if_any(gathered[:1]),
            gathered[1:],
            _if_any(norms),
            skipped,
            self._current,
        )

    def held_loss(self, loss: Any) -> LocalShard:
        return self._scalar(LOSS, loss, self._loss_layout)

    def _collect_weights(self) -> list[Sharded]:
        self._own = self._weights.rename(self._trainer.params())
        held = [
            self._weights.held("weight", name, self._own.get(name))
            for name in self._weights.layouts
        ]
        return collect(self._group, held)

    def _scalar(self, subject: Subject, value: Any, layout: Layout) -> LocalShard:
        """A rank that has none, such as an early pipeline stage, is left out."""
        tensor = (
            None
            if value is None
            else value
            if isinstance(value, Tensor)
            else torch.tensor(value, dtype=torch.float64)
        )
        held = LocalShard.of(subject, tensor, layout, (), self._group)
        if held.piece is None:
            held.placement = replace(held.placement, held=False)
        elif held.piece.numel() == 1:
            held.piece = held.piece.reshape(())
        return held


def _if_any(gathered: list[Sharded]) -> Sharded | None:
    return next((sharded for sharded in gathered if sharded.dtype is not None), None)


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
