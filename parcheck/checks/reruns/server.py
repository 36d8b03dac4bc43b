"""The ranks' side of a diagnosis: the root asks for reruns, and the others serve it in one loop."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from parcheck.checks import scope
from parcheck.checks.buffers import Buffers
from parcheck.checks.group import Group
from parcheck.checks.passes import Pass
from parcheck.checks.reruns.backward import BackwardProbe
from parcheck.checks.reruns.isolation import bare, can_rerun, in_place, isolated, widen
from parcheck.checks.reruns.lockstep import Lockstep
from parcheck.checks.reruns.rounding import watching_casts
from parcheck.checks.trainer import Trainer
from parcheck.checks.transfer import LocalShard, gather, scatter
from parcheck.core.activations import Activations, Spot
from parcheck.diagnose.from_reruns.operations import OperationTracer, under_test
from parcheck.diagnose.from_reruns.requests import Change, RankReport, Rerun, Reruns
from parcheck.diagnose.search import best_effort
from parcheck.engines import settled_parameters
from parcheck.engines.names import oracle_name, submodules, unwrapped
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Placement, trees
from parcheck.results import Kind
from parcheck.watch import recorder


@dataclass
class RerunServer:
    """Runs the pass that failed again, on request. `run` is None where it cannot be repeated."""

    run: Pass | None
    # On the root, the weights and buffers to start from.
    before: Mapping[Subject, Sharded] = field(default_factory=dict)
    loss_weight: float = 1.0  # turns this rank's gradients of activations into the oracle's
    loop: Callable[[], list[LocalShard]] | None = None  # a training step's own passes
    trainer: Trainer | None = None  # the user's own, which `run` cannot call

    def serve(self, group: Group, number: int, explain: Callable[[Reruns | None], Any]) -> Any:
        """The result of `explain` on the root, for every rank. `number` is the check's."""
        # A check inside the parallel code would talk across the lockstep, and giving up
        # inside a batch of NCCL sends would leave that batch open.
        nested = scope.current().checks > number + 1
        on_gpu = torch.cuda.is_initialized()
        is_safe = self.run is not None and not (
            nested or (on_gpu and recorder.has_sent() is not False)
        )
        parallel = self.run and self.run.parallel
        # On a GPU, an engine that is given up halfway through a pass may leave streams waiting.
        has_tensors = not on_gpu and (self.trainer is not None or isinstance(parallel, nn.Module))
        # Such a pass may spoil the model, which outside a test the program may go on to use.
        own = [
            self.trainer is None and can_rerun(parallel),
            has_tensors and bool(scope.current().nodeid) and can_rerun(parallel, True),
        ]
        said = group.channel.all_gather([is_safe and each for each in own])
        has_stand_ins, may_be_in_place = map(all, zip(*said, strict=True))
        if not (has_stand_ins or may_be_in_place):
            return group.on_root(lambda: explain(None))

        def ask(change: Change) -> Rerun | None:
            return self._rerun(group.channel.broadcast(change, Change))

        def lead() -> Any:
            try:
                return explain(Reruns(ask, not has_stand_ins, may_be_in_place))
            finally:
                group.channel.broadcast(None)

        while not group.is_root and (change := group.channel.broadcast(None, Change | None)):
            self._rerun(change)
        return group.on_root(lead)

    def _rerun(self, change: Change) -> Rerun | None:
        assert self.run is not None
        run, group = copy.copy(self.run), self.run.group
        buffers = Buffers(group, run.parameters)
        pieces = scatter(group, self.before)
        if not change.in_place:
            run.after_backward = partial(_as_ddp_would, run.parallel, run.after_backward)
            run.parallel = bare(run.parallel)
        lockstep, casts = Lockstep(group), dict[str, None]()
        rounding = watching_casts(change, casts)
        trace, operations = Activations(change.spots), OperationTracer(copies=change.in_place)
        modules, probe = self._modules(run) if change.spots else {}, BackwardProbe(change, lockstep)

        def state() -> list[LocalShard]:
            caches = [] if self.loop else run.inputs.afterwards(run.shards)
            return [*buffers.shards(buffers.of(run.parallel)), *caches]

        def work() -> list[LocalShard]:
            with rounding, operations if change.record else nullcontext(), torch.enable_grad():
                with trace.following(modules):
                    outputs = run.shards_of(run.forward(widen if change.wide else None))
                    roots = run.roots()
                if not change.record:  # its own operations would be traced
                    probe.attach(roots.values(), _leaves(run))
                gradients = run.backward(roots, is_rerun=True) if run.grad_outputs else []
                return [*outputs, *gradients, *state()]

        def real_work() -> list[LocalShard]:
            with operations, torch.enable_grad():
                found = self.loop() if self.loop else _whole_pass(run)
            found = [each for each in [*found, *state()] if each.subject.name == change.record]
            operations.finish([each.tensor for each in found])  # before it is put back
            return [
                replace(s, tensor=s.tensor if s.tensor is None else s.tensor.clone()) for s in found
            ]

        shards = None
        with best_effort(), ExitStack() as stack:
            stack.enter_context(scope.entered(scope.Scope()))
            stack.enter_context(recorder.paused())
            stack.enter_context(recorder.gated(lockstep.gate))
            own = self._tensors(buffers)
            weights = {id(own[s]): piece for s, piece in pieces.items() if s in own}
            if change.in_place:
                shards = in_place(
                    run.parallel, partial(under_test, real_work), own.values(), weights
                )
            else:
                shards = isolated(run.parallel, partial(under_test, work), change.wide, weights)
        if not lockstep.finish(shards is not None) or shards is None:
            return None
        results = gather(group, [s for s in shards if s.subject.name in change.results])
        recorded = [each.tensor for each in shards if each.subject.name == change.record]
        activations = self._activations(group, change, trace)
        packed = operations.finish(recorded).packed()
        graph = sorted(probe.functions), probe.grad_outputs(), probe.plain_collectives
        own_report = RankReport(packed, trace.calls, list(casts), *graph)
        reports = group.channel.collect(own_report, RankReport, copy=False)
        return (
            Rerun(results, activations, [each.calls for each in reports], reports)
            if group.is_root
            else None
        )

    def _activations(self, group: Group, change: Change, trace: Activations) -> dict[Spot, Sharded]:
        """Bring the activations that were asked for, or their gradients, to the root."""
        kind, values = Kind.OUTPUT, trace.values
        if change.backward:
            kind = Kind.GRADIENT
            values = {spot: each * self.loss_weight for spot, each in trace.gradients.items()}
        own = [
            LocalShard(Subject(Kind.ACTIVATION, str(n)), values.get(spot), Placement(()), "")
            for n, spot in enumerate(change.spots)
        ]
        gathered = zip(change.spots, gather(group, own).values(), strict=False)
        return {spot: replace(each, subject=Subject(kind, spot.module)) for spot, each in gathered}

    def _tensors(self, buffers: Buffers) -> dict[Subject, Tensor]:
        """This rank's side of what `before` has."""
        run = self.run
        assert run is not None
        held = {Kind.WEIGHT: run.parameters.of(run.parallel), Kind.BUFFER: buffers.of(run.parallel)}
        if self.trainer is not None:
            held[Kind.WEIGHT] = run.parameters.rename(self.trainer.params())
            held[Kind.COMPUTING] = run.parameters.rename(
                getattr(self.trainer, "compute_params", dict)()
            )
        return {
            Subject(kind, name): each for kind, own in held.items() for name, each in own.items()
        }

    def _modules(self, run: Pass) -> dict[str, nn.Module]:
        """The parallel side's submodules under the oracle's names, which their parameters tell."""
        oracle, names = run.parameters.oracle, run.parameters.names
        known = submodules(oracle.target)

        def rename(name: str, module: nn.Module) -> str:
            if not name:
                return ""
            for inner, _ in module.named_parameters():
                theirs = oracle_name(f"{name}.{inner}", oracle.parameters, names) or ""
                if theirs.endswith(suffix := f".{unwrapped(inner)}"):
                    return theirs.removesuffix(suffix)
            return oracle_name(name, known, None) or ""

        with best_effort():
            return {n: each for n, each in submodules(run.parallel, rename).items() if n in known}
        return {}


def _whole_pass(run: Pass) -> list[LocalShard]:
    outputs = run.shards_of(run.forward())
    if run.grad_outputs:
        return outputs + run.backward(run.roots(), is_rerun=True)
    settled_parameters(run.parallel)
    return outputs


def _leaves(run: Pass) -> dict[str, Tensor]:
    """List the inputs and parameters of a pass, by their names."""
    given = {run.inputs.full.name(at): each for at, each in trees.leaves(run.shards).items()}
    tensors = given | run.parameters.of(run.parallel)
    return {name: each for name, each in tensors.items() if isinstance(each, Tensor)}


def _as_ddp_would(wrapper: Any, then: Callable[[Any], Any] | None, module: nn.Module) -> None:
    """Average the gradients. DDP's own reducer belongs to the real parameters."""
    if isinstance(wrapper, DistributedDataParallel):
        for weight in (each for each in module.parameters() if each.requires_grad):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(weight.grad, group=wrapper.process_group)
            weight.grad /= wrapper.process_group.size()
    if then is not None:
        then(module)
