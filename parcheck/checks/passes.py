"""One forward and backward pass of the parallel side, and how `check` observes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks import scope
from parcheck.checks.buffers import Buffers
from parcheck.checks.group import Group
from parcheck.checks.inputs import LocalInputs
from parcheck.checks.outputs import Outputs, subject_at
from parcheck.checks.parameters import Parameters
from parcheck.checks.replaying import Replaying
from parcheck.checks.transfer import LocalShard, gather
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import Observation
from parcheck.core.outcome import Outcome
from parcheck.engines import settled_parameters
from parcheck.explore.inputs import varied_gradient
from parcheck.judge.case import Sharded, Subject, coarsest, dtype_name
from parcheck.layouts import dtensor, trees
from parcheck.layouts.shards import Partials, seed_for, split_partials
from parcheck.layouts.strides import strided_like
from parcheck.layouts.trees import Path
from parcheck.oracle import Oracle, guards
from parcheck.oracle.baselines import overwritten_grad_outputs, probe_again
from parcheck.oracle.runs import invoke, with_leaves
from parcheck.oracle.state import same_bits
from parcheck.results import Cause, Kind
from parcheck.watch import poison


@dataclass
class Pass:
    """This rank's part: `forward`, then `backward`. Neither talks to the other ranks' parcheck."""

    group: Group
    parallel: Any
    call: Callable[..., Any] | None
    inputs: LocalInputs
    parameters: Parameters
    shards_of: Callable[[Any], list[LocalShard]]  # the outputs to compare, from what it returned
    after_backward: Callable[[Any], Any] | None
    averaged: tuple[str, ...] = ()
    # This rank's shard of each output's gradient; None if it holds no such output.
    grad_outputs: dict[Path, Tensor | None] = field(default_factory=dict)
    as_before: Callable[[], AbstractContextManager[Any]] = nullcontext  # a rerun draws the same
    overwritten: list[Path] = field(default_factory=list)  # the grad_outputs that backward changed

    def forward(self, prepare: Callable[[Tensor], Tensor] | None = None) -> Any:
        shards, self._leaves = self.inputs.shards()
        if prepare is not None:
            shards, self._leaves = with_leaves(shards, lambda _, tensor: prepare(tensor))
        self.shards = shards
        needs_autograd = torch.is_grad_enabled() and self.parameters.oracle.needs_autograd
        with self.as_before(), poison.everywhere(), torch.set_grad_enabled(needs_autograd):
            self.returned = dtensor.summable(invoke(self.parallel, self.call, shards))
        return self.returned

    @torch.enable_grad()
    def roots(self) -> dict[Path, Tensor]:
        """The plain tensors from which backward starts."""
        returned = {at: trees.leaves(self.returned).get(at) for at in self.grad_outputs}
        return {
            path: dtensor.local(tensor)
            for path, tensor in returned.items()
            if isinstance(tensor, Tensor) and tensor.requires_grad
        }

    def backward(self, roots: dict[Path, Tensor], is_rerun: bool = False) -> list[LocalShard]:
        """Returns the gradients."""
        # A rank that holds no output still takes part in the collectives of backward.
        given, seeds = {}, {}
        for at, root in roots.items():
            if (seed := self.grad_outputs[at]) is None:
                seeds[at] = torch.zeros_like(root)
            else:
                given[at] = seed.to(root)
                seeds[at] = strided_like(given[at], seed)
        with poison.everywhere():
            if roots:
                # A function has no stand-ins, so what else it closes over must get no gradient.
                only_inputs = is_rerun and not isinstance(self.parallel, nn.Module)
                leaves = list(self._leaves.values()) if only_inputs else None
                torch.autograd.backward(list(roots.values()), list(seeds.values()), inputs=leaves)
            if self.after_backward is not None:
                self.after_backward(self.parallel)
        own = self.parameters.of(self.parallel)
        # Autograd may adopt a view of a grad_output as a weight's gradient, which is then reduced.
        self.overwritten = [
            at
            for at in given
            if not same_bits(seeds[at], given[at])
            and not any(_shares_memory(weight.grad, seeds[at]) for weight in own.values())
        ]
        of_weights = self.parameters.gradients({n: w.grad for n, w in own.items()}, own)
        for shard in of_weights:
            shard.placement = shard.placement.scaled(self.group.grid.size(self.averaged))
        return [*map(self._input_gradient, self.differentiable), *of_weights]

    @property
    def differentiable(self) -> list[Path]:
        return [path for path, full in self.inputs.full.tensors.items() if full.requires_grad]

    def _input_gradient(self, path: Path) -> LocalShard:
        inputs, gradient = self.inputs.full, getattr(self._leaves.get(path), "grad", None)
        subject, full = Subject(Kind.GRADIENT, inputs.name(path)), inputs.tensors[path]
        layout = inputs.layouts[path].gradient()
        shard = LocalShard.of(subject, gradient, layout, full.shape, self.group)
        shard.zeros = full.dtype if gradient is None else None
        return shard


def _shares_memory(gradient: Tensor | None, seed: Tensor) -> bool:
    if type(gradient) is not Tensor or gradient.layout != torch.strided:
        return False
    return gradient.untyped_storage().data_ptr() == seed.untyped_storage().data_ptr()


def _grad_output_of(path: Path) -> Subject:
    return Subject(Kind.INPUT, subject_at(path).name.replace("output", "grad_output", 1))


def overwritten(
    seen: Observation, oracle: Oracle, ignores: Callable[[Subject], bool]
) -> Iterator[Outcome]:
    """Fail each grad_output that a rank's backward has overwritten, and the oracle's does not."""
    paths = [at for at in seen.grad_outputs if _grad_output_of(at) in seen.after]
    allowed = overwritten_grad_outputs(oracle, seen) if paths else []
    for subject in (_grad_output_of(at) for at in paths if at not in allowed):
        if ignores(subject):
            yield Outcome.noted(subject, "ignored")
        else:
            finding = Finding(Cause.WRONG_BACKWARD, [Claim.OVERWRITES_GRAD_OUTPUT()])
            yield Outcome.failure(subject, finding)


def observe(
    run: Pass,
    outputs: Outputs,
    replaying: Replaying,
    buffers: Buffers,
    before: dict[Subject, Sharded],
    with_backward: bool,
    grad_outputs: Any,
    seed: object,
) -> Observation:
    """Run the pass on every rank, and bring it to the root. `before` are the buffers so far."""
    group, shards, run.as_before = run.group, list[LocalShard](), nullcontext
    for weight in settled_parameters(run.parallel).values():
        weight.grad = None
    with torch.set_grad_enabled(with_backward or torch.is_grad_enabled()), replaying.listening():
        returned = run.forward()
    run.as_before = replaying.as_before

    def look() -> None:
        # A module may compute with stand-ins for its parameters, as FSDP does; a function has none.
        if with_backward and not isinstance(run.parallel, nn.Module):
            leaves = guards.trainable_leaves(trees.leaves(returned).values())
            weights = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
            guards.refuse_hidden(weights, [], "the parallel side")
        shards[:] = run.shards_of(returned)

    group.on_each(look)
    results = gather(group, shards)
    if replaying.is_needed and group.on_root(lambda: any(r.misfit() for r in results.values())):
        so_far = replaying.gather(group, last=False)
        outputs.learn(lambda: probe_again(run.parameters.oracle, run.inputs.full, so_far).outputs)
        group.on_each(look)
        results = gather(group, shards)
    upstream: dict[Path, Partials] = {}
    if with_backward and (run.differentiable or run.parameters.layouts):
        dtypes = group.on_root(lambda: _grad_output_dtypes(outputs, list(results.values())))
        if dtypes is not None:
            wanted = {tuple(path): getattr(torch, name) for path, name in dtypes}
            upstream = _send_back(
                run, outputs, outputs.grad_outputs(grad_outputs, wanted, seed), seed
            )
            with replaying.listening():
                gradients = run.backward(run.roots())
            results |= gather(group, gradients)
    weights = [
        replace(s, tensor=None) for s in run.parameters.weights(run.parameters.of(run.parallel))
    ]
    changed = [LocalShard.unplaced(_grad_output_of(at), None, group) for at in run.overwritten]
    given = gather(group, [*run.inputs.afterwards(run.shards), *weights, *changed])
    placements = {subject: each.placements for subject, each in given.items() if each.layout}
    after = {s: each for s, each in given.items() if s.kind == Kind.INPUT} | buffers.gather(
        run.parallel
    )
    return Observation(
        grid=group.grid,
        results=results,
        pairing=run.parameters.pairing,
        before=before,
        after=after,
        inputs=run.inputs.full,
        outputs=outputs.subjects,
        grad_outputs=upstream,
        placements=placements,
        averaged=run.averaged,
        declared=buffers.declared,
        recordings=replaying.gather(group),
    )


def _grad_output_dtypes(outputs: Outputs, results: Sequence[Sharded]) -> list[Any] | None:
    """Ones that both sides can hold exactly. None if the outputs are too wrong to go on."""
    if any(sharded.misfit() for sharded in results):
        return None
    return [
        [out.path, dtype_name(coarsest(out.dtype, sharded.dtype))]
        for out, sharded in zip(outputs.compared, results, strict=True)
        if coarsest(out.dtype)
    ]


def _send_back(
    run: Pass, outputs: Outputs, gradients: dict[Path, Tensor], seed: object
) -> dict[Path, Partials]:
    """Give the pass its shard of each output's full gradient."""
    group, returned, found = run.group, trees.leaves(run.returned), {}
    for out in (out for out in outputs.compared if out.path in gradients):
        tensor, layout = returned.get(out.path), out.layout.gradient()
        placement, _ = dtensor.place(
            tensor, layout, out.shape, group.grid, group.me, is_grad_output=True
        )
        full, test = gradients[out.path], scope.current()
        if test.variation is not None:
            full = varied_gradient(full, test.variation, test.outline)
        partials = split_partials(full, placement, seed_for(seed, "terms", out.path))
        found[out.path], run.grad_outputs[out.path] = partials, partials.shard(placement)
    return found
