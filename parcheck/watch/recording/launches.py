"""Shows the guards what runs outside torch's dispatcher: Triton kernels and compiled functions."""

from __future__ import annotations

import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

from torch import Tensor

from parcheck.hooks import patches, torch_private
from parcheck.watch.recording import operations, symmetric, ttir
from parcheck.watch.recording.ttir import Pointer, Runs, Touch, Value
from parcheck.watch.recording.uses import Manner, Use, with_storage

_SAMPLES = 8  # programs of a launch, and addresses of each of its steps in each tensor
_COMPILED = "compiled function"
_parse = lru_cache(256)(ttir.parse)


class _Thread(threading.local):
    is_in_generated_kernel = False


_thread = _Thread()


def install(blind: Callable[[str], None]) -> None:
    """`blind` is told of each kernel that cannot be followed."""

    def launch(describe: patches.Original, kernel: Any, *arguments: Any) -> Any:
        __tracebackhide__ = True
        if operations.is_observed() and not _thread.is_in_generated_kernel:
            grid, stream, *values = arguments
            try:
                uses = uses_of(kernel, (*grid, 1, 1)[:3], values)
            except (LookupError, StopIteration, TypeError, ValueError):  # an IR that is new to us
                blind(f"parcheck cannot see what the kernel {kernel.name} reads and writes")
            else:
                _refuse_null_multicast(kernel, values)
                operations.launched(kernel.name, uses, stream)
        return describe(kernel, *arguments)

    def around(module: str, owner: str, method: str, patch: patches.Around) -> None:
        patches.when_imported(module, lambda m: patches.wrap(getattr(m, owner), method, patch))

    # Triton asks for this just before each launch, however the kernel was called.
    around("triton.compiler.compiler", "CompiledKernel", "launch_metadata", launch)
    around(*torch_private.INDUCTOR_KERNEL, _run_generated_kernel)
    around(*torch_private.INDUCTOR_GRAPH, _run_graph)
    patches.when_imported("cuda.bindings.driver", _wrap_flag_operations)


def is_compiling() -> bool:
    """Whether a compiler is at work. It runs and times kernels, but only at the first call."""
    return _thread.is_in_generated_kernel or torch_private.is_compiling()


def uses_of(kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any]) -> list[Use]:
    tensors: dict[int, Tensor] = {}
    values = tuple(_flattened(tuple(arguments), (), kernel.src.constants, tensors))
    uses = []
    for use in _sampled(kernel.asm["ttir"], grid, values):
        for tensor, storage in with_storage([tensors.get(use.storage)]):
            use = use._replace(tensor=tensor, storage=storage)
        uses.append(use)
    return uses


def _flattened(
    value: Any, path: tuple[int, ...], constants: Any, tensors: dict[int, Tensor]
) -> Iterator[Value]:
    """List the parameters that an argument becomes in the IR, and note its tensors by address."""
    if value is None or path in constants:
        return
    if isinstance(value, tuple):
        for index, each in enumerate(value):
            yield from _flattened(each, (*path, index), constants, tensors)
    elif hasattr(value, "block_shape"):  # a tensor descriptor
        tensors[address := value.base.data_ptr()] = value.base
        yield from (Pointer(address, 0, tuple(value.strides)), *value.shape, *value.strides)
    elif hasattr(value, "data_ptr"):
        tensors[address := value.data_ptr()] = getattr(value, "base", value)  # triton.reinterpret
        yield Pointer(address)
    elif isinstance(value, int):
        table = symmetric.table_at(value)
        yield Pointer(value, table=table) if table else value
    else:
        yield None


