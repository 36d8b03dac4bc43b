"""What check and check_training do first: pair both sides, and see that they start alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from parcheck.checks.buffers import Buffers
from parcheck.checks.parameters import ParameterOptions, Parameters
from parcheck.checks.pipeline import Check
from parcheck.core.observation import Inputs
from parcheck.explore.inputs import refuse_nan, refuse_overflow
from parcheck.judge.case import Sharded, Subject
from parcheck.oracle import Oracle
from parcheck.oracle.baselines import moving_parameters, refuse_stored_world
from parcheck.oracle.following import FollowedState
from parcheck.oracle.reference import OracleReference

_WORLD_SIZE = re.compile(r"(\w*_)?(world|world_size|(n|num)_ranks|[cdest]p_(size|degree))")


@dataclass
class Start:
    """Both sides of a check, before its first pass."""

    check: Check
    parallel: object
    inputs: Inputs  # of the first pass
    digests: Mapping[str, str]  # of all the inputs, which must be the same on every rank

    def pair(
        self, oracle: Oracle, tensors: Callable[[], Mapping[str, Tensor]], options: ParameterOptions
    ) -> None:
        """Pair the parallel side's weights, which `tensors` gives, and compare them."""
        __tracebackhide__ = True
        this, followed = self.check, FollowedState.of(oracle, self.parallel)
        frozen = {name for name, weight in oracle.parameters.items() if not weight.requires_grad}

        def moving() -> list[str]:
            refuse_stored_world(oracle, self.inputs, _stored_worlds(oracle.target, self.parallel))
            if not frozen:
                return []
            earlier = frozen & followed.layouts.keys()
            return sorted({*earlier, *moving_parameters(oracle, self.inputs)})

        oracle = replace(oracle, moving=this.group.on_root(moving))
        self.weights = Parameters(this.group, this.overrides, oracle, options)
        self.weights.pair(tensors(), self.digests)
        self.buffers = Buffers(this.group, self.weights)
        if options.load:
            self.weights.load(self.parallel)
            self.buffers.load(self.parallel)
        outcomes = self.weights.compare(self.weights.rename(tensors()))
        this.settle(lambda: outcomes)
        followed.begin_check(self._attributes)
        screen = refuse_nan if this.scope.is_varied else None
        self.reference = OracleReference(oracle, this.overrides.ignores, followed, screen)

    def probe(self, before: Mapping[Subject, Sharded], with_backward: bool) -> Any:
        """Run the oracle once, on the root, to learn what it returns."""
        outputs = self.reference.probe(self.inputs, before, with_backward)
        if self.check.scope.variation and self.check.scope.variation.values:
            refuse_overflow(outputs)
        return outputs

    def leave(self) -> None:
        """Remember the parallel side's state, from which its next check may go on."""
        self.reference.followed.end_check(self._attributes)

    def _attributes(self) -> Mapping[str, object]:
        return self.buffers.attributes(self.parallel)


def _stored_worlds(oracle: object, parallel: object) -> list[str]:
    """Name the oracle's attributes that seem to count ranks, in classes that both sides use."""
    if not (isinstance(oracle, nn.Module) and isinstance(parallel, nn.Module)):
        return []
    shared = {kind for module in parallel.modules() for kind in type(module).__mro__}
    return [
        f"{prefix}.{key}".lstrip(".")
        for prefix, module in oracle.named_modules()
        if type(module) in shared
        for key, value in vars(module).items()
        if type(value) is int and value > 1 and _WORLD_SIZE.fullmatch(key)
    ]
