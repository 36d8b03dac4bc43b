"""The oracle's runs for one observation, as a baseline for each tensor. Runs on the root."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from parcheck.core.draws import Recording
from parcheck.core.observation import Inputs, Observation, by_name
from parcheck.errors import UsageError
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest
from parcheck.layouts import trees
from parcheck.layouts.trees import Path
from parcheck.oracle import guards
from parcheck.oracle.precision import is_fp8
from parcheck.oracle.replay.randomness import DrawFinder
from parcheck.oracle.runs import Oracle, Run, Weights, as_tensor
from parcheck.results import Kind

# How often the oracle runs on jittered values for a second opinion, and how many of those runs get
# a truth of their own, which tells rounding apart from the effect of the jitter.
JITTERED_RUNS, JITTERED_TRUTHS = 8, 4

# The relative distance within which an activation is the oracle's but for rounding. Past it the
# matcher looks further, so these decide about time and not about verdicts.
_CLOSE_IN_16_BITS, _CLOSE = 0.03, 1e-3

Tensors = Mapping[Subject, Tensor]


@dataclass
class OracleBaselines:
    """What the oracle's runs for one observation have shown."""

    oracle: Oracle  # with the draws that the ranks made
    baselines: dict[Subject, Baseline]
    dtypes: Collection[torch.dtype]  # of the oracle's inputs and weights
    unused: Collection[str] = ()  # the parameters that get no gradient
    # The ranks' side of each buffer and cache that the oracle changes; None if it cannot be paired.
    state: dict[Subject, Sharded | None] = field(default_factory=dict)
    earlier: dict[Subject, Tensor] = field(default_factory=dict)  # their values before the pass
    carried: tuple[dict[str, Any], dict[str, Any]] = ({}, {})  # for the oracle's next runs
    # The coarsest dtype that the oracle computes in. Finding that out takes a run.
    coarsest: Callable[[], torch.dtype | None] = lambda: None


def probe(
    oracle: Oracle, inputs: Inputs, with_backward: bool, weights: Weights | None = None
) -> Run:
    """A first forward pass, to refuse a misuse and to learn what the ranks have to record."""

    def start(oracle: Oracle) -> Run:
        return oracle.rounded(inputs.values, inputs.totals(exact=False), weights)

    first = None
    with suppress(guards.HiddenDraw):
        first = start(oracle)
    if first is None or first.playback.generators.reseeded:
        playback = oracle.replay.draws_only()
        with DrawFinder(playback.names) as finder, suppress(guards.HiddenDraw):
            start(replace(oracle, follow=lambda: playback))
        if finder.found:
            raise guards.HiddenDraw(finder.found)
        first = first or start(oracle)
    if with_backward:
        first.refuse_hidden()
    return first.backward({})


def probe_again(oracle: Oracle, inputs: Inputs, recordings: Sequence[Recording]) -> Run:
    """With the ranks' draws and choices, on which the shapes of the outputs may depend."""

    def start(oracle: Oracle, exact: bool) -> Run:
        return (oracle.exact if exact else oracle.rounded)(inputs.values, inputs.totals(exact))

    return _settled(oracle, inputs, start, recordings)[1].backward({})


def runs_without_autograd(oracle: Oracle, inputs: Inputs) -> bool:
    """Whether the oracle can run under no_grad, as one that differentiates inside itself cannot."""
    try:
        replace(oracle, needs_autograd=False).rounded(inputs.values, inputs.totals(exact=False))
    except UsageError as error:
        return "grad" not in str(error.__cause__)  # other faults are for the probe to report
    return True


def overwritten_grad_outputs(oracle: Oracle, seen: Observation) -> list[Path]:
    """List the outputs whose gradient the oracle's backward changes in place."""
    left = run(oracle, seen, False, {}, weights_of(oracle, seen)).grad_outputs
    given = {at: seen.grad_outputs[at].total(exact=False) for at in left}
    return [at for at, each in left.items() if not each.equal(given[at].to(each))]


def refuse_stored_world(oracle: Oracle, inputs: Inputs, names: Collection[str]) -> None:
    """Refuse an oracle whose result depends on one of these attributes, each a count of ranks."""

    def outputs(start: dict[str, int]) -> Any:
        variant = replace(oracle, carried=(start, start))
        return variant.rounded(inputs.values, inputs.totals(exact=False)).backward({}).outputs

    for name in names:
        try:
            matters = guards.differ(outputs({}), outputs({name: 1}))
        except UsageError:  # the probe reports it, if it is the oracle's own fault
            continue
        if matters:
            raise UsageError(
                f"the oracle has stored the ranks' world size in {name}, and its result depends on "
                f"that, so it would repeat their mistakes. Set the oracle's {name} to 1"
            )


