"""What a replay means for the verdict: draws that it could not match, and those that were wrong."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import AFTER_THE_PASS
from parcheck.core.outcome import Outcome, failures
from parcheck.errors import UsageError
from parcheck.judge.case import Subject
from parcheck.oracle.replay.deviations import Deviation, Unmatched
from parcheck.oracle.replay.settling import Replay
from parcheck.results import Cause, Kind

_DRAWS = Subject(Kind.DRAW, "randomness")
_CAUSES = {"draw": Cause.WRONG_DRAW, "replicas": Cause.REPLICAS_DIFFER}
_UNMATCHED_DRAW = (
    "{} matches no draw of the ranks by its values, so the two sides cannot be compared. "
    "Draw with the same function of torch on both sides, outside compiled code and custom "
    "kernels; or set dropout to 0, call .eval(), or pass the random values in as inputs"
)
_UNMATCHED_IN_STEP = (
    "{} matches no draw of the ranks' optimizer, so the updates cannot be compared. Draw with the "
    "same function of torch on both sides, in the same order and outside compiled code"
)
_UNMATCHED_DROPOUT = (
    "{} matches no draw of the ranks by its values, so the check was made with dropout "
    "off on both sides, and dropout itself is unchecked. Apply it to the same values on both "
    "sides, or set it to 0. In training, that batch was taken twice, as one more step."
)
_UNMATCHED_CHOICE = (
    "{} matches nothing on the ranks by its values, so the result passes only with the "
    "oracle's own flips counted as noise, which hides bugs. Make the choice with the same "
    "function of torch on both sides, outside compiled code, or test in float32."
)


class RepeatWithoutDropout(Exception):
    """The step cannot be judged with dropout on, so the ranks must take it again."""


class ReplayReview:
    """Lives on the root, for all the steps of one check."""

    def __init__(self) -> None:
        self.is_needed = False  # the oracle draws or chooses, so the ranks must record
        self.warnings: list[str] = []
        self._lost_dropout: Unmatched | None = None

    @property
    def has_dropout(self) -> bool:
        return self._lost_dropout is None

    def require_matched(self, replay: Replay, failed: bool, on_repeat: Callable[[], None]) -> None:
        """Raise if a draw of the oracle's that matters was not found among the ranks'."""
        if obstacle := replay.obstacle(failed):
            if not (obstacle.is_dropout and self.is_needed and self.has_dropout):
                raise UsageError(_UNMATCHED_DRAW.format(obstacle))
            on_repeat()
            self._lost_dropout = obstacle
            raise RepeatWithoutDropout
        if failed and self._lost_dropout and replay.may_still_drop:
            raise UsageError(_UNMATCHED_DRAW.format(self._lost_dropout))

    def unmatched_choice(self, replay: Replay) -> str:
        """Describe a choice that the oracle had to make alone, if nothing else went astray."""
        if replay.unmatched_choices and not _deviations(replay):
            return _UNMATCHED_CHOICE.format(replay.unmatched_choices[0])
        return ""

    def amend(self, replay: Replay, outcomes: list[Outcome]) -> list[Outcome]:
        """Blame the failures on a wrong draw, and call a pass without dropout weak."""
        self.warnings = self.warnings or replay.pool.warnings
        lost, deviations = self._lost_dropout, _deviations(replay)
        is_pass_right = all(each.record.kind in AFTER_THE_PASS for each in failures(outcomes))
        if lost and is_pass_right and not lost.is_guess:
            # The values were lost with dropout on and are found without: an extra one changed them.
            extra = [each for each in deviations if each.kind == "extra"]
            deviations[:0] = [replace(each, kind="draw", decisive=True) for each in extra]
        if deviations and deviations[0].kind in _CAUSES:
            outcomes = _blamed(outcomes, deviations[0])
        if lost and not failures(outcomes):
            outcomes.append(Outcome.noted(_DRAWS, "weak", _UNMATCHED_DROPOUT.format(lost)))
        return outcomes


def amend_step(replay: Replay, outcomes: list[Outcome]) -> list[Outcome]:
    """Blame an optimizer's wrong draw. One that was not found is left out, if that passes."""
    if failures(outcomes) and (obstacle := replay.obstacle(failed=True)):
        raise UsageError(_UNMATCHED_IN_STEP.format(obstacle))
    deviations = _deviations(replay)
    if deviations and deviations[0].kind in _CAUSES:
        return _blamed(outcomes, deviations[0])
    return outcomes


def _deviations(replay: Replay) -> list[Deviation]:
    return [each for each in replay.deviations if each.kind != "sign"]


def _blamed(outcomes: list[Outcome], deviation: Deviation) -> list[Outcome]:
    if deviation.decisive and not failures(outcomes):
        outcomes = [Outcome.noted(_DRAWS, "fail"), *outcomes]
    facts, site = [Claim.QUOTED(text=deviation.words)], deviation.site
    finding = Finding(_CAUSES[deviation.kind], facts, line=site.line, module=site.module)
    return [outcome.because(finding) for outcome in outcomes]
