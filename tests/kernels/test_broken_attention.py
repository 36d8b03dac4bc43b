"""Break each attention kernel, and see the bundled suite's own test fail in every dtype."""

import pytest
import torch
import torch.distributed as dist

from parcheck import Mismatch
from parcheck.kernels import ColumnParallelLinear, RowParallelLinear, ring_attention, ring_av
from parcheck.kernels.attention import blockwise, local, matmul, ring, tile_kernel, tiles, ulysses
from parcheck.kernels.layers import mha

pytestmark = pytest.mark.dist_test(world=4, dtype=["float32", "float16", "bfloat16"])

QK = "test_ring_matmul", "test_qk"
AV = "test_ring_matmul", "test_av"
ZIGZAG = "test_ring_attention", "test_ring", "zigzag", True
STRIPED = "test_ring_attention", "test_ring", "striped", True
GROUPED = "test_ring_attention", "test_shared_keys", 2
PACKED = "test_ring_attention", "test_packed_documents", "contiguous", True
ULYSSES = "test_ulysses", "test_ulysses", True
ULYSSES_GROUPED = "test_ulysses", "test_packed_with_fewer_key_heads_than_ranks"
MHA = "test_mha", "test_mha", 192, 8, True

# name: (function, old source, new source, the suite's test, a tensor that must be wrong)
BREAKAGES = {
    "qk: dk not sent home": (
        matmul._sum_at_home, "transfer.wait()[0] + term", "0 * transfer.wait()[0] + term",
        QK, "gradient of input 1",
    ),
    "av: dv not sent home": (
        matmul._sum_at_home, "transfer.wait()[0] + term", "0 * transfer.wait()[0] + term",
        AV, "gradient of input 1",
    ),
    "qk: blocks in order of arrival": (
        matmul._against_all, "in range(ring.size)", "in products",
        QK, "output",
    ),
    "av: the ring turns the other way": (
        ring.Ring.circulate, "self.shift(send, into)", "self.shift(send, into, -1)",
        AV, "output",
    ),
    "ring: dk not sent home": (
        blockwise._add_arrivals, "zip((dk, dv),", "zip((dk.clone(), dv),",
        ZIGZAG, "gradient of input 1",
    ),
    "ring: backward reads its own keys at every step": (
        blockwise._RingAttention.backward, "_cut(t, q, block)", "_cut(t, q, (k, v))",
        ZIGZAG, "gradient of input 0",
    ),
    "ring: striped mask off by one": (
        tiles.Tiling._past, "columns.start + (source > rank)", "columns.start",
        STRIPED, "output",
    ),
    "ring: zigzag mask off by one": (
        tiles.Tiling._past, "min(columns.stop, half)", "min(columns.stop, half + 1)",
        ZIGZAG, "output",
    ),
    "ring: softmax scale 2% off": (
        ring_attention, "query.size(3) ** -0.5", "1.02 * query.size(3) ** -0.5",
        ZIGZAG, "output",
    ),
    "ring: documents ignored": (
        ring_attention, "layout, causal, packed)", "layout, causal, None)",
        PACKED, "output",
    ),
    "ring: shared keys' gradients averaged": (
        tile_kernel._grouped_backward, ".sum(2)", ".mean(2)",
        GROUPED, "gradient of input 1",
    ),
    "ulysses: softmax scale 2% off": (
        ulysses.ulysses_attention, "scale=scale", "scale=1.02 * query.size(3) ** -0.5",
        ULYSSES, "output",
    ),
    "ulysses: key heads tiled, not repeated": (
        local.with_heads, "unsqueeze(2).expand(-1, -1, heads // tensor.size(1),",
        "unsqueeze(1).expand(-1, heads // tensor.size(1), -1,",
        ULYSSES_GROUPED, "output",
    ),
    "mha: bias on every rank": (
        RowParallelLinear.__init__, "whole.bias if rank == 0 else None",
        "whole.bias if rank == 0 else whole.bias.detach()",
        MHA, "output",
    ),
    "mha: qkv cut as one block": (
        ColumnParallelLinear.__init__, "return nn.Parameter(torch.cat(pieces))",
        "return nn.Parameter(whole.detach().chunk(world)[rank].clone())",
        MHA, "weight qkv.weight",
    ),
    "mha: qkv read head by head": (
        mha.ParallelMHA.forward, "view(-1, seqlen, 3, heads, self.head).permute(2, 0, 3, 1, 4)",
        "view(-1, seqlen, heads, 3, self.head).permute(3, 0, 2, 1, 4)",
        MHA, "output",
    ),
    "mha: input gradient not summed": (
        ColumnParallelLinear.project, "x = all_gather(", "x = gather(",
        MHA, "gradient of input 0",
    ),
    "mha: keys not rotated": (
        mha.ParallelMHA.forward, "_rotated(k, angles)", "k",
        MHA, "output",
    ),
}  # fmt: skip


@pytest.mark.usefixtures("no_search")
@pytest.mark.parametrize("name", BREAKAGES)
def test_the_suite_fails(ctx, mutate, suite, name):
    function, old, new, (module, test, *arguments), wrong = BREAKAGES[name]
    mutate(function, old, new)
    with pytest.raises(Mismatch) as caught:
        getattr(suite(f"attention/{module}"), test)(ctx, *arguments)
    assert wrong in caught.value.tensors


def test_a_zero_gradient_passes_the_original_test_and_fails_the_suite(ctx, mutate, suite):
    mutate(matmul._RingAV.backward, "scores, value =", "grad = 0 * grad; scores, value =")

    # The original: the loss is a mean, and the scores' gradient must be within 1e-2.
    scores, value = torch.rand(16, 16, 16).requires_grad_(), torch.rand(16, 16, 32)
    (scores @ value).mean().backward()
    own = [t.detach().chunk(4, 1)[dist.get_rank()].to(ctx.device) for t in (scores, value)]
    ring_av(own[0].requires_grad_(), own[1]).mean().backward()
    assert not own[0].grad.any()
    assert torch.allclose(own[0].grad.cpu(), scores.grad.chunk(4, 1)[ctx.rank], atol=1e-2)

    with pytest.raises(Mismatch) as caught:
        suite("attention/test_ring_matmul").test_av(ctx)
    assert caught.value.tensors == ("gradient of input 0", "gradient of input 1")
