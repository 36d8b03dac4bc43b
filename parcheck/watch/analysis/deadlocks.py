"""Who waits for whom, and whether any of them can ever go on.

The nodes are ranks and, under NCCL, their streams and communicators. A node is stuck if all that it
waits for needs a node that is stuck. A rank that has finished is stuck; a running one never is.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import NamedTuple

from parcheck.results import Cause
from parcheck.watch.analysis.exchanges import CONNECTING, Exchange, Exchanges, Lane
from parcheck.watch.analysis.mismatches import Hazard, ranks_text
from parcheck.watch.log import Call, Stillness

Node = int | Lane
# Heartbeats that each rank of a deadlock must send, with nothing else happening, before we call it
# one. A wait may have ended just as it was reported, and some waits are only inferred. An operation
# may be a long one on the CPU rather than a wait for the GPU, so it gets longest.
_BEATS_IF_SEEN, _BEATS_IF_INFERRED, _BEATS_IF_IN_OPERATION = 4, 9, 40


class Need(NamedTuple):
    call: Call | None  # None for a check's own wait
    blockers: tuple[Node, ...]
    any_will_do: bool = False
    beats: int = _BEATS_IF_SEEN
    exchange: Exchange | None = None
    connecting: bool = False


class Deadlock(NamedTuple):
    needs: dict[Node, Need]  # of the nodes that wait, with only the blockers that are stuck
    finished: Set[int]
    exchanges: Exchanges

    def finding(self) -> Hazard:
        path = self._path()
        ranks = [_rank(node) for node in path]
        if path[-1] in self.needs:
            cycle = ranks[path.index(path[-1]) : -1]
            cycle = [rank for i, rank in enumerate(cycle) if rank != cycle[i - 1]] or cycle[:1]
            first = cycle.index(min(cycle))
            steps = cycle[first:] + cycle[: first + 1]
            headline = "ranks wait for each other: " + " -> ".join(f"rank {r}" for r in steps)
            fix = "each waits for a call that the next will make only after its own wait."
        else:
            headline = f"rank {ranks[-2]} waits for rank {ranks[-1]}, which has finished the test"
            fix = "a rank skipped a call that its peers made: look for a branch on local data."
        shown: dict[int, Need] = {}
        for node in (*path, *self.needs):
            if node in self.needs:
                shown.setdefault(_rank(node), self.needs[node])
        alike: dict[str, list[int]] = {}
        for rank, need in sorted(shown.items()):
            alike.setdefault(_describe(need), []).append(rank)
        blockers = {node for need in shown.values() for node in need.blockers}
        if gone := [rank for rank in self.finished if rank in blockers and rank not in shown]:
            alike["finished"] = gone
        if any(need.call and need.call.op == "new_group" for need in shown.values()):
            fix = "every rank must call new_group, member or not, and all in the same order."
        needs = [self.needs[node] for node in path if node in self.needs]
        if any(need.exchange and self.exchanges.crosses(need.exchange) for need in needs):
            headline = "a send and its receive never meet"
            fix = "batched and unbatched calls use different communicators: batch both or neither."
        else:
            fix = _rule_of_nccl(path, needs) or fix
        width = max(9, *(len(ranks_text(ranks)) + 1 for ranks in alike.values()))
        lines = [f"  {ranks_text(ranks):{width}} {text}" for text, ranks in alike.items()]
        return Hazard(Cause.DEADLOCK, "\n".join([headline, *lines, f"  {'cause':{width}} {fix}"]))

    def _path(self) -> list[Node]:
        """From a waiting node to one that is repeated or has finished."""
        path = [min(self.needs, key=_rank)]
        while path[-1] in self.needs and path[-1] not in path[:-1]:
            path.append(self.needs[path[-1]].blockers[0])
        return path


def _rule_of_nccl(path: list[Node], needs: list[Need]) -> str | None:
    """The fix, where the calls would be in a good order for any other backend."""
    if connecting := [need.call for need in needs if need.connecting and need.call]:
        if any(call.batch for call in connecting):
            return "a group's first call needs all its members. Begin with a barrier on it."
        return "the first call on a communicator blocks until its other members make theirs."
    has_communicator = any(not isinstance(n, int) and not isinstance(n[1], int) for n in path)
    if has_communicator and any(need.call and need.call.is_p2p for need in needs):
        return "a communicator runs one call at a time. Put the calls in one batch_isend_irecv."
    return None


def _rank(node: Node) -> int:
    return node if isinstance(node, int) else node[0]


def _describe(need: Need) -> str:
    others = ranks_text(list({_rank(node) for node in need.blockers}))
    if need.call is None:
        return f"in a check, waiting for {others} to join it"
    return f"in {need.call} on {need.call.group_text} {need.call.where}, waiting for {others}"


def _need(exchange: Exchange, rank: int, beats: int = _BEATS_IF_SEEN) -> Need:
    blockers: tuple[Node, ...] = (*exchange.absent, *exchange.held)
    connecting = exchange.key[0] == CONNECTING
    return Need(exchange.calls[rank], blockers, False, beats, exchange, connecting)


def _needs_of(rank: int, exchanges: Exchanges, still: Mapping[int, Stillness]) -> list[Need]:
    """A need without blockers is about to be met."""
    state, needs = still[rank], []
    for number in state.calls:
        if exchange := exchanges.of_call.get((rank, number)):
            needs.append(_need_inside(exchange, rank, exchanges))
        elif call := exchanges.from_anyone.get((rank, number)):
            needs.append(Need(call, tuple(r for r in call.ranks if r != rank), any_will_do=True))
        else:
            needs.append(Need(None, ()))
    if state.channel:  # two ranks that wait for each other there are in the middle of a transfer
        silent = [r for r in state.channel if r not in still or rank not in still[r].channel]
        needs.append(Need(None, tuple(silent)))
    return needs or _inferred_needs(rank, exchanges, still)


def _need_inside(exchange: Exchange, rank: int, exchanges: Exchanges) -> Need:
    """An isend blocks only to connect, for which any call on that communicator will do."""
    call = exchange.calls[rank]
    if call.stream is None or call.waiting == "blocking" or not call.is_p2p:
        return _need(exchange, rank)
    communicator = call.communicator_of(rank)
    members = communicator[1] if call.communicator else ()
    absent = tuple(r for r in members if (r, communicator) not in exchanges.joined)
    return Need(call, absent, False, _BEATS_IF_INFERRED, exchange, connecting=True)


def _inferred_needs(rank: int, exchanges: Exchanges, still: Mapping[int, Stillness]) -> list[Need]:
    """It may be in a CUDA synchronisation, or in a wait of DDP's or of a functional collective."""
    state = still[rank]
    lanes = {key: steps[0][0] for (owner, key), steps in exchanges.lanes.items() if owner == rank}
    unseen = [
        exchange
        for exchange in exchanges.open.values()
        if rank in exchange.unseen and not exchange.calls[rank].is_p2p
    ]
    queued = [exchange for exchange in unseen if exchange.calls[rank].stream is not None]
    needs = [
        _need(e, rank, _BEATS_IF_INFERRED) for e in unseen if state.in_torch and e not in queued
    ]
    # A host whose GPU waits may only be slow. But it must pass the GPU on its way to a check.
    if any(rank in other.channel for other in still.values()) and (0 in lanes or queued):
        waited = [exchange for key, exchange in lanes.items() if isinstance(key, int)]
        return needs + [_need(exchange, rank, _BEATS_IF_INFERRED) for exchange in waited + queued]
    crosses = any(map(exchanges.crosses, lanes.values()))
    beats = _BEATS_IF_INFERRED if crosses else _BEATS_IF_IN_OPERATION
    if crosses or state.in_operation:
        needs += [_need(exchange, rank, beats) for exchange in (*lanes.values(), *queued)]
    return needs


