"""Finds the data that training uses: at the loaders, and where it enters the model and the loss.

Every tensor outside the model carries its origin. Where one meets a tensor that has a gradient, the
autograd node is marked, so the graph of a loss shows exactly which data went into it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from parcheck.hashing import digest
from parcheck.hooks import frames, operations
from parcheck.hooks.autograd import nodes_behind
from parcheck.layouts import dtensor, trees
from parcheck.script.recording import (
    LABEL,
    MASK,
    Argument,
    Batch,
    Habit,
    Key,
    LoadedBatch,
    Microbatch,
    RunScript,
    ScriptRecording,
)
from parcheck.script.store import Store

_CHOICES = operations.KINKS | operations.TOP_K | {"argmax"}
_MARK = "parcheck"


@dataclass(eq=False)
class PendingBatch:
    """A loaded batch that training may yet use. Its tensors are stored when it does."""

    batch: LoadedBatch
    tensors: dict[str, Tensor]
    samples: bytes
    step: int | None  # in which the plan wants it used
    order: int = field(default_factory=itertools.count().__next__)
    used: bool = False


@dataclass(frozen=True)
class Lineage:
    batches: frozenset[PendingBatch] = frozenset()
    detached: frozenset[Node] = (
        frozenset()
    )  # the autograd nodes of outputs that it is computed from
    random: bool = False
    computed: bool = False  # from the model's outputs or weights
    callers: tuple[tuple[int, str], ...] = ()  # the script's frames when it was first made
    calls: int = 0  # how many calls of a model came before it

    @classmethod
    def joined(cls, origins: list[Lineage]) -> Lineage:
        return cls(
            frozenset().union(*(origin.batches for origin in origins)),
            frozenset().union(*(origin.detached for origin in origins)),
            any(origin.random for origin in origins),
            any(origin.computed for origin in origins),
            max((origin.callers for origin in origins), key=len, default=()),
            max((origin.calls for origin in origins), default=0),
        )


@dataclass(eq=False)
class _Entry:
    """A tensor's entry into the model or the loss. It is recorded once a backward pass needs it."""

    origin: Lineage
    # With its values, and the number of backward passes before it.
    unrecorded: tuple[Argument, Tensor, int] | None = None
    model: str | None = None  # the top module that it enters
    rows: int = 0  # of the script's own tensor
    order: int = field(default_factory=itertools.count().__next__)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in trees.leaves(value).values() if isinstance(leaf, Tensor)]


def note_peers(recording: ScriptRecording, tensor: Any, splits: Callable[[Any], bool]) -> None:
    """Note the ranks along each axis of a DTensor's mesh whose placement `splits` a layer."""
    if dtensor.is_dtensor(tensor):
        axes = (dim for dim, placement in enumerate(tensor.placements) if splits(placement))
        groups = map(tensor.device_mesh.get_group, axes)
        peers = (torch.distributed.get_process_group_ranks(group) for group in groups)
        recording.model_peers = sorted(set(recording.model_peers).union(*peers))


