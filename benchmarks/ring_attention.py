"""Causal ring attention's time, forward and backward, as a ratio to torch's own.

At world 1 the peer is scaled_dot_product_attention. At a larger world it is context_parallel on a
GPU; on a CPU, where that cannot run causal attention, it is attention over all-gathered keys.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

from parcheck.kernels import all_gather, ring_attention

zigzag_ring = partial(ring_attention, causal=True, layout="zigzag")


def torch_attention(q, k, v):
    # Looked up at each call, because context_parallel replaces it.
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def own_zigzag(whole):
    chunks = whole.chunk(2 * dist.get_world_size(), 2)
    return torch.cat([chunks[dist.get_rank()], chunks[-1 - dist.get_rank()]], 2)


def gathered_attention(q, k, v):
    world, length = dist.get_world_size(), q.size(2)
    own = own_zigzag(torch.arange(world * length).view(1, 1, -1)).flatten()
    everyone = all_gather(own, 0, sizes=[length] * world)
    k, v = (all_gather(t, 2, sizes=[length] * world) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, own[:, None] >= everyone)


def step(attention, pieces):
    *inputs, grad = (piece.detach() for piece in pieces)
    out = attention(*(tensor.requires_grad_() for tensor in inputs))
    return out, *torch.autograd.grad(out, inputs, grad)


def finish(device):
    """Wait until every rank's device is idle."""
    token = torch.zeros(1, device=device)
    if dist.get_world_size() > 1:
        dist.all_reduce(token)
    token.item()


def compare(name, peer, pieces, repeats):
    """Time the two in turns, so that a change in the machine's load falls on both."""
    pairs = zip(step(zigzag_ring, pieces), step(peer, pieces), strict=True)
    apart = max(((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs)
    times = {zigzag_ring: [], peer: []}
    for _ in range(repeats):
        for attention, seconds in times.items():
            finish(pieces[0].device)
            start = time.perf_counter()
            step(attention, pieces)
            finish(pieces[0].device)
            seconds.append(time.perf_counter() - start)
    ours, theirs = (1e3 * statistics.median(seconds) for seconds in times.values())
    if dist.get_rank() == 0:
        figures = f"{ours:9.1f} {theirs:9.1f} {ours / theirs:6.2f} {apart:11.1e}"
        print(f"{dist.get_world_size():5}  {name:30} {figures}", flush=True)


def run_rank(rank, world, store, options):
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        if world > torch.cuda.device_count():  # NCCL lets ranks share a GPU if they seem far apart
            os.environ.update(NCCL_HOSTID=f"r{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, torch.get_num_threads() // world))
    backend = "nccl" if options.device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world)
    torch.manual_seed(0)
    shape = (1, options.heads, options.sequence, options.head)
    wholes = [torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(4)]
    pieces = [own_zigzag(whole) for whole in wholes]

    if world == 1:
        compare("scaled_dot_product_attention", torch_attention, pieces, 3 * options.repeats)
    elif options.device == "cpu":
        compare("all-gather, then attention", gathered_attention, pieces, options.repeats)
    else:
        from torch.distributed.tensor.experimental import context_parallel
        from torch.distributed.tensor.experimental._attention import set_rotate_method

        mesh = init_device_mesh("cuda", (world,))
        for method in ("allgather", "alltoall"):
            set_rotate_method(method)
            # It wants a buffer to cut, and its load balancing cuts as zigzag does.
            with context_parallel(mesh, buffers=[wholes[0].clone()], buffer_seq_dims=[2]):
                compare(f"context_parallel, {method}", torch_attention, pieces, options.repeats)
    dist.destroy_process_group()


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    parser.add_argument("--worlds", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--sequence", type=int, help="default: 16384 on a GPU, 2048 on a CPU")
    parser.add_argument("--heads", type=int, help="default: 16 on a GPU, 4 on a CPU")
    parser.add_argument("--head", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    gpu = options.device == "cuda"
    options.sequence = options.sequence or (16384 if gpu else 2048)
    options.heads = options.heads or (16 if gpu else 4)

    machine = torch.cuda.get_device_name() if gpu else "CPU"
    shape = f"sequence {options.sequence}, {options.heads} heads of {options.head}"
    print(f"{machine}, torch {torch.__version__}, bfloat16, {shape}")
    print(f"world  {'peer':30}   ours ms   peer ms  ratio  difference", flush=True)
    for world in options.worlds:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (world, f"{folder}/store", options), world)


if __name__ == "__main__":
    main()
