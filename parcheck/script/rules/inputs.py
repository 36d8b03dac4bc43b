"""Holds the model's inputs to one rank's own, where handing them over would hide a fault."""

from __future__ import annotations

from collections.abc import Iterator

from parcheck.core.claims import Claim
from parcheck.core.findings import Finding
from parcheck.core.outcome import Outcome
from parcheck.judge.case import Subject
from parcheck.results import Cause, Kind
from parcheck.script.baselines import StepBaselines
from parcheck.script.batches.rebatching import Rebatcher, numbered, samples
from parcheck.script.mesh import Way
from parcheck.script.recording import DRAWN, Argument
from parcheck.script.samples import row_hashes

_INPUTS, _TOKENS = Subject(Kind.SAMPLES, "inputs"), Subject(Kind.SAMPLES, "choice of tokens")
_NEAR = 8  # times the RMS error that is allowed: logits so close may be in either order


def compare_joined(data: Rebatcher) -> Iterator[Outcome]:
    """Where the parts of a sequence make samples that one rank has too, so must their labels."""
    runs = data.runs
    if data.uses_loader or Way.CONTEXT not in runs.ways:
        return
    sides = [numbered(run.microbatches[0]) for run in (runs.ranks[0], runs.own)]
    first, *others = (name for name in sides[0] if name in sides[1])

    def by_sample(side: dict[str, Argument], name: str) -> dict[int, int]:
        inputs, values = (runs.store.get(side[each].key) for each in (first, name))
        rows = () if values.numel() % len(inputs) else row_hashes(values.reshape(len(inputs), -1))
        return dict(zip(row_hashes(inputs), rows, strict=False))

    for name in others:
        # What is drawn for a larger batch comes from another place in the generator's stream.
        is_comparable = sides[0][name].shape == sides[1][name].shape or not sides[1][name].is_random
        if is_comparable and sides[1][name].name not in DRAWN:
            theirs, own = (by_sample(side, name) for side in sides)
            if any(own.get(sample, row) != row for sample, row in theirs.items()):
                fact = Claim.CUT_APART(field=name, first=first)
                yield Outcome.failure(_INPUTS, Finding(Cause.DIFFERENT_SAMPLES, [fact]))


def local_statistics(data: Rebatcher) -> Iterator[Outcome]:
    """Doubt what is made with a statistic of a rank's batch, where one rank's batch is larger."""
    if data.joined == 1 or len(data.runs.ranks) == 1:
        return
    for name, argument in numbered(data.runs.ranks[0].microbatches[0]).items():
        if argument.is_mixed and name in data.handed_over():
            words = (
                f"the data at {argument.site.split()[0]} seems to be made with a statistic of each "
                "rank's own batch, and one rank was given it as it is. To train as on one rank, "
                "reduce that statistic over the ranks."
            )
            yield Outcome.noted(_INPUTS, "weak", words)
            return


def compare_tokens(data: Rebatcher, baselines: StepBaselines) -> Iterator[Outcome]:
    """Require the ranks' next tokens to be the likeliest, or nearly, where one rank's are."""
    store, index, steps = data.runs.store, baselines.index, baselines.follow(None, 1).steps
    if index + 1 >= len(steps) or not steps[index].outputs:
        return
    following = steps[index + 1].microbatches[0]
    if not (given := samples(following)) or not given.replaced or given.is_random:
        return
    if given.key == given.replaced:
        for name, other in numbered(following).items():
            if other.replaced not in ("", other.key) and len(data.replicas) == 1:
                fact = Claim.SAME_BUT(field=f"argument {name}")
                yield Outcome.failure(_INPUTS, Finding(Cause.DIFFERENT_SAMPLES, [fact]))
        return
    baseline = baselines.of(Subject(Kind.OUTPUT, next(iter(steps[index].outputs))))
    theirs, own, logits = store.get(given.key), store.get(given.replaced), baseline.truth.cpu()
    if logits.dim() < 2 or not len(theirs) == len(own) == len(logits):
        return
    theirs, own = (each.reshape(len(each), -1)[:, -1] for each in (theirs, own))
    logits = logits.reshape(len(logits), -1, logits.shape[-1])[:, -1]
    if not logits.argmax(-1).equal(own):  # it samples, or these are no tokens
        return
    for row, token in enumerate(theirs.tolist()):
        is_known = 0 <= token < logits.shape[1]
        if not is_known or logits[row].max() - logits[row, token] > _NEAR * baseline.limit:
            fact = Claim.OTHER_TOKEN(call=index + 1, row=row, token=token, own=int(own[row]))
            yield Outcome.failure(_TOKENS, Finding(Cause.WRONG_CHOICE, [fact]))
            return
