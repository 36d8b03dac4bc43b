"""check_training: the loss, gradients, norm and update of every step, against the oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

from torch import Tensor, nn

from parcheck.checks.group import Mesh
from parcheck.checks.health import TrainingHealth
from parcheck.checks.inputs import LocalInputs
from parcheck.checks.parameters import ParameterOptions, Parameters
from parcheck.checks.pipeline import Check, CheckStep
from parcheck.checks.replaying import Replaying
from parcheck.checks.resuming import Resumption, compare_restored
from parcheck.checks.start import Start
from parcheck.checks.steps import Loop, StepRecording
from parcheck.checks.trainer import ModuleTrainer, StepInfo, Trainer
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import LOSS, NORM, optimizer_state
from parcheck.core.outcome import Outcome
from parcheck.engines.names import Names, oracle_name
from parcheck.errors import UsageError
from parcheck.explore.inputs import refuse_unequal_shares
from parcheck.layouts.trees import Layouts
from parcheck.oracle import Oracle
from parcheck.oracle.optimizers import (
    NamedParameters,
    OptimizerFactory,
    SchedulerFactory,
    build,
    build_scheduler,
)
from parcheck.oracle.runs import ComputeDtype, Truth
from parcheck.oracle.updates import OptimizerTraits, Updates
from parcheck.results import Cause, Kind
from parcheck.verify.compare import WEIGHTS
from parcheck.verify.overrides import Globs, Tolerances
from parcheck.watch import recorder


def check_training(
    parallel: nn.Module | Trainer,
    oracle: nn.Module,
    batches: Iterable[Any],
    *,
    loss: Callable[[Any, Any], Tensor],
    optimizer: OptimizerFactory,
    scheduler: SchedulerFactory | None = None,
    resume: Callable[..., Any] | None = None,
    input_layouts: Layouts = None,
    param_layouts: Layouts = None,
    loss_layout: Layouts = None,
    mesh: Mesh = None,
    accumulate: int = 1,
    clip: float | None = None,
    parallel_loss: Callable[[Any, Any], Tensor] | None = None,
    parallel_optimizer: OptimizerFactory | None = None,
    parallel_scheduler: SchedulerFactory | None = None,
    parallel_clip: Callable[..., Any] | None = None,
    after_backward: Callable[[Any], Any] | None = None,
    load: bool = False,
    names: Names = None,
    truth: Truth = None,
    compute_dtype: ComputeDtype = None,
    tolerance: Tolerances = None,
    ignore: Globs = None,
) -> list[StepInfo]:
    """Train `parallel` for one step a batch, and hold each step to what `oracle` would do.

    `loss(model, batch)` returns a scalar and `optimizer(params)` builds one. Gradients are judged
    at the run's own weights and the update from its own gradients, so the error allowed does not
    grow from step to step.

    Every rank calls this. It returns each step's StepInfo, or raises Mismatch or UsageError on
    every rank. docs/reference/checks.md describes the options.
    """
    __tracebackhide__ = True
    listed = [] if isinstance(batches, Mapping) else list(batches)
    this = Check(
        "check_training",
        mesh,
        tolerance,
        ignore,
        batches=len(listed),
        scheduler=scheduler,
        resume=resume,
        input_layouts=input_layouts,
        param_layouts=param_layouts,
        loss_layout=loss_layout,
        accumulate=accumulate,
        clip=clip,
        load=load,
        compute_dtype=compute_dtype,
    )
    _validate(oracle, listed, accumulate, clip, parallel_clip)
    _validate_factories(
        len(listed), resume, optimizer, parallel_optimizer, scheduler, parallel_scheduler
    )
    of_modules = {"load": load, "parallel_loss": parallel_loss, "parallel_clip": parallel_clip}
    of_modules |= {"parallel_optimizer": parallel_optimizer, "after_backward": after_backward}
    of_modules |= {"parallel_scheduler": parallel_scheduler}
    trainer: Any = parallel
    if _is_trainer(parallel):
        if unused := [option for option, value in of_modules.items() if value]:
            raise UsageError(f"{unused[0]}= is for a module: a Trainer does that itself")
        if hasattr(trainer, "expect_clip"):
            trainer.expect_clip(clip)
    elif isinstance(parallel, nn.Module):
        trainer = ModuleTrainer(
            parallel, parallel_loss or loss, clip, parallel_clip, after_backward
        )
    else:
        raise UsageError(
            "parallel must be a module, or a Trainer: backward, grads, step and params"
        )

    def given(step: int) -> LocalInputs:
        batch = this.varied((listed[step],), (input_layouts,))
        return LocalInputs(this.group, batch, (input_layouts,), (this.scope.seed, step))

    inputs = [given(step) for step in range(len(listed))]
    if this.scope.is_varied and parallel_loss is None and loss_layout is None:
        refuse_unequal_shares(inputs[0].full, this.group.grid, this.scope.variation)
    digests = {f"batch {n}'s {k}": v for n, b in enumerate(inputs) for k, v in b.digests().items()}
    health = TrainingHealth(parallel, clip)
    single = Oracle(oracle, loss, truth, compute_dtype, recorder.forbidden)
    start = Start(this, parallel, inputs[0].full, digests)
    options = ParameterOptions(param_layouts, names, load, has_masters=True)
    start.pair(single, trainer.params, options)
    weights, reference = start.weights, start.reference
    of_weights = weights.subjects(Kind.WEIGHT, Kind.GRADIENT, Kind.UPDATE)
    updates = reference.updates = Updates(weights.oracle, optimizer, clip, scheduler)
    may_draw, idle_state = this.group.on_root(updates.traits, OptimizerTraits)
    this.overrides.require_matches([LOSS, NORM, *of_weights, *starmap(optimizer_state, idle_state)])
    stepping = StepRecording(Replaying(choices=False), idle_state)
    stepping.draws.is_needed = may_draw
    if isinstance(trainer, ModuleTrainer):
        with stepping.draws.listening():
            _build_optimizer(
                trainer, weights, optimizer, parallel_optimizer, parallel_scheduler or scheduler
            )
    loop = Loop(this.group, this.replaying, stepping, trainer, weights, accumulate, loss_layout)
    this.group.on_root(lambda: _require_scalar(start.probe(loop.current, True)))
    this.replaying.begin(this.group, reference.replay.is_needed)
    updates.initial_state = loop.initial_state()

    def train(loop: Loop, batches: Iterable[LocalInputs]) -> list[StepInfo]:
        __tracebackhide__ = True
        for batch in batches:
            step = CheckStep(partial(loop.observe, batch), partial(loop.server, batch))
            health.note(this.verify(step, reference), weights.oracle)
        return loop.infos

    def train_resumed(trainer: Trainer, done: int) -> list[StepInfo]:
        __tracebackhide__ = True
        paired = weights.on(this.group, trainer.params())
        again = Loop(
            this.group, this.replaying, stepping, trainer, paired, accumulate, loss_layout, done
        )
        saved, loaded = loop.current, again.current
        this.settle(lambda: compare_restored(saved, loaded, reference.followed, this.overrides))
        return train(again, map(given, range(len(listed) // 2, len(listed))))

    if resume is None:
        infos = train(loop, inputs)
        start.leave()
    else:
        infos = train(loop, inputs[: len(inputs) // 2])
        resumed = Resumption.by(resume, trainer, scheduler, parallel_scheduler)
        infos = infos + resumed.train(this, partial(train_resumed, done=len(infos)))
    this.settle(lambda: _skips(infos))
    this.conclude(lambda: [*health.warnings(weights, this.outcomes), *reference.replay.warnings])
    return infos


def _build_optimizer(
    trainer: ModuleTrainer,
    weights: Parameters,
    shared: OptimizerFactory,
    own: OptimizerFactory | None,
    make_scheduler: SchedulerFactory | None,
) -> None:
    """Build the ranks' optimizer with the oracle's names, so that one factory serves both."""
    trainer.module.zero_grad()
    named = {
        oracle_name(name, weights.oracle.parameters, weights.names) or name: weight
        for name, weight in trainer.module.named_parameters()
    }
    trainer.optimizer = build(shared, named) if own is None else own(NamedParameters(named))
    held = {
        id(w) for group in getattr(trainer.optimizer, "param_groups", ()) for w in group["params"]
    }
    if held and held <= set(map(id, weights.oracle.parameters.values())) - set(
        map(id, named.values())
    ):
        raise UsageError(
            "parallel_optimizer= holds the oracle's parameters, not the parallel side's"
        )
    trainer.scheduler = make_scheduler and build_scheduler(make_scheduler, trainer.optimizer)


def _skips(infos: Sequence[StepInfo]) -> Iterator[Outcome]:
    """Allow a loss scale to skip the first steps while it settles, and later a rare one."""
    skipped = [info.skipped for info in infos]
    if all(skipped):
        yield Outcome.failure(WEIGHTS, Finding(Cause.BLIND, [Claim.ALL_SKIPPED()]))
        return
    later = skipped[skipped.index(False) :]
    if skipped[-2:] == [True, True] or (sum(later) >= 2 and 4 * sum(later) >= len(later)):
        words = (
            f"{sum(skipped)} of {len(skipped)} steps were skipped, and the run keeps skipping. "
            "Are its gradients NaN for another reason than the loss scale?"
        )
        yield Outcome.noted(WEIGHTS, "weak", words)


def _is_trainer(parallel: Any) -> bool:
    return all(callable(getattr(parallel, method, None)) for method in Trainer.__abstractmethods__)


def _validate(
    oracle: Any, batches: list[Any], accumulate: Any, clip: Any, parallel_clip: Any
) -> None:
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
    if not batches:
        raise UsageError("batches must be a list with one full batch for each step")


def _validate_factories(
    steps: int,
    resume: Any,
    optimizer: Any,
    parallel_optimizer: Any,
    scheduler: Any,
    parallel_scheduler: Any,
) -> None:
    examples = {
        "optimizer": (optimizer, "lambda parameters: Adam(parameters)"),
        "parallel_optimizer": (parallel_optimizer, "lambda _: optimizer"),
        "scheduler": (scheduler, "lambda optimizer: StepLR(optimizer, 1)"),
        "parallel_scheduler": (parallel_scheduler, "lambda _: scheduler"),
        "resume": (resume, "lambda model, optimizer: (model, optimizer)"),
    }
    for option, (value, example) in examples.items():
        if value is not None and not callable(value):
            raise UsageError(
                f"{option}= takes a function, as {option}={example}, not a {type(value).__name__}"
            )
    if parallel_scheduler is not None and scheduler is None:
        raise UsageError("parallel_scheduler= needs scheduler=, the oracle's")
    if resume is not None and steps < 2:
        raise UsageError("resume= comes between two steps: give 2 or more batches")


def _require_scalar(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.dim():
        raise UsageError("loss(model, batch) must return a scalar tensor")
