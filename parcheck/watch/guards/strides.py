"""Views that a backend would mangle, because it moves raw memory and ignores the strides."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from parcheck.watch.log import Call, Shapes

Tensors = Sequence[torch.Tensor]
_IN_PLACE = ("all_reduce", "reduce", "broadcast")
_FIX = "Pass a .contiguous() copy, and copy the result back if it belongs in the view."


def all_contiguous(tensors: Tensors) -> bool:
    try:
        return all(map(torch.Tensor.is_contiguous, tensors))
    except RuntimeError:  # compressed sparse layouts have no answer
        return False


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order."""
    if tensor.layout is not torch.strided:
        return False
    return tensor.is_contiguous() or tensor.permute(_by_stride(tensor)).is_contiguous()


def _by_stride(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its dims longer than 1, from outer to inner in memory; empty for the usual order."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return ()
    order = _by_stride(tensor.squeeze())
    return () if order == sorted(order) else tuple(order)


def memory_order(op: str, inputs: Tensors, outputs: Tensors, *, queued: bool) -> Shapes | None:
    """The orders in use where the ranks must share one, else None."""
    if op in _IN_PLACE or op in ("send", "recv") or (op == "reduce_scatter_tensor" and not queued):
        return (_order(inputs[0]),)
    if op == "scatter" or op == ("gather" if queued else "reduce_scatter"):
        return tuple(sorted({_order(tensor) for tensor in (*inputs, *outputs)}))
    return None


def mangled(call: Call, inputs: Tensors, outputs: Tensors) -> str | None:
    """The message, if this rank's own tensors show that the result would be garbage."""
    if len(call.ranks) == 1:
        return None
    if call.op in _IN_PLACE or call.op == "scatter":
        raw = [*inputs, *outputs]
    elif call.op == "gather" and call.stream is not None:
        raw = list(inputs)
    elif call.op in ("reduce_scatter", "all_to_all_single"):
        raw = list(outputs)
    else:
        raw = []
    for tensor in raw:
        if tensor.layout is not torch.strided or tensor.is_contiguous():
            continue
        if call.op == "all_to_all_single" or not is_dense(tensor):
            return _message(call, tensor, "would use the wrong elements")
    if call.order and len(call.order) > 1:
        view = next(tensor for tensor in (*inputs, *outputs) if _order(tensor))
        return _message(call, view, "would mix up the elements")
    return None


def refused(call: Call, tensors: Tensors, error: Exception) -> str | None:
    """The message, if this is the backend's own complaint about a view."""
    views = [t for t in tensors if t.layout is torch.strided and not t.is_contiguous()]
    if views and any(word in str(error) for word in ("contiguous", "dense")):
        return _message(call, views[0], "refuses it")
    return None


def _message(call: Call, view: torch.Tensor, outcome: str) -> str:
    return (
        f"{call.op} was given a strided view\n"
        f"  call      {call} {call.where}\n"
        f"  view      shape {list(view.shape)}, strides {list(view.stride())}\n"
        f"  cause     the backend moves plain runs of memory, and {outcome}.\n"
        f"            {_FIX}"
    )
