"""What NCCL has and gloo lacks, made from what gloo has: fp8, PREMUL_SUM and unequal shards."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.hashing import bytes_of
from parcheck.hooks import torch_private
from parcheck.watch import ops
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective, Op

# The reduce-scatter of torch 2.8's gloo sums, whatever it is asked for. FSDP asks for a mean.
_ALWAYS_SUMS = torch.__version__ < "2.11"  # compared as versions


def supply(collective: Collective) -> None:
    """If gloo cannot do this call and NCCL can, give it a backend that can too."""
    call, op = collective.call, collective.op
    if call.stream is not None or not call.communicator:
        return
    # A rank whose own shards are equal cannot tell whether those of the other ranks are.
    if op.name == "all_to_all" or (op.name == "all_gather" and len(set(call.shapes)) > 1):
        if _is_well_formed(collective):
            collective.backend = partial(_exchange, op, collective.is_async)
        return
    factor = _factor() if call.reduce == "PREMUL_SUM" else None
    if _ALWAYS_SUMS and op.family == "reduce_scatter" and factor is None:
        factor = _factor_of_sum(call)
    if factor is not None or call.dtype.startswith(("float8", "float4")):
        collective.backend = partial(_run, op, collective.is_async, factor)


def _factor_of_sum(call: Call) -> float | None:
    """Turn the sum into the reduction that was asked for, or refuse it."""
    reduce = call.reduce or torch_private.functional_reduce_op()
    if reduce == "AVG" and "float" in call.dtype:
        return 1 / len(call.ranks)
    if reduce not in ("SUM", ""):
        raise UsageError(
            f"the {call.op} {call.where} asks for {reduce}, but on a CPU torch {torch.__version__} "
            "would add the values up. Use torch 2.11 or later, or a GPU"
        )
    return None


def _is_well_formed(collective: Collective) -> bool:
    """If it is not, gloo's own error says what is wrong."""
    inputs, outputs, group = collective.inputs, collective.outputs, collective.group
    if len(outputs) != len(group.ranks) or len({t.dtype for t in (*inputs, *outputs)}) > 1:
        return False
    if collective.op.name == "all_gather":
        return inputs[0].numel() == outputs[group.me].numel()
    return len(inputs) == len(outputs) and inputs[group.me].numel() == outputs[group.me].numel()


def _exchange(op: Op, is_async: bool, keys: Any, *given: Any) -> Any:
    """Send a list of tensors of any sizes, as the bytes of one all_to_all_single."""
    inputs, outputs = ops.flatten(given[op.inputs]), ops.flatten(given[op.outputs])
    if op.name == "all_gather":
        inputs = inputs * len(outputs)
    gives, takes = [each.nbytes for each in inputs], [each.nbytes for each in outputs]
    sent = torch.cat([bytes_of(each) for each in inputs])
    received = sent.new_empty(sum(takes))
    result = _all_to_all_single()(keys, received, sent, given[op.group], takes, gives, *given[-2:])

    def deliver() -> None:
        for output, data in zip(outputs, received.split(takes), strict=True):
            output.data.copy_(data.view(output.dtype).view(output.shape))

    return given[op.outputs], _then(ops.work_of(result), deliver, outputs, is_async)


@cache
def _all_to_all_single() -> Callable[..., Any]:
    ((_, _, backend),) = torch_private.c10d_ops(["alltoall_base_"])
    return backend


def _factor() -> Any:
    """The dispatcher's copy of the reduce op does not give it, so ask the caller's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for value in list(frame.f_locals.values()):
            is_options = type(value).__module__ == dist.ReduceOp.__module__
            op = getattr(value, "reduceOp", value) if is_options else None
            if type(op) is dist.ReduceOp and op == dist.ReduceOp.PREMUL_SUM:
                return cast(Any, op).__getstate__()[1]
    return None


def _run(op: Op, is_async: bool, factor: Any, keys: Any, *given: Any) -> Any:
    args, outputs = list(given), ops.flatten(given[op.outputs])

    def convert(place: int, change: Callable[[Tensor], Tensor]) -> None:
        changed = [change(tensor.detach()) for tensor in ops.flatten(args[place])]
        args[place] = ops.replaced(args[place], iter(changed))

    for place in {op.inputs, op.outputs}:
        convert(place, _as_bytes if op.reduce is None else _widened)
    if op.reduce is not None and factor is not None:
        convert(op.inputs, lambda tensor: (tensor * factor).to(tensor.dtype).view_as(tensor))
        args[op.reduce] = torch_private.boxed_sum()
    result = op.backend(keys, *args)
    work = ops.work_of(result)
    if op.family in ("send", "recv") or work is None:
        return result

    def deliver() -> None:
        if op.reduce is not None:
            for output, total in zip(outputs, ops.flatten(args[op.outputs]), strict=True):
                output.data.copy_(total)

    boxed = _then(work, deliver, outputs, is_async)
    return (given[op.outputs], boxed) if isinstance(result, tuple) else boxed


def _then(work: Any, deliver: Callable[[], None], outputs: list[Tensor], is_async: bool) -> Any:
    """Make the boxed work that ends once `deliver` has followed gloo's own."""
    future: Any = torch.futures.Future()

    def finish() -> None:
        try:
            torch_private.unwatched_wait(work)
            with torch.inference_mode():
                deliver()
            future.set_result(outputs)
        except RuntimeError as error:
            future.set_exception(error)

    if is_async:
        threading.Thread(target=finish, name="parcheck-emulation", daemon=True).start()
    else:
        finish()
    return torch_private.boxed_work(future.then(lambda done: done.wait()))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize == 1 and tensor.is_floating_point() else tensor
