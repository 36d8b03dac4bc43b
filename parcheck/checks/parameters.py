"""Pair the parallel side's parameters with the oracle's, and know each one's layout."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parcheck.checks.agreement import refuse_differing
from parcheck.checks.compare import compare_tensor
from parcheck.checks.group import Group
from parcheck.checks.inference import infer_layouts
from parcheck.checks.inputs import SAME_INPUTS
from parcheck.checks.overrides import Overrides, matches, refuse_unmatched
from parcheck.checks.transfer import LocalShard, gather
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.errors import UsageError
from parcheck.hashing import digest
from parcheck.judge import Baseline
from parcheck.judge.case import Subject, dtype_name
from parcheck.layouts import Layout, as_layout, dtensor, infer
from parcheck.layouts.trees import Layouts
from parcheck.oracle import Oracle
from parcheck.oracle.names import Names, oracle_name
from parcheck.results import Cause, Comparison, Kind

_SAME_WEIGHTS = (
    "Every rank must build the same oracle, requires_grad too: seed the ranks alike before "
    "building it, and do not share its tensors with the parallel side"
)


def settled_parameters(parallel: Any) -> dict[str, Tensor]:
    """FSDP2 leaves a root's parameters gathered after a forward pass with no backward."""
    if not isinstance(parallel, nn.Module):
        return {}
    for module in parallel.modules():
        if any(base.__name__ == "FSDPModule" for base in type(module).__mro__):
            module.reshard()  # type: ignore[operator]
    return dict(parallel.named_parameters(remove_duplicate=False))


