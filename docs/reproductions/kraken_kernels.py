"""Three kernels of meta-pytorch/kraken at 90a24c2. The first of each pair is a control.

Every error should be near 0. On a single GPU, set TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1 and
TORCH_SYMM_MEM_DISABLE_MULTICAST=1.
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import torch.nn.functional as F
from kraken import fused

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)


def draw(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def show(name, ours, theirs):
    print(f"rank {rank}, {name}: {(ours - theirs).norm() / theirs.norm():.3f}\n", end="")


for rows in (128, 96):
    a, b = draw(2, rows, 64), draw(2, 64, 64)
    ours = fused.gemm_reduce_scatter(a[rank], b[rank])
    show(f"gemm_reduce_scatter, {rows} rows", ours, (a @ b).sum(0).chunk(2)[rank])

buffer = symmetric.empty(4, 512, device="cuda", dtype=torch.bfloat16)
for rows in (4, 3):
    x, bias, weight, ours = draw(2, rows, 512), draw(rows, 512), draw(512), 0 * draw(rows, 512)
    fused.two_shot_all_reduce_bias_rms_norm(buffer, x[rank], bias, weight, ours)
    show(f"two-shot norm, {rows} rows", ours, F.rms_norm(x.sum(0) + bias, [512], weight, 1e-5))

module = sys.modules["kraken.fused.gemm_reduce_scatter_ce_persistent"]
reduce, a, b = module.reduce, draw(2, 1024, 256), draw(2, 256, 256)
module.reduce = lambda *args: (torch.cuda._sleep(rank * 10**9), reduce(*args))  # rank 1 is slow
for barrier in (True, False):
    ours = fused.gemm_reduce_scatter_ce_persistent(a[rank], b[rank])
    if barrier:
        torch.cuda.synchronize(), dist.barrier()
    fused.gemm_reduce_scatter_ce_persistent(a[rank], -b[rank])
    show(f"ce_persistent, barrier {barrier}", ours, (a @ b).sum(0).chunk(2)[rank])
    dist.barrier()
