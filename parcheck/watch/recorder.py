"""Sees every collective of this rank, from any library and any thread.

It sits in torch's dispatcher just above the backend, so the process groups stay what they are and
torch.compile stays on. It never communicates: ranks are compared by the monitor, from their logs.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist

from parcheck import channel
from parcheck.errors import UsageError
from parcheck.hooks import dynamo, torch_private
from parcheck.watch import log, ops
from parcheck.watch.faults import paused
from parcheck.watch.guards import streams
from parcheck.watch.ops import Collective, Op
from parcheck.watch.recording import (
    emulation,
    groups,
    heartbeat,
    operations,
    reach,
    sites,
)
from parcheck.watch.recording.calls import CallLogger
from parcheck.watch.recording.hooks import Hooks
from parcheck.watch.recording.writer import LogWriter

__all__ = [
    "aside",
    "begin",
    "calls_made",
    "end",
    "forbidden",
    "gated",
    "has_sent",
    "has_several_streams",
    "install",
    "listen",
    "paused",
    "register_kernels",
]


class _Process:
    """What outlasts a test."""

    def __init__(self) -> None:
        self.log: tuple[int, tuple[int, int]] | None = None  # the file, and this rank's identity
        self.hooks = Hooks()
        self.guard_async = self.guard_streams = True
        self.test: CallLogger | None = None
        self.forbidding: list[int] = []  # threads
        self.gates: list[Callable[[Collective], Any]] = []
        self.can_intercept = True
        self.remove_kernels: Callable[[], None] | None = None


_process = _Process()


def register_kernels() -> None:
    """The slow part of watching, ahead of time. They pass every call on until `install`."""
    if _intercept():
        operations.install()
        operations.intercept()


def install(folder: Path, *, guard_async: bool = True, guard_streams: bool = True) -> None:
    """Log to this folder, which the ranks share with their monitor. Needs the default group."""
    _process.guard_async, _process.guard_streams = guard_async, guard_streams
    if _process.log is None:
        if _intercept():
            _process.hooks.install(lambda: _process.test)
        channel.waiting_for = _waiting_for
        heartbeat.start(lambda: test.writer if (test := _process.test) else None)
    else:
        os.close(_process.log[0])
    _process.log = (log.open_log(folder, dist.get_rank()), groups.identity())


def begin(
    code: Iterable[Any] = (), *, backend: str = "", eager: bool | None = None, races: bool = False
) -> None:
    """`code` is what the test will run: functions, classes and the values that it is given.

    `backend` and `eager` are what the default group was asked to be, as on the marker. With
    `races`, they are looked for from now on, whatever the code is.
    """
    if _process.log is None:
        return
    is_on_gloo = dist.is_initialized() and "nccl" not in dist.get_backend_config()
    groups.stand_ins.imitate(is_on_gloo and (not backend or "nccl" in backend), eager=bool(eager))
    hooks = _process.hooks
    writer, guard = LogWriter(*_process.log, hooks.sees_waits), None
    if hooks.gpu and _process.guard_streams:
        guard = streams.StreamGuard(hooks.gpu, writer)
        if races or (hooks.gpu.is_in_use() and reach.mentions(code, streams.TELLING_NAMES)):
            guard.start()
    for text in hooks.blind_spots:
        writer.note("blind", text)
    if eager is False and dist.group.WORLD:
        writer.note("unconnected", dist.group.WORLD.group_name)
    _process.test = CallLogger(writer, guard, _process.guard_async and hooks.sees_waits)


def end(failed: bool = False) -> None:
    """Only the first call after `begin` counts."""
    if test := _process.test:
        try:
            with operations.unobserved():
                test.close(failed)
        finally:
            _process.test = None


def listen(listener: Callable[[log.Call], None]) -> None:
    """Show every further call of this test to `listener`, before it is made."""
    if _process.test:
        _process.test.listener = listener


def has_sent() -> bool | None:
    """Whether this rank has sent or received in this test. None when nothing is watched."""
    return None if (made := calls_made()) is None else bool(made & {"send", "recv"})


def calls_made() -> set[str] | None:
    """List the ops that this rank has called in this test. None when nothing is watched."""
    return None if _process.test is None else _process.test.ops


def has_several_streams() -> bool:
    """Whether this test's code is known to use a stream of its own."""
    return bool(_process.test and _process.test.streams and _process.test.streams.is_on)


def aside() -> AbstractContextManager[None]:
    """For reading tensors in the middle of the user's loop, which may still be filling them.

    The reads are safe, and the waits that they take hide none of the loop's own races.
    """
    guard = _process.test and _process.test.streams
    return guard.aside() if guard else nullcontext()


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
        with operations.unobserved():
            yield
    finally:
        rules.remove(rule)
        if not already and _process.remove_kernels is not None:
            _process.remove_kernels()
            _process.remove_kernels = None


def _intercept() -> bool:
    def add_kernels() -> None:
        kernels = {name: _kernel(op) for name, op in ops.every_op()}
        kernels |= {name: _unknown_kernel(name) for name in ops.unknown_ops()}
        _process.remove_kernels = torch_private.intercept(kernels)

    if _process.remove_kernels is None and _process.can_intercept:
        _process.can_intercept = _process.hooks.attempt(add_kernels, "any collective")
    return _process.can_intercept


def _kernel(op: Op) -> Callable[..., Any]:
    @dynamo.uncompiled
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
            if torch_private.unbox_group(args[op.group]).size() == 1:
                return op.backend(keys, *args)
            raise UsageError(
                f"the oracle communicates: it calls {op.name} at {origin.site}. An oracle is the "
                "single-device computation: give it the full tensors and no process group"
            )
        operations.count_one()
        with torch_private.no_torch_function(), operations.unobserved():
            if collective := ops.read(op, keys, args, origin):
                emulation.supply(collective)
                if _process.gates:
                    return _process.gates[-1](collective)
                if test and collective.group.identity == test.writer.identity:
                    return test.issue(collective)
            elif test and (backend := ops.unknown_backend(op, args)):
                test.writer.note("blind", f"parcheck cannot see calls on the backend {backend}")
            return op.backend(keys, *args)

    return kernel


def _unknown_kernel(name: str) -> Callable[..., Any]:
    """For a collective that is newer than parcheck."""
    ((_, _, backend),) = torch_private.c10d_ops([name])

    @dynamo.uncompiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if test := _process.test:
            test.writer.note("blind", f"parcheck cannot see what this torch's c10d::{name} does")
        return backend(torch_private.below_interception(keys), *args, **kwargs)

    return kernel


def _waiting_for(ranks: Sequence[int]) -> AbstractContextManager[Any]:
    if (test := _process.test) is None:
        return nullcontext()
    if test.streams and len(ranks) == 1:  # a check's own messages, too, order the ranks' hosts
        pair = sorted([*ranks, test.writer.identity[0]])
        test.streams.meet(f"check {pair}", ranks, ranks, on_host=True)
    return test.writer.waiting_for(ranks)
