"""Finds the data that training uses: at the loaders, and where it enters the model and the loss.

Every tensor outside the model carries its origin. Where one meets a tensor that has a gradient, the
autograd node is marked, so the graph of a loss shows exactly which data went into it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from parcheck.layouts import dtensor, trees
from parcheck.script.rank.patching import users_frames, users_line
from parcheck.script.recording import (
    CHOSE,
    SENT,
    Argument,
    Batch,
    LoadedBatch,
    Microbatch,
    ScriptRecording,
)
from parcheck.script.store import Store

_RANDOM = {
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal",
    "bernoulli", "multinomial", "poisson", "uniform", "exponential", "random",
}  # fmt: skip
_CHOICES = ("relu", "max_pool", "topk", "argmax", "hardtanh", "clamp", "l1_loss")
_POINT_TO_POINT = {"send", "recv", "isend", "irecv"}
_MARK = "parcheck"


@dataclass(eq=False)
class Drawn:
    """A draw that training may yet use. Its tensors are stored when it does."""

    draw: LoadedBatch
    tensors: dict[str, Tensor]
    step: int | None  # in which the plan wants it used
    order: int = field(default_factory=itertools.count().__next__)
    used: bool = False


@dataclass(frozen=True)
class Lineage:
    draws: frozenset[Drawn] = frozenset()
    detached: frozenset[Any] = frozenset()  # the autograd nodes of outputs that it is computed from
    random: bool = False
    computed: bool = False  # from the model's outputs or weights
    callers: tuple[tuple[int, str], ...] = ()  # the script's frames when it was first made

    @classmethod
    def joined(cls, origins: list[Lineage]) -> Lineage:
        return cls(
            frozenset().union(*(origin.draws for origin in origins)),
            frozenset().union(*(origin.detached for origin in origins)),
            any(origin.random for origin in origins),
            any(origin.computed for origin in origins),
            max((origin.callers for origin in origins), key=len, default=()),
        )


@dataclass(eq=False)
class _Entry:
    """A tensor's entry into the model or the loss. It is recorded once a backward pass needs it."""

    origin: Lineage
    unrecorded: tuple[Argument, Tensor, Microbatch] | None = None
    order: int = field(default_factory=itertools.count().__next__)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in trees.leaves(value).values() if isinstance(leaf, Tensor)]


