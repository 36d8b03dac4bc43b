"""One verdict from what every rank said, and its wording."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from parcheck.errors import Mismatch
from parcheck.launch.link import Message
from parcheck.launch.supervisor import Attempt
from parcheck.results import RankState

# What a backend says when a peer has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket closed|remote process exited|ncclRemoteError",
    re.IGNORECASE,
)


@dataclass
class Verdict:
    outcome: Literal["passed", "failed", "skipped"]
    when: str = "call"  # the phase that decided it
    cause: str = ""
    headline: str = ""
    text: str = ""
    skip: Any = None  # pytest's (path, line, reason)
    wasxfail: str | None = None
    error: BaseException | None = None  # what an xfail marker is to see, where no rank raised
    ranks: list[RankState] = field(default_factory=list)


def decide(attempt: Attempt) -> Verdict:
    return _Judge(attempt).verdict()


def accounts_of(attempt: Attempt) -> dict[int, Message]:
    """Each rank's fullest account, by rank."""
    return dict(sorted((attempt.failed | attempt.done).items()))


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


class _Judge:
    def __init__(self, attempt: Attempt):
        self._attempt = attempt
        self._phases = {
            rank: account.get("reports", []) for rank, account in accounts_of(attempt).items()
        }
        self._skips = self._first(lambda phase: "skip" in phase)
        errors = self._first(lambda phase: "error" in phase)
        errors |= self._first(lambda phase: "error" in phase and phase["outcome"] == "failed")
        order = sorted(errors, key=lambda rank: attempt.raised.get(rank, {}).get("at", 1e99))
        echoes = [rank for rank in order if _LOST_PEER.search(errors[rank]["error"]["summary"])]
        self._echoes = echoes if attempt.ended or len(echoes) < len(order) else []
        self._errors = errors
        self._raisers = [rank for rank in order if rank not in self._echoes]

    def _first(self, test: Callable[[Message], bool]) -> dict[int, Message]:
        found = {rank: next(filter(test, phases), None) for rank, phases in self._phases.items()}
        return {rank: phase for rank, phase in found.items() if phase}

    def verdict(self) -> Verdict:
        verdict = self._failure() or self._agreement()
        if verdict.outcome == "failed" or verdict.cause:
            parts = [verdict.text or verdict.headline, *self._details(verdict)]
            verdict.text = "\n\n".join(filter(None, parts))
            verdict.ranks = [self._state(rank) for rank in range(self._attempt.world)]
        return verdict

    def _failure(self) -> Verdict | None:
        attempt, finding = self._attempt, self._attempt.finding
        if self._skips and not (self._raisers or attempt.ended):
            others = set(range(attempt.world)) - self._skips.keys()
            if others:
                reason = next(iter(self._skips.values()))["skip"][2].removeprefix("Skipped: ")
                headline = (
                    f"{name_ranks(self._skips)} skipped ({reason}) but {name_ranks(others)} "
                    "did not: a test must skip on every rank or on none"
                )
                return Verdict("failed", "setup", "usage", headline)
        # Waiting for a rank that has died is no fault of those that wait.
        if finding and not (attempt.ended and finding.cause == "deadlock"):
            error = Mismatch(finding.message, finding.cause)
            text = f"Mismatch: {finding.message}"
            return Verdict("failed", "call", finding.cause, text.splitlines()[0], text, error=error)
        if self._raisers and not attempt.crashed_first:
            return self._raised()
        if attempt.ended:
            deaths = group_by(attempt.ended, attempt.ended.get)
            headline = "; ".join(self._death(ranks) for ranks in deaths)
            return Verdict("failed", "call", "crash", headline, error=ChildProcessError(headline))
        if not attempt.complete:
            late = name_ranks(attempt.pending())
            headline = f"timeout: {late} did not finish in {attempt.timed_out or 0:g} s"
            if attempt.timed_out is None:
                headline = f"{late} raised, and hung while reporting it"
            return Verdict("failed", "call", "timeout", headline, error=TimeoutError(headline))
        return None

    def _death(self, ranks: list[int]) -> str:
        how = self._attempt.ended[ranks[0]]
        return f"{name_ranks(ranks)} {how.replace('was ', 'were ') if ranks[1:] else how}"

    def _raised(self) -> Verdict:
        # An expected failure on one rank does not excuse an unexpected one on another.
        real = [rank for rank in self._raisers if self._errors[rank]["outcome"] == "failed"]
        self._raisers = real + [rank for rank in self._raisers if rank not in real]
        phase = self._errors[self._raisers[0]]
        error = phase["error"]
        alike = self._alike()[0]
        headline = f"{error['summary']} [{name_ranks(alike)}]"
        if "\n" in error["summary"]:
            headline = error["summary"].replace("\n", f" [{name_ranks(alike)}]\n", 1)
        verdict = Verdict(phase["outcome"], phase["when"], error["cause"], headline)
        verdict.wasxfail = phase.get("wasxfail")
        verdict.text = self._traceback(alike, first=True)
        return verdict

    def _agreement(self) -> Verdict:
        """No rank raised: all skipped, all passed, or all passed against a strict xfail."""
        for phase in self._skips.values():
            return Verdict("skipped", phase["when"], skip=tuple(phase["skip"]))
        for phase in self._first(lambda phase: phase["outcome"] == "failed").values():
            return Verdict("failed", phase["when"], "assertion", phase.get("text", "failed"))
        surprises = self._first(lambda phase: "wasxfail" in phase).values()
        return Verdict("passed", wasxfail=next((phase["wasxfail"] for phase in surprises), None))

    def _alike(self) -> list[list[int]]:
        """The ranks that raised, grouped by traceback."""

        def place(rank: int) -> Hashable:
            error = self._errors[rank]["error"]
            return error["type"], str(error["frames"])

        return group_by(self._raisers, place)

    def _traceback(self, ranks: list[int], first: bool) -> str:
        phase = self._errors[ranks[0]]
        error, world = phase["error"], self._attempt.world
        who = name_ranks(ranks)
        if len(ranks) == world > 1:
            who = f"all {world} ranks"
        if len(ranks) > 1:
            title = f"{who} raised {error['type']} at the same place, rank {ranks[0]} first"
        else:
            title = f"{who} raised {error['type']}" + (" first" if first and world > 1 else "")
        if not first:
            title = f"{who} also raised {error['type']}, which may be a consequence"
        if error["ours"]:  # the message is the whole story, and the same on all ranks
            parts = [error["summary"], f"raised on {who}:\n{error['stack']}"]
        else:
            said = self._summary(ranks[0]).removeprefix(error["type"]).removeprefix(": ")
            parts = [
                f"{title}: {said}".removesuffix(": "),
                phase.get("text", error["summary"]).strip("\n"),
            ]
        variants = group_by(ranks, lambda rank: self._errors[rank]["error"]["summary"])[1:]
        lines = [f"{name_ranks(group)}: {self._summary(group[0])}" for group in variants]
        return "\n\n".join(filter(None, [*parts, "\n".join(lines)]))

    def _summary(self, rank: int) -> str:
        return str(self._errors[rank]["error"]["summary"].partition("\n")[0][:300])

    def _details(self, verdict: Verdict) -> list[str]:
        """Everything that the verdict's own text leaves out."""
        attempt = self._attempt
        told = 1 if self._raisers and verdict.error is None and verdict.cause else 0
        parts = [self._traceback(ranks, first=False) for ranks in self._alike()[told:]]
        parts += self._later_errors()
        for ranks in group_by(self._echoes, lambda rank: self._errors[rank]["error"]["type"]):
            parts.append(f"{name_ranks(ranks)} failed as a consequence: {self._summary(ranks[0])}")
        silent = [rank for rank in sorted(attempt.remains) if rank not in self._errors]
        silent.sort(key=lambda rank: rank not in attempt.ended)
        for ranks in group_by(
            silent, lambda rank: (attempt.ended.get(rank), attempt.remains[rank]["stack"])
        ):
            stack = attempt.remains[ranks[0]]["stack"]
            if ranks[0] in attempt.ended:
                parts += [f"{self._death(ranks)} at:\n{stack}"] if stack else []
                continue
            title = f"{name_ranks(ranks)} {'were' if ranks[1:] else 'was'} stopped"
            if attempt.ended or self._raisers:
                title += " as a consequence"
            parts.append(f"{title} at:\n{stack}" if stack else f"{title}, outside the test's code")
        finished = attempt.done.keys() - self._errors.keys() - self._skips.keys()
        if finished and len(finished) < attempt.world:
            parts.append(f"{name_ranks(finished)} finished")
        return parts

    def _later_errors(self) -> list[str]:
        """A rank's errors after its first: in teardown, or in further subtests."""
        ranks_of: dict[tuple[str, str], list[int]] = {}
        for rank in self._raisers:
            for phase in self._phases[rank]:
                if "error" in phase and phase is not self._errors[rank]:
                    what = f"{phase['error']['summary']}\n{phase['error']['stack']}"
                    ranks_of.setdefault((phase["when"], what), []).append(rank)
        return [
            f"{name_ranks(set(ranks))} then failed in {when}: {what}"
            for (when, what), ranks in ranks_of.items()
        ]

    def _state(self, rank: int) -> RankState:
        attempt = self._attempt
        state = RankState(rank, "finished" if rank in attempt.done else "waiting")
        state.stack = attempt.remains.get(rank, {}).get("stack", "")
        state.collectives = attempt.recent.get(rank, [])
        if rank in attempt.ended:
            state.ending = attempt.ended[rank].removeprefix("was ")
        elif rank in self._errors:
            error = self._errors[rank]["error"]
            state.ending, state.stack = f"raised {error['type']}", error["stack"]
        elif rank in self._skips:
            state.ending = "skipped"
        return state
