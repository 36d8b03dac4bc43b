"""What the values show by themselves: NaN, zeros, and the bits of a narrower float."""

from __future__ import annotations

import torch

from parcheck.diagnose.values.finding import Clues, Finding, name_numbers, name_ranks, truth
from parcheck.judge.case import Case

_LEAST_FOR_BITS = 4  # elements


def non_finite(case: Case, clues: Clues) -> Finding | None:
    assert case.actual is not None
    if case.baseline.truth.isnan().any():
        words = "the oracle itself gives NaN in float64, so nothing can match it."
        return Finding("non-finite", words)
    bad = case.actual.isnan() | (case.actual.isinf() & (truth(case).abs() < 1e38))
    if not bad.any():
        return None
    pieces = case.sharded.pieces
    holders = [
        m for m, piece in enumerate(pieces) if piece is not None and not piece.isfinite().all()
    ]
    where = f", on {name_ranks(case.sharded.grid, holders)}" if holders else ""
    for dim in range(bad.dim()):
        lines = bad.movedim(dim, 0).reshape(bad.size(dim), -1)
        if lines.size(1) > 1 and lines.any(1).equal(lines.all(1)) and not lines.all():
            rows = name_numbers(lines.any(1).nonzero().flatten().tolist())
            where += f", filling rows {rows} of dim {dim}"
            break
    return Finding(
        "non-finite",
        f"{int(bad.sum())} of {bad.numel()} elements are NaN or infinite where the oracle's are "
        f"not{where}. Look for a buffer that is not wholly written, a row with everything masked, "
        "or an overflow.",
    )


def all_zeros(case: Case, clues: Clues) -> Finding | None:
    if any(piece.any() for piece in case.sharded.pieces if piece is not None):
        return None
    kind = case.sharded.subject.kind
    if kind == "update":
        return Finding("wrong-update", "the gradient is right, but the weight did not change.")
    if kind == "gradient" and clues.forward_detects is not None:
        words = "it is zero or missing: nothing flows back to it. Is there a detach, or a "
        return Finding("wrong-backward", words + "collective that autograd does not know?", False)
    return Finding("unexplained", "it is all zeros.", firm=False)


def narrow_bits(case: Case, clues: Clues) -> Finding | None:
    """An error the size of a 16-bit rounding proves nothing. Mantissas that end early do."""
    sharded = case.sharded
    if sharded.dtype not in (torch.float32, torch.float64) or not truth(case).is_floating_point():
        return None
    relative = case.measure.error / max(case.baseline.size, 1e-300)
    terms = len(sharded.grid)
    if relative > torch.finfo(torch.bfloat16).eps * terms**0.5 or _short(truth(case)):
        return None
    values = torch.cat([p.flatten() for m in case.members if (p := sharded.pieces[m]) is not None])
    # A mean over three ranks fills the mantissa again.
    if not any(_short(values * n) for n in {1, terms, *sharded.grid.sizes}):
        return None
    return Finding(
        "precision",
        f"it is {str(sharded.dtype).removeprefix('torch.')}, but its values have the short "
        f"mantissas of 16-bit floats, and its relative error, {relative:.1e}, is that of their "
        "rounding. Keep the reduction in float32, or say compute_dtype= if 16 bits are meant.",
    )


def _short(values: torch.Tensor) -> bool:
    """Whether most end in 8 zero bits as float32, as 16-bit floats and their short sums do."""
    values = values[values != 0].float()
    ends = values.view(torch.int32) & 0xFF
    return len(values) >= _LEAST_FOR_BITS and float((ends == 0).float().mean()) > 0.6
