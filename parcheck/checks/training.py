"""check_training: the loss, gradients, norm and update of every step, against the oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks.compare import WEIGHTS
from parcheck.checks.group import Mesh
from parcheck.checks.health import TrainingHealth
from parcheck.checks.inputs import LocalInputs
from parcheck.checks.overrides import Globs, Tolerances
from parcheck.checks.parameters import Parameters
from parcheck.checks.pipeline import Check
from parcheck.checks.steps import Loop
from parcheck.checks.trainer import ModuleTrainer, StepInfo, Trainer
from parcheck.errors import UsageError
from parcheck.judge.outcome import Outcome
from parcheck.layouts.trees import Layouts
from parcheck.observation import LOSS, NORM
from parcheck.oracle import Oracle
from parcheck.oracle.names import Names
from parcheck.oracle.reference import probe
from parcheck.oracle.runs import Truth
from parcheck.oracle.updates import OptimizerFactory, Updates
from parcheck.watch import recorder


def check_training(
    parallel: nn.Module | Trainer,
    oracle: nn.Module,
    batches: Iterable[Any],
    *,
    loss: Callable[[Any, Any], Tensor],
    optimizer: OptimizerFactory,
    input_layouts: Layouts = None,
    param_layouts: Layouts = None,
    loss_layout: Layouts = None,
    mesh: Mesh = None,
    accumulate: int = 1,
    clip: float | None = None,
    parallel_loss: Callable[[Any, Any], Tensor] | None = None,
    parallel_optimizer: OptimizerFactory | None = None,
    parallel_clip: Callable[..., Any] | None = None,
    after_backward: Callable[[Any], Any] | None = None,
    load: bool = False,
    names: Names = None,
    truth: Truth = None,
    compute_dtype: torch.dtype | None = None,
    tolerance: Tolerances = None,
    ignore: Globs = None,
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

    this = Check(mesh, tolerance, ignore)
    group, seed = this.group, this.scope.seed
    given = [LocalInputs(group, (b,), (input_layouts,), (seed, n)) for n, b in enumerate(batches)]
    digests = {f"batch {n}'s {k}": v for n, b in enumerate(given) for k, v in b.digests().items()}
    health = TrainingHealth(parallel, clip)
    single = Oracle(oracle, health.watching(loss), truth, compute_dtype, recorder.forbidden)
    weights = Parameters(group, this.overrides, single, names)
    weights.pair(trainer.params(), param_layouts, digests, load)
    this.overrides.require_matches([LOSS, NORM, *weights.subjects("weight", "gradient", "update")])
    if load:
        weights.load(parallel)
    start = weights.compare(weights.rename(trainer.params()), masters=True)
    this.settle(lambda: start)
    group.on_root(lambda: _require_scalar(probe(single, given[0].full, with_backward=True)))

    loop = Loop(group, trainer, weights, accumulate, loss_layout)
    updates = Updates(single, optimizer, clip)
    for batch in given:
        step = loop.observe(batch)
        this.verify(step, single, loop.server(batch, step), updates)
        health.note(step)
    if all(info.skipped for info in loop.infos):
        words = (
            "every step was skipped, so no update was checked. Lower the loss scale or add batches."
        )
        this.settle(lambda: [Outcome.failure(WEIGHTS, "blind", words)])
    this.conclude(lambda: health.warnings(single))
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


def _require_scalar(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.dim():
        raise UsageError("loss(model, batch) must return a scalar tensor")
