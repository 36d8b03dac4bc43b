"""On the root: the first submodule whose output, or whose gradient, goes wrong.

Nobody declares the layouts of activations, so one is right if any layout of its pieces matches.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from parcheck.diagnose.diagnosis import Diagnosis, Failure
from parcheck.diagnose.tracing import Spot, Trace
from parcheck.diagnose.values import UNEXPLAINED, Clues, Finding, diagnose
from parcheck.diagnose.values.factors import scaled_part
from parcheck.diagnose.values.readings import readings
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, coarsest

_TOLERANCE = 8.0  # times the noise: one sample of it, and no rerun to settle a near miss
_GROSS = 0.3  # relative error: what a right tensor scores when read by the wrong layout
_OPEN = ("unexplained", "wrong-backward", "replicas-differ")  # a place may well say more
_EXACT = ("missing-reduction", "scaled", "constant-offset")


@dataclass
class _Activation:
    spot: Spot
    sharded: Sharded | None
    truth: Tensor | None
    sample: Tensor | None

    @cached_property
    def cases(self) -> list[Case]:
        """The reading that is right, or else all, the nearest first. None for a foreign shape."""
        sharded, truth, sample = self.sharded, self.truth, self.sample
        if sharded is None or truth is None or sample is None or sharded.dtype is None:
            return []
        dtype = coarsest(sample.dtype, sharded.dtype)
        baseline = Baseline(truth, dtype, len(sharded.grid), _TOLERANCE)
        baseline.observe(sample)
        distinct, found = len({id(piece) for piece in sharded.pieces}), []
        for reading in readings(sharded.to(truth.device), sums=True):
            if reading.placements[0].terms <= distinct:  # copies of one tensor are not terms
                found.append(Case.judged(reading, baseline))
                if found[-1].measure.passes:
                    return found[-1:]
        if any(piece is None for piece in sharded.pieces):
            return []  # the other ranks' share is unknown
        return sorted(found, key=lambda case: case.measure.error)

    @property
    def is_right(self) -> bool:
        return bool(self.cases) and self.cases[0].measure.passes

    @property
    def is_wrong(self) -> bool:
        return bool(self.cases) and not self.is_right

    @property
    def is_partial(self) -> bool:
        return self.is_right and self.cases[0].sharded.placements[0].terms > 1


@dataclass
class Search:
    """`gathered` are the ranks' activations, or gradients, in a rerun. There may be none."""

    diagnosis: Diagnosis
    truth: Trace
    sample: Trace
    gathered: Mapping[Spot, Sharded]
    backward: bool
    _passed: list[_Activation] = field(default_factory=list)

    def run(self) -> None:
        truth, sample = (
            t.gradients if self.backward else t.values for t in (self.truth, self.sample)
        )
        self._lead = self.diagnosis.leading
        self._all = [
            _Activation(spot, self.gathered.get(spot), truth.get(spot), sample.get(spot))
            for spot in self._order()
        ]
        for at, each in enumerate(self._all):
            if each.is_wrong and not self._is_misread(each, self._all[at + 1 :]):
                return self._blame(each)
            self._passed.append(each)
            if self.backward and (failure := self._failed_weight(each.spot)):
                return self._blame_weight(each.spot.module, failure)
        if self._lead.case is not None and self._lead.case.actual is not None:
            self._blame_the_end(self._lead.case)

    def _order(self) -> list[Spot]:
        if not self.backward:
            return self.truth.reached
        # Spots that share a tensor return together; the one reached last comes first.
        first = {id(self.truth.nodes[spot]): at for at, spot in enumerate(self.truth.returned)}
        reached = {spot: at for at, spot in enumerate(self.truth.reached)}
        return sorted(
            self.truth.returned, key=lambda s: (first[id(self.truth.nodes[s])], -reached[s])
        )

    def _is_misread(self, suspect: _Activation, later: list[_Activation]) -> bool:
        """If what is computed from it is right, it only has a layout that we do not know."""
        case = suspect.cases[0]
        if not case.measure.error > _GROSS * case.baseline.size:
            return False
        for each in later[:32]:
            pair = (each.spot, suspect.spot) if self.backward else (suspect.spot, each.spot)
            if self.truth.feeds(*pair) and each.is_right and each.cases[0].baseline.size:
                return True
        return False

    def _failed_weight(self, spot: Spot) -> Failure | None:
        for failure in self.diagnosis.failures if spot.side == "output" else ():
            if failure.record.name.removeprefix("gradient of ").rpartition(".")[0] == spot.module:
                return failure
        return None

    def _blame_weight(self, module: str, failure: Failure) -> None:
        if not failure.record.cause:
            self.diagnosis.diagnose(failure)
        if failure.firm or not self._lead.firm:
            self._lead = self.diagnosis.chosen = failure
        if failure.record.cause != "missing-reduction" or not self._blame_unreduced():
            words = f"in backward, {module} is the first with a wrong gradient."
            self._lead.point_at(module, words)

    def _blame(self, culprit: _Activation) -> None:
        finding, (module, _, side) = self._diagnose(culprit), culprit.spot
        apart = finding.cause in ("missing-reduction", "replicas-differ")
        if apart and self._blame_unreduced():
            return
        if not finding.firm and self._blame_branch(culprit.cases[0]):
            return
        words = {
            (False, "output"): f"the output of {module} is the first to go wrong.",
            (False, "input"): f"the output of {module} is the first to go wrong, as its input is.",
            (
                True,
                "input",
            ): f"in backward, the gradient that leaves {module} is the first to go wrong.",
            (
                True,
                "output",
            ): f"in backward, the gradient that reaches {module} is the first to go wrong.",
        }[self.backward, side]
        if self.backward == (side == "output"):  # it happened in the code between two modules
            parent = self._caller(culprit.spot)
            words += f" Look in {parent or 'the outermost module'}'s own code."
            if parent:
                module = parent
                words = (
                    words
                    if self.backward
                    else (
                        f"{parent} is the first to go wrong, in its own code before it calls "
                        f"{culprit.spot.module}."
                    )
                )
        self._lead.point_at(module, words)
        located = self._lead.record.cause == "unexplained" and finding.cause != "unexplained"
        if finding.firm or finding.cause == "scaled" or (located and not self.backward):
            self._adopt(module, finding)

    def _caller(self, spot: Spot) -> str:
        """The innermost submodule that is running when `spot` is reached."""
        running: list[str] = []
        for each in self.truth.reached[: self.truth.reached.index(spot)]:
            if each.side == "input":
                running.append(each.module)
            elif each.module in running:
                del running[running.index(each.module) :]
        return next((name for name in reversed(running) if name != spot.module), "")

    def _diagnose(self, culprit: _Activation) -> Finding:
        clues = Clues(known=self._known())
        found = [diagnose(case, clues) for case in culprit.cases[:3]]
        found = [each for each in found if each.cause != "identical-shards"]  # tables, often
        # Terms with a bias in each are also replicas that lack a sum. Did they stay apart?
        apart = self._lead.case is not None and len(self._lead.case.versions) > 1
        found.sort(key=lambda f: (not f.firm, (f.cause == "missing-reduction") != apart))
        if found and not found[0].firm:
            return next((each for each in found if each.cause != "unexplained"), UNEXPLAINED)
        return found[0] if found else UNEXPLAINED

    def _known(self) -> dict[str, Tensor]:
        assert self._lead.case is not None
        known = dict(self.diagnosis.clues(self._lead.case.sharded.subject).known)
        for each in self._passed[-16:]:
            if each.truth is not None and each.spot.side == (
                "output" if self.backward else "input"
            ):
                what = "gradient at the output" if self.backward else "input"
                known[f"the {what} of {each.spot.module}"] = each.truth
        return known

    def _blame_the_end(self, case: Case) -> None:
        """No submodule is wrong, so it happens in the outermost module's own code."""
        cause = self._lead.record.cause
        if cause in ("missing-reduction", "replicas-differ") and self._blame_unreduced():
            return
        if not self._lead.firm and self._blame_branch(case):
            return
        if self.truth.is_whole and self._passed and all(each.is_right for each in self._passed):
            what = "gradient" if self.backward else "output"
            self._lead.place = f"every submodule's {what} is right: look in the outermost module."

    def _blame_unreduced(self) -> bool:
        """Terms of a sum are right in themselves, until they are used as if they were the sum."""
        makers = []
        for each in reversed([each for each in self._passed if each.cases]):
            if not each.is_partial:
                break
            if each.spot.side == ("input" if self.backward else "output"):
                makers.append(each)
        if not makers:
            return False
        module, layout = makers[-1].spot.module, makers[-1].cases[0].sharded.layout
        what = f"gradient that leaves {module}" if self.backward else f"output of {module}"
        self._lead.point_at(module, f"the {what} is {layout}, and is never summed.")
        words = "the ranks hold terms that add up to the oracle's, and go on with them as they are."
        self._adopt(module, Finding("missing-reduction", f"{words} An all-reduce is missing."))
        return True

    def _blame_branch(self, case: Case) -> bool:
        outputs = [each for each in reversed(self._passed) if each.spot.side == "output"]
        parts = {each.spot.module: each.truth for each in outputs[:64] if each.truth is not None}
        if self.backward or not (found := scaled_part(case, parts)):
            return False
        module, finding = found
        self._lead.point_at(module, f"it goes wrong where the output of {module} is added in.")
        self._adopt("", finding)
        return True

    def _adopt(self, module: str, finding: Finding) -> None:
        cause = self._lead.record.cause
        refines = cause in ("some-rows", "some-ranks", "scaled") and finding.cause in _EXACT
        if not self._lead.firm and (cause in _OPEN or (refines and finding.firm)):
            self._lead.adopt(
                replace(finding, words=f"at {module}, " * bool(module) + finding.words)
            )
            self.diagnosis.chosen = self._lead