class Data(TorchFunctionMode):
    """`dealt` has, by site, what takes the place of this micro-batch's own arguments."""

    def __init__(self, store: Store, recording: ScriptRecording):
        super().__init__()
        self._store, self._recording = store, recording
        self.origins: Any = WeakTensorKeyDictionary()
        self.dealt: Batch = {}
        self.load = store.get
        self.depth = 0  # of calls to modules
        self.paused = False
        self.on_backward: Any = None
        self._occurrences: Counter[str] = Counter()
        self._microbatch = Microbatch()
        self._drew_inside = False
        self._inside: list[_Entry] = []  # of the call to the model that is under way

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if name == "backward":
            return self.on_backward(tensors_in(args[0]), lambda: func(*args, **kwargs))
        self._note(name, args)
        is_random = name.removesuffix("_") in _RANDOM
        if self.depth:
            result = func(*args, **kwargs)
            return self._random_inside(result) if is_random else result
        if name == "__get__" and not isinstance(result := func(*args), Tensor):
            return result  # a shape or a dtype, which are asked for all the time
        operands = [t for v in (*args, *kwargs.values()) for t in _shallow(v)]
        entries: list[_Entry] = []
        if torch.is_grad_enabled() and any(map(_is_trained, operands)):
            args, kwargs = self._entering(name, args, kwargs, entries)
        result = func(*args, **kwargs)
        # A collective or an assignment returns nothing: it writes to its operands.
        made = _shallow(result) if result is not None else operands
        self._inherit(made, operands, is_random)
        self._mark(made, entries)
        return result

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def _note(self, name: str, args: Any) -> None:
        if name in _POINT_TO_POINT:
            self._recording.seen.add(SENT)
        elif self.depth and any(choice in name for choice in _CHOICES):
            self._recording.seen.add(CHOSE)
        elif "div" in name and len(args) == 2 and type(args[1]) in (int, float):
            is_loss = isinstance(args[0], Tensor) and args[0].requires_grad and not args[0].dim()
            if is_loss and args[1] not in self._recording.divisors:
                self._recording.divisors.append(args[1])

    def _inherit(self, made: Iterable[Tensor], operands: list[Tensor], is_random: bool) -> None:
        if not (made := list(filter(_has_origin, made))):
            return
        origins = [self.origins[t] for t in operands if t in self.origins]
        computed = not all(map(_has_origin, operands))
        nodes = frozenset(filter(None, map(_node, operands)))
        own = Lineage(frozenset(), nodes, is_random, computed, () if computed else _callers())
        origin = Lineage.joined([own, *origins])
        for tensor in made:
            self.origins[tensor] = origin

    # The model

    def enter_model(self, args: Any, kwargs: Any, is_loss: bool) -> tuple[Any, Any]:
        """Before an outermost call to a module."""
        self._inside, self._drew_inside = [], False
        if not torch.is_grad_enabled():
            return args, kwargs
        return self._entering("loss" if is_loss else "model", args, kwargs, self._inside)

    def leave_model(self, inputs: Any, outputs: Any) -> None:
        made = tensors_in(outputs)
        self._inherit(made, tensors_in(inputs), self._drew_inside)
        self._mark(made, self._inside)

    def _random_inside(self, result: Any) -> Any:
        self._drew_inside = True
        if isinstance(result, Tensor) and torch.is_grad_enabled() and not result.requires_grad:
            dealt = self._enter("random", result, Lineage(random=True), self._inside)
            if dealt.shape == result.shape and dealt is not result:
                result.copy_(dealt)
        return result

    def _entering(self, name: str, args: Any, kwargs: Any, entries: list[_Entry]) -> Any:
        def change(path: trees.Path, value: Any) -> Any:
            if not isinstance(value, Tensor) or isinstance(value, torch.nn.Parameter):
                return value
            origin = self.origins.get(value, Lineage())
            return self._enter(".".join([name, *path[1:]]), value, origin, entries)

        given = (args, kwargs)
        new = {at: change(at, leaf) for at, leaf in trees.leaves(given).items()}
        if all(new[at] is leaf for at, leaf in trees.leaves(given).items()):
            return given
        return trees.rebuild(given, lambda at, _: new[at])

    def _enter(self, name: str, value: Tensor, origin: Lineage, entries: list[_Entry]) -> Tensor:
        is_data = value.dim() > 0 and _node(value) is None and not origin.computed
        if not is_data or dtensor.is_dtensor(value) or value.is_sparse:
            entries.append(_Entry(origin))
            return value
        site = f"{users_line()} {name}"
        self._occurrences[site] += 1
        site += f" {self._occurrences[site]}"
        if site in self.dealt:
            dealt = self.load(self.dealt[site]).to(value.device, value.dtype)
            value = dealt.requires_grad_(value.requires_grad)
        live = {id(frame) for frame in users_frames()}
        maker = next((name for frame, name in reversed(origin.callers) if frame not in live), "")
        argument = Argument(
            name, site, "", [*value.shape], bool(origin.draws), origin.random, maker
        )
        entries.append(_Entry(origin, (argument, value.detach().clone(), self._microbatch)))
        return value

    def _mark(self, made: Iterable[Tensor], entries: list[_Entry]) -> None:
        for tensor in made if entries else ():
            if node := _node(tensor):
                node.metadata.setdefault(_MARK, []).extend(entries)

    # The loss

    def end_microbatch(self, losses: list[Tensor]) -> tuple[Microbatch, list[Drawn]]:
        """Record the data that these losses come from. Returns those of its draws that are new."""
        entries = sorted(_entries_of(losses), key=lambda entry: entry.order)
        new = {drawn for entry in entries for drawn in entry.origin.draws if not drawn.used}
        draws = sorted(new, key=lambda drawn: drawn.order)
        for drawn in draws:
            drawn.draw.tensors = {at: self._store.put(t) for at, t in drawn.tensors.items()}
            drawn.used, drawn.tensors = True, {}
        for entry in entries:
            if entry.unrecorded:
                (argument, tensor, microbatch), entry.unrecorded = entry.unrecorded, None
                argument.key = self._store.put(tensor)
                microbatch.arguments.append(argument)
        ended, self._microbatch = self._microbatch, Microbatch()
        self._occurrences.clear()
        ended.loss = sum(float(dtensor.local(loss.detach()).double().sum()) for loss in losses)
        ended.draws = [drawn.draw for drawn in draws]
        return ended, draws


def _node(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view of a weight that was made and changed without gradients
        return None


def _has_origin(tensor: Tensor) -> bool:
    """A graph has all that already, and a weight that is weakly referred to cannot be swapped."""
    may_be_weight = isinstance(tensor, torch.nn.Parameter) or dtensor.is_dtensor(tensor)
    return not may_be_weight and _node(tensor) is None


def _is_trained(tensor: Tensor) -> bool:
    is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    return is_weight or _node(tensor) is not None


def _shallow(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [each for each in value if isinstance(each, Tensor)]
    return [value] if isinstance(value, Tensor) else []


def _callers() -> tuple[tuple[int, str], ...]:
    return tuple(
        (id(frame), f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}")
        for frame in users_frames()
    )


def _entries_of(losses: list[Tensor]) -> set[_Entry]:
    entries: set[_Entry] = set()
    waiting: list[Any] = [loss.grad_fn for loss in losses]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            for entry in node.metadata.get(_MARK, ()):
                entries.add(entry)
                waiting += entry.origin.detached
    return entries
