"""Where the watcher enters torch, apart from the collectives themselves.

Each hook is tried by itself, so on a torch that lacks one the rest still work.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from parcheck.hooks import dynamo, patches, torch_private
from parcheck.watch.guards.gpu import GpuActivity
from parcheck.watch.recording import groups, launches, operations, symmetric
from parcheck.watch.recording.calls import CallLogger

Around = Callable[..., Any]


@dataclass
class Hooks:
    blind_spots: list[str] = field(default_factory=list)
    sees_waits: bool = False
    gpu: GpuActivity | None = None

    def attempt(self, install: Callable[[], Any], unseen: str) -> bool:
        try:
            with patches.all_or_nothing():
                install()
        except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            self.blind_spots.append(
                f"on torch {torch.__version__} parcheck cannot see {unseen} ({reason})"
            )
            return False
        return True

    def install(self, current: Callable[[], CallLogger | None]) -> None:
        def to(method: Callable[[CallLogger], Around]) -> Around:
            def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                if recording := current():
                    return method(recording)(original, *args, **kwargs)
                return original(*args, **kwargs)

            return around

        def waits() -> None:
            patches.wrap(dist.Work, "wait", to(lambda r: r.wait))
            patches.wrap(dist.Work, "is_completed", to(lambda r: r.is_completed))
            patches.wrap(dist.Work, "get_future", to(lambda r: r.handles.get_future))
            patches.wrap(dist.Work, "result", to(lambda r: r.handles.result))
            for name in {"synchronize", "block_current_stream"}.intersection(dir(dist.Work)):
                patches.wrap(dist.Work, name, to(lambda r: r.handles.synchronize))
            torch_private.wrap_register_work(to(lambda r: r.handles.register))
            torch_private.wrap_coalescing(to(lambda r: r.start_batch), to(lambda r: r.end_batch))
            torch_private.wrap_device_synchronize(to(lambda r: r.synchronize_device))
            torch_private.waits_may_be_in_graph()

        def new_groups() -> None:
            made = to(lambda r: r.new_group)
            torch_private.wrap_new_group(
                lambda create, ranks, name: made(lambda *_: create(), ranks, name)
            )
            torch_private.on_group_with_backend(groups.stand_ins.note_backend)

        def streams() -> None:
            gpu = GpuActivity()
            torch_private.wrap_stream_use(to(lambda r: r.use_stream))
            patches.wrap(DistributedDataParallel, "__init__", to(lambda r: r.make_ddp))
            self.gpu = gpu

        def blind(text: str) -> None:
            if recording := current():
                recording.writer.note("blind", text)

        def symmetric_memory() -> None:
            kind = torch_private.symmetric_handle_type()
            rendezvous = kind.rendezvous

            @dynamo.uncompiled
            def register(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if (handle := rendezvous(tensor, *args, **kwargs)) is not None:
                    buffer = symmetric.register(handle, tensor, *args, **kwargs)
                    if recording := current():
                        recording.share(buffer, tensor)
                return handle

            patches.replace(kind, "rendezvous", staticmethod(register))
            for name in symmetric.METHODS:
                patches.wrap(kind, name, to(lambda r: r.use_symmetric))

        self.sees_waits = self.attempt(waits, "missing waits or stream races")
        self.attempt(new_groups, "a hang in new_group, or which backend it was given")
        uses = "stream races, or the line at which a result is used before wait()"
        if self.attempt(operations.install, uses) and self.sees_waits:
            self.attempt(lambda: launches.install(blind), "Triton's or compiled kernels")
            if _has_cuda() and self.attempt(streams, "stream races"):
                self.attempt(symmetric_memory, "races on symmetric memory")


def _has_cuda() -> bool:
    return bool(torch.version.cuda or torch.version.hip)
