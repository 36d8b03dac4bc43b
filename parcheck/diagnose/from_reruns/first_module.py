"""The first submodule whose output, or whose gradient, goes wrong.

Nobody declares the layouts of activations, so one is right if any layout of its pieces matches.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from parcheck.core.activations import ActivationTrace, Spot
from parcheck.core.claims import Claim
from parcheck.core.findings import Finding, Onset
from parcheck.diagnose.from_reruns.experiments import control
from parcheck.diagnose.from_values.factors import scaled_part
from parcheck.diagnose.search import Search
from parcheck.diagnose.wrong_tensor import Clues, WrongTensor
from parcheck.judge import Baseline
from parcheck.judge.case import Case, Sharded, coarsest
from parcheck.layouts import Placement
from parcheck.oracle.fitting import readings
from parcheck.results import Cause, Kind

_TOLERANCE = 8.0  # times the noise: one sample of it, and no rerun to settle a near miss
_GROSS = 0.3  # relative error: what a right tensor scores when read by the wrong layout
_NEARBY = 32  # activations before or after a wrong one that are worth a look
_READINGS = 3  # of a wrong activation, the nearest that are diagnosed
_APART = (Cause.MISSING_REDUCTION, Cause.REPLICAS_DIFFER)
# The module's cause is preferred to a mere symptom only if it is a proven sum, factor or offset.
_SYMPTOMS = (Cause.SOME_ROWS, Cause.SOME_RANKS, Cause.SCALED)
_REPAIRS = (Cause.MISSING_REDUCTION, Cause.SCALED, Cause.CONSTANT_OFFSET)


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
        count = len(sharded.grid)
        baseline = Baseline(truth, coarsest(sample.dtype, sharded.dtype), count, _TOLERANCE)
        baseline.observe(sample)
        sharded = replace(sharded, placements=[Placement(tuple(truth.shape))] * count)
        distinct, found = len({id(piece) for piece in sharded.shards}), []
        for reading, _ in readings(sharded.to(truth.device), partials=True):
            if reading.placements[0].partials <= distinct:  # copies of one tensor are not terms
                found.append(Case.judged(reading, baseline))
                if found[-1].measure.passes:
                    return found[-1:]
        if any(piece is None for piece in sharded.shards):
            return []  # the other ranks' share is unknown
        return sorted(found, key=lambda case: case.measure.error)

    @property
    def is_right(self) -> bool:
        return bool(self.cases) and self.cases[0].measure.passes


def cause(search: Search) -> Finding | None:
    """What is wrong at that module, if it says more than the failure itself shows."""
    if not (found := search.recall(onset)) or not (there := found.finding):
        return None
    own = search.from_values(search.wrong).cause
    # An activation in another order may be in a layout of its own, which the next module expects.
    if there.cause == Cause.PERMUTED and search.wrong.truth.numel() == 1:
        return None
    if own in _SYMPTOMS:
        return there if there.proven and there.cause in _REPAIRS else None
    is_located = own == Cause.UNEXPLAINED != there.cause and search.wrong.kind != Kind.GRADIENT
    return there if there.proven or there.cause == Cause.SCALED or is_located else None


def onset(search: Search) -> Onset | None:
    """Find the first wrong module, if both sides can be traced."""
    wrong = search.wrong
    if search.recall(_traces) is None:
        return None
    if wrong.kind != Kind.GRADIENT:
        return _forward(search).onset
    # A loss can match after a wrong forward pass. On several ranks, where a layout can be misread,
    # that is looked into only if the gradient shows nothing by itself.
    is_open = not (search.seen.is_check or search.from_values(wrong).proven)
    if wrong.clues.only_loss and (len(wrong.grid) == 1 or is_open):
        walk = search.recall(_forward)
        if walk and walk.onset and walk.onset.finding:
            return replace(walk.onset, finding=replace(walk.onset.finding, proven=True))
    return _Walk(search, backward=True).onset


def backward_alone(search: Search) -> Finding | None:
    """Where only a loss has matched, the modules' outputs must clear the forward pass."""
    first, *detail = search.from_values(search.wrong).facts
    if first.claim is not Claim.AFTER_LOSS:
        return None
    if search.recall(_traces):
        walk = search.recall(_forward)
        is_cleared = walk is not None and walk.has_found_only_right
    else:  # a function's one output is all that there is
        is_cleared = search.seen.is_check and search.has_time()
    facts = [Claim.AFTER_FORWARD(), *detail]
    return Finding(Cause.WRONG_BACKWARD, facts, proven=False) if is_cleared else None


