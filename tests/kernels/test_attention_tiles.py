"""The tiles that ring attention computes, and the kernel calls that compute them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from parcheck.kernels import private
from parcheck.kernels.attention.local import documents
from parcheck.kernels.attention.tile_kernel import attend
from parcheck.kernels.attention.tiles import LAYOUTS, Tiling


def positions(layout, length, world, rank):
    tokens = torch.arange(length)
    if layout == "zigzag":
        chunks = tokens.chunk(2 * world)
        return torch.cat([chunks[rank], chunks[-1 - rank]])
    return tokens[rank::world] if layout == "striped" else tokens.chunk(world)[rank]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.sampled_from(LAYOUTS), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.data())
def test_tiles_cover_exactly_the_mask(layout, world, half, causal, data):
    piece, length = 2 * half, 2 * half * world
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, length), max_size=5))), length]
    tiling = Tiling(world, piece, piece, layout, causal, documents(edges, length))
    document = torch.bucketize(torch.arange(length), torch.tensor(edges), right=True)
    mask = document[:, None] == document
    mask = mask.tril() if causal else mask

    for rank in range(world):
        for source in range(world):
            covered = torch.zeros(piece, piece, dtype=torch.int)
            for tile in tiling.tiles(rank, source):
                block = covered[tile.rows, tile.columns]
                assert block.numel() and (not tile.causal or block.size(0) == block.size(1))
                block += torch.ones_like(block).tril() if tile.causal else 1
            rows, columns = (positions(layout, length, world, r) for r in (rank, source))
            assert torch.equal(covered, mask[rows][:, columns].int())
            assert not covered.any() or (rank - source) % world <= tiling.reach(source)


def test_keys_stop_at_the_last_rank_that_sees_them():
    tiling = Tiling(4, 8, 8, "contiguous", True, None)
    assert [tiling.reach(source) for source in range(4)] == [3, 2, 1, 0]


GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("device", "backend", "dtype", "allowed"),
    [
        ("cpu", "MATH", torch.float32, 1e-5),
        ("cpu", "FLASH_ATTENTION", torch.float32, 1e-5),
        pytest.param("cuda", "EFFICIENT_ATTENTION", torch.float32, 1e-5, marks=GPU),
        pytest.param("cuda", "EFFICIENT_ATTENTION", torch.float16, 2e-3, marks=GPU),
        pytest.param("cuda", "FLASH_ATTENTION", torch.float16, 2e-3, marks=GPU),
        pytest.param("cuda", "CUDNN_ATTENTION", torch.float16, 2e-3, marks=GPU),
    ],
)
def test_each_kernel_on_a_strided_tile(device, backend, dtype, allowed, causal):
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(2, h, 50, 16).to(device, dtype)[:, :, 5:42] for h in (4, 2, 2, 4))
    exact = [t.double().requires_grad_() for t in (q, k, v)]
    truth = F.scaled_dot_product_attention(*exact, is_causal=causal, scale=0.3, enable_gqa=True)
    scores = 0.3 * exact[0] @ exact[1].repeat_interleave(2, 1).mT
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    expected = [truth, scores.logsumexp(-1), *torch.autograd.grad(truth, exact, grad.double())]

    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert (private.fused_attention(q, q, q, causal) is None) == (backend == "MATH")
        out, lse, backward = attend(q, k, v, causal, 0.3)
    found = [out, lse, *backward(grad, q, k, v, out.to(dtype), lse)]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < allowed * theirs.norm()


@pytest.mark.parametrize("kernel", [private._flash, private._cudnn, private._efficient])
def test_the_cuda_calls_fit_this_torch_s_schemas(kernel):
    q, k, v = (torch.empty(2, 4, n, 16, dtype=torch.half, device="meta") for n in (37, 20, 20))
    out, lse, backward = kernel(q, k, v, False, 0.25)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    gradients = backward(out, q, k, v, out, lse.contiguous())
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]
