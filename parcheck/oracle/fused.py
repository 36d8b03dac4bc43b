"""Substitutes for torch's fused operations, which have no float64 or need too much memory."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from parcheck.hooks import torch_private
from parcheck.hooks.interception import Handler, aside
from parcheck.oracle.attention import Attention, Block, scores_at_once, with_rounded_row_sums
from parcheck.oracle.precision import is_fp8

SDPA: Callable[..., Tensor] = torch_private.SDPA
_ANY_BACKEND = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FLEX_STATISTICS = 1 if torch.__version__ < "2.9" else 2  # the largest scores came with 2.9


def substitutes(
    wide: torch.dtype | None,
    tf32: bool = False,
    own: torch.dtype | None = None,
    swapped: bool = False,
) -> dict[Any, Handler]:
    """The handlers for a run that is widened to `wide`, or is in the oracle's `own` dtype.

    If `swapped`, fused 16-bit attention rounds as one written with matmuls does, and the reverse.
    """
    found: dict[Any, Handler] = {SDPA: _any_backend if wide else _within_memory}
    if swapped:
        found[SDPA] = _unfused
    if swapped and own is not None and own.itemsize == 2:
        found |= dict.fromkeys([F.softmax, torch.softmax, Tensor.softmax], partial(_softmax, own))
    if tf32 and not wide:  # as matmuls, which can be given TF32
        found[SDPA] = lambda _, *args, **kwargs: attention(*args, **kwargs)
    if flex := torch_private.flex_attention_op():
        found[flex] = partial(_flex_attention, is_fused=not swapped)
    if wide:
        found |= dict.fromkeys(torch_private.spellings("_scaled_mm"), _scaled_mm)
        found |= dict.fromkeys(torch_private.spellings("_grouped_mm"), _grouped_mm)
    if wide and own != torch.float64:
        found |= dict.fromkeys([F.rms_norm, *torch_private.spellings("rms_norm")], _rms_norm)
    return found


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code eagerly, since nothing can be widened or replayed inside a graph."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled, and importing it is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        yield


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    kept: Tensor | None = None,
    is_fused: bool = True,
) -> Tensor:
    """Compute scaled_dot_product_attention, where dropout keeps the weights that `kept` marks."""
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
    else:
        dtype = torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
    if isinstance(attn_mask, torch_private.causal_bias_type()):
        offset = key.size(-2) - query.size(-2) if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask = query.new_ones(query.size(-2), key.size(-2), dtype=torch.bool).tril(offset)
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
    heads = torch.broadcast_shapes(query.shape[-3:-2], () if enable_gqa else key.shape[-3:-2])

    def four_dimensions(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * (4 - tensor.dim())]
        return tensor.expand(*batch, -1, -1, -1).flatten(0, -4) if len(batch) > 1 else tensor

    def masked(scores: Tensor, block: Block) -> Tensor:
        assert attn_mask is not None
        mask = block.of(four_dimensions(attn_mask), scores.size(3))
        return scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask

    def dropped(weights: Tensor, block: Block) -> Tensor:
        assert kept is not None
        return weights * block.of(four_dimensions(kept), weights.size(3)) / (1 - dropout_p)

    attend = Attention(
        query.size(-1) ** -0.5 if scale is None else scale,
        is_causal,
        None if attn_mask is None else masked,
        None if kept is None else dropped,
        is_fused=is_fused,
    )
    query = query.expand(*batch, *heads, -1, -1)
    out = attend(*(four_dimensions(tensor.to(dtype)) for tensor in (query, key, value)))[0]
    return out.reshape(*query.shape[:-1], value.size(-1))


def attention_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    return dict(zip(names, args, strict=False)) | kwargs


def _any_backend(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(_ANY_BACKEND):
        return _within_memory(function, *args, **kwargs)


def _within_memory(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """torch's own attention, unless that would hold all the scores of a long sequence."""
    given = attention_arguments(args, kwargs)
    query, key = given["query"], given["key"]
    is_long = not query.is_nested and query.shape[:-1].numel() * key.size(-2) > scores_at_once(
        query
    )
    if not is_long or given.get("dropout_p") or torch_private.has_fused_attention(**given):
        return function(*args, **kwargs)
    return attention(**given)


