"""The run on the ranks. It is made again where it shows that the script needs other treatment."""

from __future__ import annotations

from parcheck.script.recording import Habit, RunOptions
from parcheck.script.runs import ScriptRun, ScriptRunner

_WHOLE = RunOptions(ends_epoch=True)


def first_run(runner: ScriptRunner) -> ScriptRun:
    """Run the script until it takes steps, and leave `runner` set up for all later runs."""
    world = runner.request.world
    what = f"on {world} ranks" if world > 1 else "as it is"
    run = runner.run(what, _WHOLE, on_ranks=True)
    if run.shows(Habit.SPAWNS) and not runner.spawns:
        runner.spawns = True
        if not run.has_stepped and any(each.refusal for each in run.recordings):
            run = runner.run(f"{what}, told that it has a GPU for each", _WHOLE, on_ranks=True)
    run = _or_inference(runner, run, what)
    if not run.has_stepped and run.shows(Habit.ASKS_FOR_GPUS):
        runner.pretend_gpus, runner.infers = True, False
        run = runner.run(f"{what}, told that it has GPUs", _WHOLE, on_ranks=True)
        run = _or_inference(runner, run, what)

    has_hashes = world > 1 and run.has_stepped and run.shows(Habit.HASHES)
    runner.steps_unseen |= run.shows(Habit.STEPS_BESIDE)
    reasons = {
        "with a hash seed for each": has_hashes,
        "for the gradients that no optimizer has": run.shows(Habit.STEPS_BESIDE),
        # Not all ranks end an epoch where one loads for all, and the others count steps.
        "for the steps alone": run.is_ending_partial,
    }
    has_failed = run.failure and not run.is_ending_partial
    if not has_failed and (how := next(filter(reasons.get, reasons), None)):
        options = RunOptions(ends_epoch=not run.is_ending_partial, own_hashes=has_hashes)
        run = runner.run(f"{what}, {how}", options, on_ranks=True)
    return run


def _or_inference(runner: ScriptRunner, run: ScriptRun, what: str) -> ScriptRun:
    """A script that ends with no optimizer and no backward pass has its outputs compared."""
    has_refused = any(each.refusal for each in run.recordings)
    if run.failure or has_refused or run.has_stepped or run.shows(Habit.TRAINS):
        return run
    runner.infers = True
    return runner.run(f"{what}, for its model's outputs", RunOptions(), on_ranks=True)
