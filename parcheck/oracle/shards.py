"""The oracle on one shard of the data at a time, as a rank would compute by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from parcheck.core.observation import Observation
from parcheck.core.sides import Tensors
from parcheck.judge.case import Subject
from parcheck.layouts.trees import Path
from parcheck.oracle.baselines import results_of, run, weights_of
from parcheck.oracle.runs import Oracle
from parcheck.results import Kind

MOST_RUNS = 32  # of the oracle, for one hypothesis
IGNORED_LABEL = -100  # cross_entropy's default

Positions = Mapping[Path, Tensor]  # of a shard's elements, in each flattened input


def data_shards(seen: Observation) -> list[list[Positions]]:
    """List the shards of each micro-batch, unless there is only one or are too many to run."""
    paths = [at for at, full in seen.inputs.tensors.items() if full.dim()]
    by_input = [seen.placements[Subject(Kind.INPUT, seen.inputs.name(at))] for at in paths]
    shards = [dict(zip(paths, s, strict=True)) for s in dict.fromkeys(zip(*by_input, strict=True))]
    count = seen.microbatches
    if not 1 < len(shards) * count <= MOST_RUNS:
        return []
    return [
        [{at: own.positions().tensor_split(count)[index] for at, own in s.items()} for s in shards]
        for index in range(count)
    ]


def on_shards(oracle: Oracle, seen: Observation, by_labels: bool = False) -> list[Tensors]:
    """For each micro-batch, average the oracle's results on its shards.

    Shards of a sequence attend to each other, so `by_labels` only hides the others' labels.
    """
    weights = weights_of(oracle, seen)
    return [
        mean_of([_on_shard(oracle, seen, weights, shard, by_labels) for shard in shards])
        for shards in data_shards(seen)
    ]


def mean_of(results: Sequence[Tensors]) -> Tensors:
    return {key: torch.stack([each[key] for each in results]).mean(0) for key in results[0]}


def _on_shard(
    oracle: Oracle,
    seen: Observation,
    weights: Mapping[str, Tensor],
    shard: Positions,
    by_labels: bool,
) -> Tensors:
    tensors = seen.inputs.tensors

    def spread(path: Path, part: Tensor, fill: int) -> Tensor:
        whole = part.new_full(tensors[path].shape, fill)
        return whole.put_(shard[path].to(part.device), part)

    parts = {at: tensors[at].detach().flatten()[own] for at, own in shard.items()}
    if by_labels:
        labels = [at for at in parts if (tensors[at] == IGNORED_LABEL).any()]
        parts = {at: spread(at, parts[at], IGNORED_LABEL) for at in labels}
    finished = run(oracle, seen, True, parts, weights)
    for path in parts.keys() & finished.input_gradients.keys():
        finished.input_gradients[path] = spread(path, finished.input_gradients[path], 0)
    results = results_of(finished, seen)
    return {subject: results[subject] for subject in seen.results}
