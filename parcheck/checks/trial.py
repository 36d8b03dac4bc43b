"""One forward and backward pass, on the ranks and by the oracle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks.exam import Exam
from parcheck.checks.inputs import Inputs, seed_for
from parcheck.checks.outputs import Outputs, as_tensor
from parcheck.checks.parameters import Parameters, settled_parameters
from parcheck.checks.references import References, Results, coarsest
from parcheck.checks.transfer import LocalShard, collect
from parcheck.judge.case import Sharded, Subject, dtype_name
from parcheck.layouts import dtensor, trees
from parcheck.layouts.pieces import Terms, split_terms
from parcheck.layouts.trees import Path
from parcheck.oracle import Oracle, Run, guards
from parcheck.oracle.runs import invoke, parameters


@dataclass
class Trial:
    """`forward`, then `backward`, on every rank; then `judge` on the root."""

    exam: Exam
    parallel: Any
    call: Callable[..., Any] | None
    oracle: Oracle
    inputs: Inputs
    parameters: Parameters
    output_layouts: Any
    with_backward: bool
    grad_outputs: Any
    averaged_over: int
    after_backward: Callable[[Any], Any] | None
    seed: object

    gathered: list[Sharded] = field(default_factory=list)
    upstream: dict[Path, Tensor] = field(default_factory=dict)
    _dealt: dict[Path, Terms] = field(default_factory=dict)

    def forward(self) -> Any:
        group = self.exam.group
        self.outputs = Outputs(self.exam, group.on_root(self._start_oracle), self.output_layouts)
        for weight in parameters(self.parallel).values():
            weight.grad = None
        with torch.set_grad_enabled(self.with_backward or torch.is_grad_enabled()):
            local, self._leaves = self.inputs.local()
            self.returned = invoke(self.parallel, self.call, local)
        held: list[LocalShard] = []
        group.on_each(lambda: held.extend(self._held_outputs()))
        self.gathered = collect(group, held)
        return self.returned

    def _start_oracle(self) -> list[Any]:
        self._sample = self.oracle.rounded(self.inputs.values, self.inputs.rounded())
        if self.with_backward:
            self._sample.refuse_hidden()
        return Outputs.describe(self.exam, self._sample.outputs)

    def _held_outputs(self) -> list[LocalShard]:
        # A module may compute with stand-ins for its parameters, as FSDP does; a function has none.
        if self.with_backward and not isinstance(self.parallel, nn.Module):
            leaves = guards.trainable_leaves(trees.leaves(self.returned).values())
            weights = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
            guards.refuse_hidden(weights, [], "the parallel side")
        return self.outputs.held(self.returned)

    def gradient_subjects(self) -> list[Subject]:
        inputs = [self.inputs.name(at) for at, t in self.inputs.tensors.items() if t.requires_grad]
        names = [*inputs, *self.parameters.layouts] if self.with_backward else []
        return [Subject("gradient", name) for name in names]

    def backward(self) -> None:
        if not self.gradient_subjects():
            return
        dtypes = self.exam.group.on_root(self._upstream_dtypes)
        if dtypes is None:
            return
        dtypes = {tuple(path): getattr(torch, name) for path, name in dtypes}
        self.upstream = self.outputs.upstream(self.grad_outputs, dtypes, self.seed)
        with torch.enable_grad():
            roots, seeds = self._roots()
        if roots:
            torch.autograd.backward(roots, seeds)
        if self.after_backward is not None:
            self.after_backward(self.parallel)
        self.gathered += collect(self.exam.group, self._held_gradients())

    def _upstream_dtypes(self) -> list[Any] | None:
        """Ones that both sides can hold exactly. None if the outputs are too wrong to go on."""
        if any(sharded.misfit() for sharded in self.gathered):
            return None
        pairs = zip(self.outputs.compared, self.gathered, strict=True)
        return [
            [out.path, dtype_name(coarsest(out.dtype, sharded.dtype))]
            for out, sharded in pairs
            if coarsest(out.dtype)
        ]

    def _roots(self) -> tuple[list[Tensor], list[Tensor]]:
        group, returned = self.exam.group, trees.leaves(self.returned)
        roots, seeds = [], []
        for out in self.outputs.compared:
            if out.path not in self.upstream:
                continue
            tensor, layout = returned.get(out.path), out.layout.gradient()
            placement, _ = dtensor.place(
                tensor, layout, out.shape, group.grid, group.me, upstream=True
            )
            dealt = split_terms(
                self.upstream[out.path], placement, seed_for(self.seed, "terms", out.path)
            )
            self._dealt[out.path] = dealt
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                root, piece = dtensor.local(tensor), dealt.piece(placement)
                roots.append(root)
                # A rank that holds no output still takes part in the collectives of backward.
                seeds.append(torch.zeros_like(root) if piece is None else piece.to(root))
        return roots, seeds

    def _held_gradients(self) -> list[LocalShard]:
        group, found = self.exam.group, []
        for path, full in self.inputs.tensors.items():
            subject = Subject("gradient", self.inputs.name(path))
            if full.requires_grad and not self.exam.skip(subject):
                gradient = self._leaves[path].grad if path in self._leaves else None
                held = LocalShard.of(
                    subject, gradient, self.inputs.layouts[path].gradient(), full.shape, group
                )
                if gradient is None and held.placement.held:
                    held.piece = full.new_zeros(held.placement.shape)
                found.append(held)
        own = self.parameters.rename(settled_parameters(self.parallel))
        for name in self.parameters.layouts:
            if not self.exam.skip(Subject("gradient", name)):
                weight = own.get(name)
                held = self.parameters.held("gradient", name, getattr(weight, "grad", None), weight)
                held.placement = held.placement.scaled(self.averaged_over)
                found.append(held)
        return found

    def judge(self) -> None:
        inputs, oracle = self.inputs, self.oracle
        rounded = {path: dealt.rounded() for path, dealt in self._dealt.items()}
        exact = {path: dealt.exact() for path, dealt in self._dealt.items()}

        def jittered(seed: int, is_exact: bool) -> Results:
            start = oracle.exact if is_exact else oracle.rounded
            run = start(inputs.values, inputs.rounded(), jitter_seed=seed)
            return self.results(run.backward(rounded))

        sample = self.results(self._sample.backward(rounded))
        del self._sample
        truth = self.results(oracle.exact(inputs.values, inputs.exact()).backward(exact))
        given = {t.dtype for t in [*inputs.tensors.values(), *self.parameters.oracle.values()]}
        self.references = References(
            truth, sample, jittered, len(self.exam.group.grid), given, oracle.compute_dtype
        )
        del sample
        for sharded in self.gathered:
            self.references.judge(self.exam, sharded)
        self.parameters.blame_untied(compared=bool(self.upstream))

    @property
    def has_split_values(self) -> bool:
        """Whether the truth started from rounded terms, which depend on the world."""
        return bool(self.inputs.exact()) or any(dealt.is_split for dealt in self._dealt.values())

    def results(self, run: Run) -> dict[Subject, Tensor]:
        """What a finished run of the oracle has for each tensor that is compared."""
        returned = trees.leaves(run.outputs)
        found: dict[Subject, Any] = {
            out.subject: as_tensor(returned.get(out.path), out.path, "the oracle")
            for out in self.outputs.compared
        }
        for path, gradient in run.input_gradients.items():
            found[Subject("gradient", self.inputs.name(path))] = _or_zeros(
                gradient, self.inputs.tensors[path]
            )
        found |= self.parameters.gradients(run)
        return {sharded.subject: found[sharded.subject] for sharded in self.gathered}


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient
