"""Does the oracle give the ranks' wrong result, when it is fed their shards as they were?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from parcheck.core.activations import Spot
from parcheck.core.claims import Claim, Fact
from parcheck.core.findings import Finding
from parcheck.core.sides import Tensors
from parcheck.diagnose.from_values.factors import LEAST_FOR_FIT, fitted_factor, nearest_named
from parcheck.diagnose.from_values.places import confined
from parcheck.diagnose.search import Search
from parcheck.engines.names import submodules
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Layout, Packed, Placement, Shard, trees
from parcheck.layouts.matching import Sought, locate, paste, rows_of
from parcheck.layouts.shards import assemble
from parcheck.oracle.baselines import run
from parcheck.oracle.fitting import readings
from parcheck.oracle.shards import IGNORED_LABEL, MOST_RUNS, data_shards, mean_of, on_shards
from parcheck.results import Cause, Kind

_REWEIGHTED = 0.25  # how far, as a share of the truth, other weights on its terms may move it


def _cut(search: Search) -> dict[Subject, tuple[Tensor, list[Placement]]]:
    """The inputs and weights that the ranks hold shards of."""
    inputs = search.seen.inputs
    fulls = {Subject(Kind.INPUT, inputs.name(at)): full for at, full in inputs.tensors.items()}
    fulls |= {Subject(Kind.WEIGHT, name): full for name, full in search.weights.items()}
    return {
        subject: (fulls[subject].detach(), placements)
        for subject, placements in search.seen.placements.items()
        if subject in fulls and placements[0].cuts
    }


def _outputs(search: Search, given: Mapping[Subject, Tensor]) -> Tensors:
    """Run the oracle's forward pass with these inputs and weights."""
    seen = replace(search.seen, grad_outputs={})
    paths = {seen.inputs.name(path): path for path in seen.inputs.tensors}
    values = {
        paths[subject.of]: each for subject, each in given.items() if subject.kind == Kind.INPUT
    }
    weights = {subject.of: each for subject, each in given.items() if subject.kind == Kind.WEIGHT}
    finished = run(search.oracle, seen, True, values, search.weights | weights)
    returned = trees.leaves(finished.outputs)
    return {s: torch.as_tensor(returned[at]) for s, at in seen.outputs.items() if s in seen.results}


def shard_alone(search: Search) -> Finding | None:
    wrong, cut = search.wrong, _cut(search)
    placements, members = wrong.sharded.placements, wrong.case.members
    if not cut or len(placements) > MOST_RUNS:
        return None
    alone = [
        _outputs(search, {s: own[m].take(full) for s, (full, own) in cut.items()})[wrong.subject]
        for m in range(len(placements))
    ]

    def are_held(shards: Sequence[Tensor]) -> bool:
        fit = all(shards[m].shape == placements[m].shape for m in members)
        return fit and wrong.explains(wrong.minus(assemble(placements, shards, members)))

    def holds_own(member: int) -> bool:
        shard, placement = wrong.sharded.shards[member], placements[member]
        if shard is None or shard.shape != alone[member].shape:
            return shard is None
        left = placement.take(wrong.truth) + (shard - alone[member].to(shard.device))
        placement.put(repaired := wrong.truth.clone(), left)
        return wrong.fits(repaired)

    if are_held(alone):
        # Replicas that agree cannot each have the result of their own shard.
        if not all(holds_own(m) for m in range(len(placements)) if m not in members):
            return Finding(Cause.LOCAL_STATISTIC, [Claim.ONE_SHARD(members=members)])
        if where := wrong.recall(confined):
            return Finding(where.cause, [*where.facts, Claim.SHARD_ALONE(), Claim.NO_CARRY()])
        is_mean = placements[0].weight < 1
        fact = Claim.MEAN_OF_MEANS(each=None) if is_mean else Claim.SHARD_ALONE()
        return Finding(Cause.LOCAL_STATISTIC, [fact, *_why_local(search, is_mean)])
    are_terms = (
        all(each.shape == wrong.truth.shape for each in alone)
        and are_held([own.take(each) for own, each in zip(placements, alone, strict=True)])
        and wrong.fits(torch.stack([alone[m] for m in members]).sum(0))
    )
    return Finding(Cause.MISSING_REDUCTION, [Claim.SLICE_OF_TERM()]) if are_terms else None


def local_batch(search: Search) -> Finding | None:
    """A buffer that moved by each rank's own shard, or by the first rank's."""
    wrong, seen = search.wrong, replace(search.seen, grad_outputs={})
    paths = {seen.inputs.name(path): path for path in seen.inputs.tensors}
    cut = {paths[s.of]: each for s, each in _cut(search).items() if s.kind == Kind.INPUT}
    if not cut or len(wrong.grid) > MOST_RUNS:
        return None
    alone = [
        run(search.oracle, seen, True, values, search.weights).buffers[wrong.subject.of]
        for m in range(len(wrong.grid))
        for values in [{at: own[m].take(full) for at, (full, own) in cut.items()}]
    ]
    for whose, wholes in {"that rank's": alone, "the first rank's": alone[:1] * len(alone)}.items():
        shards = [
            own.take(each) for own, each in zip(wrong.sharded.placements, wholes, strict=True)
        ]
        if wrong.explains(
            wrong.minus(assemble(wrong.sharded.placements, shards, wrong.case.members))
        ):
            return Finding(Cause.LOCAL_STATISTIC, [Claim.LOCAL_BATCH(whose=whose)])
    return None


def by_microbatch(search: Search) -> list[Tensors]:
    return search.reference.rerun_on_shards()


