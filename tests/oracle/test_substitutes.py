"""Each substitute against the operation that it stands in for."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from parcheck.hooks.interception import Interception
from parcheck.oracle import attention, fused
from parcheck.oracle.precision import TensorFloat32, at_least

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(attention.SCORES_AT_ONCE, "cpu", 100)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def widened(function, *args, **kwargs):
    substitutes = Interception(fused.substitutes(torch.float64))
    with at_least(torch.float64), fused.uncompiled(), substitutes:
        return function(*args, **kwargs)


def assert_same_with_gradients(ours, theirs, inputs):
    seed = torch.randn_like(theirs)
    found, expected = ([y, *torch.autograd.grad(y, inputs, seed)] for y in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("lengths", [(3, 3), (5, 9), (19, 19), (21, 12)], ids=str)
@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "learned"])
@pytest.mark.parametrize("batch", [(), (2, 4), (2, 3, 2)], ids=str)
def test_attention_in_blocks(batch, mask, lengths):
    rows, columns = lengths
    shared = (*batch[:-1], 2) if batch else ()
    inputs = [randn(*batch, rows, 8), randn(*shared, columns, 8), randn(*shared, columns, 6)]
    options = {"is_causal": mask == "causal", "enable_gqa": bool(batch), "scale": 0.3}
    if mask == "boolean":
        options["attn_mask"] = (torch.rand(rows, columns) > 0.5).index_fill(0, torch.tensor(1), 0)
    if mask == "learned":
        options["attn_mask"] = randn(*batch[-1:], 1, columns)
    ours = fused.attention(*inputs, **options)
    with sdpa_kernel(SDPBackend.MATH):
        theirs = F.scaled_dot_product_attention(*inputs, **options)
    assert_same_with_gradients(
        ours, theirs, inputs + [options.get("attn_mask")] * (mask == "learned")
    )


def test_attention_keeps_no_scores_for_backward():
    sizes = []
    noting = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print)
    with noting, sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # which a CPU does not have
        widened(F.scaled_dot_product_attention, randn(64, 2), randn(64, 2), randn(64, 3))
    assert 0 < max(sizes) <= 64 * 3


def test_compiled_flex_attention_with_its_blocks_and_a_captured_bias():
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    q, k, v, slopes = (t.detach() for t in (*(randn(2, 2, 16, 8) for _ in range(3)), randn(2)))
    counts, listed = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    blocks = BlockMask.from_kv_blocks(
        counts, listed, BLOCK_SIZE=8, mask_mod=lambda b, h, i, j: i >= j
    )
    alibi = lambda score, b, h, i, j: score + slopes[h] * (j - i)  # noqa: E731
    ours = widened(torch.compile(flex_attention), q, k, v, alibi, blocks)

    i, j = torch.arange(16)[:, None], torch.arange(16)
    bias = (slopes[:, None, None] * (j - i)).masked_fill((i < j) | (i // 8 != j // 8), -torch.inf)
    torch.testing.assert_close(ours, F.scaled_dot_product_attention(q, k, v, bias[None]))


@pytest.mark.parametrize("shapes", ["32x16 3x16x8", "3x8x16 16x32", "8x32 32x16", "3x8x16 3x16x8"])
def test_grouped_matmul(shapes):
    a, b = (torch.randn(*map(int, shape.split("x"))) for shape in shapes.split())
    ends = None if a.dim() == b.dim() == 3 else torch.tensor([8, 8, 32], dtype=torch.int32)
    ours = widened(F.grouped_mm, a.double(), b.double(), offs=ends)
    torch.testing.assert_close(ours, F.grouped_mm(a, b, offs=ends).double(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("scales", [((), ()), ((16, 1), (1, 32))], ids=["tensor", "row"])
def test_scaled_matmul(scales):
    a, b = torch.randn(16, 32).to(FP8), torch.randn(32, 32).to(FP8).t()
    first, second = (torch.rand(shape) + 1 for shape in scales)
    ours = widened(
        torch._scaled_mm, a, b, first.double(), second.double(), out_dtype=torch.bfloat16
    )
    torch.testing.assert_close(ours, a.double() @ b.double() * first * second)


@torch.library.custom_op("oracle_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.bfloat16
    return x / 2


@torch.library.custom_op("oracle_tests::fill", mutates_args=["out"])
def fill(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.bfloat16
    return out.copy_(x).clone()


def test_only_the_operation_without_float64_steps_down():
    x = randn(8).detach()
    with at_least(torch.float64, [torch.float32, torch.bfloat16]) as run:
        y = halved(x) + x
        with pytest.raises(AssertionError):  # its write would go to a copy
            fill(x, torch.empty_like(x))
    assert y.equal(x.bfloat16().double() / 2 + x)
    assert run.narrowed == {"halved": torch.bfloat16}


def test_tf32_reaches_the_backward_pass():
    x, w = torch.randn(32, 64), torch.randn(64, 16, requires_grad=True)
    with TensorFloat32():
        y = x @ w
        y.sum().backward()
    for found, exact in [(y, x @ w), (w.grad, x.sum(0)[:, None].expand(64, 16))]:
        assert 1e-4 < (found - exact).norm() / exact.norm() < 2e-3


def test_the_scale_of_an_fp8_result_is_applied_as_torch_applies_it():
    a, b = torch.randint(3, (16, 16)).to(FP8), torch.eye(16).to(FP8).t()
    one = torch.ones(())
    options = {"scale_result": 4 * one, "out_dtype": FP8}
    ours = widened(torch._scaled_mm, a, b, one.double(), one.double(), **options)
    assert ours.float().equal(torch._scaled_mm(a, b, one, one, **options).float())
