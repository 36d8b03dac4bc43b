"""Keep the oracle at the run's own state, from step to step and from check to check.

Only a buffer that the oracle changes is taken from the ranks, and only once it has been compared.
The others stay the oracle's own: a rotary table that is cut wrongly must not become the truth.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from parcheck.core.observation import Observation
from parcheck.errors import UsageError
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Layout, Placement, trees
from parcheck.layouts.cuts import Shape
from parcheck.layouts.kinds import full_shape
from parcheck.oracle import state, unwritten
from parcheck.oracle.baselines import OracleBaselines, baselines_of, run, weights_of
from parcheck.oracle.fitting import best_fit, placed
from parcheck.oracle.runs import Oracle
from parcheck.results import Kind


@dataclass
class FollowedState:
    """Keeps an oracle's state at the ranks', on the root, as long as both models live."""

    # The buffers that the oracle changes and the ranks have too: the layout, or None if the ranks
    # place their own shards, and the last full shape.
    layouts: dict[str, tuple[Layout | None, Shape]] = field(default_factory=dict)
    # The oracle's other attributes as its last sample and its last truth left them.
    carried: tuple[dict[str, Any], dict[str, Any]] = field(default_factory=lambda: ({}, {}))

    left: dict[str, Any] = field(default_factory=dict)  # the ranks' side of those, at that time
    not_state: set[Subject] = field(default_factory=set)  # the last pass set them, but keeps none

    @staticmethod
    def of(oracle: Oracle, parallel: object) -> FollowedState:
        if not isinstance(oracle.target, nn.Module):
            return FollowedState()
        # The last submodule is the same under any wrapper that is made anew for each check.
        model = [*parallel.modules()][-1] if isinstance(parallel, nn.Module) else parallel
        by_model = _BY_ORACLE.setdefault(oracle.target, WeakIdKeyDictionary())
        with suppress(TypeError):  # it takes no weak reference
            return by_model.setdefault(model, FollowedState())
        return FollowedState()

    def end_check(self, parallel: Callable[[], Mapping[str, Any]]) -> None:
        """Note the ranks' attributes, which `parallel` gives, to tell later if they were reset."""
        names = self.carried[0].keys() - self.layouts.keys()
        now = parallel() if names else {}
        self.left = {name: _newest(value) for name, value in now.items() if name in names}

    def begin_check(self, parallel: Callable[[], Mapping[str, Any]]) -> None:
        """Forget the attributes kept from the last check, if the user has reset the ranks'."""
        now = parallel() if self.left else {}
        kept = [
            _newest(now.get(n)) is v or (type(v) in (int, float) and repr(now.get(n)) == repr(v))
            for n, v in self.left.items()
        ]
        if not kept or not all(kept):
            self.carried = {}, {}
        self.left = {}

    def placed(self, gathered: Mapping[Subject, Sharded]) -> dict[str, Sharded]:
        """The followed buffers in their layouts, but for those of a model that they do not fit."""
        found = {}
        for name, (layout, shape) in self.layouts.items():
            if (sharded := gathered.get(Subject(Kind.BUFFER, name))) is None:
                continue
            with suppress(UsageError):
                if layout is not None and (sharded := placed(sharded, layout, shape)).misfit():
                    sharded = placed(sharded, layout, _full_shape(sharded, layout))
                if sharded.layout and not sharded.misfit():
                    found[name] = sharded
        return found

    def buffers(self, gathered: Mapping[Subject, Sharded]) -> dict[str, Tensor]:
        return {name: sharded.full() for name, sharded in self.placed(gathered).items()}

    def start(self, oracle: Oracle, before: Mapping[Subject, Sharded]) -> Oracle:
        return replace(oracle, buffers=self.buffers(before), carried=self.carried)

    def reference(
        self, oracle: Oracle, seen: Observation, ignores: Callable[[Subject], bool], probed: Any
    ) -> OracleBaselines:
        """Run the oracle, and put the ranks' state afterwards in the layouts that fit its own."""
        found = baselines_of(oracle, seen, probed)
        passing = self.not_state = _not_state(oracle, seen, found)
        found.baselines = {s: each for s, each in found.baselines.items() if s not in passing}
        if seen.microbatches > 1 and any(s.kind == Kind.BUFFER for s in found.baselines):
            matters = _state_matters(oracle, seen, found)
            oracle = replace(oracle, call=_in_microbatches(oracle, seen))
            again = baselines_of(oracle, seen)
            again.baselines = {s: each for s, each in again.baselines.items() if s not in passing}
            found = again if matters else _with_state(found, again)
        own = state.buffers(oracle.target, oracle.moving) | dict(oracle.buffers)
        moved: dict[str, Tensor] = {}
        for subject in [s for s in found.baselines if s.kind in (Kind.BUFFER, Kind.INPUT)]:
            start = own.get(subject.of)
            if ignores(subject) or (after := self._paired(subject, seen, found, own)) is None:
                found.state[subject] = None
                self.layouts.pop(subject.of, None)
                continue
            found.state[subject], layout = _written(after[0], start, seen), after[1]
            if subject.kind == Kind.BUFFER:
                self.layouts[subject.of] = layout, tuple(found.baselines[subject].truth.shape)
                if start is None:
                    continue
                found.earlier[subject] = start
                theirs = self.buffers({subject: seen.before[subject]}).get(subject.of)
                if (
                    theirs is not None
                    and not theirs.to(start).equal(start)
                    and theirs.shape == start.shape
                ):
                    moved[subject.of] = theirs
        if moved:
            # The ranks have run before their first check. Their results are still held to the
            # oracle's own start, so this passes only where that state has no effect on them.
            onward = replace(oracle, buffers=dict(oracle.buffers) | moved)
            found = _with_state(found, baselines_of(onward, seen))
            found.earlier |= {Subject(Kind.BUFFER, name): each for name, each in moved.items()}
        for subject, began in found.earlier.items():
            if sharded := found.state.get(subject):
                truth, before = found.baselines[subject].truth, seen.before[subject]
                found.state[subject] = unwritten.as_oracles(sharded, before, truth, began)
        self.carried = found.carried
        return found

    def _paired(
        self,
        subject: Subject,
        seen: Observation,
        found: OracleBaselines,
        own: Mapping[str, Tensor | None],
    ) -> tuple[Sharded, Layout | None] | None:
        after, truth = seen.after.get(subject), found.baselines[subject].truth
        given = {seen.inputs.name(at): at for at in seen.inputs.tensors}
        if after is not None and subject.kind == Kind.INPUT and subject.of in given:
            partials = seen.inputs.partials[
                given[subject.of]
            ]  # a shard that did not change was not sent
            pairs = zip(after.shards, after.placements, strict=True)
            after = replace(after, shards=[partials.shard(p) if t is None else t for t, p in pairs])
            layout = seen.inputs.layouts[given[subject.of]]
            is_same = truth.shape == partials.full.shape
            return after if is_same else placed(after, layout, truth.shape), layout
        if after is None or all(shard is None for shard in after.shards):
            if subject.kind == Kind.BUFFER:
                return None
            whole, count = Placement(tuple(truth.shape)), len(seen.grid)
            return Sharded(subject, "Replicate()", seen.grid, [whole] * count, [None] * count), None
        if after.layout and after.placements[0].full_shape == truth.shape and not after.misfit():
            return after, None
        start, before = own.get(subject.of), seen.before.get(subject)
        earlier = (before, start) if before and start is not None else None
        known = [seen.declared.get(subject.of), self.layouts.get(subject.of, [None])[0]]
        fit = best_fit(after, truth, known, earlier)
        return fit or (earlier and unwritten.fit_of_writes(after, truth, *earlier))


