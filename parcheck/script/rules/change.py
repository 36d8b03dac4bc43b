"""What two commands at one rank show by themselves, before one is given the other's data."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.observation import LOSS
from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.batches.rebatching import Rebatcher, numbered
from parcheck.script.one_rank import OneRank
from parcheck.script.recording import Epoch, RecordedStep, ScriptRecording
from parcheck.script.samples import fingerprint, row_hashes, split
from parcheck.script.step import Recordings

_DATA = Subject(Kind.SAMPLES, "data")
_BY_CHANCE = (
    "the two sides draw other data, and the oracle was given the tested side's. A change in how it "
    "is prepared would pass."
)

Rows = dict[str, Counter[int]]  # the hashes of each field's rows


def has_same_bits(runs: Recordings) -> bool:
    """Whether every weight, loss, gradient and rate is the oracle's, and training moves at all."""

    def numbers(step: RecordedStep) -> object:
        return step.loss, step.gradients, step.clipped, step.rates, step.settings

    tested, own = runs.ranks[0], runs.own
    is_equal = [*map(numbers, tested.steps)] == [*map(numbers, own.steps)]
    gradients = (shard for step in own.steps for shard in step.gradients.values() if shard)
    has_moved = any(own.states[0][name] != own.states[-1][name] for name in own.trained())
    if not (len(runs.ranks) == 1 and is_equal and tested.states == own.states and has_moved):
        return False
    loaded = (runs.store.get(shard.key) for shard in gradients)
    return any(each.any() and each.isfinite().all() for each in loaded)


def same_bits(runs: Recordings) -> Iterator[Outcome]:
    """List what `has_same_bits` has compared."""
    for number, step in enumerate(runs.own.steps, 1):
        names = [name for name, shard in step.gradients.items() if shard]
        subjects = [Subject(kind, name) for kind in (Kind.GRADIENT, Kind.UPDATE) for name in names]
        for subject in (LOSS, *subjects):
            outcome = Outcome.noted(subject, "pass")
            outcome.record.step = number
            yield outcome


def draw_alike(runs: Recordings) -> bool:
    """Whether each forward pass takes as many random numbers on both sides."""
    tested, own = ([m.generator for m in run.microbatches] for run in (runs.ranks[0], runs.own))
    return tested == own


def compare_epochs(runs: Recordings, one_rank: OneRank) -> Iterator[Outcome]:
    """Find a field of the dataset that has changed, other than by how its values were drawn."""
    for at, (ours, theirs) in enumerate(_epochs(runs)):
        for name in ours.differing(theirs):
            if name not in list(one_rank.with_another_seed().epochs.values())[at].differing(theirs):
                yield _changed(name, has_same_samples=bool(ours.agreeing(theirs)))
            elif any(f and f.identifies for f in map(ours.fields.get, ours.agreeing(theirs))):
                yield _changed(name, has_same_samples=True)


def _epochs(runs: Recordings) -> list[tuple[Epoch, Epoch]]:
    return list(zip(runs.ranks[0].epochs.values(), runs.own.epochs.values(), strict=False))


def compare_data(data: Rebatcher, one_rank: OneRank) -> Iterator[Outcome]:
    """Find a change in the data, which handing it over would hide."""
    runs, reseeded = data.runs, one_rank.with_another_seed
    tested, own = runs.ranks[0], runs.own
    yield from compare_epochs(runs, one_rank)
    is_unseen = not all(a.fields and a.agreeing(b) == list(a.fields) for a, b in _epochs(runs))
    rows, own_rows = _rows(data, tested), _rows(data, own)
    if not (differing := _differing(rows, own_rows)):
        return
    handed = [name for name in differing if not (data.uses_samples and _is_loaded(name))]
    if not handed:
        if is_unseen and _differing(_samples(data, tested), _samples(data, own)):
            yield Outcome.noted(_DATA, "weak", _BY_CHANCE)
        return
    yield _judge_handed(data, handed, rows, own_rows, lambda: _rows(data, reseeded()))


def changed_batches(data: Rebatcher) -> Finding | None:
    """After a wrong loss: name the field that the two collators make otherwise."""
    tested, own = data.runs.ranks[0], data.runs.own
    if data.uses_samples and data.joined == 1 and _samples(data, tested) == _samples(data, own):
        for name in filter(_is_loaded, _differing(_rows(data, tested), _rows(data, own))):
            return _changed(name, has_same_samples=True).finding
    return None


def _judge_handed(
    data: Rebatcher, differing: list[str], tested: Rows, own: Rows, reseeded: Callable[[], Rows]
) -> Outcome:
    """Data that depends on the seed may differ by chance, unless other fields show the same."""
    agreeing = (tested[name] for name in tested.keys() & own.keys() - set(differing))
    has_same_samples = any(2 * len(rows) > rows.total() > 2 for rows in agreeing)
    if has_same_samples and not data.uses_loader:
        return _changed(differing[0], has_same_samples)
    drawn = _differing(own, reseeded())
    if fixed := [name for name in differing if name not in drawn and not data.has_other_shapes]:
        return _changed(fixed[0], has_same_samples)
    return Outcome.noted(_DATA, "weak", _BY_CHANCE)


def _changed(name: str, has_same_samples: bool) -> Outcome:
    claim = Claim.SAME_BUT if has_same_samples else Claim.OTHER_DATA
    field = name if " " in name else f"field {name}"
    return Outcome.failure(_DATA, Finding(Cause.DIFFERENT_SAMPLES, [claim(field=field)]))


def _rows(data: Rebatcher, recording: ScriptRecording) -> Rows:
    """Hash what is loaded, and what else the oracle would be given in place of its own."""
    found: Rows = defaultdict(Counter)
    are_alike = draw_alike(data.runs)
    for step_number, step in enumerate(recording.steps):
        for microbatch in step.microbatches:
            keys = [(f"field {n}", k) for b in microbatch.batches for n, k in b.tensors.items()]
            for name, argument in numbered(microbatch).items():
                # Before the first step, the generator depends on how the model was made.
                is_fixed = not argument.is_random or (are_alike and step_number)
                if is_fixed and not argument.from_loader:
                    keys.append((f"argument {name}", argument.key))
            for name, key in keys:
                found[name].update(row_hashes(data.runs.store.get(key)))
    return found


def _differing(one: Rows, other: Rows) -> list[str]:
    """One side may take more samples in a step than the other."""
    shared = (name for name in one if name in other)
    return [n for n in shared if not (one[n] <= other[n] or other[n] <= one[n])]


def _is_loaded(name: str) -> bool:
    return name.startswith("field ")


def _samples(data: Rebatcher, recording: ScriptRecording) -> Rows:
    batches = (batch for step in recording.steps for batch in step.batches)
    packed = (data.runs.store.get_bytes(batch.samples) for batch in batches)
    return {"samples": Counter(fingerprint(sample) for each in packed for sample in split(each))}
