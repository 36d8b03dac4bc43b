"""What check and check_training do first: pair both sides, and see that they start alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from parcheck.checks.buffers import Buffers
from parcheck.checks.parameters import Parameters
from parcheck.checks.pipeline import Check
from parcheck.core.observation import Inputs
from parcheck.layouts.trees import Layouts
from parcheck.oracle import Oracle
from parcheck.oracle.following import FollowedState
from parcheck.oracle.names import Names
from parcheck.oracle.reference import moving_parameters


def pair(
    this: Check,
    parallel: Any,
    tensors: Callable[[], Mapping[str, Tensor]],
    oracle: Oracle,
    inputs: Inputs,
    digests: Mapping[str, str],
    layouts: Layouts,
    names: Names,
    load: bool,
    masters: bool = False,
) -> tuple[Parameters, Buffers]:
    """`tensors` gives the parallel side's weights, and `digests` stand for all its inputs."""
    __tracebackhide__ = True
    this.followed = FollowedState.of(oracle, parallel)
    frozen = {name for name, weight in oracle.parameters.items() if not weight.requires_grad}

    def moving() -> list[str]:
        earlier = frozen & this.followed.layouts.keys()
        return sorted({*earlier, *moving_parameters(oracle, inputs)}) if frozen else []

    oracle = replace(oracle, moving=this.group.on_root(moving))
    weights = Parameters(this.group, this.overrides, oracle, names)
    weights.pair(tensors(), layouts, digests, load)
    buffers = Buffers(this.group, weights)
    if load:
        weights.load(parallel)
        buffers.load(parallel)
    outcomes = weights.compare(weights.rename(tensors()), masters)
    this.settle(lambda: outcomes)
    this.followed.go_on(lambda: buffers.attributes(parallel))
    return weights, buffers