def mean_of_means(search: Search) -> Finding | None:
    """The result is the mean of what each shard of the data gives alone."""
    seen = search.seen
    if any(seen.results[each].placements[0].cuts for each in seen.outputs.keys() & seen.results):
        return None
    fact = Claim.MEAN_OF_MEANS(each=Claim.OF_MICROBATCHES() if seen.microbatches > 1 else None)

    def tried(parts: list[Tensors] | None) -> Finding | None:
        if not parts:
            return None
        mean = mean_of(parts)
        return search.predicted(mean, Cause.LOCAL_STATISTIC, fact) or _scaled(search, mean, fact)

    found = tried(search.recall(by_microbatch))
    if not found and any((full == IGNORED_LABEL).any() for full in seen.inputs.tensors.values()):
        found = tried(on_shards(search.oracle, seen, by_labels=True))
    return found and replace(found, facts=[*found.facts, *_why_local(search, is_mean=True)])


def _scaled(search: Search, mean: Tensors, fact: Fact) -> Finding | None:
    """A wrong factor on top of that mean, which keeps it from fitting the truth itself."""
    wrong = search.wrong
    fitted = wrong.recall(fitted_factor)
    factor = nearest_named(wrong.grid, fitted)
    # A mean of means weighs the same terms otherwise, so it is of about the truth's size.
    if not abs(fitted / factor - 1) < _REWEIGHTED:
        return None
    scaled = {subject: factor * each for subject, each in mean.items()}
    return search.predicted(scaled, Cause.SCALED, Claim.TWO_FAULTS(factor=factor), fact)


def _why_local(search: Search, is_mean: bool) -> list[Fact]:
    """Say what makes the shards alone differ from the whole, as far as that can be shown."""
    if not search.seen.is_check:
        return [Claim.REDUCE_COUNTS()]
    shards = [shard for microbatch in data_shards(search.seen) for shard in microbatch]
    facts = search.recall(_mixing_module) or []
    if is_mean and shards:
        for path in shards[0]:
            counted = (search.seen.inputs.tensors[path] != IGNORED_LABEL).flatten()
            counts = [int(counted[shard[path]].sum()) for shard in shards]
            if len(set(counts)) > 1:
                what = "elements" if counted.all() else "labels"
                return [*facts, Claim.UNEQUAL(counts=counts, what=what)]
    return facts or [Claim.SPANS_SHARDS()]


def _mixing_module(search: Search) -> list[Fact]:
    """The first module that, given part of its input, does not give that part of its output."""
    modules, regions = submodules(search.oracle.target), data_shards(search.seen)
    if not modules or not regions:
        return []
    tensors = search.seen.inputs.tensors
    shard = {at: tensors[at].detach().flatten()[own] for at, own in regions[0][0].items()}
    whole, alone = (search.in_process.trace(True, values).values for values in ({}, shard))

    def is_part(spot: Spot) -> bool:
        if spot not in alone or spot not in whole:
            return True
        joined = rows_of(whole[spot]).clone()
        matches = locate(whole[spot], [Sought(alone[spot])])
        is_found = sum(len(each.taken) for each in matches) >= len(rows_of(alone[spot]))
        return is_found and paste(joined, [alone[spot]], matches).allclose(rows_of(whole[spot]))

    first = next((spot for spot in alone if not is_part(spot)), None)
    # A module that returns one number, as a loss does, is meant to mix its rows.
    if first is None or first.side == "input" or alone[first].numel() == 1:
        return []
    module = modules[first.module]
    facts = [Claim.BATCH_STATISTICS(module=first.module, kind=type(module).__name__)]
    if hasattr(module, "running_mean"):
        facts.append(Claim.SYNCHRONISE())
    return facts


def cut_otherwise(search: Search) -> Finding | None:
    """The shards are as declared, but the code takes them for those of another layout."""
    if search.wrong.truth.numel() < LEAST_FOR_FIT:  # so few numbers have no order to speak of
        return None
    for layout, misread in islice(_misreadings(search), MOST_RUNS // 2):
        outputs = _outputs(search, {subject: each.full() for subject, each in misread.items()})
        fact = Claim.MISREAD(name=next(iter(misread)).of, layout=layout)
        is_fused = layout.has(Packed) and next(iter(misread)).kind == Kind.WEIGHT
        advice = [Claim.CUT_FUSED()] if is_fused else []
        if found := search.predicted(outputs, Cause.PERMUTED, fact, *advice):
            return found
    return None


def _misreadings(search: Search) -> Iterator[tuple[Layout, dict[Subject, Sharded]]]:
    """Of tensors cut together: a weight and its bias, and that layer in every block."""
    groups: dict[tuple[Layout, object], dict[Subject, Sharded]] = defaultdict(dict)
    for subject, (full, own) in _cut(search).items():
        layer = subject.of.split(".")[-2:-1] if subject.kind == Kind.WEIGHT else []
        lengths = [n for n, m in zip(full.shape, own[0].shape, strict=False) if n != m]
        sharded = Sharded(subject, "", search.seen.grid, own, [each.take(full) for each in own])
        if own[0].partials > 1:
            continue
        for other, layout in readings(sharded):
            if other.placements != own and len(layout.steps) == 1:
                groups[layout, (*layer, *lengths)][subject] = other
    for parts in (3, 2, 1):  # fused q, k and v; a fused gate; no fusion after all
        yield from (
            (layout, each) for (layout, _), each in groups.items() if _parts(layout) == parts
        )


def _parts(layout: Layout) -> object:
    """Into how many parts a layout of one step splits a dimension, each of which it shards."""
    (step,) = layout.steps
    if isinstance(step, Packed):
        return step.parts
    return 1 if isinstance(step, Shard) else None