@lru_cache(1024)
def _sampled(text: str, grid: tuple[int, int, int], values: tuple[Value, ...]) -> list[Use]:
    """Find what a launch uses. Each `storage` is the pointer that the kernel started from."""
    count, (width, height, _) = math.prod(grid), grid
    touches: list[Touch] = []
    for number in _spread(range(count)):
        program = number % width, number // width % height, number // (width * height)
        touches += ttir.touches(_parse(text), values, grid, program)
    # Where programs have different roles, the order of the text is not the order in time.
    has_roles = any(touch.is_atomic and touch.runs is Runs.NEVER for touch in touches)
    offsets: dict[Use, set[int]] = defaultdict(set)
    for touch in touches:
        base, offset, *_ = touch.pointer or Pointer(0, None)
        step = 0 if has_roles else touch.step
        use = Use(None, base, touch.writes, True, None, _manner(touch), step)
        if offset is not None and touch.runs is Runs.SURELY:
            offsets[use._replace(partly=False)].add(offset)
        else:
            offsets.setdefault(use, set())
    uses = [use for use in offsets if use.partly]
    for use, found in offsets.items():
        uses += [use._replace(element=use.storage + offset) for offset in _spread(sorted(found))]
    return sorted(uses, key=lambda use: use.step)


def _spread(items: Sequence[int]) -> Sequence[int]:
    """Pick a few at even distances, with the first and the last."""
    if len(items) <= _SAMPLES:
        return items
    return [items[pick * (len(items) - 1) // (_SAMPLES - 1)] for pick in range(_SAMPLES)]


def _manner(touch: Touch) -> Manner:
    if touch.waits:
        return Manner.WAIT
    if touch.runs is Runs.NEVER:
        return Manner.UNSEEN
    return Manner.ATOMIC if touch.is_atomic else Manner.PLAIN


def _refuse_null_multicast(kernel: Any, arguments: Sequence[Any]) -> None:
    """Without multicast its address is 0, and the kernel would crash with no word of why."""
    is_disabled = os.environ.get("TORCH_SYMM_MEM_DISABLE_MULTICAST") == "1"
    if is_disabled and "multimem." in kernel.asm["ttir"]:
        for index, value in enumerate(arguments):
            if type(value) is int and value == 0 and (index,) not in kernel.src.constants:
                raise RuntimeError(f"{kernel.name} requires multicast support")


def _run_generated_kernel(run: patches.Original, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor's own kernels have no IR at hand, but their parameters' names say what they do."""
    __tracebackhide__ = True
    if not operations.is_observed() or kernel.custom_kernel:
        return run(kernel, *args, **kwargs)
    named = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    elements = math.prod(value for name, value in named.items() if name.endswith("numel"))
    uses = [
        Use(tensor, storage, "out_ptr" in name, partly=tensor.numel() > elements)
        for name, value in named.items()
        for tensor, storage in with_storage([value])
    ]
    operations.launched(_COMPILED, uses, kwargs["stream"])
    _thread.is_in_generated_kernel = True
    try:
        return run(kernel, *args, **kwargs)
    finally:
        _thread.is_in_generated_kernel = False


def _run_graph(run: patches.Original, graph: Any, inputs: list[Any]) -> Any:
    """A graph that launches nothing in sight (C++ code, a CUDA graph) is one operation."""
    __tracebackhide__ = True
    if not operations.is_observed():
        return run(graph, inputs)
    uses = [
        Use(tensor, storage, index in graph.mutated_input_idxs, partly=True)
        for index, value in enumerate(inputs)
        for tensor, storage in with_storage([value])
    ]
    earlier = operations.launches()
    outputs = run(graph, inputs)
    if operations.launches() == earlier:
        given = {use.storage for use in uses}
        uses += [Use(each, at, True) for each, at in with_storage([outputs]) if at not in given]
        operations.launched(_COMPILED, uses)
    return outputs


def _wrap_flag_operations(driver: ModuleType) -> None:
    """With these of CUDA's own calls, a stream waits for a flag or sets one."""

    def around(call: patches.Original, *args: Any, **kwargs: Any) -> Any:
        if operations.is_observed() and len(args) >= 2:
            waits = "Wait" in call.__name__
            use = Use(None, int(args[1]), not waits, manner=Manner.WAIT if waits else Manner.UNSEEN)
            operations.launched(call.__name__, [use], int(args[0]))
        return call(*args, **kwargs)

    for name in ("WaitValue32", "WaitValue64", "WriteValue32", "WriteValue64"):
        patches.wrap(driver, f"cuStream{name}", around)
