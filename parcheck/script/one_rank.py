"""The script's runs at one rank. Whatever goes wrong in one leaves no verdict."""

from __future__ import annotations

from typing import Any

from parcheck.script import CannotTell, quoted
from parcheck.script.recording import Plan, ScriptRecording
from parcheck.script.runs import ScriptRunner


class OneRank:
    def __init__(self, runner: ScriptRunner):
        self._runner = runner

    def on_own_data(self, how: str, steps: int = 0) -> ScriptRecording:
        advice = "If it needs other arguments there, give them with --one-rank-args."
        return self._run(how, steps, advice, data_only=True)

    def with_another_seed(self) -> ScriptRecording:
        advice = "That run shows which of its first weights are random."
        return self._run("with another seed", 1, advice, data_only=True, another_seed=True)

    def following(self, how: str, plan: Plan, steps: int = 0) -> ScriptRecording:
        """For the plan's steps, or for `steps` of each optimizer."""
        advice = (
            "If it needs batches of a fixed size, give --one-rank-args with which one rank's batch "
            "is as large as all the ranks' together."
        )
        recording = self._run(how, steps, advice, plan=plan)
        taken = [len(step.microbatches) for step in recording.steps]
        dealt = [len(step.arguments) for step in plan.steps]
        if taken[: len(dealt)] != dealt[: len(taken) if steps else None]:
            raise CannotTell(
                f"one rank's steps take {taken} micro-batches, and the ranks' data makes {dealt}. "
                "Give --one-rank-args with which it takes as many steps, each of equal size."
            )
        return recording

    def _run(self, how: str, steps: int, advice: str, **options: Any) -> ScriptRecording:
        run = self._runner.run(f"at one rank, {how}", steps=steps, **options)
        if run.refusal:
            raise CannotTell(run.refusal)
        if run.failure or not run.recordings[0].steps:
            what = "fails" if run.failure else "takes no step"
            details = quoted(run.failure.text if run.failure else run.last_words())
            raise CannotTell(f"the script {what} at one rank, {how}. {advice}{details}")
        return run.recordings[0]
