"""Finds the data that training uses: at the loaders, and where it enters the model and the loss.

Every tensor outside the model carries its origin. Where one meets a tensor that has a gradient, the
autograd node is marked, so the graph of a loss shows exactly which data went into it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from parcheck.hashing import digest
from parcheck.hooks import frames, operations
from parcheck.judge.case import dtype_name
from parcheck.layouts import dtensor, trees
from parcheck.oracle.precision import HALVES
from parcheck.script.rank.lineage import (
    DataEntry,
    Lineage,
    PendingBatch,
    entries_of,
    has_origin,
    is_trained,
    mark,
    node_of,
    reduced_rows,
    user_callers,
)
from parcheck.script.recording import (
    LABEL,
    MASK,
    Argument,
    Batch,
    Habit,
    Key,
    Microbatch,
    RunScript,
    ScriptRecording,
)
from parcheck.script.store import Store
from parcheck.watch import recorder

_CHOICES = operations.KINKS | operations.TOP_K | {"argmax"}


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
        self.has_optimizer: Callable[[], bool] = lambda: True
        self._occurrences: Counter[str] = Counter()
        self._passes = self._calls = 0
        self._rows: set[int] = set()  # of the model's inputs, from the end of a call until backward
        self._labels: dict[int, tuple[Tensor, Tensor]] = {}  # each with what stands in its place
        self._drew_inside = False
        self._outputs: list[Tensor] = []  # of that call
        self._inside: list[DataEntry] = []  # of the call to the model that is under way

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if name == "backward" or (name == "grad" and self._trains_by_grad(kwargs)):
            return self.on_backward(tensors_in(args[0]), lambda: func(*args, **kwargs))
        self._note(name, args)
        is_random = name.removesuffix("_") in operations.DRAWS
        if self.depth:
            result = func(*args, **kwargs)
            self._note_rounding(result, args)
            return self._random_inside(result) if is_random else result
        if self._rows:
            args = tuple(map(self._label, args))
        if name == "__get__" and not isinstance(result := func(*args), Tensor):
            return result  # a shape or a dtype, which are asked for all the time
        operands = [t for v in (*args, *kwargs.values()) for t in _shallow(v)]
        entries: list[DataEntry] = []
        is_collective = getattr(func, "__module__", "") == "torch.distributed.distributed_c10d"
        if torch.is_grad_enabled() and any(map(is_trained, operands)) and not is_collective:
            args, kwargs = self._entering(name, args, kwargs, entries)
        result = func(*args, **kwargs)
        # A collective or an assignment returns nothing: it writes to its operands.
        made = _shallow(result) if result is not None else operands
        self._inherit(made, operands, is_random)
        self._note_statistic(name, made, operands, is_collective or name.startswith("all_"))
        mark(made, entries)
        return result

    def _trains_by_grad(self, kwargs: Any) -> bool:
        """Beside an optimizer, or with a graph, `autograd.grad` is part of the loss."""
        return not (self.has_optimizer() or kwargs.get("create_graph"))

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

    def _note_rounding(self, result: object, args: Any) -> None:
        """A module may compute in 16 bits and return float32, as experts often do."""
        if isinstance(result, Tensor) and result.dtype in HALVES:
            name, known = dtype_name(result.dtype), self._recording.inner_dtypes
            # A constant is rounded alike on both sides.
            if name not in known and any(each.requires_grad for each in _shallow(args)):
                known.add(name)

    def _inherit(self, made: Iterable[Tensor], operands: list[Tensor], is_random: bool) -> None:
        if not (made := list(filter(has_origin, made))):
            return
        origins = [self.origins[t] for t in operands if t in self.origins]
        computed = not all(map(has_origin, operands))
        nodes = frozenset(filter(None, map(node_of, operands)))
        own = Lineage(frozenset(), nodes, is_random, computed, () if computed else user_callers())
        origin = Lineage.joined([replace(own, calls=self._calls), *origins])
        for tensor in made:
            self.origins[tensor] = origin

    def _note_statistic(
        self, name: str, made: list[Tensor], operands: list[Tensor], is_shared: bool
    ) -> None:
        """Remember a statistic over this rank's rows, until a collective has shared it."""
        if is_shared or (rows := reduced_rows(name, operands, made)):
            for tensor in filter(has_origin, made):
                origin = self.origins[tensor]
                reduced = frozenset() if is_shared else origin.reduced | rows
                self.origins[tensor] = replace(origin, reduced=reduced)

    # The model

    @property
    def is_recording(self) -> bool:
        """Whether a pass that is taken now may count."""
        return not self.paused and (self._infers or torch.is_grad_enabled())

    def enter_model(self, args: Any, kwargs: Any, name: str, model: str | None) -> tuple[Any, Any]:
        """Note, and perhaps replace, the data among the arguments of an outermost module."""
        self._inside, self._drew_inside = [DataEntry(Lineage(), model=model)], False
        if not (self._infers or torch.is_grad_enabled()):
            return args, kwargs
        return self._entering(name, args, kwargs, self._inside)

    def leave_model(self, inputs: Any, outputs: Any) -> None:
        made = tensors_in(outputs)
        self._inherit(made, tensors_in(inputs), self._drew_inside)
        mark(made, self._inside)
        entry = next((each for each in self._inside if each.unrecorded), None)
        if self._follows_labels and entry and not entry.origin.batches and any(map(node_of, made)):
            self._rows.add(entry.rows)
            self._outputs, self._calls = made, self._calls + 1
        if self._infers:
            self.origins.update(dict.fromkeys(filter(has_origin, made), Lineage(computed=True)))

    def mask(self, drawn: Tensor, values: Tensor) -> Tensor:
        """Record the mask for these values, or swap it for the ranks'."""
        if not (self.depth and self.is_recording):
            return drawn
        given = self._enter(MASK, drawn, Lineage(random=True), self._inside)
        with recorder.aside():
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
            entries: list[DataEntry] = []
            given = self._enter(name, value, origin, entries)
            self._labels[id(value)] = value, given
            mark(self._outputs, entries)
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

    def _entering(self, name: str, args: Any, kwargs: Any, entries: list[DataEntry]) -> Any:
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

    def _enter(self, name: str, value: Tensor, origin: Lineage, entries: list[DataEntry]) -> Tensor:
        is_token = self._infers and not value.is_floating_point()
        is_data = value.dim() > 0 and node_of(value) is None and (is_token or not origin.computed)
        if not is_data or dtensor.is_dtensor(value) or value.is_sparse or value.is_meta:
            entries.append(DataEntry(origin))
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
        argument.replaced, argument.is_mixed = replaced, rows in origin.reduced
        entries.append(
            DataEntry(origin, (argument, value.detach().clone(), self._passes), rows=rows)
        )
        return value

    # The loss

    def end_microbatch(self, losses: list[Tensor]) -> tuple[Microbatch, list[PendingBatch]]:
        """Record the data that these losses come from. Returns its new batches too."""
        self._rows, self._labels, self._outputs = set(), {}, []
        return self._record(sorted(entries_of(losses), key=lambda entry: entry.order))

    def end_call(self) -> Microbatch:
        """In inference, record the data of the last call. No loader is followed."""
        for entry in self._inside:
            entry.origin = Lineage()
        return self._record(self._inside)[0]

    def _record(self, entries: list[DataEntry]) -> tuple[Microbatch, list[PendingBatch]]:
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


def _shallow(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [each for each in value if isinstance(each, Tensor)]
    return [value] if isinstance(value, Tensor) else []