class Parameters:
    """Keyed by the oracle's names. A tied parameter is listed once, unless the ranks untied it."""

    def __init__(self, group: Group, overrides: Overrides, oracle: Oracle, names: Names):
        self._group, self._overrides, self.oracle, self.names = group, overrides, oracle, names
        self._full = oracle.parameters
        self.layouts: dict[str, Layout] = {}
        self.buffer_layouts: dict[str, Layout] = {}  # those that are declared
        self.frozen: dict[str, list[int]] = {}  # the members on which each one is
        self.tied: list[list[str]] = []  # on the ranks, though not in the oracle
        self._holds: set[str] = set()
        self._inferred: set[str] = set()

    def subjects(self, *kinds: Kind) -> list[Subject]:
        """All that `tolerance=` and `ignore=` may name, on either side."""
        of_weights = [Subject(kind, name) for name in self._every_name for kind in kinds]
        return [*of_weights, *(Subject(Kind.BUFFER, name) for name in self.oracle.buffer_names)]

    def rename(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        named = ((oracle_name(n, self._full, self.names), t) for n, t in tensors.items())
        return {name: tensor for name, tensor in named if name is not None and tensor is not None}

    def on(self, group: Group, tensors: Mapping[str, Tensor]) -> Parameters:
        """The same layouts for another model, which may span other ranks."""
        twin = copy.copy(self)
        twin._group, twin._holds = group, set(self.rename(tensors))
        return twin

    def of(self, parallel: Any) -> dict[str, Tensor]:
        return self.rename(settled_parameters(parallel))

    def pair(
        self,
        tensors: Mapping[str, Tensor],
        declared: Layouts,
        inputs: Mapping[str, str],
        load: bool,
    ) -> None:
        """One exchange also shows whether all ranks have the same oracle and `inputs` (digests)."""
        own = self.rename(tensors)
        said: list[dict[str, Any]] = self._group.on_each(
            lambda: self._describe(tensors, own) | {"inputs": inputs}
        )
        refuse_differing(self._group, [each["inputs"] for each in said], SAME_INPUTS)
        refuse_differing(self._group, [each["oracle"] for each in said], _SAME_WEIGHTS)
        holdings = [each["own"] for each in said]
        self._holds = set(own)
        for member, holding in enumerate(holdings):
            for name, each in holding.items():
                if each["frozen"]:
                    self.frozen.setdefault(name, []).append(member)
                if each["same_as"] not in self.oracle.aliases(name):
                    self.tied.append([each["same_as"], name])
        self._every_name = [*self._full, *(name for each in said for name in each["extra"])]
        declared = self._declared(declared)
        self.buffer_layouts = {
            name: layout
            for name in self.oracle.buffer_names
            for glob, layout in reversed(declared)
            if matches(name, glob)
        }
        to_infer = {}
        for name in self._listed(holdings):
            layout = next(
                (
                    v
                    for a in [name, *self.oracle.aliases(name)]
                    for g, v in declared
                    if matches(a, g)
                ),
                None,
            )
            theirs = [holding.get(name) for holding in holdings]
            self.layouts[name] = layout or infer.presence(self._group.grid, list(map(bool, theirs)))
            if layout is None and len({each["trains"] for each in theirs if each}) > 1:
                raise UsageError(f"the parallel side's {name} has requires_grad on some ranks only")
            if layout is None:
                self._inferred.add(name)
                shapes = tuple(each and tuple(each["shape"]) for each in theirs)
                whole = set(shapes) <= {None, tuple(self._full[name].shape)}
                if not whole and not any(each and each["placed"] for each in theirs):
                    to_infer[name] = shapes
        if to_infer and load:
            names = list(to_infer)
            raise UsageError(
                f"load=True needs the layout of {', '.join(names[:4])}, which the ranks hold "
                f'pieces of: add it to param_layouts, as in {{"{names[0]}": Shard(0)}}'
            )
        if to_infer:
            for name, layout in infer_layouts(self._group, self._full, own, to_infer).items():
                whole_grid = isinstance(layout, infer.Listed)
                self.layouts[name] = layout if whole_grid else self.layouts[name] & layout

    def _describe(self, tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Any]:
        for name, tensor in tensors.items():
            theirs = oracle_name(name, self._full, self.names)
            if theirs is None or self._overrides.ignores(Subject(Kind.WEIGHT, theirs)):
                continue
            if theirs in self.oracle.moving:
                continue
            if theirs not in self._full and (
                tensor.requires_grad or not isinstance(tensor, nn.Parameter)
            ):
                raise UsageError(
                    f"the parallel side trains {name}, but the oracle has no parameter {theirs}. "
                    "Map it with names=, or leave it out with ignore=. The oracle has: "
                    + (", ".join(list(self._full)[:8]) or "none (pass a module, not a function)")
                )
            if own[theirs] is not tensor:
                raise UsageError(f"two parameters, {name} among them, are both named {theirs}")
        for name, weight in self._full.items():
            if weight.layout != torch.strided:
                raise UsageError(
                    f"the oracle's {name} is sparse, which parcheck cannot cut or compare"
                )
            if dtensor.is_dtensor(weight) or weight.is_meta:
                raise UsageError(
                    f"the oracle's {name} is sharded or has no values: keep a plain single-device "
                    "copy (copy.deepcopy) before parallelising the model"
                )
        first: dict[int, str] = {}
        return {
            "oracle": {
                f"the oracle's {n}": f"{digest(w)}{w.requires_grad}" for n, w in self._full.items()
            },
            "extra": [name for name in own if name not in self._full],
            "own": {
                name: {
                    "same_as": first.setdefault(id(own[name]), name),
                    "shape": own[name].shape,
                    "frozen": isinstance(own[name], nn.Parameter) and not own[name].requires_grad,
                    "placed": dtensor.is_dtensor(own[name]),
                    "trains": own[name].requires_grad,
                }
                for name in self._full
                if name in own
            },
        }

    def _listed(self, holdings: list[dict[str, Any]]) -> list[str]:
        listed = []
        for name in self._full:
            same_as = {holding[name]["same_as"] for holding in holdings if name in holding}
            others = set(self.oracle.aliases(name)) - {name}
            if same_as - others:
                listed.append(name)
            elif not (
                same_as
                or any(others & holding.keys() for holding in holdings)
                or self._overrides.ignores(Subject(Kind.WEIGHT, name))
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
        refuse_unmatched("param_layouts", declared, [*self._full, *self.oracle.buffer_names])
        return [(glob, as_layout(layout)) for glob, layout in declared.items()]

    def shard(
        self, kind: Kind, name: str, tensor: Tensor | None, like: Tensor | None = None
    ) -> LocalShard:
        """This rank's weight or gradient. A missing gradient is zeros, placed `like` its weight."""
        layout = self.layouts[name].gradient() if kind == Kind.GRADIENT else self.layouts[name]
        full, placed = self._full[name], like if tensor is None else tensor
        shard = LocalShard.of(Subject(kind, name), placed, layout, full.shape, self._group)
        if name in self._inferred and name not in self._holds:
            shard.placement = replace(shard.placement, held=False)
        if tensor is None and kind == Kind.GRADIENT:
            shard.piece, shard.zeros = None, (full if like is None else like).dtype
        if name in self._inferred and layout.steps and not dtensor.is_dtensor(placed):
            shard.layout += ", inferred"
        return shard

    def weights(self, own: Mapping[str, Tensor]) -> list[LocalShard]:
        return [self.shard(Kind.WEIGHT, name, own.get(name)) for name in self.layouts]

    def gradients(
        self, found: Mapping[str, Tensor | None], own: Mapping[str, Tensor]
    ) -> list[LocalShard]:
        return [self.shard(Kind.GRADIENT, n, found.get(n), own.get(n)) for n in self.layouts]

    def load(self, parallel: Any) -> None:
        """Copy the oracle's weights in through the layouts."""
        for shard in self.weights(self.of(parallel)):
            placement, full = shard.placement, self._full[shard.subject.of].detach()
            if shard.piece is not None and shard.piece.shape == placement.shape:
                # The first term of a sum takes all of it, which is exact; a mean's take it each.
                is_zero = placement.term > 0 and placement.weight == 1
                shard.piece.copy_(placement.take(full) * (not is_zero))

    def compare(self, own: Mapping[str, Tensor], masters: bool = False) -> list[Outcome]:
        """On the root, whether the ranks start from the oracle's weights.

        Each rank has the oracle, so weights travel only when they differ from it. `masters` may be
        wider than the oracle's weights, and need only round to them.
        """
        weights = self.weights(own)

        def expected(name: str, dtype: torch.dtype | None) -> Tensor:
            full = self._full[name].detach()
            return full.to(dtype) if dtype and dtype == self.oracle.compute_dtype else full

        def is_same(shard: LocalShard) -> bool:
            if shard.piece is None:
                return not shard.placement.held
            theirs = shard.placement.take(expected(shard.subject.of, shard.piece.dtype))
            is_master = masters and shard.piece.itemsize > theirs.itemsize
            ours = shard.piece.to(theirs.device, theirs.dtype if is_master else None)
            return shard.placement.terms == 1 and torch.equal(theirs, ours)

        def notes() -> list[Any]:
            return [
                [is_same(s), dtype_name(getattr(s.piece, "dtype", None)), s.layout] for s in weights
            ]

        outcomes, doubtful = [], []
        for shard, *row in zip(
            weights, *(self._group.on_each(notes) if weights else ()), strict=True
        ):
            subject, holders = shard.subject, [note for note in row if note[1]]
            if self._overrides.ignores(subject):
                outcomes.append(Outcome.noted(subject, "ignored"))
            elif holders and all(same for same, *_ in row):
                shape, (_, dtype, layout) = list(self._full[subject.of].shape), holders[0]
                record = Comparison(subject.name, Kind.WEIGHT, "pass", shape=shape, dtype=dtype)
                outcomes.append(Outcome(replace(record, layout=layout)))
            else:
                doubtful.append(shard)
        for subject, sharded in (gather(self._group, doubtful) if doubtful else {}).items():
            terms = max(placement.terms for placement in sharded.placements)
            dtype = sharded.dtype if terms > 1 else None
            baseline = Baseline(expected(subject.of, sharded.dtype), dtype, terms)
            outcomes.append(compare_tensor(sharded, baseline, self._overrides))
            outcomes[-1] = self._named(outcomes[-1], subject.of)
        return outcomes

    def _named(self, outcome: Outcome, name: str) -> Outcome:
        """With the cause, if the ranks hold another parameter under this name."""
        if names := next((names for names in self.tied if name in names), None):
            return outcome.because(Finding(Cause.TIED_WEIGHTS, [Claim.TIED(names=names)]))
        actual = outcome.case.actual if outcome.case else None
        for other, full in self._full.items():
            # Many biases and norms start alike.
            if (
                actual is not None
                and actual.equal(full.detach().to(actual))
                and (full != full.flatten()[:1]).any()
            ):
                return outcome.because(Finding(Cause.PERMUTED, [Claim.ANOTHER_WEIGHT(name=other)]))
        return outcome
