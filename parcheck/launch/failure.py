"""One account of a failed job, from what every rank said and did."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from parcheck.errors import Mismatch
from parcheck.launch.output import ANOTHER_THREAD, LastOutput
from parcheck.launch.supervisor import Attempt
from parcheck.results import Cause, RankState

# The causes that say only how a rank ended. A full disk can be behind any of them.
_ANY_CAUSE = (Cause.CRASH, Cause.EXCEPTION, Cause.TIMEOUT)
# What a backend says when a peer has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket closed|remote process exited|ncclRemoteError",
    re.IGNORECASE,
)


@dataclass
class Failure:
    cause: str
    headline: str
    text: str = ""  # the whole story
    phase: str = "call"
    expected: str | None = None  # the reason, if it is an expected failure
    unraised: BaseException | None = None  # stands for a failure that no rank raised, as a crash
    line: str = ""  # the file:line that the diagnosis points at
    origin: str = ""  # the type and stack of an exception, which other tests may share
    ranks: list[RankState] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.text = self.text or self.headline


def failure_of(attempt: Attempt) -> Failure | None:
    """None if every rank finished without an error, or every rank skipped."""
    return _Account(attempt).failure()


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    if len(numbers) > 3 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"ranks {numbers[0]}-{numbers[-1]}"
    return "ranks " + ", ".join(map(str, numbers))


def group_by(ranks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return list(groups.values())


class _Account:
    def __init__(self, attempt: Attempt):
        self._attempt = attempt
        results = sorted(attempt.results.items())
        self._skips = {rank: r.skipped for rank, r in results if r.skipped is not None}
        # Each rank's first error. An expected one does not excuse an unexpected one.
        self._errors = errors = {
            rank: min(result.errors, key=lambda error: error.expected is not None)
            for rank, result in results
            if result.errors
        }
        order = sorted(errors, key=lambda rank: attempt.raised.get(rank, math.inf))
        echoes = [rank for rank in order if _LOST_PEER.search(errors[rank].summary)]
        self._echoes = echoes if attempt.ended or len(echoes) < len(order) else []
        self._raisers = [rank for rank in order if rank not in self._echoes]
        self._raisers.sort(key=lambda rank: errors[rank].expected is not None)

    def failure(self) -> Failure | None:
        if failure := self._root_cause():
            if self._attempt.searches:
                failure = self._despite_search(failure)
            else:
                failure.text = "\n\n".join(filter(None, [failure.text, *self._details(failure)]))
            if (full := self._attempt.full_disk) and failure.cause in _ANY_CAUSE:
                failure.cause, failure.headline = Cause.USAGE, full
                failure.text = f"{full}\n\n{failure.text}"
            failure.ranks = [self._state(rank) for rank in range(self._attempt.world)]
        return failure

    def _despite_search(self, failure: Failure) -> Failure:
        """The mismatch stands, whatever became of the search for its cause."""
        attempt = self._attempt
        if (
            attempt.finding_before_search
            and attempt.finding
            and attempt.finding.cause != Cause.DEADLOCK
        ):
            return failure
        raised = self._raised() if self._raisers else None
        if raised and self._errors[self._raisers[0]].type == Mismatch.__name__:
            return raised  # a rank has seen the search through, and knows more
        search = attempt.searches[min(attempt.searches)]
        text = f"Mismatch: {search.message}"
        why = failure.headline.partition("\n")[0].removeprefix("Mismatch: ")
        return Failure(
            search.cause,
            text.partition("\n")[0],
            f"{text}\n\nThe search for its cause gave up ({why}). --no-search leaves it out.",
            unraised=Mismatch(search.message, search.cause),
        )

    def _root_cause(self) -> Failure | None:
        attempt, finding = self._attempt, self._attempt.finding
        others = set(range(attempt.world)) - self._skips.keys()
        if self._skips and others and not (self._raisers or attempt.ended):
            headline = (
                f"{name_ranks(self._skips)} skipped ({next(iter(self._skips.values()))}) but "
                f"{name_ranks(others)} did not: a test must skip on every rank or on none"
            )
            return Failure(Cause.USAGE, headline, phase="setup")
        # Waiting for a rank that has died is no fault of those that wait.
        if finding and not (attempt.ended and finding.cause == Cause.DEADLOCK):
            error = Mismatch(finding.message, finding.cause)
            text = f"Mismatch: {finding.message}"
            return Failure(finding.cause, text.splitlines()[0], text, unraised=error)
        if self._raisers and not attempt.crashed_first:
            return self._raised()
        if attempt.ended:
            deaths = group_by(attempt.ended, attempt.ended.get)
            headline = "; ".join(self._death(ranks) for ranks in deaths)
            return Failure(Cause.CRASH, headline, unraised=ChildProcessError(headline))
        if not attempt.complete:
            late = name_ranks(attempt.pending())
            headline = f"timeout: {late} did not finish in {attempt.timed_out or 0:g} s"
            if attempt.timed_out is None:
                headline = f"{late} raised, and hung while reporting it"
            return Failure(Cause.TIMEOUT, headline, unraised=TimeoutError(headline))
        return None

    def _death(self, ranks: list[int]) -> str:
        how = self._attempt.ended[ranks[0]]
        return f"{name_ranks(ranks)} {how.replace('was ', 'were ') if ranks[1:] else how}"

    def _raised(self) -> Failure:
        error, alike = self._errors[self._raisers[0]], self._alike()[0]
        first, newline, rest = error.summary.partition("\n")
        headline = f"{first} [{name_ranks(alike)}]{newline}{rest}"
        text = self._traceback(alike, first=True)
        failure = Failure(error.cause, headline, text, error.phase, error.expected, line=error.line)
        if error.type != Mismatch.__name__:
            failure.origin = f"{error.type}\n{error.stack}"
        return failure

    def _alike(self) -> list[list[int]]:
        """The ranks that raised, grouped by traceback."""
        errors = self._errors
        return group_by(self._raisers, lambda rank: (errors[rank].type, *errors[rank].frames))

    def _traceback(self, ranks: list[int], first: bool, told: str = "") -> str:
        error, world = self._errors[ranks[0]], self._attempt.world
        who = name_ranks(ranks)
        if len(ranks) == world > 1:
            who = f"all {world} ranks"
        if len(ranks) > 1:
            title = f"{who} raised {error.type} at the same place, rank {ranks[0]} first"
        else:
            title = f"{who} raised {error.type}" + (" first" if first and world > 1 else "")
        if not first:
            title = f"{who} also raised {error.type}, which may be a consequence"
        if error.ours:  # the message is the whole story, and the same on all ranks
            # The watcher's finding is the same message, with the rank in its first line.
            is_told = told and all(line in told for line in error.summary.splitlines())
            parts = ["" if is_told else error.summary]
            parts.append(error.stack and f"raised on {who}:\n{error.stack}")
        else:
            said = self._summary(ranks[0]).removeprefix(error.type).removeprefix(": ")
            parts = [
                f"{title}: {said}".removesuffix(": "),
                (error.traceback or error.summary).strip("\n"),
            ]
        variants = group_by(ranks, lambda rank: self._errors[rank].summary)[1:]
        lines = [f"{name_ranks(group)}: {self._summary(group[0])}" for group in variants]
        return "\n\n".join(filter(None, [*parts, "\n".join(lines)]))

    def _summary(self, rank: int) -> str:
        return self._errors[rank].summary.partition("\n")[0][:300]

    def _details(self, failure: Failure) -> list[str]:
        """Everything that the failure's own text leaves out."""
        attempt = self._attempt
        told = 1 if self._raisers and failure.unraised is None else 0
        parts = [self._traceback(ranks, False, failure.text) for ranks in self._alike()[told:]]
        parts += self._later_errors()
        for ranks in group_by(self._echoes, lambda rank: self._errors[rank].type):
            parts.append(f"{name_ranks(ranks)} failed as a consequence: {self._summary(ranks[0])}")
        silent = [rank for rank in sorted(attempt.last_output) if rank not in self._errors]
        silent.sort(key=lambda rank: rank not in attempt.ended)
        shown = set[str]()
        for ranks in group_by(
            silent, lambda rank: (attempt.ended.get(rank), attempt.last_output[rank].stack)
        ):
            main, *others = attempt.last_output[ranks[0]].stack.split(ANOTHER_THREAD)
            stack = ANOTHER_THREAD.join([main, *(each for each in others if each not in shown)])
            shown.update(others)
            if ranks[0] in attempt.ended:
                parts += [f"{self._death(ranks)} at:\n{stack}"] if stack else []
                continue
            title = f"{name_ranks(ranks)} {'were' if ranks[1:] else 'was'} stopped"
            if attempt.ended or self._raisers:
                title += " as a consequence"
            parts.append(f"{title} at:\n{stack}" if stack else f"{title}, outside the test's code")
        finished = attempt.done - self._errors.keys() - self._skips.keys()
        if finished and len(finished) < attempt.world:
            parts.append(f"{name_ranks(finished)} finished")
        return parts

    def _later_errors(self) -> list[str]:
        """A rank's errors after its first: in teardown, or in further subtests."""
        ranks_of: dict[tuple[str, str], list[int]] = {}
        for rank in self._raisers:
            for error in self._attempt.results[rank].errors:
                if error is not self._errors[rank]:
                    what = f"{error.summary}\n{error.stack}"
                    ranks_of.setdefault((error.phase, what), []).append(rank)
        return [
            f"{name_ranks(set(ranks))} then failed in {when}: {what}"
            for (when, what), ranks in ranks_of.items()
        ]

    def _state(self, rank: int) -> RankState:
        attempt = self._attempt
        state = RankState(rank, "finished" if rank in attempt.done else "waiting")
        state.stack = attempt.last_output.get(rank, LastOutput()).stack
        state.collectives = attempt.recent.get(rank, [])
        state.pairings = attempt.pairings.get(rank, [])
        if rank in attempt.ended:
            state.ending = attempt.ended[rank].removeprefix("was ")
        elif rank in self._errors:
            error = self._errors[rank]
            state.ending, state.stack = f"raised {error.type}", error.stack
        elif rank in self._skips:
            state.ending = "skipped"
        return state
