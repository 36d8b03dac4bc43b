"""The script's runs at one rank. Whatever goes wrong in one leaves no verdict."""

from __future__ import annotations

from functools import cache

from parcheck.errors import CannotTell, Reason
from parcheck.launch.failure import Failure
from parcheck.script.recording import Plan, PlannedStep, RunOptions, ScriptRecording, State
from parcheck.script.runs import ScriptRunner

_FIXED_SIZE = (
    "If it needs batches of a fixed size, give --one-rank-args with which one rank's batch is as "
    "large as all the ranks' together."
)


class OneRank:
    def __init__(self, runner: ScriptRunner):
        self._runner, self.steps = runner, runner.request.steps
        self.where = "as the oracle" if runner.request.is_change else "at one rank"
        self.with_another_seed = cache(self._with_another_seed)
        self.short_epochs: list[tuple[int, int]] = []  # where the ranks have been given theirs

    def on_own_data(self, how: str, steps: int = 0) -> ScriptRecording:
        advice = "If it needs other arguments there, give them with --one-rank-args."
        may_have_same_bits = self._runner.request.world == 1
        options = RunOptions(steps, data_only=not may_have_same_bits, tries_collator=True)
        return self._run(how, advice, options)

    def failure(self) -> Failure | None:
        return self._runner.run(self.where, RunOptions(data_only=True)).failure

    def past_an_epoch(self) -> ScriptRecording | None:
        """Run the script to the end of an epoch as the ranks were, if it gets through that."""
        options = RunOptions(data_only=True, ends_epoch=True, short_epochs=self.short_epochs)
        ending = self._runner.run(f"{self.where}, to the end of an epoch", options).ending
        return ending.recordings[0] if ending and not ending.failure else None

    def with_state(self, state: State) -> ScriptRecording:
        """Take one step on its own data, with these weights or buffers in place of its own."""
        plan = Plan([PlannedStep([], [state], [], [])], "float32", gradients_only=True)
        return self._run("with another rank's buffer", "", RunOptions(steps=1, plan=plan))

    def _with_another_seed(self) -> ScriptRecording:
        advice = "That run shows which of its first weights are random."
        steps = 0 if self._runner.request.world == 1 else 1  # where its data is compared too
        options = RunOptions(steps, data_only=True, another_seed=True)
        return self._run("with another seed", advice, options)

    def trying(self, plan: Plan) -> ScriptRecording:
        """Have the script take as many of a plan's steps as it will, for their forward passes."""
        options = RunOptions(len(plan.steps), data_only=True, plan=plan)
        return self._run("trying layouts", _FIXED_SIZE, options)

    def following(
        self, how: str, plan: Plan, steps: int = 0, traced: tuple[int, int] | None = None
    ) -> ScriptRecording:
        """Have the script follow a plan: through all its steps, or `steps` of each optimizer."""
        count = len(plan.steps) if plan.cut_after else steps
        options = RunOptions(count, plan=plan, traced=traced, damping=plan.damping)
        recording = self._run(how, _FIXED_SIZE, options)
        taken = [len(step.microbatches) for step in recording.steps]
        planned = [len(step.arguments) for step in plan.steps]
        if taken[: len(planned)] != planned[: len(taken) if steps else None]:
            raise CannotTell(
                Reason.UNJOINABLE_BATCHES,
                f"one rank's steps take {taken} micro-batches, and the ranks' data makes "
                f"{planned}. Give --one-rank-args with which it takes as many steps, each of equal "
                "size.",
            )
        return recording

    def _run(self, how: str, advice: str, options: RunOptions) -> ScriptRecording:
        run = self._runner.run(f"{self.where}, {how}", options)
        run.raise_refusal()
        if run.failure or not run.recordings[0].steps:
            what = "fails" if run.failure else "takes no step"
            raise CannotTell(
                Reason.FAILS_AT_ONE_RANK,
                f"the script {what} {self.where}, {how}. {advice}",
                run.failure.text if run.failure else run.last_words(),
            )
        return run.recordings[0]
