"""Breaks one collective on purpose, so that an audit can see whether the test notices.

The real exchange always takes place: a fault changes values, and never leaves a peer waiting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from parcheck.hooks import torch_private
from parcheck.hooks.frames import Owner
from parcheck.watch import ops
from parcheck.watch.ops import Collective

Tensors = Sequence[torch.Tensor]
_CENSUS_LIMIT = 5000  # calls a rank
_FANNING_IN = ("all_gather", "gather", "all_to_all")  # the output has a piece from each member
_FANNING_OUT = ("reduce_scatter", "scatter")  # the input has a piece for each


class _Audit:
    """An order with no "kind" only lists the calls that could be broken, in the trace."""

    def __init__(self, order: dict[str, Any], trace: dict[str, Any]):
        self.kind = order.get("kind")
        self.targets = set(order.get("targets", ()))
        self.trace = trace
        self.counts: Counter[str] = Counter()
        self.alive: list[Tensors] = []  # NCCL reads a batch's tensors only when the batch ends


_audits: list[_Audit] = []
_pauses: list[None] = []


@contextmanager
def audited(order: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Carry out an audit's order, if there is one. Yields the trace to send back."""
    if order is None:
        yield {}
        return
    trace: dict[str, Any] = {"calls": [], "changed": False}
    _audits.append(_Audit(order, trace))
    try:
        yield trace
    finally:
        _audits.pop()


@contextmanager
def paused() -> Iterator[None]:
    """Calls in here are still watched, but an audit neither counts nor breaks them."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def planned_for(collective: Collective, batched: bool) -> Callable[[], Any] | None:
    """What to run in place of this call, if it is the audit's target."""
    if not _audits or _pauses:
        return None
    audit, call, family = _audits[-1], collective.call, collective.op.family
    me = call.ranks[collective.group.me]
    # A name that all members agree on, in warm processes and new ones alike.
    line = f"{me}>{call.peer}" if call.is_p2p else ",".join(map(str, call.ranks))
    if family == "recv":  # a message is broken where it is sent
        return None
    audit.counts[line] += 1
    target = f"{line}#{audit.counts[line]}"
    if audit.kind is None:
        if not _carries_values(collective, batched):
            return None
        if len(audit.trace["calls"]) >= _CENSUS_LIMIT:
            audit.trace["stopped_at"] = _CENSUS_LIMIT
        else:
            kinds = ["dropped", "scaled", "zeroed"]
            kinds += ["swapped"] * (family in _FANNING_IN + _FANNING_OUT)
            last = call.peer if family == "send" else max(call.ranks)
            phase = "backward" if call.backward else "forward"
            audit.trace["calls"].append([target, call.op, call.site, phase, kinds, last])
        return None
    if target not in audit.targets:
        return None
    return partial(_break_send if family == "send" else _break_collective, collective, audit)


def _carries_values(collective: Collective, batched: bool) -> bool:
    tensors = collective.inputs or collective.outputs
    if not tensors or len(collective.call.ranks) == 1 or tensors[0].layout is not torch.strided:
        return False
    if batched and collective.op.family != "send":  # its result cannot be waited for here
        return False
    # Sizes, flags and pickles that a framework sends for itself are not what a test is about.
    own_business = (
        "object" in collective.origin.function or collective.origin.owner is not Owner.USER
    )
    return tensors[0].is_floating_point() or not own_business


def _copies(tensors: Tensors) -> list[torch.Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _differ(these: Tensors, those: Tensors) -> bool:
    return any(
        bool(((a != b) & ((a == a) | (b == b))).any()) for a, b in zip(these, those, strict=True)
    )


def _scale(tensors: Tensors, factor: int) -> None:
    for tensor in tensors:
        if tensor.dtype is not torch.bool:
            tensor.mul_(factor)


def _zero(tensors: Tensors) -> None:
    for tensor in tensors:
        tensor.zero_()


def _break_send(collective: Collective, audit: _Audit) -> Any:
    sent = _copies(collective.inputs)
    if audit.kind == "scaled":
        _scale(sent, len(collective.call.ranks))
    else:
        _zero(sent)
    audit.trace["changed"] |= _differ(sent, collective.inputs)
    audit.alive.append(sent)
    return collective.run_on(sent, [])


def _break_collective(collective: Collective, audit: _Audit) -> Any:
    """Every member runs the call twice, so each knows whether the fault changed its result."""
    _, right = _complete(collective, _copies(collective.inputs))
    family, size, me = collective.op.family, len(collective.call.ranks), collective.group.me
    rooted = family in ("broadcast", "scatter")
    receivers = [i for i, rank in enumerate(collective.call.ranks) if rank != collective.call.peer]

    inputs = _copies(collective.inputs)
    if audit.kind == "zeroed" and not rooted and me == size - 1:
        _zero(inputs)
    elif audit.kind == "swapped" and family in _FANNING_OUT and inputs:
        _rotate(_pieces(collective, inputs))
    result, outputs = _complete(collective, inputs)

    if audit.kind == "scaled":
        _scale(outputs, size)
    elif audit.kind == "zeroed" and rooted and me == receivers[-1]:
        _zero(outputs)
    elif audit.kind == "swapped" and family in _FANNING_IN and outputs:
        _rotate(_pieces(collective, outputs))
    elif audit.kind == "dropped" and outputs:
        _drop(collective, outputs)
    audit.trace["changed"] |= _differ(outputs, right)
    with torch.inference_mode():
        for tensor, output in zip(collective.outputs, outputs, strict=True):
            tensor.data.copy_(output)
    return result


def _complete(collective: Collective, inputs: Tensors) -> tuple[Any, Tensors]:
    reduces_in_place = collective.in_place and inputs and collective.outputs
    outputs = inputs if reduces_in_place else _copies(collective.outputs)
    result = collective.run_on(inputs, outputs)
    queued = collective.call.stream is not None and collective.call.waiting == "blocking"
    if not queued and (work := ops.work_of(result)) is not None:
        torch_private.unwatched_wait(work)
    return result, outputs


def _pieces(collective: Collective, tensors: Tensors) -> list[Tensors]:
    """For each member, flat views of its piece of these contiguous tensors."""
    size = len(collective.call.ranks)
    flat = [tensor.view(-1) for tensor in tensors]
    if collective.op.listed:
        each = len(flat) // size
        return [flat[member * each : (member + 1) * each] for member in range(size)]
    return list(zip(*(tensor.tensor_split(size) for tensor in flat), strict=True))


def _fill(tensors: Tensors, sources: Tensors) -> None:
    """Copy as much as fits: pieces may be uneven."""
    for tensor, source in zip(tensors, sources, strict=True):
        count = min(tensor.numel(), source.numel())
        tensor.view(-1)[:count] = source.reshape(-1)[:count]


def _rotate(pieces: list[Tensors]) -> None:
    before = [_copies(piece) for piece in pieces]
    for member, piece in enumerate(pieces):
        _fill(piece, before[member - 1])


def _drop(collective: Collective, outputs: Tensors) -> None:
    """Leave this rank with what it had; where it had nothing, with zeros."""
    family, me = collective.op.family, collective.group.me
    inputs = _copies(collective.inputs)
    if collective.in_place:
        _fill(outputs, _copies(collective.outputs))
        return
    _zero(outputs)
    if family == "all_to_all":
        _fill(outputs, inputs)
    elif family in _FANNING_IN:
        _fill(_pieces(collective, outputs)[me], inputs)
    elif inputs:
        _fill(outputs, _pieces(collective, inputs)[me])
