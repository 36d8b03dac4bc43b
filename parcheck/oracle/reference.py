"""The reference of a check: the user's oracle, run on the root with the ranks' draws replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from parcheck.core.activations import Activations, ActivationTrace
from parcheck.core.observation import AFTER_THE_PASS, Inputs, Observation
from parcheck.core.outcome import Outcome, failures
from parcheck.core.sides import Expectation, Tensors
from parcheck.engines.names import submodules
from parcheck.judge import Baseline
from parcheck.judge.case import Sharded, Subject, coarsest
from parcheck.layouts.trees import Path
from parcheck.oracle import shards, state
from parcheck.oracle.baselines import OracleBaselines, probe, results_of, run, weights_of
from parcheck.oracle.following import FollowedState
from parcheck.oracle.replay.review import ReplayReview, amend_step
from parcheck.oracle.runs import Oracle, invoke
from parcheck.oracle.updates import Updates
from parcheck.results import Kind

_OF_THE_STEP = Kind.NORM, *AFTER_THE_PASS
_REMEMBERED = 1 << 25  # weights times steps: the diagnosis gets all the steps of a small model
_UNPAIRED = (
    "the oracle changes {0}, but the ranks' side of it is not compared. Give it the oracle's name, "
    'or map it with names=; declare its layout, as in param_layouts={{"{0}": Shard(0)}}; or, in a '
    "Trainer, show it in named_buffers(). ignore= leaves it out."
)
_NOT_STATE = "it was taken for a logged value or a table built on demand, and not compared."
_ADOPTED = "it is from earlier steps, and the oracle's optimizer adopted it. resume= would test it."
_NARROW = "it is {}: an error that such an operation makes on both sides goes unseen."
_RANKS_OWN = (
    "the ranks change the buffer {0}, and the oracle does not. If it is scratch space, leave it "
    'out with ignore="{0}".'
)


@dataclass
class OracleReference:
    """A `Reference`. `screen` sees each step's truths, and may refuse them."""

    given: Oracle
    ignores: Callable[[Subject], bool]
    followed: FollowedState = field(default_factory=FollowedState)
    screen: Callable[[Iterable[Tensor]], object] | None = None
    updates: Updates | None = None
    history: list[Observation] = field(default_factory=list)
    replay: ReplayReview = field(default_factory=ReplayReview)
    last: OracleBaselines = field(init=False)
    _probed: Any = None

    @property
    def oracle(self) -> Oracle:
        """The oracle of the last step: at the ranks' state, and with their draws."""
        return self.last.oracle

    def probe(self, inputs: Inputs, before: Mapping[Subject, Sharded], with_backward: bool) -> Any:
        """Learn what the oracle returns and whether it draws. Its next run must return the same."""
        first = probe(self.followed.start(self.given, before), inputs, with_backward)
        self._probed, self.replay.is_needed = first.outputs, first.playback.heard_any
        return first.outputs

    def expect(self, observation: Observation) -> Expectation:
        size = sum(weight.numel() for weight in self.given.parameters.values())
        self.history = [*self.history, observation][-max(1, _REMEMBERED // max(size, 1)) :]
        self._start = self.followed.start(self.given, observation.before)
        self.last = self._baselines(free=False)
        self._probed = None
        self.replay.require_matched(self.oracle.replay, False, self._follow)
        return self._expectation(self.last)

    def reconsider(self, outcomes: Sequence[Outcome]) -> Expectation | None:
        if all(each.record.kind in AFTER_THE_PASS for each in failures(outcomes)):
            return None
        self.replay.require_matched(self.oracle.replay, True, self._follow)
        if doubt := self.replay.unmatched_choice(self.oracle.replay):
            return replace(self._expectation(self._baselines(free=True)), doubt=doubt)
        return None

    def review(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        for record in (outcome.record for outcome in outcomes if outcome.record.dtype):
            is_of_step = record.kind in _OF_THE_STEP
            record.truth = "float64" if is_of_step else str(self.oracle.truth_precision)
        amended = self.replay.amend(self.oracle.replay, list(outcomes))
        if self.updates is not None and any(each.record.kind == Kind.UPDATE for each in outcomes):
            return amend_step(self.updates.replay, amended)
        return amended

    def rerun(self, weights: Mapping[str, Tensor]) -> Tensors:
        seen = self.history[-1]
        weights = weights_of(self.oracle, seen) | {
            name: weight.to(self.oracle.parameters[name]) for name, weight in weights.items()
        }
        return results_of(run(self.oracle, seen, True, {}, weights), seen)

    def rerun_on_shards(self) -> list[Tensors]:
        return shards.on_shards(self.oracle, self.history[-1])

    def activations(self) -> tuple[ActivationTrace, ActivationTrace] | None:
        if not submodules(self.oracle.target):
            return None
        return self.trace(True, {}), self.trace(False, {})

    def trace(self, exact: bool, values: Mapping[Path, Tensor]) -> ActivationTrace:
        """Run the last step again through the submodules. `values` stand in for some inputs."""
        kept, oracle, seen = Activations(), self.oracle, self.history[-1]

        def call(module: nn.Module, *args: object, **kwargs: object) -> object:
            with kept.following(submodules(module)):
                return invoke(module, oracle.call, kwargs or args)

        run(replace(oracle, call=call), seen, exact, values, weights_of(oracle, seen))
        return kept.trace()

    def _baselines(self, free: bool) -> OracleBaselines:
        replay = replace(self._start.replay, dropout=self.replay.has_dropout, free=free)
        oracle = replace(self._start, replay=replay)
        found = self.followed.reference(oracle, self.history[-1], self.ignores, self._probed)
        if self.screen is not None:
            self.screen(each.truth for each in found.baselines.values())
        return found

    def _follow(self) -> None:
        """Keep the oracle's optimizer from missing a step that is not judged."""
        if self.updates is not None:
            self.updates.follow(self.history[-1], self.last.unused)

    def _expectation(self, found: OracleBaselines) -> Expectation:
        seen, updates = self.history[-1], self.updates
        paired = {s: each for s, each in found.state.items() if each and not self.ignores(s)}

        def baseline(subject: Subject) -> Baseline | None:
            if subject.kind in _OF_THE_STEP:
                return updates.baseline(seen, found.unused, subject) if updates else None
            own, held = found.baselines[subject], paired.get(subject) or seen.results[subject]
            # A result may be rounded to the test's dtype where the oracle's is not, but to no less.
            if own.dtype is not None and held.dtype in found.dtypes:
                own.dtype = coarsest(own.dtype, held.dtype)
            return own

        expectation = Expectation(baseline, found.coarsest, paired, found.earlier)
        expectation.remarks = [*self._uncompared_state(found), *self._trusted()]
        expectation.weights = self.given.parameters
        if updates is not None:
            expectation.needs_none = lambda name: name in found.unused and updates.minds_zero(name)
            expectation.settings = updates.settings
        return expectation

    def _trusted(self) -> Iterator[Outcome]:
        """Say what a pass rests on without having verified it."""
        for subject in sorted(self.followed.not_state, key=lambda each: each.of):
            yield Outcome.noted(subject, "unjudged", _NOT_STATE)
        if self.history[-1].step not in (None, 1):
            return
        if self.updates is not None and self.updates.initial_state.state:
            yield Outcome.noted(Subject(Kind.STATE, "the optimizer's state"), "unjudged", _ADOPTED)
        truth = self.oracle.truth_precision
        if truth.narrowed or (truth.dtype is None and not truth.is_declared):
            yield Outcome.noted(Subject(Kind.STATE, "the truth"), "unjudged", _NARROW.format(truth))

    def _uncompared_state(self, found: OracleBaselines) -> Iterator[Outcome]:
        for subject, sharded in found.state.items():
            if self.ignores(subject):
                yield Outcome.noted(subject, "ignored")
            elif sharded is None:
                yield Outcome.noted(subject, "weak", _UNPAIRED.format(subject.of))
        # A buffer that only the ranks change is scratch space or a fault: nothing shows which.
        seen = self.history[-1]
        alone = [s for s in seen.before if s.kind == Kind.BUFFER and s not in found.state]
        registered = state.registered(self.given.target) if alone else ()
        for subject in alone:
            if subject.of in registered and not self.ignores(subject):
                pairs = zip(seen.before[subject].shards, seen.after[subject].shards, strict=True)
                if any(_is_overwritten(old, new) for old, new in pairs):
                    yield Outcome.noted(subject, "weak", _RANKS_OWN.format(subject.of))


def _is_overwritten(old: Tensor | None, new: Tensor | None) -> bool:
    """Whether a buffer has other values, other than by a cast or as a table that has grown."""
    if old is None or new is None or old is new or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    return not state.same_bits(old, new)
