"""On the root: does the oracle give the ranks' wrong result, when it is fed as they were?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from parcheck.diagnose.diagnosis import Diagnosis, Failure, best_effort
from parcheck.diagnose.values import Finding
from parcheck.diagnose.values.finding import as_predicted, explains, fits
from parcheck.diagnose.values.readings import readings
from parcheck.judge.case import Case, Sharded, Subject
from parcheck.layouts import Placement
from parcheck.layouts.pieces import assemble
from parcheck.layouts.trees import Path
from parcheck.observation import Observation
from parcheck.oracle import Oracle
from parcheck.oracle.reference import results_of, run

_MOST_RUNS = 16  # of the oracle, for one hypothesis

MEAN_OF_MEANS = Finding(
    "local-statistic",
    "it is the mean of the oracle's results on each shard alone, not its result on the whole. "
    "The shards count unequally: add up sums and counts over the ranks, and divide once.",
)


def blame_if_predicted(
    failures: Sequence[Failure], predictions: Mapping[Subject, Tensor], finding: Finding
) -> bool:
    """The prediction must hold for every failed tensor that it covers."""
    pairs = [
        (failure, case, as_predicted(case, predictions[case.sharded.subject]))
        for failure in failures
        if (case := failure.case)
        and case.actual is not None
        and case.sharded.subject in predictions
    ]
    if not all(fits(case, repaired) for _, case, repaired in pairs):
        return False
    if not any(explains(case, repaired) for _, case, repaired in pairs):
        return False
    for failure, _, _ in pairs:
        failure.adopt(finding)
    return True


@dataclass(frozen=True)
class Share:
    """One member's placements at the inputs, by path, and at the weights, by the oracle's name."""

    inputs: Mapping[Path, Placement]
    weights: Mapping[str, Placement]


def shares_of(seen: Observation) -> list[Share]:
    inputs = {
        at: seen.placements[Subject("input", seen.inputs.name(at))] for at in seen.inputs.tensors
    }
    weights = {s.of: each for s, each in seen.placements.items() if s.kind == "weight"}
    return [
        Share(
            {at: p[member] for at, p in inputs.items()}, {n: p[member] for n, p in weights.items()}
        )
        for member in range(len(seen.grid))
    ]


@dataclass
class WhatIf:
    diagnosis: Diagnosis
    oracle: Oracle
    seen: Observation

    def __post_init__(self) -> None:
        self.shares = shares_of(self.seen)

    def try_all(self) -> None:
        for hypothesis in (self._cut_otherwise, self._shard_alone, self._mean_of_means):
            if not self.diagnosis.leading.firm:
                with best_effort():
                    hypothesis()

    def _outputs(self, values: Mapping[Path, Tensor], weights: Mapping[str, Tensor]) -> Any:
        forward = replace(self.seen, upstream={}, results=self._observed_outputs)
        return results_of(run(self.oracle, forward, True, values, weights), forward)

    @property
    def _observed_outputs(self) -> dict[Subject, Sharded]:
        return {s: each for s, each in self.seen.results.items() if s in self.seen.outputs}

    def _pieces(self, share: Share) -> tuple[dict[Path, Tensor], dict[str, Tensor]]:
        """Of the inputs and weights that are cut."""
        inputs, weights = self.seen.inputs.tensors, self.oracle.parameters
        return (
            {
                at: placement.take(inputs[at].detach())
                for at, placement in share.inputs.items()
                if placement.cuts
            },
            {
                n: placement.take(weights[n].detach())
                for n, placement in share.weights.items()
                if placement.cuts
            },
        )

    def _shard_alone(self) -> None:
        lead = self.diagnosis.leading
        if lead.record.kind != "output" or lead.case is None or len(self.shares) > _MOST_RUNS:
            return
        case, sharded = lead.case, lead.case.sharded
        if not any(self._pieces(self.shares[0])):
            return
        alone = [self._outputs(*self._pieces(share))[sharded.subject] for share in self.shares]
        if all(alone[m].shape == sharded.placements[m].shape for m in case.members):
            if _predicts(case, alone):
                self._blame_local(lead)
        elif all(each.shape == case.baseline.truth.shape for each in alone):
            own = [
                placement.take(each)
                for placement, each in zip(sharded.placements, alone, strict=True)
            ]
            if _predicts(case, own) and fits(case, sum(alone[m] for m in case.members)):  # type: ignore[arg-type]
                words = (
                    "each rank holds its slice of its own partial sum: the oracle on each shard "
                    "alone gives these, and they add up to its result. A reduce-scatter is missing."
                )
                lead.blame("missing-reduction", words)

    def _blame_local(self, lead: Failure) -> None:
        assert lead.case is not None and lead.record.evidence is not None
        words = "what the oracle gives on each rank's shard alone"
        if lead.record.cause in ("some-ranks", "some-rows"):
            where = lead.record.evidence.explanation.partition(" Look")[0].partition(": look")[0]
            advice = "positions restart on each shard, or nothing is carried over from the others."
            lead.blame(lead.record.cause, f"{where.rstrip('.')}. It is {words}: {advice}")
        elif lead.case.sharded.placements[0].weight < 1:
            lead.adopt(MEAN_OF_MEANS)
        else:
            advice = "A mean, norm, maximum or softmax that spans the shards is taken on one."
            lead.blame("local-statistic", f"it is {words}. {advice}")

    def _mean_of_means(self) -> None:
        distinct = {tuple(share.inputs.values()): share for share in self.shares}.values()
        if not 1 < len(distinct) <= _MOST_RUNS:
            return
        total: dict[Subject, Any] = defaultdict(int)
        for share in distinct:
            values = self._pieces(share)[0]
            shapes = {
                s: each.placements[0].full_shape for s, each in self._observed_outputs.items()
            }
            if any(out.shape != shapes[s] for s, out in self._outputs(values, {}).items()):
                return
            alone = run(self.oracle, self.seen, True, values, {})
            for path, piece in alone.input_gradients.items():
                whole = piece.new_zeros(self.seen.inputs.tensors[path].shape)
                share.inputs[path].put(whole, piece)
                alone.input_gradients[path] = whole
            for subject, result in results_of(alone, self.seen).items():
                total[subject] = total[subject] + result / len(distinct)
        # The ranks may weigh the gradients in yet another way, so a wrong output decides alone.
        wrong = self.diagnosis.failures
        outputs = [failure for failure in wrong if failure.record.kind == "output"]
        blame_if_predicted(outputs or wrong, total, MEAN_OF_MEANS)

    def _cut_otherwise(self) -> None:
        """The pieces are as declared, but the code takes them for those of another layout."""
        diagnosis = self.diagnosis
        wrong = [failure for failure in diagnosis.failures if failure.record.kind == "output"]
        for _, (names, layout, misread) in zip(
            range(_MOST_RUNS), self._misreadings(), strict=False
        ):
            if not wrong:
                return
            values = {key: full for key, full in misread.items() if isinstance(key, tuple)}
            weights = {key: full for key, full in misread.items() if isinstance(key, str)}
            words = (
                f"the code takes its piece of {names} for one of {layout}: with the values moved "
                "about in that way, the oracle gives this result. Cut a fused weight part by part."
            )
            if blame_if_predicted(
                wrong, self._outputs(values, weights), Finding("permuted", words)
            ):
                return

    def _misreadings(self) -> Iterator[tuple[str, str, dict[Any, Tensor]]]:
        """Of tensors cut together: a weight and its bias, and that layer in every block."""
        grid = self.seen.grid
        fulls: dict[Any, Tensor] = {**self.oracle.parameters, **self.seen.inputs.tensors}
        placements: list[dict[Any, Placement]] = [
            {**share.weights, **share.inputs} for share in self.shares
        ]
        groups: dict[Any, dict[str, dict[Any, Sharded]]] = defaultdict(lambda: defaultdict(dict))
        for key in (
            key
            for key, placement in placements[0].items()
            if placement.cuts and placement.terms == 1
        ):
            own, full = [each[key] for each in placements], fulls[key].detach()
            layer = key.split(".")[-2:-1] if isinstance(key, str) else []
            lengths = [n for n, m in zip(full.shape, own[0].shape, strict=False) if n != m]
            sharded = Sharded(
                Subject("", ""), "", grid, own, [placement.take(full) for placement in own]
            )
            for other in readings(sharded):
                if other.placements != own and "&" not in other.layout:
                    groups[(*layer, *lengths)][other.layout][key] = other
        for likely in (", 3", ", 2", "Shard"):
            for layout, members in (each for group in groups.values() for each in group.items()):
                if likely in layout:
                    key = next(iter(members))
                    name = key if isinstance(key, str) else self.seen.inputs.name(key)
                    yield name, layout, {key: other.full() for key, other in members.items()}


def _predicts(case: Case, pieces: Sequence[Tensor]) -> bool:
    return explains(
        case, as_predicted(case, assemble(case.sharded.placements, pieces, case.members))
    )
