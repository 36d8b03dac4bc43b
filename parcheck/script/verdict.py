"""The status of a script, from how its comparison ends."""

from __future__ import annotations

import time
import traceback

from parcheck.containment import refusals
from parcheck.errors import CannotTell, Mismatch, Reason, UsageError
from parcheck.launch import LaunchError
from parcheck.report import overview
from parcheck.results import Account, Cause, Cell
from parcheck.script.comparison import ScriptComparison
from parcheck.script.controls import Unrepeatable
from parcheck.script.reference import OtherMasks
from parcheck.script.runs import ScriptRunner


class ScriptVerdict:
    """Fills in `cell`."""

    def __init__(self, runner: ScriptRunner, cell: Cell):
        self._runner, self.cell, self._began = runner, cell, time.monotonic()
        self._attempt = ScriptComparison(runner, cell, self._began)

    @property
    def account(self) -> Account:
        return self._attempt.account

    def reach(self) -> None:
        cell = self.cell
        try:
            self._compare_or_start_over()
        except Mismatch as mismatch:
            cell.status, cell.cause, cell.message = "fail", mismatch.cause, str(mismatch)
        except CannotTell as refusal:
            self._cannot_tell(refusal)
        except LaunchError as error:
            self._cannot_tell(CannotTell(Reason.INTERNAL_ERROR, str(error)))
        except UsageError:
            raise
        except Exception:  # which must not end with the exit code of a difference
            details = traceback.format_exc(-3)
            self._cannot_tell(CannotTell(Reason.INTERNAL_ERROR, "parcheck itself failed.", details))
        cell.comparisons = [outcome.record for outcome in self._attempt.outcomes]
        if cell.status == "pass" and (reasons := overview.weak_reasons(cell.comparisons)):
            cell.status, cell.message = "weak", "\n".join(reasons)
        self._allow_for_containment()

    def _compare_or_start_over(self) -> None:
        try:
            return self._attempt.compare()
        except OtherMasks:
            self._runner.replays_dropout = False
        except Unrepeatable as refusal:
            if not self._attempt.can_retry(refusal):
                raise
            self._runner.request.batches = refusal.maker
        self._attempt = ScriptComparison(self._runner, self.cell, self._began)
        self._compare_or_start_over()

    def _allow_for_containment(self) -> None:
        """A script that was refused something may fail for that reason, however far downstream."""
        if not (refused := refusals.explain(self._runner.refusals)):
            return
        if self.cell.status in ("pass", "weak"):
            self.cell.warnings.append(f"It went on after {refused}")
        else:
            words = f"{refused} What followed may be due to that:"
            self._cannot_tell(CannotTell(Reason.CONTAINED, words, self.cell.message))

    def _cannot_tell(self, refusal: CannotTell) -> None:
        self.cell.status, self.cell.cause = "error", Cause.CANNOT_TELL
        self.cell.message = f"Cannot tell ({refusal.reason}): {refusal}"