def _unfused(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Attention that rounds its scores to 16 bits, as code without a fused kernel does."""
    given = attention_arguments(args, kwargs)
    query = given["query"]
    is_half = query.element_size() == 2 or torch.is_autocast_enabled(query.device.type)
    if not is_half or query.is_nested or query.dim() < 3 or given.get("dropout_p"):
        return _within_memory(function, *args, **kwargs)
    return attention(**given, is_fused=False)


def _softmax(
    dtype: torch.dtype, function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """A softmax that may be attention's, with the error of a fused kernel's backward."""
    is_over_keys = kwargs.get("dim", args[0] if args else None) in (-1, input.dim() - 1)
    if input.dim() < 3 or not is_over_keys or not input.requires_grad or not input.numel():
        return function(input, *args, **kwargs)
    return with_rounded_row_sums(input, lambda scores: function(scores, *args, **kwargs), dtype)


def _flex_attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    *unused: Any,
    is_fused: bool,
) -> tuple[Tensor, ...]:
    """The operator beneath flex_attention, which returns its statistics in base 2."""
    *_, block_height, block_width, mask_mod = block_mask
    blocks = math.ceil(key.size(2) / block_width)
    partly = _listed(block_mask[2], block_mask[3], blocks)
    wholly = _listed(block_mask[4], block_mask[5], blocks) if block_mask[4] is not None else None

    def modified(scores: Tensor, block: Block) -> Tensor:
        parts = (block.batch, block.heads, block.rows, slice(0, scores.size(3)))
        b, h, i, j = (torch.arange(at.start, at.stop, device=scores.device) for at in parts)
        cells = (b[:, None, None, None], h[:, None, None], i[:, None] // block_height)

        def within(listed: Tensor) -> Tensor:
            sized = zip(cells, listed.shape, strict=False)
            return listed[(*(at % size for at, size in sized), j // block_width)]

        seen = within(partly) & torch_private.for_each_score(mask_mod, b, h, i, j)
        seen = seen if wholly is None else seen | within(wholly)
        return torch_private.for_each_score(score_mod, scores, b, h, i, j).where(seen, -torch.inf)

    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    attend = Attention(scale, on_scores=modified, statistics=True, is_fused=is_fused)
    out, *statistics = attend(query, key, value)
    return out, *(each[..., 0] / math.log(2) for each in statistics[:_FLEX_STATISTICS])


def _listed(counts: Tensor, indices: Tensor, blocks: int) -> Tensor:
    """Mark, for each block of queries, the blocks of keys that a BlockMask lists."""
    in_use = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    listed = indices.new_zeros(*counts.shape, max(blocks, indices.size(-1)), dtype=torch.int32)
    return listed.scatter_add(-1, indices.long() * in_use, in_use.int()) > 0


def _rms_norm(
    function: Callable[..., Tensor],
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Keep float32's default eps: float64's is smaller, which would count as rounding."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return function(input, normalized_shape, weight, eps)


def _scaled_mm(
    _: Any,
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    out = _dequantized(input, scale_a) @ _dequantized(mat2, scale_b)
    out = out if bias is None else out + bias
    out_dtype = out_dtype or input.dtype
    if scale_result is not None and is_fp8(out_dtype):
        out = out * scale_result.reshape(()) ** _power_of_result_scale(input.device)
    return out.to(out_dtype)


@cache
def _power_of_result_scale(device: torch.device) -> int:
    """Ask torch whether it divides by `scale_result`, multiplies, or ignores it on this device."""
    with aside():
        eye = torch.eye(16, device=device).to(torch.float8_e4m3fn)
        one = torch.ones((), dtype=torch.float32, device=device)
        scaled_mm = torch_private.spellings("_scaled_mm")[0]
        doubled = scaled_mm(eye, eye.T, one, one, None, 2 * one, eye.dtype)
        return round(math.log2(doubled.float()[0, 0]))


def _dequantized(matrix: Tensor, scales: Tensor) -> Tensor:
    """One scale for all, or one for each row, column or tile."""
    if scales.numel() > 1:
        for dim in (0, 1):
            if 1 < scales.size(dim) < matrix.size(dim):
                tile = 1 << (math.ceil(matrix.size(dim) / scales.size(dim)) - 1).bit_length()
                scales = scales.repeat_interleave(tile, dim).narrow(dim, 0, matrix.size(dim))
    return matrix.float() * scales.float()  # which the run widens


def _grouped_mm(
    _: Any,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply by groups. `offs` ends them along the dimension that stands for a batch in 2-D."""
    a, b = input, mat2
    groups = [] if offs is None else [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if offs is None:
        out = a @ b
    elif a.dim() == b.dim():
        out = torch.stack([a[:, group] @ b[group] for group in groups])
    elif a.dim() == 2:
        out = torch.cat([a[group] @ own for group, own in zip(groups, b, strict=True)])
        out = F.pad(out, (0, 0, 0, len(a) - len(out)))
    else:
        out = torch.cat([own @ b[:, group] for group, own in zip(groups, a, strict=True)], 1)
        out = F.pad(out, (0, b.size(1) - out.size(1)))
    return out if bias is None else out + bias
