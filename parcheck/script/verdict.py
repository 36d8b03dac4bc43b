"""The runs that it takes to reach a verdict on a script, in their order."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from parcheck.judge.case import Subject
from parcheck.judge.outcome import Outcome
from parcheck.launch.failure import Failure, name_ranks
from parcheck.results import Comparison
from parcheck.script import CannotTell, causes, samples, structure
from parcheck.script.baselines import Baselines
from parcheck.script.causes import Difference
from parcheck.script.comparison import StepComparison
from parcheck.script.dealing import Dealer, draws, microbatches
from parcheck.script.findings import Findings
from parcheck.script.recording import ASKED_FOR_GPUS, CHOSE, NO_STEP, Plan, Recording
from parcheck.script.runs import Run, Runner
from parcheck.script.schedule import compare_rates
from parcheck.script.store import Store

_TIPPED = 0.05  # the largest relative error that a tipped choice is asked to explain
_MOST_REPLICAS_RUN_ALONE = 8
# Jitter of one rounding leaves many float32 sums as they were, where another order would not.
# 16-bit sums are kept in float32, and have no precision to spare.
_FLOAT32_JITTER = 4
_WHOLE_STORY = ("scaled", "missing-reduction", "non-finite")  # causes that need no further runs
_CONTROL_SLACK = 2.0  # of the error allowed, as a control gets no second opinion
_ONE_RANK_ARGS = "If it needs other arguments there, give them with --one-rank-args."


def reach(runner: Runner, findings: Findings, device: str) -> None:
    """Fill in `findings`, or raise CannotTell."""
    try:
        _Verdict(runner, findings, device).reach()
    except Undealt as reason:
        if not reason.maker or runner.request.batches:
            raise
        runner.request.batches, findings.comparisons = reason.maker, []
        _Verdict(runner, findings, device).reach()


class _Verdict:
    def __init__(self, runner: Runner, findings: Findings, device: str):
        self._runner, self._request, self._findings = runner, runner.request, findings
        self._store = Store(runner.store, runner.most_bytes)
        self._device = torch.device(device)

    def reach(self) -> None:
        run = self._on_ranks()
        self._ranks = run.recordings
        self._findings.notes = list(dict.fromkeys(n for rank in self._ranks for n in rank.notes))
        self._findings.notes += run.attempt.warnings
        if run.refusal:
            raise CannotTell(run.refusal)
        if run.failure:
            return self._failed(run.failure)
        structure.refuse_pipeline(self._ranks)
        if not any(rank.steps for rank in self._ranks):
            raise CannotTell(f"{NO_STEP}{_quoted(run.last_words())}")
        self._findings.steps = len(self._ranks[0].steps)
        self._own = self._at_one_rank("on its own data", data_only=True)
        structure.refuse_unpaired(self._ranks, self._own)
        if self._settle(list(structure.compare_start(self._ranks, self._own, self._store))):
            self._compare()

    def _on_ranks(self) -> Run:
        what = f"on {self._request.world} ranks"
        run = self._runner.run(what, on_ranks=True)
        has_trained = any(rank.steps for rank in run.recordings)
        if not has_trained and any(ASKED_FOR_GPUS in rank.seen for rank in run.recordings):
            self._runner.pretend_gpus = True
            return self._runner.run(f"{what}, told that it has GPUs", on_ranks=True)
        return run

    def _failed(self, failure: Failure) -> None:
        """A script that fails in the same way at one rank has no fault of parallelism."""
        if failure.unraised is None or failure.cause == "crash":
            alone = self._runner.run("at one rank", data_only=True).failure
            if alone and _ending(alone) == _ending(failure):
                raise CannotTell(f"the script fails at one rank too:{_quoted(alone.text)}")
        self._findings.failure = failure

    def _at_one_rank(self, how: str, steps: int = 0, **options: Any) -> Recording:
        run = self._runner.run(f"at one rank, {how}", steps=steps, **options)
        if run.refusal:
            raise CannotTell(run.refusal)
        if run.failure or not run.recordings[0].steps:
            what = "fails" if run.failure else "takes no step"
            details = _quoted(run.failure.text if run.failure else run.last_words())
            advice = (
                _ONE_RANK_ARGS
                if "plan" not in options
                else (
                    "If it needs batches of a fixed size, give --one-rank-args with which one "
                    "rank's batch is as large as all the ranks' together."
                )
            )
            raise CannotTell(f"the script {what} at one rank, {how}. {advice}{details}")
        return run.recordings[0]

    def _follow(self, how: str, plan: Plan, steps: int = 0) -> Recording:
        recording = self._at_one_rank(how, steps, plan=plan)
        taken = [len(step.microbatches) for step in recording.steps]
        dealt = [len(step.arguments) for step in plan.steps]
        if not taken or taken[: len(dealt)] != dealt[: len(taken) if steps else None]:
            raise CannotTell(
                f"one rank's steps take {taken} micro-batches, and the ranks' data makes {dealt}. "
                "Give --one-rank-args with which it takes as many steps, each of equal size."
            )
        return recording

    def _settle(self, outcomes: Sequence[Outcome]) -> bool:
        """Record them, and say whether all is well so far."""
        self._findings.comparisons += [outcome.record for outcome in outcomes]
        if any(outcome.failed for outcome in outcomes):
            self._findings.difference = Difference.explained(outcomes)
        return self._findings.difference is None

    def _compare(self) -> None:
        ranks, findings = self._ranks, self._findings
        self._dealer = dealer = Dealer(ranks, self._own, self._store)

        def read_on(steps: int) -> Recording:
            return self._at_one_rank("reading as many samples", steps, data_only=True)

        if not self._settle([samples.compare_samples(ranks, dealer, self._store, read_on)]):
            return
        self._plan = dealer.plan()
        findings.dtype, findings.data = self._plan.dtype, self._describe_data()
        self._batch_norms = ranks[0].batch_norms if len(dealer.replicas) > 1 else []
        self._set_baselines(self._request.local_batch_norm)
        for step in range(findings.steps):
            if not self._step(step):
                return
        truth, source = self._baselines.truth, self._request.source()
        rates = compare_rates(ranks, truth, self._own, dealer.growth != 1, source)
        findings.notes += filter(None, [rates.record.note])
        if self._settle([rates]):
            _refuse_blind(findings.comparisons)

    def _set_baselines(self, local_batch_norm: bool) -> None:
        self._plan = plan = replace(self._plan, local_batch_norm=local_batch_norm)

        dtype = getattr(torch, plan.dtype)
        roundings = _FLOAT32_JITTER if dtype.itemsize > 2 else 1

        def follow(seed: int | None, size: int) -> Recording:
            how = "on the ranks' weights and data" + ", jittered" * (seed is not None)
            jitter = {"jitter_seed": seed, "jitter_size": size * roundings}
            return self._follow(
                how, replace(plan, gradients_only=bool(seed or size != 1), **jitter)
            )

        terms = len(self._ranks) * len(self._ranks[0].steps[0].microbatches)
        self._baselines = Baselines(follow, self._store, dtype, terms, self._device)

    def _outcomes(self, step: int) -> list[Outcome]:
        unpaired = {}
        if len(self._plan.steps[step].arguments) != len(self._ranks[0].steps[step].microbatches):
            unpaired[""] = "one rank updates it in more micro-batches than each of the ranks"
        if self._plan.local_batch_norm:
            unpaired |= {
                f"{name}.": "each rank has its own statistics" for name in self._batch_norms
            }
        return StepComparison(self._ranks, step, self._baselines, self._store).outcomes(unpaired)

    def _step(self, step: int) -> bool:
        outcomes = self._outcomes(step)
        if self._may_have_tipped(outcomes):
            self._baselines.allows_ties = True
            outcomes = self._outcomes(step)
            if not _failures(outcomes):
                self._findings.notes.append("A ReLU or top-k near a tie was allowed to tip.")
        if _failures(outcomes) and self._batch_norms and not self._plan.local_batch_norm:
            self._set_baselines(local_batch_norm=True)
            if not _failures(by_rank := self._outcomes(step)):
                self._settle(outcomes)
                self._blame_batch_norm()
                return False
            outcomes = by_rank
        if any(each.record.kind in ("gradient", "buffer") for each in _failures(outcomes)):
            self._refuse_unfair(step, outcomes)
        if not self._settle(outcomes) and self._findings.difference:
            self._find_cause(self._findings.difference, step)
        return self._findings.difference is None

    def _may_have_tipped(self, outcomes: Sequence[Outcome]) -> bool:
        cases = [each.case for each in _failures(outcomes) if each.record.kind == "gradient"]
        return (
            bool(cases)
            and CHOSE in self._own.seen
            and self._plan.dtype in ("float32", "float64")  # in 16 bits any jitter tips many
            and not self._baselines.allows_ties
            and all(case and case.measure.error < _TIPPED * case.baseline.size for case in cases)
        )

    def _refuse_unfair(self, step: int, outcomes: Sequence[Outcome]) -> None:
        """A difference counts only if one rank's gradients depend on nothing but what it is dealt.

        So it is dealt a later step in place of the first, and must get that step's gradients again.
        """
        if any(causes.copies_differ(each.case) for each in _failures(outcomes)):
            return
        count, dealer = self._findings.steps, self._dealer
        period = max(1, count // self._request.steps)  # several optimizers take turns
        if period >= count or samples.has_own_data(self._ranks, self._own, self._store):
            period = 0
        order = range(period, min(count, period + (period or count)))
        plan = dealer.plan(order, extra_padding=int(dealer.has_padded))
        plan.reseed = plan.gradients_only = True
        plan.local_batch_norm = self._plan.local_batch_norm
        again = self._follow("once more, as a control", plan, 1)
        for name in StepComparison(self._ranks, period, self._baselines, self._store).names:
            subject = Subject("gradient", name)
            baseline = self._baselines.of(period, subject)
            value = self._baselines.value(again, 0, subject)
            if baseline.measure(value).used > _CONTROL_SLACK:
                raise Undealt(self._maker(), dealer.has_padded)
        self._refuse_fixed_divisor(outcomes)

    def _maker(self) -> str:
        makers = {a.maker for each in microbatches(self._own) for a in each.arguments[:1]}
        return makers.pop() if len(makers) == 1 and not self._dealer.uses_draws else ""

    def _refuse_fixed_divisor(self, outcomes: Sequence[Outcome]) -> None:
        """A loss that is divided by the batch size as a constant is wrong on a larger batch."""
        first = samples.samples(self._own.steps[0].microbatches[0])
        rows = first.shape[0] if first else 1
        is_sum = outcomes[0].record.layout.startswith("the sum") and not outcomes[0].failed
        fixed = set(self._own.divisors) & set(self._baselines.truth.divisors)
        if self._dealer.growth != 1 and is_sum and any(d > 1 and not d % rows for d in fixed):
            raise CannotTell(
                "the loss is divided by a fixed batch size, so one rank cannot take the ranks' "
                "batches together. Give --one-rank-args with a batch as large as all of theirs."
            )

    def _blame_batch_norm(self) -> None:
        assert self._findings.difference is not None
        words = (
            "BatchNorm takes its statistics from each rank's own samples, and all else matches. "
            "Use SyncBatchNorm, or accept it with --local-batch-norm."
        )
        self._findings.difference.blame("local-statistic", words)
        self._findings.difference.begins_in_forward(self._batch_norms[0])

    def _find_cause(self, difference: Difference, step: int) -> None:
        baselines, dealer = self._baselines, self._dealer
        if (case := difference.gradient) is None:
            return
        dtype = getattr(torch, self._plan.dtype)
        forward = causes.first_wrong_module(self._ranks, step, baselines, dtype)
        forward = None if dealer.has_padded else forward

        def alone() -> list[Recording]:
            plans = (dealer.plan(range(step + 1), only=rank) for rank in dealer.replicas)
            plans = (replace(plan, gradients_only=True) for plan in plans)
            return [self._follow("on one replica's data", plan, step + 1) for plan in plans]

        if words := causes.clipping_by_hand(case, self._ranks, step, baselines.truth):
            return difference.blame("clipping", words)
        if peers := samples.split_with_other_data(self._ranks):
            words = f"{name_ranks(peers)} share one model's layers, but read different batches."
            return difference.blame("different-samples", f"{words} Give them the same.")
        if (
            difference.leading.record.cause not in _WHOLE_STORY
            and 1 < len(dealer.replicas) <= _MOST_REPLICAS_RUN_ALONE
            and causes.is_mean_of_replicas(case, step, baselines, alone)
        ):
            self._refuse_other_axis(forward)
            words = (
                "it is the mean of what each rank's batch gives alone, and not what they give "
                "together. Reduce sums and counts (of tokens, say) over the ranks, then divide."
            )
            difference.blame("local-statistic", words)
        if forward is not None:
            difference.begins_in_forward(forward)
        elif len(difference.gradients) < len(structure.trained(baselines.truth)):
            difference.begins_in_backward(list(baselines.truth.steps[step].activations))

    def _refuse_other_axis(self, forward: str | None) -> None:
        """Joining along the sequence looks like a module that mixes samples."""
        draw = next(iter(draws(self._ranks[0].steps[0])), None)
        sizes = (
            [len(t) for t in map(self._store.get, draw.tensors.values()) if t.dim()] if draw else []
        )
        if forward is not None and not (draw and sizes[:1] == [draw.batch_size]):
            raise CannotTell(
                f"{forward or 'the model'} mixes the rows of its input, so either it takes a "
                "statistic of the batch or the batch is not the first dimension. If it is not, "
                "name a function that returns it first with --batches module:function."
            )

    def _describe_data(self) -> str:
        dealer, plan = self._dealer, self._plan
        source = f"{self._request.batches}" if self._request.batches else "the DataLoader"
        count = len(plan.steps[0].arguments)
        sources = [source] * dealer.uses_draws
        sources += ["the arguments of the model and the loss"] * any(plan.steps[0].arguments)
        return (
            f"from {' and '.join(sources)}: {dealer.rows} samples a step from "
            f"{name_ranks(dealer.replicas)}, {'padded and ' * dealer.has_padded}"
            f"given to one rank in {count} micro-batch{'es' * (count > 1)}"
        )


class Undealt(CannotTell):
    """One rank uses data of its own. `maker` is the function that its batches seem to come from."""

    def __init__(self, maker: str, has_padded: bool):
        super().__init__(
            "the gradients differ, but at one rank they depend on more than the weights and data "
            "that it was dealt: on "
            + "how far a batch is padded, "
            * has_padded
            + "a count taken from its own batch, Python's or NumPy's random numbers, or the step. "
            "Name the function that makes the batches with --batches module:function."
        )
        self.maker = maker


def _failures(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.failed]


def _refuse_blind(comparisons: Sequence[Comparison]) -> None:
    def sharp(kind: str) -> list[Comparison]:
        return [c for c in comparisons if c.kind == kind and c.verdict == "pass" and c.detects]

    if not sharp("gradient"):
        raise CannotTell("every gradient is zero, or no larger than its rounding. Check the loss.")
    if not sharp("update"):
        raise CannotTell(
            "the gradients match, but no update is larger than the weights' rounding. Raise "
            "--steps past the start of the warm-up, or raise the learning rate."
        )


def _ending(failure: Failure) -> tuple[str, ...]:
    """How and where the first rank failed."""
    first = next(
        (rank for rank in failure.ranks if rank.ending not in ("waiting", "finished")), None
    )
    return (first.ending, first.stack) if first else ()


def _quoted(text: str) -> str:
    return "\n\n" + textwrap.indent(text, "    ") if text else ""
