"""A rank's life: take on its identity, join the process group, run its program, leave.

A spec holds `rank`, `world`, `device`, `gpu`, `folder`, `environment` and `link`, and the program:
`entry` ("module:function", called with the Rank), `cwd`, `path`, `capture` and more of its own.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import io
import json
import os
import pkgutil
import sys
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from parcheck.launch import link
from parcheck.launch.link import Message
from parcheck.launch.traces import STACK_SIGNAL, Traces

# The supervisor bounds every wait, and lets a debugger take its time; the backend need not.
BACKEND_TIMEOUT = timedelta(days=1)
_IDLE_GPU_BYTES = 256 << 20


class Rank:
    """This process, as one of a pool."""

    def __init__(self, spec: Message, line: Any):
        self.spec = spec
        self.rank: int = spec["rank"]
        self.world: int = spec["world"]
        self.folder = Path(spec["folder"])
        self.device = torch.device("cpu" if spec["gpu"] is None else f"cuda:{spec['gpu']}")
        self.link = line
        self.traces = Traces(self.folder, self.rank)
        self._stack_file = self.traces.open("stack")
        self._axis_groups: dict[str, Any] = {}

    def settle(self) -> None:
        """Take on the controller's surroundings, which may have changed since the server began."""
        os.environ.clear()
        os.environ.update(self.spec["environment"])
        os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
        os.chdir(self.spec["cwd"])
        sys.path[:] = self.spec["path"]
        if self.spec["capture"]:
            for number, name in ((1, "stdout"), (2, "stderr")):
                file = self.traces.open(name)
                os.dup2(file, number)
                os.close(file)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # whole lines, so that ranks' do not mix
                stream.reconfigure(line_buffering=True, write_through=False)
        self.dump_stacks_to_file()
        threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        torch.set_num_threads(max(1, int(threads)) if threads.isdigit() else 1)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False

    def dump_stacks_to_file(self) -> None:
        faulthandler.enable(self._stack_file)
        faulthandler.register(STACK_SIGNAL, self._stack_file)

    def join(self, store: dist.Store) -> None:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
            # Gives backward's thread its CUDA context, without which cuBLAS warns in some test.
            (torch.ones((), device=self.device, requires_grad=True) * 2).backward()
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.world,
            timeout=BACKEND_TIMEOUT,
        )
        self._connect(dist.group.WORLD)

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
        if self.device.type == "cuda" and group.size() > 1:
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

    def output(self) -> dict[str, str]:
        """What was printed since the last call."""
        for stream in (sys.stdout, sys.stderr):
            if not stream.closed:
                stream.flush()
        return {name: self.traces.take(name) for name in ("stdout", "stderr")}

    def run_program(self) -> None:
        """The program ends by calling `leave`."""
        pkgutil.resolve_name(self.spec["entry"])(self)

    def leave(self, error: str) -> NoReturn:
        atexit._run_exitfuncs()
        self.output()
        self.link.send({"kind": "stopped", "error": error})
        self.link.receive()  # until killed: a peer may yet need this end of its last collective
        os._exit(0)


def main(spec: Message) -> NoReturn:
    try:
        rank = Rank(spec, link.adopt(spec["link"]))
        rank.settle()
        rank.join(dist.FileStore(str(rank.folder / "store"), -1))
        rank.run_program()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def run() -> NoReturn:
    main(json.loads(Path(sys.argv[1]).read_text()))