_BY_ORACLE = WeakIdKeyDictionary()


def _newest(value: object) -> object:
    """A deque stays the same object when it is cleared, so its last item stands for it."""
    return value[-1] if isinstance(value, deque) and value else value


def _full_shape(sharded: Sharded, layout: Layout) -> tuple[int, ...]:
    """Work out the full shape from the shards: a cache may have grown since the last pass."""
    shapes = [() if shard is None else tuple(shard.shape) for shard in sharded.shards]
    return full_shape(layout, sharded.grid, shapes)


def _written(after: Sharded, start: Tensor | None, seen: Observation) -> Sharded:
    given = {seen.inputs.name(at): tensor for at, tensor in seen.inputs.tensors.items()}
    start = given.get(after.subject.of) if after.subject.kind == Kind.INPUT else start
    made = {id(shard): state.written(start, shard) for shard in after.shards if shard is not None}
    return replace(after, shards=[made.get(id(shard)) for shard in after.shards])


def _not_state(oracle: Oracle, seen: Observation, found: OracleBaselines) -> set[Subject]:
    """What a pass sets without keeping anything of it, so that the ranks may do otherwise.

    That is a plain attribute that only logs a value, and a table that is built on demand, as long
    as the input needs. Both come out the same if the pass is repeated, and the table also from
    other values.
    """
    later = {s.of: each.truth for s, each in found.baselines.items() if s.kind == Kind.BUFFER}
    if not later:
        return set()
    own, kept = state.buffers(oracle.target, oracle.moving), state.registered(oracle.target)
    resized = {
        n for n, new in later.items() if (old := own.get(n)) is None or old.shape != new.shape
    }
    doubtful = (resized | (later.keys() - kept - set(oracle.moving))) - oracle.buffers.keys()
    if not doubtful:
        return set()
    forward, weights = replace(seen, grad_outputs={}), oracle.parameters | weights_of(oracle, seen)
    first = run(oracle, forward, True, {}, weights)
    carried = oracle.carried[0], {**oracle.carried[1], **first.attributes}
    second = run(replace(oracle, carried=carried, buffers={}), forward, True, {}, weights)
    halved = {at: t / 2 for at, t in seen.inputs.tensors.items() if t.is_floating_point()}
    other = run(oracle, forward, True, halved, {name: w / 2 for name, w in weights.items()})
    passing = set()
    for name in doubtful - second.buffers.keys():
        is_constant = name in other.buffers and state.same_bits(other.buffers[name], later[name])
        if is_constant if name in resized and name in kept else name in first.rebound:
            passing.add(Subject(Kind.BUFFER, name))
    return passing