def abandoned(exchanges: Exchanges, finished: Set[int]) -> Deadlock | None:
    """A call whose partner has finished without it. That is final, whatever anyone does next."""
    for exchange in exchanges.open.values() if finished else ():
        gone = tuple(rank for rank in exchange.absent if rank in finished)
        # NCCL makes a group without waiting for the other members.
        if gone and next(iter(exchange.calls.values())).op != "new_group":
            needs: dict[Node, Need] = {
                r: Need(call, gone, exchange=exchange) for r, call in exchange.calls.items()
            }
            return Deadlock(needs, finished, exchanges)
    return None


def find(
    exchanges: Exchanges, still: Mapping[int, Stillness], finished: Set[int]
) -> Deadlock | None:
    waiting: dict[Node, list[Need]] = {
        lane: [_need(steps[0][0], lane[0])] for lane, steps in exchanges.lanes.items()
    }
    for rank in still:
        if needs := _needs_of(rank, exchanges, still):
            waiting[rank] = needs

    def stuck(node: Node) -> bool:
        return node in waiting or node in finished

    def unmet(need: Need) -> bool:
        return (all if need.any_will_do else any)(map(stuck, need.blockers))

    while free := [node for node, needs in waiting.items() if not all(map(unmet, needs))]:
        for node in free:
            del waiting[node]
    if not waiting:
        return None
    first = {node: needs[0] for node, needs in waiting.items()}
    return Deadlock(
        {
            n: need._replace(blockers=tuple(filter(stuck, need.blockers)))
            for n, need in first.items()
        },
        finished,
        exchanges,
    )
