"""The script's runs at one rank. Whatever goes wrong in one leaves no verdict."""

from __future__ import annotations

from parcheck.errors import CannotTell, Reason
from parcheck.script.recording import Plan, RunOptions, ScriptRecording
from parcheck.script.runs import ScriptRunner


class OneRank:
    def __init__(self, runner: ScriptRunner):
        self._runner, self.steps = runner, runner.request.steps

    def on_own_data(self, how: str, steps: int = 0) -> ScriptRecording:
        advice = "If it needs other arguments there, give them with --one-rank-args."
        return self._run(how, advice, RunOptions(steps, data_only=True))

    def with_another_seed(self) -> ScriptRecording:
        advice = "That run shows which of its first weights are random."
        options = RunOptions(steps=1, data_only=True, another_seed=True)
        return self._run("with another seed", advice, options)

    def following(
        self, how: str, plan: Plan, steps: int = 0, traced: tuple[int, int] | None = None
    ) -> ScriptRecording:
        """Have the script follow a plan: through all its steps, or `steps` of each optimizer."""
        advice = (
            "If it needs batches of a fixed size, give --one-rank-args with which one rank's batch "
            "is as large as all the ranks' together."
        )
        recording = self._run(how, advice, RunOptions(steps, plan=plan, traced=traced))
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
        run = self._runner.run(f"at one rank, {how}", options)
        run.raise_refusal()
        if run.failure or not run.recordings[0].steps:
            what = "fails" if run.failure else "takes no step"
            raise CannotTell(
                Reason.FAILS_AT_ONE_RANK,
                f"the script {what} at one rank, {how}. {advice}",
                run.failure.text if run.failure else run.last_words(),
            )
        return run.recordings[0]
