"""The parallel side, run again after a failure with one thing changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parcheck.checks import scope
from parcheck.checks.exam import Exam, Failure, at_best
from parcheck.checks.investigation.isolation import bare, can_rerun, isolated
from parcheck.checks.investigation.lockstep import Lockstep
from parcheck.checks.transfer import LocalShard, collect
from parcheck.judge.case import Case, Subject
from parcheck.oracle.precision import at_least
from parcheck.watch import recorder

_CHOICES = ("topk", "argmax", "argmin")


class Play(Protocol):
    """One forward and backward pass of a check, on this rank."""

    def play_forward(self, parallel: Any, wide: bool) -> list[Tensor]:
        """Returns the tensors from which backward will start."""

    def play_backward(self) -> list[LocalShard]:
        """Returns everything that the check compares."""


@dataclass
class Rerun:
    """On the root, `cases` has each failed tensor as it came out this time."""

    cases: dict[Subject, Case]
    choices: list[Tensor]

    def used(self, failure: Failure) -> float:
        case = failure.case and self.cases.get(failure.case.sharded.subject)
        return case.measure.used if case else float("nan")


@dataclass
class Reruns:
    """Every rank calls its methods, and all get the same answer to whether a run was made."""

    exam: Exam
    parallel: Any
    play: Play
    weights: Mapping[int, Tensor] = field(default_factory=dict)  # to start from, by parameter id

    def __post_init__(self) -> None:
        # A check inside the parallel code would talk across our votes, and a vote that fails
        # inside a batch of NCCL sends would leave that batch open.
        nested = self.exam.scope.checks > self.exam.number + 1
        queued = recorder.has_sent() is not False and torch.cuda.is_initialized()
        able = can_rerun(self.parallel) and not nested and not queued
        self.possible = all(self.exam.group.channel.all_gather(able))
        self.parallel = bare(self.parallel)
        self._failed = {f.case.sharded.subject: f.case for f in self.exam.failures if f.case}
        names = self.exam.group.channel.broadcast([subject.name for subject in self._failed])
        self._names = set(names)

    def run(
        self,
        *,
        wide: bool = False,
        around_forward: Callable[[], AbstractContextManager[Any]] = nullcontext,
        before_backward: Callable[[list[Tensor], Lockstep], None] | None = None,
    ) -> Rerun | None:
        """`wide` runs it in float32, whatever casts its author wrote."""
        if not self.possible:
            return None
        lockstep, observer = Lockstep(self.exam.group), _Observer(wide)

        def work() -> list[LocalShard]:
            with at_least(torch.float32) if wide else nullcontext(), torch.enable_grad():
                with observer, around_forward():
                    roots = self.play.play_forward(self.parallel, wide)
                if before_backward is not None:
                    before_backward(roots, lockstep)
                return self.play.play_backward()

        held = None
        with at_best(), ExitStack() as stack:
            stack.enter_context(scope.entered(scope.Scope()))
            stack.enter_context(recorder.paused())
            stack.enter_context(recorder.gated(lockstep.gate))
            held = isolated(self.parallel, work, wide, self.weights)
        if not lockstep.finish(held is not None):
            return None
        gathered = collect(
            self.exam.group, [h for h in held or () if h.subject.name in self._names]
        )
        cases = {}
        with at_best():
            for sharded in gathered:
                cases[sharded.subject] = Case.judged(
                    sharded, self._failed[sharded.subject].baseline
                )
        return Rerun(cases, observer.choices)


class _Observer(TorchFunctionMode):
    """Notes the discrete choices of a forward pass. In a wide run it also turns autocast off."""

    def __init__(self, wide: bool):
        super().__init__()
        self._wide = wide
        self.choices: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with ExitStack() as stack:
            for device in ("cpu", "cuda") if self._wide else ():
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _CHOICES:
            chosen = result if isinstance(result, Tensor) else result[1].sort().values
            if type(chosen) is Tensor:
                self.choices.append(chosen.clone())
        return result


def edges(tensors: Iterable[Tensor]) -> list[Any]:
    """Given tensors, backward would suspend the mode that widens casts; given edges it does not."""
    return [torch.autograd.graph.get_gradient_edge(tensor) for tensor in tensors]


def graph_nodes(roots: Sequence[Tensor]) -> Iterator[Any]:
    stack = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