class Data(TorchFunctionMode):
    """Follows the data. `given` has, by site, what replaces this micro-batch's own arguments."""

    def __init__(self, store: Store, recording: ScriptRecording, job: RunScript):
        super().__init__()
        self._store, self._recording, self._infers = store, recording, job.infers
        self._follows_labels = job.world > 1 and not job.infers
        self.origins: Any = WeakTensorKeyDictionary()
        self.given: Batch = {}
        self.jittered: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self.depth = 0  # of calls to modules
        self.paused = False
        self.on_backward: Any = None
        self._occurrences: Counter[str] = Counter()
        self._passes = self._calls = 0
        self._rows: set[int] = set()  # of the model's inputs, from the end of a call until backward
        self._labels: dict[int, tuple[Tensor, Tensor]] = {}  # each with what stands in its place
        self._drew_inside = False
        self._outputs: list[Tensor] = []  # of that call
        self._inside: list[_Entry] = []  # of the call to the model that is under way

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if name == "backward":
            return self.on_backward(tensors_in(args[0]), lambda: func(*args, **kwargs))
        self._note(name, args)
        is_random = name.removesuffix("_") in operations.DRAWS
        if self.depth:
            result = func(*args, **kwargs)
            return self._random_inside(result) if is_random else result
        if self._rows:
            args = tuple(map(self._label, args))
        if name == "__get__" and not isinstance(result := func(*args), Tensor):
            return result  # a shape or a dtype, which are asked for all the time
        operands = [t for v in (*args, *kwargs.values()) for t in _shallow(v)]
        entries: list[_Entry] = []
        is_collective = getattr(func, "__module__", "") == "torch.distributed.distributed_c10d"
        if torch.is_grad_enabled() and any(map(_is_trained, operands)) and not is_collective:
            args, kwargs = self._entering(name, args, kwargs, entries)
        result = func(*args, **kwargs)
        # A collective or an assignment returns nothing: it writes to its operands.
        made = _shallow(result) if result is not None else operands
        self._inherit(made, operands, is_random)
        self._mark(made, entries)
        return result

    def load(self, key: Key) -> Tensor:
        return self.jittered(self._store.get(key).clone())

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def _note(self, name: str, args: Any) -> None:
        if self.depth and name.strip("_").removesuffix("_with_indices") in _CHOICES:
            self._recording.habits.add(Habit.CHOOSES)
        elif name == "scaled_dot_product_attention" and args:
            note_peers(self._recording, args[0], lambda placement: placement.is_shard(1))  # heads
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
        origin = Lineage.joined([replace(own, calls=self._calls), *origins])
        for tensor in made:
            self.origins[tensor] = origin

    # The model

    @property
    def is_recording(self) -> bool:
        """Whether a pass that is taken now may count."""
        return not self.paused and (self._infers or torch.is_grad_enabled())

    def enter_model(self, args: Any, kwargs: Any, name: str, model: str | None) -> tuple[Any, Any]:
        """Note, and perhaps replace, the data among the arguments of an outermost module."""
        self._inside, self._drew_inside = [_Entry(Lineage(), model=model)], False
        if not (self._infers or torch.is_grad_enabled()):
            return args, kwargs
        return self._entering(name, args, kwargs, self._inside)

    def leave_model(self, inputs: Any, outputs: Any) -> None:
        made = tensors_in(outputs)
        self._inherit(made, tensors_in(inputs), self._drew_inside)
        self._mark(made, self._inside)
        entry = next((each for each in self._inside if each.unrecorded), None)
        if self._follows_labels and entry and not entry.origin.batches and any(map(_node, made)):
            self._rows.add(entry.rows)
            self._outputs, self._calls = made, self._calls + 1
        if self._infers:
            self.origins.update(dict.fromkeys(filter(_has_origin, made), Lineage(computed=True)))

    def mask(self, drawn: Tensor, values: Tensor) -> Tensor:
        """Record the mask for these values, or swap it for the ranks'."""
        if not (self.depth and self.is_recording):
            return drawn
        given = self._enter(MASK, drawn, Lineage(random=True), self._inside)
        if (entry := self._inside[-1].unrecorded) and values.any():
            entry[0].masked = digest(values.detach().cpu().contiguous())
        return given if given.shape == drawn.shape else drawn

    def _label(self, value: Any) -> Any:
        """Take labels before the loss does: each rank may shift them into its own vocabulary."""
        if (
            type(value) is not Tensor
            or value.requires_grad
            or self._rows.isdisjoint(value.shape[:1])
        ):
            return value
        origin = self.origins.get(value, Lineage())
        if origin.calls < self._calls and not origin.computed and id(value) not in self._labels:
            name = f"{LABEL} {value.dtype} {list(value.shape[1:])}"
            entries: list[_Entry] = []
            given = self._enter(name, value, origin, entries)
            self._labels[id(value)] = value, given
            self._mark(self._outputs, entries)
            if given is not value:
                self.origins[given] = replace(origin, calls=self._calls)
        return self._labels.get(id(value), (value, value))[1]

    def _random_inside(self, result: Any) -> Any:
        self._drew_inside = True
        if isinstance(result, Tensor) and self.is_recording and not result.requires_grad:
            given = self._enter("random", result, Lineage(random=True), self._inside)
            if given.shape == result.shape and given is not result:
                result.copy_(given)
        return result

    def _entering(self, name: str, args: Any, kwargs: Any, entries: list[_Entry]) -> Any:
        def change(path: trees.Path, value: Any) -> Any:
            if not isinstance(value, Tensor) or isinstance(value, torch.nn.Parameter):
                return value
            origin = self.origins.get(value, Lineage())
            return self._enter(".".join([name, *path[1:]]), value, origin, entries)

        call = (args, kwargs)
        new = {at: change(at, leaf) for at, leaf in trees.leaves(call).items()}
        if all(new[at] is leaf for at, leaf in trees.leaves(call).items()):
            return call

        def rebuilt(value: Any, *path: str) -> Any:
            """Copy only what holds a new tensor: the model may add to a cache that it is given."""
            if all(new[*path, *at] is leaf for at, leaf in trees.leaves(value).items()):
                return value
            return trees.rebuild(value, lambda at, _: new[*path, *at])

        args = tuple(rebuilt(value, "0", str(at)) for at, value in enumerate(args))
        return args, {key: rebuilt(value, "1", key) for key, value in kwargs.items()}

    def _enter(self, name: str, value: Tensor, origin: Lineage, entries: list[_Entry]) -> Tensor:
        is_token = self._infers and not value.is_floating_point()
        is_data = value.dim() > 0 and _node(value) is None and (is_token or not origin.computed)
        if not is_data or dtensor.is_dtensor(value) or value.is_sparse or value.is_meta:
            entries.append(_Entry(origin))
            return value
        site = f"{frames.innermost_line(frames.Owner.USER)} {name}"
        self._occurrences[site] += 1
        site += f" {self._occurrences[site]}"
        rows = len(value)
        replaced = self._store.put(value) if is_token and site in self.given else ""
        if site in self.given:
            given = self.load(self.given[site]).to(value.device, value.dtype)
            value = given.requires_grad_(value.requires_grad)
        live = {id(frame) for frame in frames.stack(frames.Owner.USER)}
        maker = next((name for frame, name in reversed(origin.callers) if frame not in live), "")
        argument = Argument(
            name, site, "", [*value.shape], bool(origin.batches), origin.random, maker
        )
        argument.replaced = replaced
        entries.append(_Entry(origin, (argument, value.detach().clone(), self._passes), rows=rows))
        return value

    def _mark(self, made: Iterable[Tensor], entries: list[_Entry]) -> None:
        for tensor in made:
            if entries and (node := _node(tensor)):
                node.metadata.setdefault(_MARK, []).extend(entries)

    # The loss

    def end_microbatch(self, losses: list[Tensor]) -> tuple[Microbatch, list[PendingBatch]]:
        """Record the data that these losses come from. Returns its new batches too."""
        self._rows, self._labels, self._outputs = set(), {}, []
        return self._record(sorted(_entries_of(losses), key=lambda entry: entry.order))

    def end_call(self) -> Microbatch:
        """In inference, record the data of the last call. No loader is followed."""
        for entry in self._inside:
            entry.origin = Lineage()
        return self._record(self._inside)[0]

    def _record(self, entries: list[_Entry]) -> tuple[Microbatch, list[PendingBatch]]:
        new = {pending for entry in entries for pending in entry.origin.batches if not pending.used}
        batches = sorted(new, key=lambda pending: pending.order)
        for pending in batches:
            pending.batch.tensors = {at: self._store.put(t) for at, t in pending.tensors.items()}
            if pending.samples:
                pending.batch.samples = self._store.put_bytes(pending.samples)
            pending.used, pending.tensors, pending.samples = True, {}, b""
        ended = Microbatch(next((each.model for each in entries if each.model is not None), ""))
        ended.batches = [pending.batch for pending in batches]
        for entry in entries:
            if entry.unrecorded:
                (argument, tensor, passes), entry.unrecorded = entry.unrecorded, None
                argument.key, argument.early = self._store.put(tensor), self._passes - passes
                ended.arguments.append(argument)
        self._passes += 1
        self._occurrences.clear()
        return ended, batches


def _node(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view of a weight that was made and changed without gradients
        return None


def _has_origin(tensor: Tensor) -> bool:
    """Track plain data only. Autograd tracks the rest, and a weakref breaks `swap_tensors`."""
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
    """List the functions that --batches could name. Inner ones are, in the script alone."""
    return tuple(
        (id(frame), f"{module}:{name}")
        for frame in frames.stack(frames.Owner.USER)
        for module, name in [(frame.f_globals.get("__name__"), frame.f_code.co_qualname)]
        if module in ("__main__", "__mp_main__") or "<" not in name
    )


def _entries_of(losses: list[Tensor]) -> set[_Entry]:
    entries: set[_Entry] = set()
    roots: list[Tensor | Node] = list(losses)
    while roots:  # what is detached from one graph leads on to another
        marks = (cast(Any, node).metadata.get(_MARK, ()) for node in nodes_behind(roots))
        new = {entry for marked in marks for entry in marked} - entries
        entries |= new
        roots = [node for entry in new for node in entry.origin.detached]
    return entries
