"""Pair the parallel side's parameters with the oracle's, and know each one's layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks.exam import Exam
from parcheck.checks.inference import infer_layouts
from parcheck.checks.inputs import SAME_INPUTS, refuse_differing
from parcheck.checks.names import Names, oracle_name, unwrapped
from parcheck.checks.overrides import matches, refuse_unmatched
from parcheck.checks.transfer import LocalShard, collect, digest
from parcheck.errors import UsageError
from parcheck.judge import Baseline
from parcheck.judge.case import Subject, dtype_name
from parcheck.layouts import Layout, as_layout, dtensor, infer
from parcheck.oracle.runs import Run, parameters
from parcheck.results import Comparison

_SAME_WEIGHTS = (
    "Every rank must build the same oracle: seed the ranks alike before building it, "
    "and do not share its tensors with the parallel side"
)


def settled_parameters(parallel: Any) -> dict[str, Tensor]:
    """FSDP2 leaves a root's parameters gathered after a forward pass with no backward."""
    if isinstance(parallel, nn.Module):
        for module in parallel.modules():
            if any(base.__name__ == "FSDPModule" for base in type(module).__mro__):
                module.reshard()  # type: ignore[operator]
    return parameters(parallel)


class Parameters:
    """Keyed by the oracle's names. A tied parameter is listed once, unless the ranks untied it."""

    def __init__(self, exam: Exam, oracle: Any, names: Names):
        self._exam, self._group, self._names = exam, exam.group, names
        self.oracle = {unwrapped(name): weight for name, weight in parameters(oracle).items()}
        self.source = {unwrapped(name): name for name in parameters(oracle)}
        self.layouts: dict[str, Layout] = {}
        self._holds: set[str] = set()
        self._inferred: set[str] = set()

    def aliases(self, name: str) -> list[str]:
        return [other for other, weight in self.oracle.items() if weight is self.oracle[name]]

    def untied(self, name: str) -> list[str]:
        """The names under which the ranks hold this one parameter, if there are several."""
        listed = [alias for alias in self.aliases(name) if alias in self.layouts]
        return listed if len(listed) > 1 else []

    def subjects(self, *kinds: str) -> list[Subject]:
        """All that `tolerance=` and `ignore=` may name, on either side."""
        return [Subject(kind, name) for name in self._every_name for kind in kinds]

    def rename(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        named = ((oracle_name(n, self.oracle, self._names), t) for n, t in tensors.items())
        return {name: tensor for name, tensor in named if name is not None and tensor is not None}

    def pair(
        self, tensors: Mapping[str, Tensor], declared: Any, inputs: Mapping[str, str], load: bool
    ) -> None:
        """One exchange also shows whether all ranks have the same oracle and `inputs` (digests)."""
        own = self.rename(tensors)
        said = self._group.on_each(lambda: self._describe(tensors, own) | {"inputs": inputs})
        refuse_differing(self._group, [each["inputs"] for each in said], SAME_INPUTS)
        refuse_differing(self._group, [each["oracle"] for each in said], _SAME_WEIGHTS)
        holdings = [each["own"] for each in said]
        self._holds = set(own)
        self._every_name = [*self.oracle, *(name for each in said for name in each["extra"])]
        declared = self._declared(declared)
        to_infer = {}
        for name in self._listed(holdings):
            layout = next(
                (v for a in [name, *self.aliases(name)] for g, v in declared if matches(a, g)), None
            )
            theirs = [holding.get(name) for holding in holdings]
            self.layouts[name] = layout or infer.presence(self._group.grid, list(map(bool, theirs)))
            if layout is None:
                self._inferred.add(name)
                shapes = tuple(each and tuple(each["shape"]) for each in theirs)
                whole = set(shapes) <= {None, tuple(self.oracle[name].shape)}
                if not whole and not any(each and each["placed"] for each in theirs):
                    to_infer[name] = shapes
        if to_infer and load:
            names = list(to_infer)
            raise UsageError(
                f"load=True needs the layout of {', '.join(names[:4])}, which the ranks hold "
                f'pieces of: add it to param_layouts, as in {{"{names[0]}": Shard(0)}}'
            )
        if to_infer:
            for name, layout in infer_layouts(self._group, self.oracle, own, to_infer).items():
                whole_grid = isinstance(layout, infer.Listed)
                self.layouts[name] = layout if whole_grid else self.layouts[name] & layout

    def _describe(self, tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Any]:
        for name, tensor in tensors.items():
            theirs = oracle_name(name, self.oracle, self._names)
            if theirs is None or self._exam.overrides.ignores(Subject("weight", theirs)):
                continue
            if theirs not in self.oracle and (
                tensor.requires_grad or not isinstance(tensor, nn.Parameter)
            ):
                raise UsageError(
                    f"the parallel side trains {name}, but the oracle has no parameter {theirs}. "
                    "Map it with names=, or leave it out with ignore=. The oracle has: "
                    + (", ".join(list(self.oracle)[:8]) or "none (pass a module, not a function)")
                )
            if own[theirs] is not tensor:
                raise UsageError(f"two parameters, {name} among them, are both named {theirs}")
        for name, weight in self.oracle.items():
            if dtensor.is_dtensor(weight) or weight.is_meta:
                raise UsageError(
                    f"the oracle's {name} is sharded or has no values: keep a plain single-device "
                    "copy (copy.deepcopy) before parallelising the model"
                )
        first: dict[int, str] = {}
        return {
            "oracle": {f"the oracle's {n}": digest(w) for n, w in self.oracle.items()},
            "extra": [name for name in own if name not in self.oracle],
            "own": {
                name: {
                    "same_as": first.setdefault(id(own[name]), name),
                    "shape": own[name].shape,
                    "placed": dtensor.is_dtensor(own[name]),
                }
                for name in self.oracle
                if name in own
            },
        }

    def _listed(self, holdings: list[dict[str, Any]]) -> list[str]:
        listed = []
        for name in self.oracle:
            same_as = {holding[name]["same_as"] for holding in holdings if name in holding}
            others = set(self.aliases(name)) - {name}
            if same_as - others:
                listed.append(name)
            elif not (
                same_as
                or any(others & holding.keys() for holding in holdings)
                or self._exam.overrides.ignores(Subject("weight", name))
            ):
                raise UsageError(
                    f"no rank holds the oracle's parameter {name}. Pass the parallel module "
                    "itself, map its name with names=, or leave it out with ignore="
                )
        return listed

    def _declared(self, declared: Any) -> list[tuple[str, Layout]]:
        if declared is None:
            return []
        if not isinstance(declared, Mapping):
            return [("*", as_layout(declared))]
        refuse_unmatched("param_layouts", declared, self.oracle)
        return [(glob, as_layout(layout)) for glob, layout in declared.items()]

    def held(
        self, kind: str, name: str, tensor: Tensor | None, like: Tensor | None = None
    ) -> LocalShard:
        """This rank's weight or gradient. A missing gradient is zeros, placed `like` its weight."""
        layout = self.layouts[name].gradient() if kind == "gradient" else self.layouts[name]
        full, placed = self.oracle[name], like if tensor is None else tensor
        held = LocalShard.of(Subject(kind, name), placed, layout, full.shape, self._group)
        if name in self._inferred and name not in self._holds:
            held.placement = replace(held.placement, held=False)
        if tensor is None and kind == "gradient" and held.placement.held:
            held.piece = (full if held.piece is None else held.piece).new_zeros(
                held.placement.shape
            )
        if name in self._inferred and layout.steps and not dtensor.is_dtensor(placed):
            held.layout += ", inferred"
        return held

    def gradients(self, run: Run) -> dict[Subject, Tensor]:
        """The oracle's, with zeros for those that it has not."""
        found = {name: run.gradients[self.source[name]] for name in self.layouts}
        return {
            Subject("gradient", name): torch.zeros_like(self.oracle[name]) if grad is None else grad
            for name, grad in found.items()
        }

    def load(self, parallel: Any, oracle: Any) -> None:
        """Copy the oracle's weights in through the layouts, and the buffers of the same shape."""
        own = self.rename(parameters(parallel))
        for name in self.layouts.keys() & own.keys():
            held = self.held("weight", name, own[name])
            if held.piece is not None and held.piece.shape == held.placement.shape:
                # The first term of a sum takes all of it, which is exact; a mean's take it each.
                is_zero = held.placement.term > 0 and held.placement.weight == 1
                held.piece.copy_(held.placement.take(self.oracle[name].detach()) * (not is_zero))
        if isinstance(parallel, nn.Module) and isinstance(oracle, nn.Module):
            buffers = {unwrapped(name): buffer for name, buffer in oracle.named_buffers()}
            for name, buffer in parallel.named_buffers():
                theirs = buffers.get(oracle_name(name, buffers, None) or "")
                if theirs is not None and theirs.shape == buffer.shape and type(buffer) is Tensor:
                    buffer.copy_(theirs)

    def compare_weights(
        self,
        tensors: Mapping[str, Tensor],
        compute_dtype: torch.dtype | None,
        masters: bool = False,
    ) -> None:
        """Each rank has the oracle, so weights travel only when they differ from it.

        `masters` may be wider than the oracle's weights, and need only round to them.
        """
        __tracebackhide__ = True
        own, exam = self.rename(tensors), self._exam
        names = [name for name in self.layouts if not exam.skip(Subject("weight", name))]
        if not names:
            return
        weights = [self.held("weight", name, own.get(name)) for name in names]

        def expected(name: str, dtype: torch.dtype | None) -> Tensor:
            full = self.oracle[name].detach()
            return full.to(dtype) if dtype is not None and dtype == compute_dtype else full

        def note(held: LocalShard) -> list[Any]:
            if held.piece is None:
                return [not held.placement.held, "", ""]
            theirs = held.placement.take(expected(held.subject.of, held.piece.dtype))
            is_master = masters and held.piece.itemsize > theirs.itemsize
            ours = held.piece.to(theirs.device, theirs.dtype if is_master else None)
            same = held.placement.terms == 1 and torch.equal(theirs, ours)
            return [same, dtype_name(held.piece.dtype), held.layout]

        notes = list(zip(*self._group.on_each(lambda: list(map(note, weights))), strict=True))
        agreed = [all(same for same, *_ in row) and any(d for _, d, _ in row) for row in notes]
        doubtful = [held for held, fine in zip(weights, agreed, strict=True) if not fine]
        for name, row, fine in zip(names, notes, agreed, strict=True):
            if fine and self._group.is_root:
                _, dtype, layout = next(each for each in row if each[1])
                shape = list(self.oracle[name].shape)
                exam.add(
                    Comparison(
                        f"weight {name}", "weight", "pass", shape=shape, dtype=dtype, layout=layout
                    )
                )
        if not doubtful:
            return
        gathered = collect(self._group, doubtful)

        def judge() -> None:
            for sharded in gathered:
                terms = max(placement.terms for placement in sharded.placements)
                full = expected(sharded.subject.of, sharded.dtype)
                exam.compare(sharded, Baseline(full, sharded.dtype if terms > 1 else None, terms))

        exam.settle(judge)

    def blame_untied(self, compared: bool) -> None:
        """On the root. A tied weight may have copies, if their gradients are `compared` equal."""
        for name in self.layouts:
            if not (copies := self.untied(name)):
                continue
            words = (
                f"{' and '.join(copies)} are one parameter in the oracle, but separate on the "
                "ranks. Tie them again after sharding, or add their gradients up."
            )
            for failure in self._exam.failures:
                if failure.record.name == Subject("gradient", name).name:
                    failure.blame("untied-weights", words)
            if not compared and name == copies[1] and {*copies[:2]} <= self._holds:
                self._exam.fail(Subject("weight", name), "untied-weights", words)
