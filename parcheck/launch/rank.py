"""A rank's life: take on its identity, join the process group, run its program, leave."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import io
import os
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from parcheck.errors import Mismatch, UsageError
from parcheck.hooks import torch_private
from parcheck.launch import devices, exceptions, link
from parcheck.launch.messages import (
    Job,
    Message,
    Raised,
    RankSpec,
    Result,
    SearchBegan,
    SearchEnded,
    Stopped,
    unpack,
)
from parcheck.launch.output import STACK_SIGNAL, OutputFiles
from parcheck.launch.state import full_precision
from parcheck.streams import outlive_reader

# The supervisor bounds every wait, and lets a debugger take its time; the backend need not.
BACKEND_TIMEOUT = timedelta(days=1)
_IDLE_GPU_BYTES = 256 << 20


class ControllerLink(Protocol):
    def send(self, message: Message) -> None: ...

    def receive(self) -> Message | None: ...


class Rank:
    """This process, as one of a pool. Its program takes `jobs`, and must `finish` each."""

    store: dist.Store  # where the pool's ranks meet

    def __init__(self, spec: RankSpec, controller: ControllerLink):
        self.spec = spec
        self.rank = spec.rank
        self.world = spec.world
        self.folder = Path(spec.folder)
        self.device = torch.device("cpu" if spec.gpu is None else f"cuda:{spec.gpu}")
        self.link = controller
        self.has_raised = False  # in the job at hand
        self._files = OutputFiles(self.folder, self.rank)
        self._stack_file = self._files.open("stack")
        self._axis_groups: dict[str, Any] = {}

    def take_on_environment(self) -> None:
        """Take on the controller's surroundings, which may have changed since the server began."""
        os.environ.clear()
        os.environ.update(self.spec.environment)
        os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
        os.chdir(self.spec.program.cwd)
        sys.path[:] = self.spec.program.path
        if self.spec.program.capture:
            for number, name in ((1, "stdout"), (2, "stderr")):
                file = self._files.open(name)
                os.dup2(file, number)
                os.close(file)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # whole lines, so that ranks' do not mix
                stream.reconfigure(line_buffering=True, write_through=False)
                outlive_reader(stream)
        self.dump_stacks_to_file()
        threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        torch.set_num_threads(max(1, int(threads)) if threads.isdigit() else 1)
        torch_private.unfreeze_backend_flags()
        full_precision()
        # By default a thread that wakes takes the core at once. gloo's then spins on the lock of
        # the thread that it has displaced. Not every kernel has this policy.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def dump_stacks_to_file(self) -> None:
        faulthandler.enable(self._stack_file)
        faulthandler.register(STACK_SIGNAL, self._stack_file)

    def join(self, store: dist.Store) -> None:
        self.store = store
        # With a GPU for each rank, a script picks its own: one that forgets to must fail here too.
        if self.device.type == "cuda" and (self.spec.program.init_group or self.spec.shares_gpu):
            self._open_gpu()
            # Ranks that share a GPU take turns at it, and each hop of a collective waits for a
            # turn. A tree has fewer hops than a ring. Older NCCLs cannot choose by collective.
            if self.spec.shares_gpu and torch.cuda.nccl.version() >= (2, 24):
                os.environ.setdefault("NCCL_ALGO", "allreduce:tree")
        if not self.spec.program.init_group:
            return
        group = self.spec.group
        # A torch with no GPU has no NCCL to pair with gloo.
        backend = "cpu:gloo" if ":" in group.backend and self.spec.gpu is None else group.backend
        dist.init_process_group(
            backend or group.backend_for(self.device.type),
            store=store,
            rank=self.rank,
            world_size=self.world,
            timeout=BACKEND_TIMEOUT,
            device_id=self.device if group.eager and self._uses_nccl else None,
        )
        if group.eager is not False:
            self._connect(dist.group.WORLD)

    @property
    def _uses_nccl(self) -> bool:
        return self.spec.group.backend_for(self.device.type) == "nccl"

    def _open_gpu(self) -> None:
        try:
            torch.cuda.set_device(self.device)
            # Gives backward's thread its CUDA context, without which cuBLAS warns in some test.
            (torch.ones((), device=self.device, requires_grad=True) * 2).backward()
        except Exception as error:  # it is busy, full, or too new for torch
            self._refuse(devices.unusable_gpu(str(error).strip().partition("\n")[0].rstrip(".")))

    def _refuse(self, error: UsageError) -> NoReturn:
        """Answer the first job with why this rank could not start, and wait to be killed."""
        described = exceptions.describe(error)
        described.phase = "setup"
        for _ in self.jobs():
            self.announce_raise()
            self.finish(Result(errors=[described]))
        self.leave()

    def mesh(self, axes: dict[str, int]) -> DeviceMesh:
        """A new mesh, on groups that are kept: a NCCL communicator takes long to make.

        All ranks must ask together the first time that an axis is smaller than the world.
        """
        grid = torch.arange(self.world, dtype=torch.int, device="cpu").view(*axes.values())
        groups = [
            self._group_among(grid.movedim(dim, -1).reshape(-1, size).tolist())
            for dim, size in enumerate(axes.values())
        ]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=tuple(axes))

    def _group_among(self, rows: list[list[int]]) -> Any:
        if len(rows) == 1:
            return dist.group.WORLD
        if (key := str(rows)) not in self._axis_groups:
            for row in rows:
                group = dist.new_group(row, timeout=BACKEND_TIMEOUT)
                if self.rank in row:
                    self._axis_groups[key] = group
            self._connect(self._axis_groups[key])
        return self._axis_groups[key]

    def _connect(self, group: Any) -> None:
        """NCCL connects on first use, which needs every member, as a first send might not have."""
        if self._uses_nccl and group.size() > 1:
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            self.synchronize()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def is_idle_within(self, seconds: float) -> bool:
        """After a failure: the GPU may be in a collective that a peer will never join."""
        if self.device.type != "cuda":
            return True
        idle = threading.Event()

        def wait() -> None:
            with suppress(RuntimeError):
                self.synchronize()
                idle.set()

        threading.Thread(target=wait, daemon=True).start()
        return idle.wait(seconds)

    def release_gpu_memory(self) -> None:
        """What this rank has cached, the ranks that share its GPU cannot have."""
        if self.device.type == "cuda" and torch.cuda.memory_reserved() > _IDLE_GPU_BYTES:
            gc.collect()
            torch.cuda.empty_cache()

    def take_output(self) -> tuple[str, str]:
        """The stdout and stderr since the last call."""
        for stream in (sys.stdout, sys.stderr):
            if not stream.closed:
                stream.flush()
        return self._files.take("stdout"), self._files.take("stderr")

    def jobs(self) -> Iterator[Job]:
        """Each job as it comes, until the controller has no more."""
        while isinstance(job := self.link.receive(), Job):
            torch_private.set_group_count(max(job.group_count, torch_private.group_count()))
            self.has_raised = False
            yield job

    def announce_raise(self) -> None:
        """Call this as soon as the job has raised. The other ranks then get little time."""
        if not self.has_raised:
            self.has_raised = True
            self.link.send(Raised(time.time()))

    @contextmanager
    def searching(self, mismatch: Mismatch, seconds: float) -> Iterator[None]:
        """Goes around the search for a mismatch's cause: see `SearchBegan`."""
        self.link.send(SearchBegan(str(mismatch), mismatch.cause, seconds))
        try:
            yield
        except Mismatch:
            self.link.send(SearchEnded())
            raise
        self.link.send(SearchEnded())

    def finish(self, result: Result) -> None:
        result.done, result.group_count = True, torch_private.group_count()
        result.stdout, result.stderr = self.take_output()
        result.notices, self.spec.notices = self.spec.notices, []
        self.link.send(result)

    def run_program(self) -> None:
        """The program ends by calling `leave`."""
        _with_room_for_frames(pkgutil.resolve_name(self.spec.program.entry), self)

    def leave(self, error: str = "") -> NoReturn:
        torch_private.keep_libraries_at_exit()
        atexit._run_exitfuncs()
        self.take_output()
        self.link.send(Stopped(error))
        self.link.receive()  # until killed: a peer may yet need this end of its last collective
        os._exit(0)


def _with_room_for_frames(program: Callable[[Rank], None], rank: Rank) -> None:
    """Run the program in one large chunk of CPython's stack of frames.

    CPython maps a chunk of 16 KiB at each call that passes the end of the last, and unmaps it on
    return. A hot call at such a depth is several times slower. A frame of just over 512 KiB gets
    a chunk of twice that, which leaves the other half to the calls below it.
    """
    program(rank)


_with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=1 << 16)


def main(spec: RankSpec, descriptor: int) -> NoReturn:
    try:
        rank = Rank(spec, link.adopt(descriptor))
        rank.take_on_environment()
        rank.join(dist.FileStore(str(rank.folder / "store"), -1))
        rank.run_program()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def run() -> NoReturn:
    file, descriptor = sys.argv[1:]
    spec = unpack(Path(file).read_bytes())
    assert isinstance(spec, RankSpec)
    main(spec, int(descriptor))
