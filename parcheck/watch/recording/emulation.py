"""What NCCL has and gloo lacks, made from what gloo has: fp8 tensors, and PREMUL_SUM."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from parcheck.hooks import torch_private
from parcheck.watch import ops
from parcheck.watch.ops import Collective, Op

# The reduce-scatter of torch 2.8's gloo sums, whatever it is asked for. FSDP asks for a mean.
_ALWAYS_SUMS = torch.__version__ < "2.11"  # compared as versions


def supply(collective: Collective) -> None:
    """If gloo cannot do this call and NCCL can, give it a backend that can too."""
    call = collective.call
    if call.stream is None and call.communicator:
        factor = _factor() if call.reduce == "PREMUL_SUM" else None
        is_mean = (collective.op.family, call.reduce) == ("reduce_scatter", "AVG")
        if _ALWAYS_SUMS and is_mean and "float" in call.dtype:
            factor = 1 / len(call.ranks)
        if factor is not None or call.dtype.startswith(("float8", "float4")):
            collective.backend = partial(_run, collective.op, collective.is_async, factor)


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

    future: Any = torch.futures.Future()

    def finish() -> None:
        try:
            torch_private.unwatched_wait(work)
            if op.reduce is not None:
                with torch.inference_mode():
                    for output, total in zip(outputs, ops.flatten(args[op.outputs]), strict=True):
                        output.data.copy_(total)
            future.set_result(outputs)
        except RuntimeError as error:
            future.set_exception(error)

    if is_async:
        threading.Thread(target=finish, name="parcheck-emulation", daemon=True).start()
    else:
        finish()
    boxed = torch_private.boxed_work(future.then(lambda done: done.wait()))
    return (given[op.outputs], boxed) if isinstance(result, tuple) else boxed


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize == 1 and tensor.is_floating_point() else tensor
