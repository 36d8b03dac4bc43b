"""The watch over one test, on one rank: each call is logged, guarded and then run."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from parcheck.hooks import frames, torch_private
from parcheck.results import Cause
from parcheck.watch import faults, ops
from parcheck.watch.guards import strides
from parcheck.watch.guards.handles import Handle, Handles
from parcheck.watch.guards.streams import StreamGuard
from parcheck.watch.log import Call
from parcheck.watch.ops import Collective
from parcheck.watch.recording import groups, sites, symmetric
from parcheck.watch.recording.writer import LogWriter


class CallLogger:
    def __init__(self, writer: LogWriter, streams: StreamGuard | None, guards_async: bool):
        self.writer = writer
        self.streams = streams
        self.handles = Handles(writer)
        self.ops: set[str] = set()  # of the calls so far
        self.listener: Callable[[Call], None] = lambda call: None
        self._guards_async = guards_async
        # By thread, between the start and the end of coalescing: the calls so far, if any.
        self._batches: dict[int, Handle | None] = {}

    def issue(self, collective: Collective) -> Any:
        __tracebackhide__ = True
        writer, thread = self.writer, threading.get_ident()
        coalesced = thread in self._batches
        batch = self._batches.get(thread)
        is_guarded = self._is_guarded(collective)
        call = collective.call = _as_batched(collective, batch, coalesced)
        if not collective.contiguous and (
            message := strides.mangled(call, collective.inputs, collective.outputs)
        ):
            writer.fail(Cause.STRIDED_COLLECTIVE, message)
        self.handles.refuse_unfinished(collective)

        with self.streams.collective(collective) if self.streams else nullcontext():
            self.ops.add(call.op)
            self.listener(call)
            number = self._log(call)
            handle = None
            if coalesced or call.waiting == "async":
                handle = batch or Handle(call, collective.device, collective.is_async)
                handle.numbers.append(number)
            # gloo's isend never blocks. NCCL's does, until the communicator is connected.
            may_block = call.waiting == "blocking" or not call.is_p2p or call.stream is not None
            if may_block and call.op != "monitored_barrier":
                writer.blocked[thread] = (number,)
            result = self._run(collective, number, handle if is_guarded else None, coalesced)
        if call.waiting == "blocking" and call.stream is None and writer.sees_waits:
            return result  # torch waits for it next, and that ends the block

        writer.blocked.pop(thread, None)
        if coalesced:
            self._batches[thread] = handle
        elif handle:
            self._follow(handle, ops.work_of(result))
        elif call.waiting == "blocking":
            self.handles.complete_earlier(call, number)
        return result

    def _log(self, call: Call) -> int:
        """With the order between streams, without which a deadlock across them is not seen."""
        if self.streams is None:
            return self.writer.add(call)
        for earlier in self.streams.calls_before():
            self.writer.note("wait", earlier, call.stream)
        self.streams.number_call(number := self.writer.add(call))
        return number

    def _is_guarded(self, collective: Collective) -> bool:
        """torch's own async calls are trusted: it frees and reuses buffers in ways of its own."""
        return (
            self._guards_async
            and collective.call.waiting == "async"
            and collective.origin.owner is not frames.Owner.TORCH
            and not torch_private.waits_may_be_in_graph()
        )

    def _run(self, collective: Collective, number: int, guard: Handle | None, batched: bool) -> Any:
        __tracebackhide__ = True
        try:
            if faulty := faults.planned_for(collective, batched):
                return faulty()
            return self.handles.guard(collective, guard) if guard else collective.run()
        except Exception as error:
            call, writer = collective.call, self.writer
            writer.blocked.pop(threading.get_ident(), None)
            has_broken = call.is_p2p and isinstance(error, dist.DistBackendError)
            writer.note("broke" if has_broken else "refused", number)
            if message := strides.refused(call, [*collective.inputs, *collective.outputs], error):
                writer.note("hint", Cause.STRIDED_COLLECTIVE, message)
            raise

    def _follow(self, handle: Handle, work: dist.Work | None) -> None:
        self.handles.follow(handle, work)
        if self.streams and work is not None and handle.is_async:
            self.streams.follow(handle.call, work)

    def start_batch(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        self._batches[threading.get_ident()] = None

    def end_batch(self, finish: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        handle = self._batches.pop(threading.get_ident(), None)
        if handle is None:
            return finish(*args, **kwargs)
        streams = self.streams if handle.is_async else None
        with streams.inside(handle.call) if streams else nullcontext():
            work = finish(*args, **kwargs)
        self._follow(handle, work)
        return work

    def is_completed(self, is_completed: Callable[..., bool], work: dist.Work) -> bool:
        __tracebackhide__ = True
        if (completed := self.handles.is_completed(is_completed, work)) and self.streams:
            self.streams.has_completed(work)
        return completed

    def wait(self, wait: Callable[..., Any], work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = self.handles.wait(wait, work, *args, **kwargs)
        if self.streams and (any(args) or any(kwargs.values())):  # with a timeout the host waits
            self.streams.has_completed(work)
        return result

    def new_group(self, create: Callable[[], Any], ranks: tuple[int, ...], name: str) -> Any:
        writer = self.writer
        if not ranks or groups.identity() != writer.identity or dist.get_rank() not in ranks:
            return create()
        site = sites.origin(sys._getframe()).site
        number = writer.add(Call("new_group", name, ranks, site=site))
        if groups.stand_ins.communicator == "pair":  # as a lazy group has
            writer.note("unconnected", name)
        writer.blocked[threading.get_ident()] = (number,)
        try:
            return create()
        finally:
            writer.blocked.pop(threading.get_ident(), None)

    def synchronize_device(self, synchronize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = synchronize(*args, **kwargs)
        if not (self.streams and self.streams.is_aside):
            self.handles.complete_queued()
        return result

    def use_stream(self, make_or_set: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A second stream starts the guard, unless it is one of torch's own."""
        result = make_or_set(*args, **kwargs)
        if self.streams and frames.owner_of(frames.caller(sys._getframe())) >= frames.Owner.LIBRARY:
            self._start_guard()
        return result

    def make_ddp(self, make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Wait for a side stream on which DDP is made, as Lightning makes it and does not wait."""
        make(*args, **kwargs)
        if self.streams:
            self.streams.wait_if_on_side_stream()

    def _start_guard(self) -> None:
        if self.streams and torch.cuda.is_initialized():
            self.streams.start(late=True)

    def use_symmetric(
        self, method: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Follow a call on a handle of symmetric memory. Its rendezvous may be long past."""
        self._start_guard()
        result = method(handle, *args, **kwargs)
        if self.streams and (signal := symmetric.signal(method.__name__, handle, *args, **kwargs)):
            self.streams.meet(*signal, on_host=False)
        return result

    def share(self, buffer: symmetric.SymmetricBuffer | None, tensor: torch.Tensor) -> None:
        self._start_guard()
        if self.streams and buffer:
            self.streams.share(buffer, tensor.untyped_storage())

    def close(self, failed: bool) -> None:
        try:
            if self.streams:
                self.streams.close()
            with torch_private.no_torch_function():
                self.handles.close(failed)
        finally:
            self.writer.close(failed)


def _as_batched(collective: Collective, batch: Handle | None, coalesced: bool) -> Call:
    """The call with its place in its batch. gloo has no batches, so there the caller tells."""
    call = collective.call
    if coalesced:
        place = len(batch.numbers) + 1 if batch else 1
    elif collective.origin.function == sites.BATCH_FUNCTION:
        place = sites.place_in_batch(sys._getframe())
    else:
        return call
    waiting = "async" if call.waiting == "blocking" else call.waiting
    return call._replace(batch=place, waiting=waiting, communicator=call.communicator and "group")
