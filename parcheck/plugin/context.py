"""`ctx`: what a test knows of its rank."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from parcheck.errors import UsageError

# A GPU test can spend longer drawing its inputs on the CPU than running, and its variants draw the
# same ones. So the last few draws of this many values are kept: 256 MiB a rank at most.
_WORTH_KEEPING = range(1 << 20, (1 << 24) + 1)
_DRAWS_KEPT = 4


class Context:
    """One test on one rank."""

    def __init__(
        self,
        rank: int,
        world: int,
        device: torch.device,
        dtype: torch.dtype,
        seed: int,
        axes: dict[str, int],
        make_mesh: Callable[[dict[str, int]], DeviceMesh],
    ):
        self.rank = rank
        self.world = world
        self.device = device
        self.dtype = dtype
        self._seed = seed
        self._axes = axes
        self._make_mesh = make_mesh

    def __repr__(self) -> str:
        return f"<ctx: rank {self.rank} of {self.world}, {self.device}, {self.dtype}>"

    @cached_property
    def mesh(self) -> DeviceMesh:
        return self._make_mesh(self._axes)

    def group(self, axis: str | None = None) -> Any:
        """This rank's process group along a mesh axis; with no axis, the whole world's."""
        if axis is None:
            return dist.group.WORLD
        if not isinstance(axis, str) or axis not in self._axes:
            raise UsageError(f"the mesh has no axis {axis!r}: choose from {', '.join(self._axes)}")
        return self.mesh.get_group(axis)

    def randn(self, *shape: Any, requires_grad: bool = True) -> torch.Tensor:
        """Standard normal values in the test's dtype, the same on every rank and device."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        if self.device.type == "cuda" and int(math.prod(sizes)) in _WORTH_KEEPING:
            bits = self._generator.bit_generator
            values, bits.state = _kept_draw(json.dumps(bits.state), tuple(sizes))
        else:
            values = self._generator.standard_normal(tuple(sizes), dtype=numpy.float32)
        return torch.from_numpy(values).to(self.device).to(self.dtype).requires_grad_(requires_grad)

    def randint(self, high: int, shape: int | Sequence[int]) -> torch.Tensor:
        """int64 values from 0 to high - 1, the same on every rank and device."""
        if high < 1:
            raise UsageError(f"ctx.randint draws from 0 to high - 1, so high={high} is too small")
        return torch.from_numpy(self._generator.integers(high, size=shape)).to(self.device)

    @cached_property
    def _generator(self) -> numpy.random.Generator:
        # Not torch's, whose normal values depend on the processor's vector instructions.
        return numpy.random.Generator(numpy.random.PCG64(self._seed))


@lru_cache(_DRAWS_KEPT)
def _kept_draw(state: str, shape: tuple[int, ...]) -> tuple[numpy.ndarray, Any]:
    """The values that a generator in this state draws, and its state afterwards."""
    bits = numpy.random.PCG64()
    bits.state = json.loads(state)
    return numpy.random.Generator(bits).standard_normal(shape, dtype=numpy.float32), bits.state
