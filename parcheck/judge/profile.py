"""How large a tensor, or the difference of two, is: as a whole, by row, by column and at worst."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Vector = NDArray[np.float64]

# Elements handled at once: within the cache on a CPU, and few launches on a GPU.
_BATCH = {"cpu": 1 << 17, "cuda": 1 << 25}
# A longer vector is folded into rows of this length, or its profile would be as large as itself.
_LONG_VECTOR, _FOLD = 1 << 16, 64


@dataclass
class Profile:
    rows: Vector  # RMS
    columns: Vector  # RMS
    peaks: Vector  # each row's largest magnitude

    @cached_property
    def rms(self) -> float:
        return math.sqrt(float(np.mean(np.square(self.rows))))

    def scaled(self, factor: float) -> Profile:
        return Profile(self.rows * factor, self.columns * factor, self.peaks * factor)


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix whose rows are the last dimension. A vector's rows are its elements."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj()).flatten(-min(2, tensor.dim() + 1))
    shape: Sequence[int] = [size for size in tensor.shape if size != 1]
    if len(shape) > 1:
        return tensor.reshape(-1, shape[-1])
    if tensor.numel() <= _LONG_VECTOR:
        return tensor.reshape(-1, 1)
    return F.pad(tensor.reshape(-1), (0, -tensor.numel() % _FOLD)).view(-1, _FOLD)


def from_rows(values: Tensor, like: Tensor) -> Tensor:
    """One value for each element of `like`, from a value for each element of its matrix."""
    step = 2 if like.is_complex() else 1
    return values.flatten()[: step * like.numel() : step].reshape(like.shape)


@torch.no_grad()
def profile(tensor: Tensor, minus: Tensor | None = None, slack: Tensor | None = None) -> Profile:
    """Of `tensor - minus` in float64, each element first brought `slack` closer to zero."""
    matrix = as_rows(tensor)
    base, forgiven = (None if t is None else as_rows(t) for t in (minus, slack))
    height, width = matrix.shape
    sums = torch.zeros(2 * height + width, dtype=torch.float64, device=matrix.device)
    rows, peaks, columns = sums.split([height, height, width])
    step = max(1, _BATCH.get(matrix.device.type, _BATCH["cuda"]) // width)
    scratch = matrix.new_empty((min(step, height), width), dtype=torch.float64)
    for start in range(0, height, step):
        part = slice(start, start + step)
        values, squares = matrix[part], scratch[: height - start]
        if values.dtype != torch.float64:
            values = squares.copy_(values)
        if base is not None:
            values = torch.sub(values, base[part].double(), out=squares)
        if forgiven is not None:
            values = torch.abs(values, out=squares).sub_(forgiven[part]).clamp_(min=0)
        torch.mul(values, values, out=squares)
        torch.sum(squares, 1, out=rows[part])
        torch.amax(squares, 1, out=peaks[part])
        columns += squares.sum(0)
    by_row, worst, by_column = np.split(sums.cpu().numpy(), [height, 2 * height])
    return Profile(np.sqrt(by_row / width), np.sqrt(by_column / height), np.sqrt(worst))


def along_and_across(actual: Tensor, right: Tensor) -> tuple[float, float]:
    """Split the RMS error into the part that a wrong factor explains, and the rest."""
    error, right = actual.double() - right, right.double()
    size = profile(right).rms
    along = abs(float((error * (right / size)).mean())) if size else 0.0
    return along, math.sqrt(max(0.0, profile(error).rms ** 2 - along**2))
