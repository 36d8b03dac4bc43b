"""The oracle's runs for one observation, as a baseline for each tensor. Runs on the root."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest
from parcheck.layouts import trees
from parcheck.layouts.trees import Path
from parcheck.observation import Inputs, Observation, by_name
from parcheck.oracle import guards
from parcheck.oracle.runs import Oracle, Run, Weights, as_tensor

# How often the oracle runs on jittered values for a second opinion, and how many of those runs get
# a truth of their own, which tells rounding apart from the effect of the jitter.
JITTERED_RUNS, JITTERED_TRUTHS = 8, 4

Tensors = Mapping[Subject, Tensor]


@dataclass
class Reference:
    baselines: dict[Subject, Baseline]
    dtypes: Collection[torch.dtype]  # of the oracle's inputs and weights
    unused: Collection[str] = ()  # the parameters that get no gradient
    ties: Collection[list[str]] = ()  # the names of each parameter that has several
    # A training step's norm and updates. They are made as they are read, one tensor at a time.
    updates: Iterable[tuple[Subject, Baseline]] = field(default_factory=list)
    # The ranks' side of each buffer and cache that the oracle changes; None if it cannot be paired.
    state: dict[Subject, Sharded | None] = field(default_factory=dict)
    earlier: dict[Subject, Tensor] = field(default_factory=dict)  # their values before the pass
    carried: tuple[dict[str, Any], dict[str, Any]] = ({}, {})  # for the oracle's next runs
    minds_zero: Callable[[str], bool] = lambda name: False  # the optimizer, for this parameter
    # The coarsest dtype that the oracle computes in. Finding that out takes a run.
    coarsest: Callable[[], torch.dtype | None] = lambda: None


def probe(
    oracle: Oracle, inputs: Inputs, with_backward: bool, weights: Weights | None = None
) -> Any:
    """What the oracle returns. A misuse is refused here, before the ranks run."""
    first = oracle.rounded(inputs.values, inputs.totals(exact=False), weights)
    if with_backward:
        first.refuse_hidden()
    return first.backward({}).outputs


def moving_parameters(oracle: Oracle, inputs: Inputs) -> list[str]:
    """The frozen parameters that a pass changes, as it does a moving average."""
    frozen = [name for name, weight in oracle.parameters.items() if not weight.requires_grad]
    first = replace(oracle, moving=frozen).rounded(inputs.values, inputs.totals(exact=False))
    return [name for name in first.backward({}).buffers if name in frozen]


def reference(oracle: Oracle, observation: Observation, probed: Any = None) -> Reference:
    """The truth and the noise of a pass, at the weights that the ranks had.

    `probed` is what the oracle returned in an earlier run of the same pass.
    """
    weights = weights_of(oracle, observation)

    def results(jitter_seed: int | None, exact: bool) -> Tensors:
        return results_of(run(oracle, observation, exact, {}, weights, jitter_seed), observation)

    def forward(exact: bool) -> Any:
        return run(oracle, replace(observation, upstream={}), exact, {}, weights).outputs

    first = run(oracle, observation, False, {}, weights)
    if probed is not None:
        guards.require_repeatable(probed, first.outputs, lambda: forward(True))
    sample, unused, carried = results_of(first, observation), first.unused, first.attributes
    del first
    exact = run(oracle, observation, True, {}, weights)
    # A change that the test's dtype rounds away is one that the ranks need not make either.
    truth = {
        subject: t for subject, t in results_of(exact, observation).items() if subject in sample
    }
    terms = len(observation.grid) * observation.microbatches
    given = [*observation.inputs.tensors.values(), *oracle.parameters.values()]
    return Reference(
        baselines(truth, sample, results, terms, oracle.compute_dtype),
        {tensor.dtype for tensor in given},
        unused,
        oracle.ties,
        carried=(carried, exact.attributes),
        coarsest=cache(lambda: coarsest(*guards.dtypes_made(lambda: forward(False)))),
    )


def baselines(
    truth: Tensors,
    sample: Tensors,
    jittered: Callable[[int, bool], Tensors],
    terms: int,
    compute_dtype: torch.dtype | None,
) -> dict[Subject, Baseline]:
    """`jittered(seed, exact)` runs the oracle again on jittered values, as a sample or a truth."""
    found: dict[Subject, Baseline] = {}

    @cache
    def resample() -> None:
        for seed in range(JITTERED_RUNS):
            own_truth = jittered(seed, True) if seed < JITTERED_TRUTHS else {}
            for subject, result in jittered(seed, False).items():
                if subject in found:
                    found[subject].observe_jittered(result, own_truth.get(subject))

    for subject, exact in truth.items():
        dtype = coarsest(sample[subject].dtype)
        dtype = dtype and coarsest(dtype, compute_dtype)
        found[subject] = Baseline(exact, dtype, terms, resample=resample)
        found[subject].observe(sample[subject])
    return found


def weights_of(oracle: Oracle, observation: Observation) -> dict[str, Tensor]:
    """The ranks' weights. Masters are rounded to the model's dtype, as for a forward pass."""
    held = by_name(observation.before, "weight")
    return {name: each.full().to(oracle.parameters[name]) for name, each in held.items()}


def run(
    oracle: Oracle,
    observation: Observation,
    exact: bool,
    values: Mapping[Path, Tensor],
    weights: Weights,
    jitter_seed: int | None = None,
) -> Run:
    """The oracle's version of the observed pass. `values` stand in for some of its inputs."""
    inputs, start = observation.inputs, oracle.exact if exact else oracle.rounded
    as_summed = exact and jitter_seed is None  # a jittered truth starts from its sample's values
    started = start(inputs.values, inputs.totals(as_summed) | dict(values), weights, jitter_seed)
    return started.backward({at: t.total(as_summed) for at, t in observation.upstream.items()})


def results_of(finished: Run, observation: Observation) -> dict[Subject, Tensor]:
    """What a run of the oracle has for each observed result, and the state that it changed."""
    returned = trees.leaves(finished.outputs)
    found: dict[Subject, Any] = {
        subject: as_tensor(returned.get(path), subject, "the oracle")
        for subject, path in observation.outputs.items()
        if subject in observation.results
    }
    for path, gradient in finished.input_gradients.items():
        found[Subject("gradient", observation.inputs.name(path))] = gradient
    found |= {Subject("gradient", name): each for name, each in finished.gradients.items()}
    found = {subject: found[subject] for subject in observation.results}
    found |= {Subject("buffer", name): each for name, each in finished.buffers.items()}
    if observation.step is None:  # a training step's batch is used once
        found |= {
            Subject("input", observation.inputs.name(at)): t for at, t in finished.caches.items()
        }
    return found
