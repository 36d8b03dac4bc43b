"""One cell of the MHA grid, at any size."""

import torch
from attention_oracles import KERNELS, MHA
from torch.nn.attention import sdpa_kernel

from parcheck import OnRank, Packed, Replicate, Shard, check
from parcheck.kernels import ParallelMHA


def check_mha(ctx, *, width, head, seqlen, sequence_parallel, group=None):
    # Both are drawn from one state, so the check also sees how the weights are cut; and on the
    # device, because at full size the CPU would take longer than the check.
    placement = {"device": ctx.device, "dtype": ctx.dtype}
    x = ctx.randn(2 * seqlen, width)
    with torch.random.fork_rng([ctx.device] if x.is_cuda else []):
        oracle = MHA(width, head, **placement)
    parallel = ParallelMHA(
        width,
        width // head,
        rotary_dim=head // 2,
        sequence_parallel=sequence_parallel,
        group=group,
        **placement,
    )
    with torch.no_grad():  # under nn.Linear's small weights, attention is nearly a plain mean
        parallel.qkv.weight *= 2
        oracle.qkv.weight *= 2

    tokens = Shard(0) if sequence_parallel else Replicate()
    with sdpa_kernel(KERNELS):
        check(
            parallel,
            oracle,
            inputs=(x,),
            call=lambda module, x: module(x, seqlen),
            input_layouts=tokens,
            output_layouts=tokens,
            param_layouts={"qkv.*": Packed(0, 3), "out.weight": Shard(1), "out.bias": OnRank(0)},
            mesh=group,
        )
