"""resume=: the user saves and loads midway, perhaps on fewer ranks. The oracle runs straight on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parcheck.channel import among
from parcheck.checks.group import Group
from parcheck.checks.pipeline import Check
from parcheck.checks.trainer import ModuleTrainer, StepInfo, Trainer
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import UsageError
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, Subject
from parcheck.layouts import Grid, Placement
from parcheck.oracle.following import FollowedState
from parcheck.oracle.optimizers import SchedulerFactory, coming_rates
from parcheck.results import Cause, Kind
from parcheck.verify.overrides import Overrides


@dataclass
class Resumption:
    """The parallel side after `resume=`, with the rates that were to come before and after it."""

    trainer: Trainer | None  # None on a rank that is left out
    rates: Sequence[list[float]] = ()
    restored: Sequence[list[float]] = ()

    @classmethod
    def by(
        cls,
        resume: Callable[..., Any],
        trainer: Trainer,
        scheduler: SchedulerFactory | None,
        own_scheduler: SchedulerFactory | None,
    ) -> Resumption:
        if not isinstance(trainer, ModuleTrainer):
            return cls(resume(trainer))
        rates = coming_rates(trainer.scheduler, trainer.optimizer)
        if not trainer.resume(resume, own_scheduler or scheduler, not own_scheduler):
            return cls(None)
        return cls(trainer, rates, coming_rates(trainer.scheduler, trainer.optimizer))

    def train(self, this: Check, train: Callable[[Trainer], list[StepInfo]]) -> list[StepInfo]:
        """Take the later steps on the ranks that go on. The others wait for their result."""
        __tracebackhide__ = True
        whole, first, trainer = this.group, len(this.outcomes), self.trainer
        this.group = _remaining(whole, trainer is not None) or whole
        infos = whole.on_each(lambda: [] if trainer is None else train(trainer))[0]
        this.group = whole
        this.settle(lambda: _after_resume(self.rates, self.restored, this.outcomes[first:]))
        return [StepInfo(*info) for info in infos]


def _remaining(group: Group, stays: bool) -> Group | None:
    """Group the ranks that go on after a resume; None on one that does not."""
    staying = group.channel.all_gather(stays)
    if all(staying):
        return group
    if not staying[0] or len(group.grid.names) > 1:
        raise UsageError(
            "resume= returned None on some ranks, which leaves them out. That needs a mesh of one "
            "axis, and its first rank must go on"
        )
    ranks = tuple(rank for rank, goes_on in zip(group.grid.ranks, staying, strict=True) if goes_on)
    return Group(Grid(group.grid.names, (len(ranks),), ranks), among(ranks)) if stays else None


def compare_restored(
    saved: Mapping[Subject, Sharded],
    loaded: Mapping[Subject, Sharded],
    followed: FollowedState,
    overrides: Overrides,
) -> Iterator[Outcome]:
    """Require what was loaded to be what was saved, since the next step starts from it."""
    fulls = {
        s: each.full() for s, each in saved.items() if s.kind == Kind.WEIGHT and not each.misfit()
    }
    fulls |= {Subject(Kind.BUFFER, name): full for name, full in followed.buffers(saved).items()}
    buffers = followed.placed(loaded)
    for subject, full in fulls.items():
        sharded = buffers.get(subject.of) if subject.kind == Kind.BUFFER else loaded[subject]
        if sharded is None:
            whole = [Placement(tuple(full.shape))] * len(loaded[subject].grid)
            sharded = replace(loaded[subject], layout="Replicate()", placements=whole)
        if not overrides.ignores(subject):
            sharded = replace(
                sharded, subject=Subject(Kind.RESUMED, f"{subject.name} after resume")
            )
            partials = max(placement.partials for placement in sharded.placements)
            baseline = Baseline(full, sharded.dtype if partials > 1 else None, partials)
            yield Outcome.of(Case.judged(sharded, baseline))


def _after_resume(
    rates: Sequence[list[float]], restored: Sequence[list[float]], later: Sequence[Outcome]
) -> Iterator[Outcome]:
    """Look for what the steps since, which have passed, could not show."""
    for ahead, (old, new) in enumerate(zip(rates, restored, strict=False)):
        if len(old) == len(new) and not np.allclose(new, old, rtol=1e-6, atol=0):
            fact = Claim.SCHEDULE_LOST(ahead=ahead, new=new, old=old)
            subject = Subject(Kind.RESUMED, "schedule after resume")
            yield Outcome.failure(subject, Finding(Cause.WRONG_UPDATE, [fact]))
            return
    if not any(each.record.kind == Kind.UPDATE and each.is_evidence for each in later):
        words = "no step after the resume changed a weight, so the optimizer's state is not tested."
        yield Outcome.noted(Subject(Kind.RESUMED, "the optimizer after resume"), "weak", words)
