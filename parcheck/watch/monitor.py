"""Reads the ranks' logs while a test runs, and says when their collectives cannot be right."""

from __future__ import annotations

from collections import deque
from pathlib import Path
from typing import Any

from parcheck.results import CallPairing, Comparison, Kind
from parcheck.watch import log
from parcheck.watch.analysis import barriers, deadlocks, mismatches, nccl
from parcheck.watch.analysis.exchanges import Exchange, Exchanges
from parcheck.watch.analysis.mismatches import Hazard
from parcheck.watch.log import TOO_MANY_MOMENTS, Call, Moment, Stillness, Tail

__all__ = ["Hazard", "Monitor"]

_RECENT = 8
_LOOKS = 4  # at a deadlock that the calls alone prove


class _Rank:
    def __init__(self) -> None:
        self.unfinished_line = b""
        self.calls = 0
        self.recent: deque[tuple[Call, Exchange | None]] = deque(maxlen=_RECENT)
        self.still: Stillness | None = None
        self.beats = 0
        self.changes = 0
        self.hint: Hazard | None = None
        self.moments: list[Moment] = []
        self.has_loose_end = False
        self.ending = ""  # then "finished" or "failed"


class Monitor:
    """Follows the logs in `folder`; with None, whatever `feed` brings from other machines."""

    def __init__(self, folder: Path | None, world: int):
        self._world = world
        self._tails = [Tail(folder, rank) for rank in range(world)] if folder else []
        self._finding: Hazard | None
        self._forget()

    def begin(self) -> None:
        """A new test is about to start, and no rank is in one."""
        for tail in self._tails:
            tail.clear()
        self._forget()

    def close(self) -> None:
        while self._tails:
            self._tails.pop().close()

    def feed(self, rank: int, data: bytes) -> None:
        state = self._ranks[rank]
        *lines, state.unfinished_line = (state.unfinished_line + data).split(b"\n")
        for line in lines:
            self._on(rank, state, *log.decode(line))

    def finding(self) -> Hazard | None:
        """What is wrong, if anything. The first answer stands for the rest of the test."""
        self._read()
        self._finding = (
            self._finding or self._mismatch() or self._found or self._deadlock() or self._race()
        )
        return self._finding

    def warnings(self) -> list[str]:
        """After a test: what the ranks could not see, and why a pass on gloo would not hold."""
        self._read()
        passed = not self._finding and all(state.ending == "finished" for state in self._ranks)
        unseen = [each for each in self._blind_spots if each != TOO_MANY_MOMENTS]
        return [*unseen, *(self._replay.warnings() if passed else ())]

    def doubts(self) -> list[Comparison]:
        """After a test: where the watching stopped short, which makes a pass weak."""
        self._read()
        reasons = [*self._exchanges.uncompared(), *self._replay.unreplayed()]
        if TOO_MANY_MOMENTS in self._blind_spots:
            reasons.append(TOO_MANY_MOMENTS)
        return [Comparison("the collectives", Kind.CALLS, "weak", note=each) for each in reasons]

    def in_step(self) -> bool:
        """After a failed test: whether every call found its partners, so the ranks can go on."""
        self._read()
        self._exchanges.run_streams()
        ended = all(state.ending and not state.has_loose_end for state in self._ranks)
        return ended and self._exchanges.all_complete and not self._broken

    def recent(self, rank: int) -> list[str]:
        """The rank's last calls, oldest first."""
        self._read()
        return [f"{call} on {call.group_text} {call.where}" for call, _ in self._ranks[rank].recent]

    def pairings(self, rank: int) -> list[CallPairing | None]:
        """For each call that `recent` has just given, the other ranks' calls that it goes with."""
        return [
            None if e is None else CallPairing(str(e.key), e.position, e.absent, e.disputed)
            for _, e in self._ranks[rank].recent
        ]

    def _forget(self) -> None:
        self._ranks = [_Rank() for _ in range(self._world)]
        self._exchanges = Exchanges()
        self._replay = nccl.NcclModel(self._world)
        self._blind_spots: dict[str, None] = {}
        self._disputed: list[tuple[Exchange, str]] = []
        self._found: Hazard | None = None  # by a rank itself
        self._finding = None
        self._broken: dict[int, Stillness] = {}  # by rank, the send in which its backend failed
        self._looks = 0
        self._suspicion: Any = None
        self._beats_then: dict[int, int] = {}

    def _read(self) -> None:
        for rank, tail in enumerate(self._tails):
            if data := tail.read():
                self.feed(rank, data)

    def _on(self, rank: int, state: _Rank, kind: str, *values: Any) -> None:
        if kind == "still" and values[0] == state.still:
            state.beats += 1
            return
        state.changes += 1
        state.still = values[0] if kind == "still" else None
        if kind == "call":
            exchange = self._exchanges.add(rank, state.calls, values[0])
            if values[0].communicator and values[0].stream is None:
                self._replay.add(rank, state.calls, values[0])
            state.calls += 1
            state.recent.append((values[0], exchange))
            if exchange and (what := mismatches.disagreement(exchange, rank)):
                exchange.disputed = True
                self._disputed.append((exchange, what))
        elif kind == "moment":
            state.moments.append(Moment(*values))
        elif kind == "unconnected":
            self._replay.unconnected.add(*values)
        elif kind == "blind":
            self._blind_spots[values[0]] = None
        elif kind == "wait" and values[1] is None:
            self._replay.add(rank, values[0], None)
        elif kind == "wait":
            self._exchanges.wait_on_stream(rank, *values)
        elif kind == "unseen" and (exchange := self._exchanges.of_call.get((rank, values[0]))):
            exchange.unseen.add(rank)
        elif kind == "refused":
            self._exchanges.refused(rank, *values)
        elif kind == "broke":
            self._broken[rank] = Stillness(tuple(values), (), False)
        elif kind in ("found", "hint"):
            cause, message = values
            finding = Hazard(cause, message.replace("\n", f", on rank {rank}\n", 1))
            if kind == "hint":
                state.hint = finding
            else:
                self._found = self._found or finding
        elif kind == "dropped" or (kind == "late" and state.ending):
            state.has_loose_end = True
        elif kind == "end":
            state.ending = "failed" if values[0] else "finished"
            if values[0]:
                self._found = self._found or state.hint

    def _mismatch(self) -> Hazard | None:
        disputed, self._disputed = self._disputed, []
        for exchange, what in disputed:
            if self._exchanges.can_follow(exchange.key):
                return mismatches.explain(exchange, what)
        return None

    def _race(self) -> Hazard | None:
        """Look once, when every rank has told all that it did to shared memory."""
        logs = [state.moments for state in self._ranks]
        if not any(logs) or not all(state.ending for state in self._ranks):
            return None
        for state in self._ranks:
            state.moments = []
        return None if TOO_MANY_MOMENTS in self._blind_spots else barriers.find_race(logs)

    def _deadlock(self) -> Hazard | None:
        exchanges = self._exchanges
        exchanges.run_streams()
        finished = {r for r, state in enumerate(self._ranks) if state.ending == "finished"}
        # Where they are its first to that peer, NCCL answers two facing sends with an error.
        if self._broken and (cycle := deadlocks.find(exchanges, self._broken, set())):
            return cycle.finding()
        if any(state.ending == "failed" for state in self._ranks):
            return None  # whatever waits now is a consequence
        if certain := deadlocks.abandoned(exchanges, finished) or deadlocks.find(
            exchanges, {}, finished
        ):
            # A call that has only just been logged may yet be refused by the backend.
            self._looks += 1
            ripe = self._looks >= _LOOKS or len(finished) == self._world
            return certain.finding() if ripe else None
        self._looks = 0
        still = {rank: state.still for rank, state in enumerate(self._ranks) if state.still}
        deadlock = deadlocks.find(exchanges, still, finished) if still else None
        if deadlock is None:
            self._suspicion = None
            return None
        ranks = [node for node in deadlock.needs if isinstance(node, int)]
        suspicion = (deadlock.needs, [self._ranks[rank].changes for rank in ranks])
        if suspicion != self._suspicion:
            self._suspicion = suspicion
            self._beats_then = {rank: self._ranks[rank].beats for rank in ranks}
        enough = max(need.beats for need in deadlock.needs.values())
        if all(self._ranks[rank].beats - self._beats_then[rank] >= enough for rank in ranks):
            return deadlock.finding()
        return None