def _with_state(found: OracleBaselines, other: OracleBaselines) -> OracleBaselines:
    of_state = {s: each for s, each in other.baselines.items() if s.kind == Kind.BUFFER}
    kept = {s: of_state.get(s, each) for s, each in found.baselines.items()}
    return replace(found, baselines=kept, carried=other.carried)


def _state_matters(oracle: Oracle, seen: Observation, found: OracleBaselines) -> bool:
    """Whether the loss depends on the buffers that a pass changes."""
    later = {s.of: each.truth for s, each in found.baselines.items() if s.kind == Kind.BUFFER}
    forward, weights = replace(seen, grad_outputs={}), weights_of(oracle, seen)
    first, second = (
        run(each, forward, True, {}, weights).outputs
        for each in (oracle, replace(oracle, buffers=later))
    )
    return not torch.allclose(first, second, rtol=1e-9, atol=0)


def _in_microbatches(oracle: Oracle, seen: Observation) -> Callable[..., Tensor]:
    """The loss as the ranks take it: buffers move once for each micro-batch."""
    loss, count = oracle.call, seen.microbatches
    assert loss is not None

    def part(index: int, path: tuple[str, ...], value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.dim():
            return value
        if value.shape != seen.inputs.tensors[path].shape:  # the diagnosis runs it on one shard
            return value.tensor_split(count)[index]
        placements = seen.placements[Subject(Kind.INPUT, seen.inputs.name(path))]
        positions = [
            each.positions().tensor_split(count)[index].flatten() for each in set(placements)
        ]
        rows = (torch.cat(positions) // max(1, value[0].numel())).unique()
        return value[rows[rows >= 0].to(value.device)]

    def mean(model: Any, batch: Any) -> Tensor:
        parts = [trees.rebuild(batch, partial(part, n), ("0",)) for n in range(count)]
        # A later micro-batch may overwrite a buffer that an earlier one saved for backward.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            return torch.stack([loss(model, each) for each in parts]).mean()

    return mean
