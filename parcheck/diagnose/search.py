"""What the costlier hypotheses get: the oracle, the earlier steps, and the ranks."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.observation import Observation
from parcheck.core.sides import Expectation, Reference
from parcheck.diagnose.from_reruns.requests import Reruns
from parcheck.diagnose.wrong_tensor import WrongTensor
from parcheck.errors import UsageError
from parcheck.judge.case import Subject
from parcheck.layouts.trees import Path
from parcheck.oracle import Oracle, Run
from parcheck.oracle.baselines import run, weights_of
from parcheck.oracle.reference import OracleReference
from parcheck.oracle.updates import Updates
from parcheck.results import Cause, Kind

T = TypeVar("T")

_ODDS = 5  # as a log: dozens of predictions are tried, and a few blurred numbers fit one by chance


@contextmanager
def best_effort() -> Iterator[None]:
    """Keep a search for the cause from turning a mismatch into another error."""
    try:
        yield
    except Exception:
        logging.getLogger("parcheck").debug("a search for the cause gave up", exc_info=True)


class FailedStep(NamedTuple):
    """The step that failed is the last in its reference's history."""

    reference: Reference
    expectation: Expectation


@dataclass
class Search:
    """The search for the cause of `wrong`, which is one of the `failures` of a pass or step."""

    wrong: WrongTensor
    failures: Sequence[WrongTensor]
    context: FailedStep
    reruns: Reruns | None
    from_values: Callable[[WrongTensor], Finding]  # the diagnosis that runs nothing
    deadline: float = math.inf  # by time.monotonic; nothing is begun after it
    setbacks: dict[Claim, None] = field(default_factory=dict)  # why it was cut short
    _answers: dict[object, Any] = field(default_factory=dict, init=False)

    def recall(self, question: Callable[[Search], T | None]) -> T | None:
        """Ask each question once. One that raises has no answer."""
        if question not in self._answers and self.has_time():
            self._answers[question] = None
            # Many an oracle cannot be run on a shard, which only rules that hypothesis out.
            with best_effort(), suppress(UsageError):
                self._answers[question] = question(self)
        return self._answers.get(question)

    def has_time(self) -> bool:
        if time.monotonic() > self.deadline:
            self.setbacks[Claim.OUT_OF_TIME] = None
        return Claim.OUT_OF_TIME not in self.setbacks

    @property
    def reference(self) -> Reference:
        return self.context.reference

    @property
    def history(self) -> Sequence[Observation]:
        return self.reference.history

    @property
    def seen(self) -> Observation:
        return self.history[-1]

    # The rest of the oracle is within reach only of a hypothesis that is listed as `InProcess`.

    @property
    def in_process(self) -> OracleReference:
        assert isinstance(self.reference, OracleReference)
        return self.reference

    @property
    def oracle(self) -> Oracle:
        return self.in_process.oracle

    @property
    def updates(self) -> Updates | None:
        return self.in_process.updates

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The weights as they were when the pass began."""
        own = {name: weight.detach() for name, weight in self.oracle.parameters.items()}
        return own | weights_of(self.oracle, self.seen)

    def oracle_on(self, values: Mapping[Path, Tensor], weights: Mapping[str, Tensor]) -> Run:
        """Compute the truth as if these inputs and weights had been the pass's."""
        return run(self.oracle, self.seen, True, values, self.weights | dict(weights))

    def of_kind(self, *kinds: Kind) -> list[WrongTensor]:
        """The failures of the first of these kinds that has any."""
        found = ([each for each in self.failures if each.kind == kind] for kind in kinds)
        return next(filter(None, found), [])

    def predicted(
        self, predictions: Mapping[Subject, Tensor], cause: Cause, *facts: Fact
    ) -> Finding | None:
        """The finding, if the ranks' wrong results are these predictions.

        Outputs decide, since the ranks may weigh gradients in yet another way. A loss decides only
        if nothing else can, since it is often reported in a way of its own.
        """
        covered = [wrong for wrong in self.failures if wrong.subject in predictions]
        repairs = {wrong: wrong.minus(predictions[wrong.subject]) for wrong in covered}
        deciding = self.of_kind(Kind.OUTPUT, Kind.GRADIENT, self.wrong.kind)
        fitting = [wrong for wrong, repaired in repairs.items() if wrong.fits(repaired)]
        if any(wrong in repairs and wrong not in fitting for wrong in deciding):
            return None
        explained = [wrong for wrong in fitting if wrong.explains(repairs[wrong])]
        odds = sum(wrong.odds(wrong.truth.numel()) for wrong in explained)
        if odds < _ODDS or not set(explained) & set(deciding):
            return None
        return Finding(cause, list(facts), covers=[wrong.subject for wrong in fitting])