def _traces(search: Search) -> tuple[ActivationTrace, ActivationTrace] | None:
    return search.reference.activations()


def _forward(search: Search) -> _Walk:
    return _Walk(search, backward=False)


class _Walk:
    """Goes through the activations in the order in which they are made, up to a wrong one."""

    def __init__(self, search: Search, backward: bool):
        traces = search.recall(_traces)
        assert traces is not None
        exact, sample = traces
        self.search, self.backward = search, backward
        self.made, self.taken = ("input", "output") if self.backward else ("output", "input")
        self.flow = exact.flow
        again = control(search, spots=list(exact.values), backward=self.backward)
        calls, held = (again.calls, again.activations) if again else ([], {})
        # A module that the ranks call more often, as on chunks, has no one tensor to compare.
        odd = {name for own in calls for name in own if own[name] != self.flow.calls.get(name)}
        held = {spot: each for spot, each in held.items() if spot.module not in odd}
        truth, noise = (k.gradients if self.backward else k.values for k in (exact, sample))
        spots = self.flow.backward if self.backward else self.flow.forward
        self.ahead = [_Activation(s, held.get(s), truth.get(s), noise.get(s)) for s in spots]
        self.passed: list[_Activation] = []
        self.onset = self._run()

    @property
    def has_found_only_right(self) -> bool:
        """One that is taken for misread may instead be too small to spoil what follows."""
        judged = [each for each in self.passed if each.cases]
        is_at_fault = self.onset is not None and self.onset.finding is not None
        return bool(judged) and not is_at_fault and all(each.is_right for each in judged)

    def _run(self) -> Onset | None:
        while self.ahead:
            each = self.ahead.pop(0)
            if each.cases and not each.is_right and not self._is_misread(each):
                return self._at(each)
            self.passed.append(each)
            if self.backward and each.spot.side == "output":
                for wrong in self.search.failures:
                    if wrong.subject.of.rpartition(".")[0] == each.spot.module:
                        return self._at_weight(each.spot.module, wrong)
        # No submodule is wrong, so it happens in the outermost module's own code.
        wrong = self.search.wrong
        if found := self._in_a_sum(wrong, self.search.from_values(wrong)):
            return found
        if self.flow.is_whole and self.passed and all(each.is_right for each in self.passed):
            return Onset([Claim.ALL_RIGHT(kind="gradient" if self.backward else "output")])
        return None

    def _is_misread(self, suspect: _Activation) -> bool:
        """If what is computed from it is right, it only has a layout that we do not know."""
        if not suspect.cases[0].measure.error > _GROSS * suspect.cases[0].baseline.size:
            return False
        for each in self.ahead[:_NEARBY]:
            pair = (each.spot, suspect.spot) if self.backward else (suspect.spot, each.spot)
            if self.flow.feeds(*pair) and each.is_right and each.cases[0].baseline.size:
                return True
        return False

    def _at_weight(self, module: str, wrong: WrongTensor) -> Onset:
        there, own = map(self.search.from_values, (wrong, self.search.wrong))
        # A shard of a weight cannot show that it lacks the other ranks' terms.
        is_shard = bool(wrong.case.sharded.placements[0].cuts) and not there.proven
        unsummed = self._unsummed() if there.cause == Cause.MISSING_REDUCTION or is_shard else None
        found = unsummed or Onset([Claim.WEIGHT_FIRST(module=module)], module)
        return replace(found, nearer=wrong.subject if there.proven or not own.proven else None)

    def _at(self, culprit: _Activation) -> Onset:
        (module, _, side), (wrong, finding) = culprit.spot, self._diagnosed(culprit)
        if found := self._in_a_sum(wrong, finding):
            return found
        if side == self.made:
            facts = [(Claim.LEAVES_FIRST if self.backward else Claim.OUTPUT_FIRST)(module=module)]
        else:  # it happened in the code between two modules
            caller = self.flow.caller(culprit.spot)
            facts = [(Claim.REACHES_FIRST if self.backward else Claim.INPUT_FIRST)(module=module)]
            facts.append(Claim.OWN_CODE(caller=caller) if caller else Claim.OUTER_CODE())
            if caller and not self.backward:
                facts = [Claim.BEFORE_CALL(caller=caller, module=module)]
            module = caller or module
        return Onset(facts, module, self._at_spot(culprit.spot, finding))

    def _diagnosed(self, culprit: _Activation) -> tuple[WrongTensor, Finding]:
        known = dict(self.search.wrong.clues.known)
        what = "gradient at the output" if self.backward else "input"
        for each in self.passed[-_NEARBY // 2 :]:
            if each.truth is not None and each.spot.side == self.taken:
                known[f"the {what} of {each.spot.module}"] = each.truth
        wrongs = [
            WrongTensor(case, Clues(known=known, cut_lengths=self.search.wrong.clues.cut_lengths))
            for case in culprit.cases[:_READINGS]
        ]
        # Terms with a bias in each are also replicas that lack a sum. Did they stay apart?
        apart = len(self.search.wrong.case.versions) > 1

        def doubt(found: Finding) -> tuple[bool, ...]:
            is_vague = found.cause == Cause.UNEXPLAINED
            return not found.proven, (found.cause == Cause.MISSING_REDUCTION) != apart, is_vague

        # Equal pieces are often tables, which the ranks are meant to share.
        found = map(self.search.from_values, wrongs)
        findings = [each for each in found if each.cause != Cause.IDENTICAL_SHARDS]
        vague = Finding(Cause.UNEXPLAINED, [Claim.NO_FIT()], proven=False)
        return wrongs[0], min([*findings, vague], key=doubt)

    def _in_a_sum(self, wrong: WrongTensor, finding: Finding) -> Onset | None:
        """Terms that were never added up, or a branch that counts too much or too little."""
        if finding.cause in _APART and (found := self._unsummed()):
            return found
        if finding.proven or self.backward:
            return None
        for each in self.passed[::-1][: 4 * _NEARBY]:
            (name, _, side), part = each.spot, each.truth
            if side == "output" and part is not None and (share := scaled_part(wrong, name, part)):
                return Onset([Claim.ADDED_IN(module=name)], name, share)
        return None

    def _unsummed(self) -> Onset | None:
        """Terms of a sum are right in themselves, until they are used as if they were the sum."""
        maker = None
        for each in (each for each in reversed(self.passed) if each.cases):
            if not each.is_right or each.cases[0].sharded.placements[0].partials == 1:
                break
            maker = each if each.spot.side == self.made else maker
        if maker is None:
            return None
        module = maker.spot.module
        claim = Claim.GRADIENT_UNSUMMED if self.backward else Claim.OUTPUT_UNSUMMED
        finding = self._at_spot(maker.spot, Finding(Cause.MISSING_REDUCTION, [Claim.TERMS_USED()]))
        return Onset([claim(module=module, layout=maker.cases[0].sharded.layout)], module, finding)

    def _at_spot(self, spot: Spot, finding: Finding) -> Finding:
        claim = Claim.AT_GRADIENT if self.backward else Claim.AT_MODULE
        fact = claim(side=spot.side, module=spot.module, fact=finding.facts[0])
        return replace(finding, facts=[fact, *finding.facts[1:]])
