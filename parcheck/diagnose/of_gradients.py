"""On the root: why a training step's loss or gradients are wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from parcheck.diagnose.diagnosis import Diagnosis, Failure, best_effort
from parcheck.diagnose.values import Finding
from parcheck.diagnose.values.finding import actual, truth
from parcheck.diagnose.what_if import MEAN_OF_MEANS, blame_if_predicted, shares_of
from parcheck.judge.case import Subject
from parcheck.layouts.trees import Path
from parcheck.observation import Observation
from parcheck.oracle import Oracle
from parcheck.oracle.reference import results_of, run, weights_of

_MOST_RUNS = 32  # of the oracle, for one hypothesis
_IGNORED_LABEL = -100

Results = dict[Subject, Tensor]


@dataclass
class WrongGradients:
    """`steps` are those still remembered, the failed one last."""

    diagnosis: Diagnosis
    oracle: Oracle
    steps: Sequence[Observation]

    def __post_init__(self) -> None:
        self.shares, self.accumulate = shares_of(self.steps[-1]), self.steps[-1].microbatches

    def try_all(self) -> None:
        diagnosis = self.diagnosis
        for hypothesis in (self._stale, self._not_cleared, self._mean_of_means, self._reweighted):
            if not diagnosis.leading.firm:
                with best_effort():
                    hypothesis()

    def _results(self, values: Mapping[Path, Tensor], weights: Mapping[str, Tensor]) -> Results:
        return results_of(run(self.oracle, self.steps[-1], True, values, weights), self.steps[-1])

    @property
    def _gradients(self) -> list[Failure]:
        failures = [each for each in self.diagnosis.failures if each.record.kind == "gradient"]
        return [each for each in failures if each.case and each.case.actual is not None]

    def _blame(self, predictions: Results, finding: Finding) -> bool:
        """Gradients decide where there are any: a loss is often reported in a way of its own."""
        failures = self.diagnosis.failures
        found = blame_if_predicted(self._gradients or failures, predictions, finding)
        if found:
            blame_if_predicted(failures[:1], predictions, finding)
        return found

    def _stale(self) -> None:
        for _, (what, weights) in zip(range(_MOST_RUNS), self._stale_weights(), strict=False):
            words = (
                f"it is what the oracle gives with {what} as they were a step earlier: the "
                "updated weights arrive late. Gather them before the next forward pass."
            )
            if self._blame(self._results({}, weights), Finding("wrong-update", words)):
                return

    def _stale_weights(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        if len(self.steps) < 2:
            return
        old, new = (weights_of(self.oracle, step) for step in self.steps[-2:])
        yield "the weights", old
        modules = dict.fromkeys(name.rpartition(".")[0] for name in new)
        tops = dict.fromkeys(name.partition(".")[0] for name in new)
        for part in filter(None, modules | tops | new):
            stale = {name: old[name] for name in new if f"{name}.".startswith(f"{part}.")}
            yield f"the weights of {part}", new | stale

    def _not_cleared(self) -> None:
        if len(self.steps) < 2:
            return
        earlier = self.steps[-2].results
        cases = [each.case for each in self._gradients if each.case]
        predictions = {
            case.sharded.subject: truth(case)
            + earlier[case.sharded.subject].to(truth(case).device).full()
            for case in cases
        }
        words = "it is the oracle's plus the last step's: gradients are not cleared between steps."
        blame_if_predicted(self._gradients, predictions, Finding("accumulation", words))

    @cached_property
    def _regions(self) -> list[list[dict[Path, Tensor]]]:
        """For each micro-batch and each shard of it, the flat positions of its elements."""
        distinct = {tuple(share.inputs.values()): share for share in self.shares}.values()
        if not 1 < len(distinct) * self.accumulate <= _MOST_RUNS:
            return []
        return [
            [
                {
                    path: placement.positions().tensor_split(self.accumulate)[index]
                    for path, placement in share.inputs.items()
                    if placement.shape
                }
                for share in distinct
            ]
            for index in range(self.accumulate)
        ]

    def _on_parts(self, by_labels: bool) -> list[Results]:
        """Each micro-batch's mean over the shards.

        Shards of a sequence attend to each other, so `by_labels` only hides the others' labels.
        """
        tensors, weights = self.steps[-1].inputs.tensors, weights_of(self.oracle, self.steps[-1])

        def part(full: Tensor, positions: Tensor) -> Tensor:
            flat, positions = full.detach().flatten(), positions.to(full.device)
            if not by_labels:
                return flat[positions]
            if full.is_floating_point() or not (full == _IGNORED_LABEL).any():
                return full
            hidden = torch.full_like(flat, _IGNORED_LABEL)
            return hidden.index_put_((positions,), flat[positions]).view(full.shape)

        return [
            _mean(
                [
                    self._results({at: part(tensors[at], p) for at, p in region.items()}, weights)
                    for region in shards
                ]
            )
            for shards in self._regions
        ]

    @cached_property
    def _microbatches(self) -> list[Results]:
        return self._on_parts(by_labels=False)

    def _mean_of_means(self) -> None:
        finding = MEAN_OF_MEANS
        if self.accumulate > 1:
            words = finding.words.replace("each shard", "each shard of each micro-batch")
            finding = Finding(finding.cause, words.replace("the ranks", "all of them"))
        if self._regions and not self._blame(_mean(self._microbatches), finding):
            self._blame(_mean(self._on_parts(by_labels=True)), finding)

    def _reweighted(self) -> None:
        """Fit a weight to each micro-batch, over all the wrong gradients at once."""
        cases = [each.case for each in self._gradients if each.case]
        count = self.accumulate
        if count < 2 or not self._regions or sum(truth(c).numel() for c in cases) < 4 * count:
            return
        parts = [
            torch.stack([each[case.sharded.subject].double() for each in self._microbatches], -1)
            for case in cases
        ]
        columns = [
            p.reshape(-1, count) / c.baseline.limit for p, c in zip(parts, cases, strict=True)
        ]
        wanted = [actual(case).reshape(-1, 1) / case.baseline.limit for case in cases]
        weights = torch.linalg.lstsq(torch.cat(columns).cpu(), torch.cat(wanted).cpu()).solution[
            :, 0
        ]
        if weights.max() - weights.min() < 0.1 * weights.abs().max():
            return
        shown = ", ".join(f"{round(weight, 3) + 0:g}" for weight in weights.tolist())
        fault = "divided on every pass, or reduced on every pass"
        if weights[:-1].abs().max() < 0.02 * weights[-1].abs():
            fault = "overwritten on every pass"
        words = (
            f"the micro-batches count with the weights {shown}, not 1/{count} each. "
            f"Is the running gradient {fault}?"
        )
        predictions = {
            c.sharded.subject: p @ weights.to(p) for c, p in zip(cases, parts, strict=True)
        }
        blame_if_predicted(self._gradients, predictions, Finding("accumulation", words))


def _mean(results: Sequence[Results]) -> Results:
    return {key: torch.stack([each[key] for each in results]).mean(0) for key in results[0]}