def moving_parameters(oracle: Oracle, inputs: Inputs) -> list[str]:
    """The frozen parameters that a pass changes, as it does a moving average."""
    frozen = [name for name, weight in oracle.parameters.items() if not weight.requires_grad]
    return [
        name
        for name in probe(replace(oracle, moving=frozen), inputs, False).buffers
        if name in frozen
    ]


def baselines_of(oracle: Oracle, observation: Observation, probed: Any = None) -> OracleBaselines:
    """Find the truth and the noise of a pass, at the ranks' weights and with their draws.

    `probed` is what the oracle returned in an earlier run of the same pass.
    """
    weights = weights_of(oracle, observation)

    def whole(oracle: Oracle, exact: bool, jitter_seed: int | None = None) -> Run:
        return run(oracle, observation, exact, {}, weights, jitter_seed)

    def forward(exact: bool) -> Any:
        return run(oracle, replace(observation, grad_outputs={}), exact, {}, weights).outputs

    inputs, recordings = observation.inputs, observation.recordings
    replayed, first, exact = _settled(oracle, inputs, whole, recordings, observation.step or 0)
    if probed is not None:
        again = forward(False) if recordings else first.outputs
        guards.require_repeatable(probed, again, lambda: forward(True))
    sample = results_of(first, observation)
    # A change that the test's dtype rounds away is one that the ranks need not make either.
    truth = {
        subject: t for subject, t in results_of(exact, observation).items() if subject in sample
    }
    following = replace(replayed, follow=replayed.replay.following)
    found = baselines(
        truth,
        sample,
        lambda seed, exact: results_of(whole(following, exact, seed), observation),
        len(observation.grid) * observation.microbatches,
        oracle.compute_dtype,
    )
    # An fp8 result is a choice that was replayed, so one of its roundings is no allowance.
    for baseline in found.values():
        if is_fp8(baseline.dtype) and not oracle.replay.free:
            baseline.dtype = oracle.truth_precision.own or torch.float32
    return OracleBaselines(
        replayed,
        found,
        _dtypes(oracle, inputs),
        first.unused,
        carried=(first.attributes, exact.attributes),
        coarsest=cache(lambda: coarsest(*guards.dtypes_made(lambda: forward(False)))),
    )


def _settled(
    oracle: Oracle,
    inputs: Inputs,
    start: Callable[[Oracle, bool], Run],
    recordings: Sequence[Recording],
    step: int = 0,
) -> tuple[Oracle, Run, Run]:
    """The oracle with a replay of these recordings, and then its noise run and its truth."""
    own = oracle.truth_precision.own = coarsest(oracle.compute_dtype, *_dtypes(oracle, inputs))
    close = (
        _CLOSE if own is not None and own.itemsize > 2 and not oracle.tf32 else _CLOSE_IN_16_BITS
    )
    replay = oracle.replay.of(recordings, close, step)
    oracle = replace(oracle, replay=replay)
    return oracle, *replay.settle(
        lambda follow: start(replace(oracle, follow=follow), False),
        lambda follow: oracle.truth_precision.descend(
            lambda: start(replace(oracle, follow=follow), True)
        ),
    )


def _dtypes(oracle: Oracle, inputs: Inputs) -> set[torch.dtype]:
    given = [*inputs.tensors.values(), *oracle.parameters.values()]
    return {tensor.dtype for tensor in given if not is_fp8(tensor.dtype)}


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
        exact = exact.double() if is_fp8(exact.dtype) else exact
        found[subject] = Baseline(exact, dtype, terms, resample=lambda _: resample())
        found[subject].observe(sample[subject])
    return found


def weights_of(oracle: Oracle, observation: Observation) -> dict[str, Tensor]:
    """The ranks' weights. Masters are rounded to the model's dtype, as for a forward pass."""
    held = by_name(observation.before, Kind.WEIGHT)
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
    return started.backward({at: t.total(as_summed) for at, t in observation.grad_outputs.items()})


def results_of(finished: Run, observation: Observation) -> dict[Subject, Tensor]:
    """What a run of the oracle has for each observed result, and the state that it changed."""
    returned = trees.leaves(finished.outputs)
    found: dict[Subject, Any] = {
        subject: as_tensor(returned.get(path), subject, "the oracle")
        for subject, path in observation.outputs.items()
        if subject in observation.results
    }
    for path, gradient in finished.input_gradients.items():
        found[Subject(Kind.GRADIENT, observation.inputs.name(path))] = gradient
    found |= {Subject(Kind.GRADIENT, name): each for name, each in finished.gradients.items()}
    found = {subject: found[subject] for subject in observation.results}
    found |= {Subject(Kind.BUFFER, name): each for name, each in finished.buffers.items()}
    if observation.step is None:  # a training step's batch is used once
        found |= {
            Subject(Kind.INPUT, observation.inputs.name(at)): t for at, t in finished.caches.items()
        }
    return found
