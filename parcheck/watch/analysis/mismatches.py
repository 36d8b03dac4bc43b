"""Do the ranks' calls of one exchange fit together?"""

from __future__ import annotations

from typing import NamedTuple

from parcheck.results import Cause
from parcheck.watch.analysis.exchanges import Exchange
from parcheck.watch.log import Call, Shapes


class Hazard(NamedTuple):
    cause: str
    message: str
    differs: str = ""  # what the ranks' calls disagree on, if that is the fault


def ranks_text(ranks: list[int]) -> str:
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, sorted(ranks)))


def _squeezed(shapes: Shapes) -> list[list[int]]:
    """A dim of 1 changes neither how many elements there are nor where each lies."""
    return [[0] if 0 in shape else [size for size in shape if size != 1] for shape in shapes]


def disagreement(exchange: Exchange, rank: int) -> str | None:
    """What the call that this rank has just made differs in, from those made before it."""
    mine = exchange.calls[rank]
    for other, theirs in exchange.calls.items():
        if (other != rank or mine.gives) and (what := _differs(rank, mine, other, theirs)):
            return what
        if not mine.gives:  # the earlier calls all agree with the first
            break
    return None


def _differs(rank: int, mine: Call, other: int, theirs: Call) -> str | None:
    if mine.op != theirs.op and not mine.is_p2p:
        return "operation"
    if mine.dtype != theirs.dtype:
        return "dtype"
    if mine.reduce and theirs.reduce and mine.reduce != theirs.reduce:
        return "reduce op"
    if mine.peer != theirs.peer and not mine.is_p2p:
        return "root"
    both_have_shapes = mine.shapes and theirs.shapes and mine.shapes != theirs.shapes
    if both_have_shapes and _squeezed(mine.shapes) != _squeezed(theirs.shapes):
        return "shape"
    if mine.gives:
        i, j = mine.ranks.index(rank), mine.ranks.index(other)
        given = (mine.gives[j : j + 1], theirs.gives[i : i + 1])
        if given != (theirs.takes[i : i + 1], mine.takes[j : j + 1]):
            return "split sizes"
    return "memory order" if mine.order != theirs.order else None


def explain(exchange: Exchange, what: str) -> Hazard:
    first = next(iter(exchange.calls.values()))
    subject = "message" if first.is_p2p else "collective"
    headline = (
        f"ranks disagree on the {what} of {subject} {exchange.position} on {first.group_text}"
    )
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, call in sorted(exchange.calls.items()):
        text = str(call)
        if what == "memory order" and call.order:
            text += f" dims stored as {list(call.order[0])}" if call.order[0] else " contiguous"
        alike.setdefault((text, call.where), []).append(rank)
    if exchange.absent:
        alike["not there yet", ""] = exchange.absent
    names = max(9, *(len(ranks_text(ranks)) + 1 for ranks in alike.values()))
    width = max(len(text) for text, _ in alike)
    lines = [
        f"  {ranks_text(ranks):{names}} {text:{width}}  {where}".rstrip()
        for (text, where), ranks in alike.items()
    ]
    if what == "memory order":
        cause = Cause.STRIDED_COLLECTIVE
        fix = "the backend moves raw memory, so elements would be mixed up. Use .contiguous()."
    else:
        cause = Cause.COLLECTIVE_MISMATCH
        fix = "every rank of a group must make the same calls in the same order."
        if first.is_p2p:
            fix = "a receive must have the shape and dtype of the send that it pairs with."
    lines.append(f"  {'cause':{names}} {fix}")
    lines += [
        f"  {'note':{names}} rank {rank} made its call while handling {call.handling}."
        for rank, call in sorted(exchange.calls.items())
        if call.handling
    ]
    return Hazard(cause, "\n".join([headline, *lines]), what)
