"""One run of the oracle, on copies of its weights and inputs."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parcheck.engines.names import parameters
from parcheck.errors import UsageError
from parcheck.hooks import torch_private
from parcheck.judge.case import Subject
from parcheck.layouts import trees
from parcheck.layouts.trees import Path
from parcheck.oracle import fused, guards, state
from parcheck.oracle.alone import alone
from parcheck.oracle.precision import TensorFloat32, at_least, cast, is_fp8, jitter
from parcheck.oracle.replay import Replay
from parcheck.oracle.replay.playback import Maker
from parcheck.oracle.truth import TruthPrecision, refusal

Weights = Mapping[str, Tensor]
ComputeDtype = Any  # a torch dtype, "tf32" or None; an Oracle turns it into two fields
Truth = torch.dtype | Callable[..., Any] | None


def invoke(target: Any, call: Callable[..., Any] | None, inputs: Any) -> Any:
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    return target(*args, **kwargs) if call is None else call(target, *args, **kwargs)


def as_tensor(value: Any, subject: Subject, side: str) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    if value is None:
        return None
    if isinstance(value, str):
        return torch.tensor(list(value.encode()), dtype=torch.uint8)
    if isinstance(value, int | float | complex | np.ndarray | np.generic):
        return torch.as_tensor(np.asarray(value))
    raise UsageError(
        f"{side} returns a {type(value).__name__} as its {subject.name}, which parcheck "
        "cannot look into. Pick the tensors with call=lambda module, *inputs: ..., or leave it "
        f"out with ignore={subject.name!r}"
    )


def with_leaves(
    inputs: Any, make: Callable[[Path, Tensor], Tensor | None]
) -> tuple[Any, dict[Path, Tensor]]:
    """New inputs from `make`, and the leaves that will receive their gradients.

    The inputs are clones of the leaves, as code may overwrite its input in place.
    """
    found: dict[Path, Tensor] = {}

    def replace(path: Path, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        made = make(path, value)
        if made is None or not value.requires_grad:
            return made
        found[path] = made.requires_grad_()
        clone = made.clone()
        if (clone.stride(), 0) != (made.stride(), made.storage_offset()):
            clone.data = made.detach()  # a clone has no gaps and no offset
        return clone

    return trees.rebuild(inputs, replace), found


@dataclass
class Oracle:
    """The single-device side, and how to run it. `guard` forbids communication in each run."""

    target: Any
    call: Callable[..., Any] | None = None
    truth: Truth = None
    compute_dtype: torch.dtype | None = None
    guard: Callable[[], AbstractContextManager[Any]] = nullcontext
    moving: Collection[str] = ()  # frozen parameters that a pass changes: they count as buffers
    # What a run starts from in place of the module's own: the ranks' buffers, and the attributes
    # that the last sample and the last truth left.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    carried: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {})
    needs_autograd: bool = True  # else it runs under no_grad, where `out=` is allowed
    tf32: bool = False  # whether the noise is that of float32 matmuls on tensor cores
    truth_precision: TruthPrecision = field(default_factory=TruthPrecision)
    replay: Replay = field(default_factory=Replay)
    follow: Maker | None = None  # what a run takes from the replay; by default only its draws
    # The parameters and the buffers' names, found once for all the variants of this oracle.
    listed: dict[tuple[Any, ...], tuple[dict[str, Tensor], list[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.target):
            raise UsageError(f"the oracle must be a function or a module, not {self.target!r}")
        if not (self.truth is None or isinstance(self.truth, torch.dtype) or callable(self.truth)):
            raise UsageError(f"truth= takes a function, a module or a dtype, not {self.truth!r}")
        self._read_compute_dtype()
        if self.truth is not None:
            self.truth_precision.is_declared = True
            self.truth_precision.dtype = (
                self.truth if isinstance(self.truth, torch.dtype) else torch.float64
            )
        if (key := (id(self.target), *self.moving)) not in self.listed:
            own = {n: w for n, w in parameters(self.target).items() if n not in self.moving}
            self.listed[key] = own, list(state.buffers(self.target, self.moving))
        self.parameters, self.buffer_names = self.listed[key]
        if callable(self.truth) and (
            missing := self.parameters.keys() - parameters(self.truth).keys()
        ):
            raise UsageError(f"truth= must be a module with the oracle's parameter {min(missing)}")

    def _read_compute_dtype(self) -> None:
        given: Any = self.compute_dtype
        if isinstance(given, str) and given.strip().lower() == "tf32":
            self.compute_dtype, self.tf32 = None, True
        elif not (given is None or (isinstance(given, torch.dtype) and given.is_floating_point)):
            raise UsageError(
                f'compute_dtype= takes a torch dtype of floats or "tf32", not {given!r}'
            )
        elif is_fp8(given):
            raise UsageError(
                f"compute_dtype={given} would allow errors of 12% and more, and so pass most bugs. "
                "Write the scaling and the casts to fp8 into the oracle, whose roundings then "
                "follow the ranks', and give the dtype around them as compute_dtype="
            )

    def aliases(self, name: str) -> list[str]:
        """Every name of this parameter: a tied one has several."""
        return [other for other, each in self.parameters.items() if each is self.parameters[name]]

    @property
    def ties(self) -> list[list[str]]:
        names: dict[int, list[str]] = {}
        for name, weight in self.parameters.items():
            names.setdefault(id(weight), []).append(name)
        return [aliases for aliases in names.values() if len(aliases) > 1]

    def exact(
        self,
        inputs: Any,
        values: Mapping[Path, Tensor],
        weights: Weights | None = None,
        jitter_seed: int | None = None,
    ) -> Run:
        """The truth. `values` stand in for the input tensors at their paths."""
        if (dtype := self.truth_precision.dtype) is None:
            return self.rounded(inputs, values, weights, jitter_seed)
        target = self.truth if callable(self.truth) else self.target
        run = Run(self, dtype, wide=True, jitter_seed=jitter_seed)
        start = {**self.carried[1], **self.buffers}
        module = _copy(target, self.parameters | dict(weights or {}), start, run.prepare, dtype)
        return run.forward(module, inputs, values)

    def rounded(
        self,
        inputs: Any,
        values: Mapping[Path, Tensor],
        weights: Weights | None = None,
        jitter_seed: int | None = None,
    ) -> Run:
        """A sample of the noise: the oracle in its own dtype, jittered if given a seed."""

        def attempt(buffers: torch.dtype | None) -> Run:
            run = Run(self, self.compute_dtype, jitter_seed=jitter_seed)
            start = {**self.carried[0], **self.buffers}
            module = _copy(self.target, weights or {}, start, run.prepare, buffers)
            return run.forward(module, inputs, values)

        try:  # mixed precision leaves buffers alone, and rounding a rotary table adds much noise
            return attempt(None)
        except UsageError:
            if self.compute_dtype is None:
                raise
            return attempt(self.compute_dtype)


class Run:
    """A forward pass, and then perhaps a backward pass."""

    def __init__(
        self,
        oracle: Oracle,
        dtype: torch.dtype | None,
        wide: bool = False,
        jitter_seed: int | None = None,
    ):
        self._oracle, self._dtype, self._wide = oracle, dtype, wide
        self._jitter = None if jitter_seed is None else torch.Generator().manual_seed(jitter_seed)
        # Half of a second opinion's samples show how the other kind of attention rounds.
        self._swaps_attention = not wide and jitter_seed is not None and jitter_seed % 2 == 1
        self.playback = (oracle.follow or oracle.replay.draws_only)()
        self.outputs: Any = None
        self.input_gradients: dict[Path, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}
        self.grad_outputs: dict[Path, Tensor] = {}  # as backward has left them
        self.unused: set[str] = set()  # the parameters whose gradient is None, and given as zeros
        # What the run changed: the buffers, the caches among its inputs, and all attributes.
        self.buffers: dict[str, Tensor] = {}
        self.rebound: set[str] = set()
        self.caches: dict[Path, Tensor] = {}
        self.attributes: dict[str, Any] = {}

    def prepare(self, tensor: Tensor) -> Tensor:
        if self._jitter is not None:  # before widening: one seed gives both runs the same values
            tensor = jitter(cast(tensor, self._oracle.compute_dtype), self._jitter)
        return cast(tensor, self._dtype)

    def forward(self, module: Any, inputs: Any, values: Mapping[Path, Tensor]) -> Run:
        self._module, self._parameters = module, parameters(module)
        if isinstance(module, nn.Module):
            self.playback.look_into(module)
        inputs = state.copy_objects(inputs, self.prepare)
        with torch.enable_grad():
            inputs, self._leaves = with_leaves(
                inputs, lambda at, t: self.prepare(values.get(at, t))
            )
            self._snapshot = state.Snapshot(module, self._oracle.buffer_names, inputs)
            with torch.set_grad_enabled(self._oracle.needs_autograd), self._guarded():
                self.outputs = invoke(module, self._oracle.call, inputs)
        return self

    def refuse_hidden(self) -> None:
        leaves = guards.trainable_leaves(trees.leaves(self.outputs).values())
        known = [*self._leaves.values(), *self._parameters.values()]
        guards.refuse_hidden(leaves, known, "the oracle")

    def backward(self, grad_outputs: Mapping[Path, Tensor]) -> Run:
        """Finish the run. Only its results are kept."""
        outputs = trees.leaves(self.outputs)
        roots = [at for at in grad_outputs if getattr(outputs.get(at), "requires_grad", False)]
        seeds = [grad_outputs[at].to(outputs[at].device) for at in roots]
        if self._jitter is not None:
            seeds = [jitter(seed, self._jitter) for seed in seeds]
        seeds = [cast(seed, outputs[at].dtype) for at, seed in zip(roots, seeds, strict=True)]
        self.outputs = trees.rebuild(
            self.outputs, lambda _, out: cast(out, None) if isinstance(out, Tensor) else out
        )
        if roots:
            with self._guarded():
                torch.autograd.backward([outputs[at] for at in roots], seeds)
        self.grad_outputs = dict(zip(roots, seeds, strict=True))
        self.input_gradients = {at: _gradient(leaf) for at, leaf in self._leaves.items()}
        self.gradients = {name: _gradient(weight) for name, weight in self._parameters.items()}
        self.unused = {name for name, weight in self._parameters.items() if weight.grad is None}
        self.buffers = self._snapshot.buffers(also=self._oracle.buffers)
        self.rebound = self._snapshot.rebound()
        self.caches = self._snapshot.inputs()
        self.attributes = self._snapshot.attributes(also=self._oracle.carried[0])
        del self._leaves, self._parameters, self._module, self._snapshot
        return self

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        oracle, generators = self._oracle, self.playback.generators
        wide = self._dtype if self._wide else None
        try:
            with ExitStack() as stack:
                for each in (oracle.guard(), guards.no_randomness(), generators.borrowed()):
                    stack.enter_context(each)
                stack.enter_context(alone())
                stack.enter_context(fused.uncompiled())
                if wide is not None:
                    widening = stack.enter_context(at_least(wide, oracle.truth_precision.lower))
                    widening.narrowed = oracle.truth_precision.narrowed
                elif oracle.tf32:
                    stack.enter_context(TensorFloat32())
                stack.enter_context(oracle.truth_precision.same_constants(wide))
                own = oracle.truth_precision.own
                substitutes = fused.substitutes(wide, oracle.tf32, own, self._swaps_attention)
                stack.enter_context(self.playback.interception(substitutes))
                yield
        except UsageError:
            raise
        except Exception as error:
            raise refusal(error, wide) from error
        if generators.moved:
            raise guards.HiddenDraw()


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()


def twin_of(own: Tensor, values: Tensor) -> nn.Parameter:
    """A parameter with other values, but with the attributes and gradient hooks of `own`."""
    twin = nn.Parameter(values, own.requires_grad)
    vars(twin).update({k: v.clone() if type(v) is Tensor else v for k, v in vars(own).items()})
    on_gradient, afterwards = torch_private.gradient_hooks(own) if own.requires_grad else ([], [])
    for hook in on_gradient:
        twin.register_hook(partial(_in_same_dtype, hook))
    for hook in afterwards:
        twin.register_post_accumulate_grad_hook(hook)
    return twin


def _in_same_dtype(hook: Callable[[Tensor], Tensor | None], gradient: Tensor) -> Tensor | None:
    changed = hook(gradient)
    return None if changed is None else changed.to(gradient.dtype)


def _copy(
    target: Any,
    weights: Weights,
    start: Mapping[str, Any],
    prepare: Callable[[Tensor], Tensor],
    buffers: torch.dtype | None,
) -> Any:
    """The module with new tensors, each copied once and still tied where they were."""
    if not isinstance(target, nn.Module):
        return target
    named = parameters(target)
    given = {
        id(named[n]): w for n, w in {**weights, **start}.items() if n in named and w is not named[n]
    }
    # A module has a dozen empty tables of hooks, on which deepcopy would spend most of its time.
    new: dict[int, Any] = {
        id(table): type(table)()
        for module in target.modules()
        for table in vars(module).values()
        if type(table) in (OrderedDict, dict, set) and not table
    }
    new |= {id(group): group for group in torch_private.groups() if group.size() == 1}
    for own in target.parameters():
        new[id(own)] = twin_of(own, prepare(given.get(id(own), own)))
    held = state.attributes(target)
    for name, own in held.items():
        if isinstance(own, Tensor) and name not in named:
            value = start.get(name)
            dtype = None if buffers and own.is_floating_point() else own.dtype
            value = value.to(own.device, dtype) if isinstance(value, Tensor) else own
            # One that is trained and yet no parameter must stay so, and be refused.
            if id(own) not in new and not (own.requires_grad and own.is_leaf):
                new[id(own)] = cast(value, buffers)
    try:
        twin = copy.deepcopy(target, new)
    except Exception as error:
        raise UsageError(
            f"the oracle cannot be copied ({error}). It must be a plain single-device module, "
            "and any process group in it must have one rank"
        ) from error

    def own_copy(_: Path, value: Any) -> Any:
        return cast(value, buffers) if isinstance(value, Tensor) else value

    rest = {
        name: state.rebuild(value, own_copy)
        for name, value in start.items()
        if not (isinstance(value, Tensor) and isinstance(held.get(name), Tensor))
    }
    state.assign(twin, rest)
    return twin
