"""All that the stream guard asks of CUDA. A test can stand in for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from parcheck.hooks import dynamo, patches, torch_private

_CURRENT = torch.device("cuda")
# torch's names for what it reports, and the guard's.
_REPORTS = {
    "event_record": "record",
    "event_wait": "wait_event",
    "event_deletion": "forget",
    "event_synchronization": "wait_event",
    "stream_synchronization": "wait_stream",
    "device_synchronization": "wait_device",
    "memory_allocation": "allocate",
    "memory_deallocation": "free",
}


class GpuActivity:
    def __init__(self) -> None:
        self._report: Callable[..., None] | None = None
        self._switch = torch_private.trace_gpu(
            {theirs: self._reporter(ours) for theirs, ours in _REPORTS.items()}
        )
        patches.wrap(torch.cuda.Event, "query", self._querying("wait_event", "cuda_event"))
        any_event = torch_private.Unsealed(torch.Event)
        patches.wrap(any_event, "query", self._querying("wait_event", "event_id"))
        patches.wrap(torch.cuda.Stream, "query", self._querying("wait_stream", "cuda_stream"))

    def _reporter(self, kind: str) -> Callable[..., None]:
        @dynamo.uncompiled
        def report(*values: int) -> None:
            if listener := self._report:
                listener(kind, *values)

        return report

    def _querying(self, kind: str, handle: str) -> Callable[..., bool]:
        """A query that says yes tells the host as much as a wait."""
        report = self._reporter(kind)

        def around(query: Callable[..., bool], subject: Any) -> bool:
            if is_done := query(subject):
                report(getattr(subject, handle))
            return is_done

        return around

    def report_to(self, report: Callable[..., None] | None) -> None:
        self._report = report
        self._switch(report is not None)

    def is_in_use(self) -> bool:
        return torch.cuda.is_initialized()

    def current_stream(self) -> int:
        return torch_private.current_stream(_CURRENT)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()

    def copies_directly(self, tensor: torch.Tensor) -> bool:
        """Whether a copy between this host tensor and the GPU can run behind the host's back."""
        return tensor.is_contiguous() and tensor.is_pinned()

    def is_held_back(self) -> Callable[[int], bool]:
        """Tells of a freed block whether the allocator is waiting for other streams to finish."""
        if torch.cuda.get_allocator_backend() != "native":  # no other can say
            return lambda _: True
        blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
        return {block["address"] for block in blocks if block["state"] != "inactive"}.__contains__
