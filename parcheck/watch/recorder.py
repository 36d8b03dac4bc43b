"""Sees every collective of this rank, from any library and any thread.

It sits in torch's dispatcher just above the backend, so the process groups stay what they are and
torch.compile stays on. It never communicates: ranks are compared by the monitor, from their logs.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist

from parcheck import channel, torch_private
from parcheck.errors import UsageError
from parcheck.watch import faults, log, ops
from parcheck.watch.faults import paused
from parcheck.watch.guards import strides
from parcheck.watch.guards.handles import Handle, Handles
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective, Op
from parcheck.watch.recording import heartbeat, sites
from parcheck.watch.recording.writer import LogWriter

__all__ = ["begin", "end", "forbidden", "gated", "has_sent", "install", "paused"]


class _Test:
    """The watch over one test."""

    def __init__(self, writer: LogWriter):
        self.writer = writer
        self.handles = Handles(writer)
        self.has_sent = False
        # By thread, between the start and the end of coalescing: the calls so far, if any.
        self.batches: dict[int, Handle | None] = {}

    def issue(self, collective: Collective) -> Any:
        __tracebackhide__ = True
        call, writer, thread = collective.call, self.writer, threading.get_ident()
        if not collective.contiguous and (
            message := strides.mangled(call, collective.inputs, collective.outputs)
        ):
            writer.fail("strided-collective", message)
        self.handles.refuse_unfinished(collective)

        is_p2p = call.is_p2p
        self.has_sent |= is_p2p
        batched = thread in self.batches
        if batched and call.waiting == "blocking":
            call = call._replace(waiting="async")
        number = writer.add(call)
        handle = None
        if batched or call.waiting == "async":
            handle = self.batches.get(thread) or Handle(call, collective.device)
            handle.numbers.append(number)
        # NCCL connects inside a group's first call. For an isend that does not mean that the
        # matching irecv is due, since the peer may be connecting inside an isend of its own.
        if call.op != "monitored_barrier" and (call.waiting == "blocking" or not is_p2p):
            writer.blocked[thread] = (number,)
        try:
            result = self._run(collective, handle, batched)
        except Exception as error:
            writer.blocked.pop(thread, None)
            has_broken = is_p2p and isinstance(error, dist.DistBackendError)
            writer.note("broke" if has_broken else "refused", number)
            if message := strides.refused(call, [*collective.inputs, *collective.outputs], error):
                writer.note("hint", "strided-collective", message)
            raise
        if call.waiting == "blocking" and call.stream is None:
            return result  # torch waits for it next, and that ends the block

        writer.blocked.pop(thread, None)
        if batched:
            self.batches[thread] = handle
        elif handle:
            self.handles.follow(handle, ops.work_of(result))
        elif call.waiting == "blocking":
            self.handles.complete_earlier(call, number)
        return result

    def _run(self, collective: Collective, handle: Handle | None, batched: bool) -> Any:
        if faulty := faults.planned_for(collective, batched):
            return faulty()
        # torch's own async calls are trusted: it frees and reuses buffers in ways of its own.
        if (
            handle
            and collective.call.waiting == "async"
            and collective.origin.owner is not sites.Owner.TORCH
            and not torch_private.waits_may_be_in_graph()
        ):
            return self.handles.guard(collective, handle)
        return collective.run()


class _Process:
    """What outlasts a test."""

    def __init__(self) -> None:
        self.log: tuple[int, tuple[int, int]] | None = None  # the file, and this rank's identity
        self.test: _Test | None = None
        self.forbidding: list[int] = []  # threads
        self.gates: list[Callable[[Collective], Any]] = []
        self.remove_kernels: Callable[[], None] | None = None


_process = _Process()


def install(folder: Path) -> None:
    """Log to this folder, which the ranks share with their monitor. Needs the default group."""
    if _process.log is None:
        _intercept()
        _wrap_waits()
        heartbeat.start(lambda: test.writer if (test := _process.test) else None)
    else:
        os.close(_process.log[0])
    _process.log = (log.open_log(folder, dist.get_rank()), ops.identity())


def begin() -> None:
    if _process.log is not None:
        _process.test = _Test(LogWriter(*_process.log))


def end(failed: bool = False) -> None:
    """Only the first call after `begin` counts."""
    if test := _process.test:
        try:
            with torch_private.no_torch_function():
                test.handles.close(failed)
        finally:
            _process.test = None
            test.writer.close(failed)


def has_sent() -> bool | None:
    """Whether this rank has sent or received in this test. None when nothing is watched."""
    return None if _process.test is None else _process.test.has_sent


def forbidden() -> AbstractContextManager[None]:
    """A collective on this thread, or in a backward pass, raises UsageError."""
    return _while_in(_process.forbidding, threading.get_ident())


def gated(gate: Callable[[Collective], Any]) -> AbstractContextManager[None]:
    """Every call is handed to `gate`, which may run it, unwatched, or raise."""
    return _while_in(_process.gates, gate)


@contextmanager
def _while_in(rules: list[Any], rule: Any) -> Iterator[None]:
    """These rules hold with watching off too, and then leave nothing behind in the dispatcher."""
    already = _process.remove_kernels is not None
    _intercept()
    rules.append(rule)
    try:
        yield
    finally:
        rules.remove(rule)
        if not already and _process.remove_kernels is not None:
            _process.remove_kernels()
            _process.remove_kernels = None


def _intercept() -> None:
    if _process.remove_kernels is None:
        kernels = {name: _kernel(op) for name, op in ops.every_op()}
        _process.remove_kernels = torch_private.intercept(kernels)


def _kernel(op: Op) -> Callable[..., Any]:
    @torch_private.uncompiled
    def kernel(keys: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        keys = torch_private.below_interception(keys)
        test = _process.test
        if test is None and _process.log is not None:
            os.write(_process.log[0], log.encode("late"))
        if test is None and not _process.forbidding and not _process.gates:
            return op.backend(keys, *args)
        origin = sites.origin(sys._getframe().f_back)
        if _process.forbidding and (
            threading.get_ident() in _process.forbidding or torch_private.in_backward()
        ):
            raise UsageError(
                f"the oracle communicates: it calls {op.name} at {origin.site}. An oracle is the "
                "single-device computation: give it the full tensors and no process group"
            )
        with torch_private.no_torch_function():
            collective = ops.read(op, keys, args, origin)
            if collective and _process.gates:
                return _process.gates[-1](collective)
            if collective and test and collective.group.identity == test.writer.identity:
                return test.issue(collective)
        return op.backend(keys, *args)

    return kernel


def _wrap_waits() -> None:
    """Everything but the collectives themselves by which a rank waits for another."""
    ways = ("wait", "synchronize", "block_current_stream", "is_completed", "get_future", "result")
    for name in filter(dir(dist.Work).__contains__, ways):
        torch_private.decorate(dist.Work, name, _through_handles(getattr(Handles, name)))
    torch_private.decorate_register_work(_through_handles(Handles.register))
    torch_private.wrap_coalescing(_start_batch, _end_batch)
    torch_private.wrap_new_group(_new_group)
    torch_private.wrap_device_synchronize(_synchronize)
    channel.waiting_for = _waiting_for


def _through_handles(method: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    def decorate(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if test := _process.test:
                return method(test.handles, original, *args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    return decorate


def _start_batch(start: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    start(*args, **kwargs)
    if test := _process.test:
        test.batches[threading.get_ident()] = None


def _end_batch(finish: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    test = _process.test
    handle = test.batches.pop(threading.get_ident(), None) if test else None
    work = finish(*args, **kwargs)
    if test and handle:
        test.handles.follow(handle, work)
    return work


def _new_group(create: Callable[[], Any], ranks: tuple[int, ...], name: str) -> Any:
    test = _process.test
    if (
        test is None
        or not ranks
        or ops.identity() != test.writer.identity
        or dist.get_rank() not in ranks
    ):
        return create()
    site = sites.origin(sys._getframe()).site
    number = test.writer.add(Call("new_group", name, ranks, site=site))
    test.writer.blocked[threading.get_ident()] = (number,)
    try:
        return create()
    finally:
        test.writer.blocked.pop(threading.get_ident(), None)


def _synchronize(synchronize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = synchronize(*args, **kwargs)
    if test := _process.test:
        test.handles.complete_queued()
    return result


def _waiting_for(ranks: Sequence[int]) -> AbstractContextManager[Any]:
    test = _process.test
    return test.writer.waiting_for(ranks) if test else nullcontext()
