"""Optimizers and schedules, built from the user's factories."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.errors import UsageError
from parcheck.oracle.alone import alone
from parcheck.oracle.fused import uncompiled
from parcheck.oracle.guards import HiddenDraw, no_randomness
from parcheck.oracle.precision import HALVES, Widening, cast
from parcheck.oracle.replay import Replay
from parcheck.oracle.replay.playback import Playback
from parcheck.oracle.runs import Oracle, Weights, twin_of

_FORESEEN = 1000  # steps of a schedule, which takes some milliseconds


class NamedParameters(list[nn.Parameter]):
    """What an optimizer factory is given: a list that can also stand in for the model."""

    def __init__(self, named: Mapping[str, Any]):
        super().__init__(named.values())
        self._named, self.was_read = dict(named), False

    def __iter__(self) -> Iterator[nn.Parameter]:
        return self.parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return (weight for _, weight in self.named_parameters())

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        self.was_read = True
        return iter(self._named.items())


OptimizerFactory = Callable[[NamedParameters], Any]
SchedulerFactory = Callable[[Any], Any]


def build(factory: OptimizerFactory, named: Mapping[str, Tensor]) -> Any:
    """Call `optimizer=`, and refuse it if it ignores the parameters that it gets."""
    given = NamedParameters(named)
    optimizer = factory(given)
    held = [
        weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]
    ]
    if held and not given.was_read and set(map(id, held)).isdisjoint(map(id, named.values())):
        raise UsageError(
            "optimizer= ignores the parameters that it is given, and the oracle's are copies. "
            "Write optimizer=lambda parameters: Adam(parameters), and pass an optimizer that "
            "exists already as parallel_optimizer=lambda _: optimizer"
        )
    if not callable(getattr(optimizer, "step", None)):
        raise UsageError(f"optimizer= must return an optimizer, not {optimizer!r}")
    return optimizer


def build_scheduler(factory: SchedulerFactory, optimizer: Any) -> Any:
    scheduler = factory(optimizer)
    try:
        inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        raise UsageError(
            f"scheduler= must return a scheduler whose step() takes no argument, not {scheduler!r}"
        ) from None
    stepped = getattr(scheduler, "optimizer", optimizer)  # which may wrap it, or be wrapped by it
    if getattr(stepped, "param_groups", None) is not getattr(optimizer, "param_groups", None):
        raise UsageError("scheduler= must build its scheduler on the optimizer that it is given")
    return scheduler


def coming_rates(scheduler: Any, optimizer: Any) -> list[list[float]]:
    """Each group's learning rate in the next steps. The scheduler is put back as it was."""
    if not hasattr(scheduler, "state_dict"):
        return []
    saved, groups = copy.deepcopy(scheduler.state_dict()), copy.copy(optimizer.param_groups)
    settings, rates = [dict(group) for group in groups], []
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):  # a schedule may end
        for _ in range(_FORESEEN):
            rates.append([float(group["lr"]) for group in groups])
            scheduler.step()
    scheduler.load_state_dict(saved)
    for group, own, rate in zip(groups, settings, rates[0], strict=True):
        group.update(own)
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
    return rates


@dataclass
class InitialOptimizerState:
    """The state with which the ranks' optimizer came to the check, as full tensors."""

    state: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by parameter, then key
    schedule_position: int = 0


class Follower:
    """The oracle's optimizer. It keeps only its own state and schedule from step to step.

    `dtype` None keeps the weights'.
    """

    def __init__(
        self,
        make: OptimizerFactory,
        oracle: Oracle,
        weights: Weights,
        dtype: torch.dtype | None,
        make_scheduler: SchedulerFactory | None = None,
        playback: Playback | None = None,
    ):
        self._dtype, self._guard = dtype, oracle.guard
        self.playback = playback or Replay().draws_only()  # where its next draws come from
        copies = {name for tie in oracle.ties for name in tie[1:]}
        self.weights = {
            name: twin_of(own, cast(weights.get(name, own), dtype))
            for name, own in oracle.parameters.items()
            if name not in copies
        }
        with self._guarded(), self._replayed():
            self.optimizer = build(make, self.weights)
            self.scheduler = make_scheduler and build_scheduler(make_scheduler, self.optimizer)

    @property
    def is_plain(self) -> bool:
        """Whether it is one of torch's, which draw nothing. Of them only ASGD keeps an average."""
        kind = type(self.optimizer)
        return kind.__module__.startswith("torch.optim") and kind is not torch.optim.ASGD

    def step(self, weights: Weights, gradients: Weights, scale: float) -> dict[str, Tensor]:
        """The weights after a step on the gradients times `scale`. They last until the next."""
        for name, weight in self.weights.items():
            weight.detach().copy_(weights.get(name, weight.detach()))
            gradient = gradients.get(name)
            if gradient is not None:
                gradient = (cast(gradient, self._dtype) * scale).to(weight.dtype)
            weight.grad = gradient
        with self._guarded(), self._widened(), nullcontext() if self.is_plain else self._replayed():
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.scheduler is not None:
                self.scheduler.step()
        return {name: weight.detach() for name, weight in self.weights.items()}

    def state(self, name: str) -> dict[str, Any]:
        return dict(getattr(self.optimizer, "state", {}).get(self.weights[name], {}))

    def weight_like_state(self) -> list[tuple[str, str]]:
        """List, by parameter and key, the state that has a float for each of the weight's."""
        return [
            (name, key)
            for name, weight in self.weights.items()
            for key, value in self.state(name).items()
            if isinstance(key, str) and isinstance(value, Tensor)
            if value.is_floating_point() and value.dim() and value.shape == weight.shape
        ]

    def adopt(self, initial_state: InitialOptimizerState, stepped: Follower) -> None:
        """Take on the ranks' state. `stepped` is a twin whose step shows the keys and types."""
        for name, weight in self.weights.items():
            template, theirs = stepped.state(name), initial_state.state.get(name, {})
            if template and template.keys() <= theirs.keys():
                self.optimizer.state[weight] = {
                    key: theirs[key].to(like, copy=True)
                    if isinstance(like, Tensor)
                    else theirs[key].item()
                    for key, like in template.items()
                }
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(initial_state.schedule_position if self.scheduler else 0):
                self.scheduler.step()  # type: ignore[union-attr]

    def _widened(self) -> AbstractContextManager[Any]:
        """Take out an optimizer's casts to 16 bits, as in Muon: the truth has no rounding.

        torch's optimizers that have a foreach version make no such cast, and are spared the cost.
        """
        if self._dtype is None or (self.is_plain and "foreach" in self.optimizer.defaults):
            return nullcontext()
        return Widening(self._dtype, [torch.float32], HALVES)

    @contextmanager
    def _replayed(self) -> Iterator[None]:
        with no_randomness(), self.playback.generators.borrowed(), self.playback.interception({}):
            yield
        if self.playback.generators.moved:
            raise HiddenDraw(who="the oracle's optimizer")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._guard(), alone(), uncompiled():
                yield
        except UsageError:
            raise
        except Exception as error:
            words = f"the oracle's optimizer or scheduler raised {type(error).__name__}: {error}"
            raise UsageError(words) from error
