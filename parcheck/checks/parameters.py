"""Pair the parallel side's parameters with the oracle's, and know each one's layout."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor, nn

from parcheck.checks import fusion
from parcheck.checks.agreement import refuse_differing
from parcheck.checks.group import Group
from parcheck.checks.inference import infer_layouts
from parcheck.checks.inputs import SAME_INPUTS
from parcheck.checks.transfer import LocalShard, gather
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.core.pairing import Holding, Pairing, holdings_of
from parcheck.engines import settled_parameters, weight_of
from parcheck.engines.names import Names, oracle_names
from parcheck.errors import UsageError
from parcheck.hashing import digest
from parcheck.judge import Baseline
from parcheck.judge.case import Subject, dtype_name
from parcheck.layouts import Layout, as_layout, dtensor
from parcheck.layouts.fit import presence
from parcheck.layouts.spans import Listed
from parcheck.layouts.trees import Layouts
from parcheck.oracle import Oracle
from parcheck.results import Cause, Comparison, Kind
from parcheck.verify.compare import compare_tensor
from parcheck.verify.overrides import Overrides, matches, refuse_unmatched

_SAME_WEIGHTS = (
    "Every rank must build the same oracle, requires_grad too: seed the ranks alike before "
    "building it, and do not share its tensors with the parallel side"
)


class ParameterOptions(NamedTuple):
    layouts: Layouts
    names: Names
    load: bool
    has_masters: bool = False  # which may be wider than the oracle's weights


class _Description(Struct):
    """What one rank tells the others before a check."""

    inputs: dict[str, str]  # digests
    oracle: dict[str, str]
    holdings: dict[str, Holding]


class Parameters:
    """This rank's parameters under the oracle's names, and the shards that they are."""

    def __init__(
        self, group: Group, overrides: Overrides, oracle: Oracle, options: ParameterOptions
    ):
        self._group, self._overrides, self._options = group, overrides, options
        self.oracle, self.names, self._full = oracle, options.names, oracle.parameters
        self.pairing = Pairing()
        self.buffer_layouts: dict[str, Layout] = {}  # those that are declared
        self._holds: set[str] = set()
        self._inferred: set[str] = set()

    @property
    def layouts(self) -> dict[str, Layout]:
        return self.pairing.layouts

    def subjects(self, *kinds: Kind) -> list[Subject]:
        """List all that `tolerance=` and `ignore=` may name, on either side."""
        names = [*self._full, *self.pairing.extra]
        of_weights = [Subject(kind, name) for name in names for kind in kinds]
        return [*of_weights, *(Subject(Kind.BUFFER, name) for name in self.oracle.buffer_names)]

    def rename(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        """Put tensors under the oracle's names. A fused one becomes a view for each part."""
        found: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            theirs = oracle_names(name, self._full, self.names)
            if tensor is not None and len(theirs) > 1:
                found |= fusion.parts(name, tensor, self._rows_of(name, theirs))
            elif tensor is not None and theirs:
                found[theirs[0]] = tensor
        return found

    def rename_states(self, states: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Put an optimizer's state under the oracle's names. Fused parts share their counts."""
        found: dict[str, dict[str, Any]] = {}
        for name, state in states.items():
            for key, value in state.items():
                parts = dict.fromkeys(oracle_names(name, self._full, self.names), value)
                if isinstance(value, Tensor) and value.dim():
                    parts = self.rename({name: value})
                for part, each in parts.items():
                    found.setdefault(part, {})[key] = each
        return found

    def _rows_of(self, name: str, parts: Sequence[str]) -> dict[str, fusion.Rows]:
        """Say how long each part of a fused weight is: in the oracle, and here if declared."""
        declared, found = self._declared(self._options.layouts), {}
        for part in parts:
            if part not in self._full or not self._full[part].dim() or part in found:
                raise UsageError(
                    f"names= makes {part} a part of {name}, but each part must be a parameter of "
                    "the oracle, listed once, with a dimension 0 to be joined along"
                )
            shape, own = self._full[part].shape, None
            if layout := _first_match([part], declared):
                own = layout.placement(shape, self._group.grid, self._group.me).shape[0]
            found[part] = fusion.Rows(shape[0], own)
        return found

    def on(self, group: Group, tensors: Mapping[str, Tensor]) -> Parameters:
        """Apply the same layouts to another model, which may span other ranks."""
        twin = copy.copy(self)
        twin._group, twin._holds = group, set(self.rename(tensors))
        return twin

    def of(self, parallel: Any) -> dict[str, Tensor]:
        return self.rename(settled_parameters(parallel))

    def pair(self, tensors: Mapping[str, Tensor], inputs: Mapping[str, str]) -> None:
        """Agree on the pairing, and require the same oracle and `inputs` (digests) everywhere."""
        said = self._group.on_each(lambda: self._describe(tensors, inputs), _Description)
        own = self.rename(tensors)
        self._holds = set(own)
        refuse_differing(self._group, [each.inputs for each in said], SAME_INPUTS)
        refuse_differing(self._group, [each.oracle for each in said], _SAME_WEIGHTS)
        self.pairing = Pairing(_holdings(self._full), [each.holdings for each in said])
        declared = self._declared(self._options.layouts)
        for name in self.oracle.buffer_names:
            if layout := _first_match([name], declared):
                self.buffer_layouts[name] = layout
        for name in self.pairing.missing:
            if not self._overrides.ignores(Subject(Kind.WEIGHT, name)):
                raise UsageError(
                    f"no rank holds the oracle's parameter {name}. Pass the parallel module "
                    "itself, map its name with names=, or leave it out with ignore="
                )
        for name in self.pairing.names:
            layout = _first_match([name, *self.pairing.aliases(name)], declared)
            self.layouts[name] = layout or self._presence(name)
        self._infer(own)

    def _presence(self, name: str) -> Layout:
        """Start an undeclared layout from the ranks that hold the parameter."""
        holdings = self.pairing.holdings(name)
        if len({each.is_frozen for each in holdings if each}) > 1:
            raise UsageError(f"the parallel side's {name} has requires_grad on some ranks only")
        self._inferred.add(name)
        return presence(self._group.grid, [each is not None for each in holdings])

    def _infer(self, own: Mapping[str, Tensor]) -> None:
        """Work out, from their values, the layouts of the shards that nothing else places."""
        shapes = {
            name: tuple(each.shape if each else None for each in self.pairing.holdings(name))
            for name in self.layouts
            if name in self._inferred and self.pairing.is_unplaced(name)
        }
        if not shapes:
            return
        if self._options.load:
            names = list(shapes)
            raise UsageError(
                f"load=True needs the layout of {', '.join(names[:4])}, which the ranks hold "
                f'pieces of: add it to param_layouts, as in {{"{names[0]}": Shard(0)}}'
            )
        for name, layout in infer_layouts(self._group, self._full, own, shapes).items():
            whole_grid = isinstance(layout, Listed)
            self.layouts[name] = layout if whole_grid else self.layouts[name] & layout

    def _describe(self, tensors: Mapping[str, Tensor], inputs: Mapping[str, str]) -> _Description:
        own, holders = self.rename(tensors), dict[str, Tensor]()
        named = [(n, part) for n in tensors for part in oracle_names(n, self._full, self.names)]
        for name, theirs in named:
            tensor = tensors[name]
            if self._overrides.ignores(Subject(Kind.WEIGHT, theirs)):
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
            if holders.setdefault(theirs, tensor) is not tensor:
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
        oracle = {
            f"the oracle's {n}": f"{digest(w)}{w.requires_grad}" for n, w in self._full.items()
        }
        in_order = {name: own[name] for name in [*self._full, *own] if name in own}
        return _Description(dict(inputs), oracle, _holdings(in_order))

    def _declared(self, declared: Layouts) -> list[tuple[str, Layout]]:
        if declared is None:
            return []
        if not isinstance(declared, Mapping):
            return [("*", as_layout(declared))]
        refuse_unmatched("param_layouts", declared, [*self._full, *self.oracle.buffer_names])
        return [(glob, as_layout(layout)) for glob, layout in declared.items()]

    def shard(
        self, kind: Kind, name: str, tensor: Tensor | None, like: Tensor | None = None
    ) -> LocalShard:
        """Place this rank's weight or gradient. A missing gradient is zeros, `like` its weight."""
        layout = self.layouts[name].gradient() if kind == Kind.GRADIENT else self.layouts[name]
        full, placed = self._full[name], like if tensor is None else tensor
        shard = LocalShard.of(Subject(kind, name), placed, layout, full.shape, self._group)
        if name in self._inferred and name not in self._holds:
            shard.placement = replace(shard.placement, held=False)
        if tensor is None and kind == Kind.GRADIENT:
            shard.tensor, shard.zeros = None, (full if like is None else like).dtype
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
            if shard.tensor is not None and shard.tensor.shape == placement.shape:
                # The first term of a sum takes all of it, which is exact; a mean's take it each.
                is_zero = placement.partial > 0 and placement.weight == 1
                shard.tensor.copy_(torch.zeros(()) if is_zero else placement.take(full))

    def compare(self, own: Mapping[str, Tensor]) -> list[Outcome]:
        """Judge, on the root, whether the ranks start from the oracle's weights.

        Each rank has the oracle, so weights travel only when they differ from it. Master weights
        need only round to the oracle's.
        """
        weights = self.weights(own)

        def expected(name: str, dtype: torch.dtype | None) -> Tensor:
            full = self._full[name].detach()
            return full.to(dtype) if dtype and dtype == self.oracle.compute_dtype else full

        def is_same(shard: LocalShard) -> bool:
            if shard.tensor is None:
                return not shard.placement.held
            theirs = shard.placement.take(expected(shard.subject.of, shard.tensor.dtype))
            is_master = self._options.has_masters and shard.tensor.itemsize > theirs.itemsize
            ours = shard.tensor.to(theirs.device, theirs.dtype if is_master else None)
            return shard.placement.partials == 1 and torch.equal(theirs, ours)

        def notes() -> list[Any]:
            return [
                [is_same(s), dtype_name(getattr(s.tensor, "dtype", None)), s.layout]
                for s in weights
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
            partials = max(placement.partials for placement in sharded.placements)
            dtype = sharded.dtype if partials > 1 else None
            baseline = Baseline(expected(subject.of, sharded.dtype), dtype, partials)
            outcomes.append(compare_tensor(sharded, baseline, self._overrides))
            outcomes[-1] = self._named(outcomes[-1], subject.of)
        return outcomes

    def _named(self, outcome: Outcome, name: str) -> Outcome:
        """Name the cause, if the ranks hold another parameter under this name."""
        if names := self.pairing.tied_with(name):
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


def _holdings(tensors: Mapping[str, Tensor]) -> dict[str, Holding]:
    return holdings_of({name: weight_of(tensor) for name, tensor in tensors.items()})


def _first_match(names: Sequence[str], declared: Sequence[tuple[str, Layout]]) -> Layout | None:
    return next((own for name in names for glob, own in declared if matches(name, glob)), None)
