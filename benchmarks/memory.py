"""Bytes that the fullest rank holds at each world, as a ratio to world 1. The ideal is 1/W.

Every figure is the process's resident memory as Linux counts it, so gloo's buffers are included.
A ring of one needs no buffers for blocks in transit, so read ring attention from world 3 on.

    python benchmarks/memory.py [--worlds 1,2,4,8] [--scale 2]
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from parcheck.kernels import ZeroOptimizer, build_sharded, ring_attention


class Allocations:
    """The most bytes held at once inside the block, and those still held at its end."""

    def __enter__(self):
        self._before = resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from here
        return self

    def __exit__(self, *error):
        self.kept = resident("VmRSS") - self._before
        self.peak = resident("VmHWM") - self._before


def resident(field):
    gc.collect()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def model(scale):
    layers = (nn.Linear(512, 512) for _ in range(int(32 * scale)))
    return nn.Sequential(nn.Embedding(int(8192 * scale), 512), *layers)


def zero(scale, stage):
    layers = model(scale)[1:]
    with Allocations() as state:
        optimizer = ZeroOptimizer(
            layers.parameters(), torch.optim.Adam, stage=stage, bucket_bytes=2**20
        )
        optimizer.backward(layers(torch.randn(2, 512)).sum())
        optimizer.step()
        optimizer.zero_grad()
    with Allocations() as gradients:
        optimizer.backward(layers(torch.randn(2, 512)).sum())
    return state, gradients


def measure(scale):
    state, gradients = zero(scale, stage=2)
    _, whole_gradients = zero(scale, stage=1)
    with Allocations() as init:
        build_sharded(partial(model, scale))

    length = int(3072 * scale) // dist.get_world_size()
    with Allocations() as attention:
        q, k, v = (torch.randn(1, 4, length, 128, requires_grad=True) for _ in range(3))
        out = ring_attention(q, k, v, causal=True, layout="zigzag")
        out.backward(torch.ones_like(out))
    return {
        "ZeRO: shards and Adam's state": state.kept,
        "ZeRO-2: gradients": gradients.kept,
        "ZeRO-2: peak of backward": gradients.peak,
        "ZeRO-1: gradients (not sharded)": whole_gradients.kept,
        "sharded init: peak": init.peak,
        "ring attention: peak": attention.peak,
    }


def run_rank(rank, world, folder, scale):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.freeze()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
    measure(1 / 8)  # loads the code, which counts as resident too
    Path(folder, f"{rank}.json").write_text(json.dumps(measure(scale)))
    dist.barrier()
    dist.destroy_process_group()


def fullest_rank(world, scale):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (world, folder, scale), nprocs=world, start_method="forkserver"
        )
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--worlds", default="1,2,3,4,8", help="each must divide 192")
    parser.add_argument("--scale", type=int, default=1, help="multiplies model and sequence")
    options = parser.parse_args()
    worlds = sorted({1, *map(int, options.worlds.split(","))})
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"  # so that a freed tensor leaves the process
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.set_forkserver_preload(["torch._dynamo", "parcheck.kernels"])

    held = {world: fullest_rank(world, options.scale) for world in worlds}
    print(f"{'':32}{'world 1':>10}" + "".join(f"{f'W={w}':>8}" for w in worlds[1:]))
    print(f"{'1/W':32}{'':10}" + "".join(f"{1 / w:8.3f}" for w in worlds[1:]))
    for name, alone in held[1].items():
        ratios = "".join(f"{held[w][name] / alone:8.3f}" for w in worlds[1:])
        print(f"{name:32}{alone / 2**20:6.1f} MiB{ratios}")


if __name__ == "__main__":
    main()
