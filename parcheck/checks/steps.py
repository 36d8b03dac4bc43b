"""Run the parallel side's training steps, and bring what it does to the root."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcheck.checks import transfer
from parcheck.checks.buffers import Buffers
from parcheck.checks.group import Group
from parcheck.checks.inputs import LocalInputs
from parcheck.checks.parameters import Parameters
from parcheck.checks.passes import Pass
from parcheck.checks.replaying import Replaying
from parcheck.checks.reruns.server import RerunServer
from parcheck.checks.trainer import ModuleTrainer, StepInfo, Trainer
from parcheck.checks.transfer import LocalShard
from parcheck.core.observation import LOSS, NORM, Observation, optimizer_state
from parcheck.engines.optimizers import settings_by_name
from parcheck.errors import UsageError
from parcheck.hooks import torch_private
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Layout, OnRank, Partial, Replicate, Select, as_layout, dtensor, trees
from parcheck.layouts.shards import Partials
from parcheck.layouts.trees import Layouts
from parcheck.oracle.optimizers import InitialOptimizerState
from parcheck.results import Kind
from parcheck.watch import poison, recorder

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # the gradient of the loss


class StepRecording(NamedTuple):
    """What the ranks note of their optimizer, beside its updates."""

    draws: Replaying
    idle_state: list[tuple[str, str]]  # by parameter and key


class Loop:
    """Takes the training steps. A resumed run has a loop of its own, after `done` steps."""

    def __init__(
        self,
        group: Group,
        replaying: Replaying,
        stepping: StepRecording,
        trainer: Trainer,
        weights: Parameters,
        accumulate: int,
        loss: Layouts,
        done: int = 0,
    ):
        self._group, self._trainer, self._weights = group, trainer, weights
        self._accumulate, self._declared_loss, self._done = accumulate, loss, done
        self._replaying, self._buffers = replaying, Buffers(group, weights)
        self._stepping = stepping
        self._known: dict[str, Tensor] = {}
        self.current = self._gather_state()
        self.infos: list[StepInfo] = []

    def observe(self, batch: LocalInputs) -> Observation:
        """Take one step."""
        group, microbatches = self._group, []
        group.on_each(lambda: microbatches.extend(_split(batch.shards()[0][0], self._accumulate)))
        with self._replaying.listening(), poison.everywhere():
            returned = self._trainer.backward(microbatches)
        loss = self._loss(batch, returned)
        gradients = self._weights.gradients(self._weights.rename(self._trainer.grads()), self._own)
        results = gather(group, [*loss, *gradients])
        computing = self._computing()  # only now: an engine may gather them in the forward pass

        counts = self._step_counts()
        settings = settings_by_name(getattr(self._trainer, "optimizer", None), self._own)
        with poison.everywhere(), self._stepping.draws.listening():
            info = self._trainer.step() or StepInfo()
        stepped = [
            name for name, count in self._step_counts().items() if count > counts.get(name, 0)
        ]
        norm: Any = info.norm
        norm = norm.full_tensor() if dtensor.is_dtensor(norm) else norm
        self.infos.append(StepInfo(None if norm is None else float(norm), bool(info.skipped)))
        given = gather(group, [self._scalar(NORM, norm, Replicate()), *batch.outline()])
        norm = given.pop(NORM, None)
        skipped = group.channel.gather(bool(info.skipped))
        before, self.current = self.current, self._gather_state()
        return Observation(
            grid=group.grid,
            inputs=batch.full,
            outputs={LOSS: ()},
            grad_outputs={(): Partials(_ONE, [_ONE])},
            results={s: each for s, each in results.items() if s != LOSS or each.dtype},
            placements={
                subject: each.placements
                for subject, each in (given | before).items()
                if subject.kind != Kind.BUFFER
            },
            step=self._done + len(self.infos),
            microbatches=self._accumulate,
            before=before,
            after=self.current,
            recordings=self._replaying.gather(group),
            declared=self._buffers.declared,
            pairing=self._weights.pairing,
            stepped=self._weights.layouts if isinstance(self._trainer, ModuleTrainer) else stepped,
            resumed=bool(self._done) and len(self.infos) == 1,
            computing=computing,
            clipping={NORM: norm} if norm is not None and norm.dtype else {},
            settings=settings,
            step_recordings=self._stepping.draws.gather(group),
            idle_state=self._idle_state(),
            skipped=skipped,
        )

    def server(self, batch: LocalInputs, step: Observation) -> RerunServer:
        """Offer reruns of a step's passes. On stand-ins, they take it as one micro-batch."""
        trainer, shards_of = self._trainer, partial(self._loss, batch)
        if self._accumulate > 1 and self._replaying.drew:
            return RerunServer(None)

        def loop() -> list[LocalShard]:
            with self._replaying.as_before(), poison.everywhere():
                loss = shards_of(trainer.backward(_split(batch.shards()[0][0], self._accumulate)))
            return loss + self._weights.gradients(self._weights.rename(trainer.grads()), self._own)

        run = Pass(self._group, trainer, None, batch, self._weights, shards_of, None)
        run.grad_outputs, run.as_before = {(): _ONE}, self._replaying.as_before
        weight = shards_of(None)[0].placement.weight
        if not isinstance(trainer, ModuleTrainer):
            used = {Subject(Kind.COMPUTING, s.of): each for s, each in step.computing.items()}
            return RerunServer(run, step.before | used, weight, loop, trainer)
        run.parallel, run.call = trainer.module, trainer.loss
        run.after_backward = trainer.after_backward
        return RerunServer(run, step.before, weight, loop)

    def initial_state(self) -> InitialOptimizerState:
        """Bring the state that the optimizer has from earlier steps, if any, to the root."""
        states = self._optimizer_state()
        shards = [
            self._optimizer_shard(name, str(key), value)
            for name in self._weights.layouts
            for key, value in states.get(name, {}).items()
            if isinstance(value, Tensor | int | float)
        ]
        found = InitialOptimizerState()
        for subject, sharded in gather(self._group, shards).items():
            if not sharded.misfit():
                key, _, name = subject.of.partition(" of ")
                first = self._weights.oracle.aliases(name)[0]
                found.state.setdefault(first, {})[key] = sharded.full()
        # Constant state is how an optimizer starts, and a wrong start must not be adopted.
        tensors = (each.flatten() for state in found.state.values() for each in state.values())
        if not any(bool((each != each[:1]).any()) for each in tensors):
            found.state.clear()
        scheduler = getattr(self._trainer, "scheduler", None)
        if found.state or torch_private.has_stepped(getattr(self._trainer, "optimizer", None)):
            found.schedule_position = getattr(scheduler, "last_epoch", 0)
        return found

    def _idle_state(self) -> dict[Subject, Sharded | None]:
        wanted = [(n, key) for n, key in self._stepping.idle_state if n in self._weights.layouts]
        if not wanted:
            return {}
        states, shards = self._optimizer_state(), []
        for name, key in wanted:
            value = states.get(name, {}).get(key)
            if isinstance(value, Tensor) and value.shape == self._own[name].shape:
                shards.append(self._optimizer_shard(name, key, value))
        found = gather(self._group, shards)
        return {s: found.get(s) for s in starmap(optimizer_state, wanted)}

    def _computing(self) -> dict[Subject, Sharded]:
        """Gather the weights that compute, where they are not the masters."""
        if isinstance(self._trainer, ModuleTrainer):
            return {}
        shown = self._weights.rename(getattr(self._trainer, "compute_params", dict)())
        names = [name for name in self._weights.layouts if name in shown]
        shards = [
            LocalShard.unplaced(Subject(Kind.WEIGHT, n), shown[n], self._group) for n in names
        ]
        return gather(self._group, shards)

    def _optimizer_state(self) -> dict[str, Any]:
        shown: Any = getattr(self._trainer, "optimizer_state", None)
        states = shown() if shown else Trainer.optimizer_state(self._trainer)
        return self._weights.rename_states(states)

    def _step_counts(self) -> dict[str, float]:
        if isinstance(self._trainer, ModuleTrainer) or not self._group.is_root:
            return {}
        return {name: float(each.get("step", 0)) for name, each in self._optimizer_state().items()}

    def _optimizer_shard(self, name: str, key: str, value: Any) -> LocalShard:
        """State of the weight's shape is cut as the weight is. Other state is taken as whole."""
        subject, value = optimizer_state(name, key), torch.as_tensor(value)
        if value.dim() and value.shape == self._own[name].shape:
            return replace(self._weights.shard(Kind.WEIGHT, name, value), subject=subject)
        return LocalShard.of(subject, value, as_layout(None), value.shape, self._group)

    def _gather_state(self) -> dict[Subject, Sharded]:
        trainer: Any = self._trainer
        self._own = self._weights.rename(trainer.params())
        weights = gather(self._group, self._weights.weights(self._own), self._known)
        return weights | self._buffers.gather(
            trainer.module if isinstance(trainer, ModuleTrainer) else trainer
        )

    def _loss(self, batch: LocalInputs, value: Any) -> list[LocalShard]:
        """Place this rank's loss. By default it is the mean over its shard of the batch."""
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
        """Place one number. A rank that has none, such as an early pipeline stage, is left out."""
        if not (value is None or isinstance(value, Tensor)):
            value = torch.tensor(value, dtype=torch.float64)
        shard = LocalShard.of(subject, value, layout, (), self._group)
        if shard.tensor is None:
            shard.placement = replace(shard.placement, held=False)
        elif shard.tensor.numel() == 1:
            shard.tensor = shard.tensor.reshape(())
        return shard


def gather(*args: Any) -> dict[Subject, Sharded]:
    """Gather unwatched: a loop may leave work on other streams until its next stage."""
    with recorder.aside():
        return transfer.gather(*args)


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
