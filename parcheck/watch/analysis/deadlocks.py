"""Who waits for whom, and whether any of them can ever go on.

The nodes are ranks and, under NCCL, their streams. A node is stuck if all that it waits for needs
a node that is stuck. A rank that has finished is stuck; one that is running never is.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import NamedTuple

from parcheck.watch.analysis.exchanges import Exchange, Exchanges, Lane
from parcheck.watch.analysis.mismatches import Finding, ranks_text
from parcheck.watch.log import Call, Stillness

Node = int | Lane


class Need(NamedTuple):
    call: Call | None  # None for a check's own wait
    blockers: tuple[Node, ...]
    any_will_do: bool = False
    inferred: bool = False  # nobody saw the wait itself


class Deadlock(NamedTuple):
    needs: dict[Node, Need]  # of the nodes that wait, with only the blockers that are stuck
    finished: Set[int]

    def finding(self) -> Finding:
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
        width = max(9, *(len(ranks_text(ranks)) + 1 for ranks in alike.values()))
        lines = [f"  {ranks_text(ranks):{width}} {text}" for text, ranks in alike.items()]
        return Finding("deadlock", "\n".join([headline, *lines, f"  {'cause':{width}} {fix}"]))

    def _path(self) -> list[Node]:
        """From a waiting node to one that is repeated or has finished."""
        path = [min(self.needs, key=_rank)]
        while path[-1] in self.needs and path[-1] not in path[:-1]:
            path.append(self.needs[path[-1]].blockers[0])
        return path


def _rank(node: Node) -> int:
    return node if isinstance(node, int) else node[0]


def _describe(need: Need) -> str:
    others = ranks_text(list({_rank(node) for node in need.blockers}))
    if need.call is None:
        return f"in a check, waiting for {others} to join it"
    return f"in {need.call} on {need.call.group_text} {need.call.where}, waiting for {others}"


def _need(exchange: Exchange, rank: int, inferred: bool = False) -> Need:
    blockers: tuple[Node, ...] = (*exchange.absent, *exchange.held.values())
    return Need(exchange.calls[rank], blockers, inferred=inferred)


def _needs_of(rank: int, exchanges: Exchanges, still: Mapping[int, Stillness]) -> list[Need]:
    """A need without blockers is about to be met."""
    state, needs = still[rank], []
    for number in state.calls:
        if exchange := exchanges.of_call.get((rank, number)):
            needs.append(_need(exchange, rank))
        elif call := exchanges.from_anyone.get((rank, number)):
            needs.append(Need(call, tuple(r for r in call.ranks if r != rank), any_will_do=True))
        else:
            needs.append(Need(None, ()))
    if state.channel:  # two ranks that wait for each other there are in the middle of a transfer
        silent = [r for r in state.channel if r not in still or rank not in still[r].channel]
        needs.append(Need(None, tuple(silent)))
    if needs:
        return needs
    # It may be in a CUDA synchronisation, or in a wait of DDP's or of a functional collective.
    needs = [
        _need(steps[0][0], rank, inferred=True)
        for lane, steps in exchanges.lanes.items()
        if lane[0] == rank
    ]
    for exchange in exchanges.open.values():
        if rank in exchange.unseen:
            call = exchange.calls[rank]
            if not call.is_p2p and (state.in_torch or call.stream is not None):
                needs.append(_need(exchange, rank, inferred=True))
    return needs


def abandoned(exchanges: Exchanges, finished: Set[int]) -> Deadlock | None:
    """A call whose partner has finished without it. That is final, whatever anyone does next."""
    for exchange in exchanges.open.values() if finished else ():
        gone = tuple(rank for rank in exchange.absent if rank in finished)
        # NCCL makes a group without waiting for the other members.
        if gone and next(iter(exchange.calls.values())).op != "new_group":
            return Deadlock({r: Need(call, gone) for r, call in exchange.calls.items()}, finished)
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
    )
