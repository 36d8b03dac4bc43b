"""The pure parts of `parcheck script`, on recordings that are written here."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parcheck.core.claims import Claim
from parcheck.errors import CannotTell, Reason
from parcheck.layouts import Grid
from parcheck.results import Cause
from parcheck.script.batches.rebatching import Rebatcher
from parcheck.script.mesh import axes_of_group, axes_of_mesh, grid_of
from parcheck.script.recording import Argument, Microbatch, RecordedStep, ScriptRecording
from parcheck.script.rules.samples import compare_samples
from parcheck.script.rules.schedule import compare_rates
from parcheck.script.rules.start import other_size
from parcheck.script.step import Recordings
from parcheck.script.store import Store

DATA = torch.arange(480.0).view(120, 4)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path, 1 << 30)


def recording(store, first, rows=4, microbatches=1, rates=(0.1, 0.1, 0.1), scheduled=1):
    """A run that reads the rows of DATA from `first` on."""
    batches = iter(DATA[first:].split(rows))

    def microbatch():
        batch = next(batches)
        given = Argument("model.0", "train.py:1", store.put(batch), [*batch.shape], False, False)
        return Microbatch(arguments=[given])

    steps = [
        RecordedStep(
            [microbatch() for _ in range(microbatches)],
            rates={"weight": rate},
            scheduled=scheduled * number,
        )
        for number, rate in enumerate(rates)
    ]
    return ScriptRecording(steps, [{}] * 4, dtype="float32")


def rebatcher(store, own=None, firsts=(0, 60), **options):
    ranks = [recording(store, first, **options) for first in firsts]
    return Rebatcher(Recordings(ranks, own or recording(store, 0), store))


def claims(outcome):
    return [fact.claim for fact in outcome.finding.facts]


@pytest.mark.parametrize(("rows", "microbatches"), [(4, 1), (8, 2), (4, 4), (2, 8)])
def test_one_rank_gets_every_sample_once_in_as_many_batches_as_it_takes(store, rows, microbatches):
    data = rebatcher(store, recording(store, 0, rows, microbatches), microbatches=2)
    for step, planned in enumerate(data.plan().steps):
        batches = [store.get(key) for each in planned.arguments for key in each.values()]
        read = torch.cat([DATA[first + 8 * step :][:8] for first in (0, 60)])
        assert len(batches) == microbatches
        assert torch.cat(batches)[:, 0].sort().values.equal(read[:, 0])


def test_samples_that_cannot_be_divided_are_refused(store):
    with pytest.raises(CannotTell) as caught:
        rebatcher(store, recording(store, 0, microbatches=3)).plan()
    assert caught.value.reason == Reason.UNJOINABLE_BATCHES


def test_only_data_parallel_ranks_must_read_other_samples(store):
    assert not compare_samples(rebatcher(store), None).failed
    twins = rebatcher(store, firsts=(0, 0))
    assert claims(compare_samples(twins, None))[0] is Claim.SAME_BATCHES
    for rank in twins.runs.ranks:
        rank.model_peers = [0, 1]
    assert not compare_samples(twins, None).failed


DECAY, FASTER = (0.4, 0.3, 0.2), (0.4, 0.2, 0.0)


@pytest.mark.parametrize(
    ("rates", "scheduled", "claim"),
    [
        (DECAY, 1, None),
        ((0.8, 0.6, 0.4), 1, None),
        (FASTER, 2, Claim.EXTRA_STEPS),
        (FASTER, 1, Claim.WITH_THE_WORLD),
    ],
)
def test_a_rate_may_be_scaled_but_must_keep_its_course(store, rates, scheduled, claim):
    alone = recording(store, 0, rates=DECAY)
    data = rebatcher(store, alone, rows=2, rates=rates, scheduled=scheduled)
    outcome = compare_rates(data, alone)
    if claim is None:
        assert outcome.record.verdict == "pass"
    else:
        assert outcome.finding.cause == Cause.SCHEDULE and claim in claims(outcome)


def test_a_schedule_that_may_count_samples_gets_no_verdict(store):
    alone = recording(store, 0, rates=DECAY)
    data = rebatcher(store, alone, rates=FASTER)
    with pytest.raises(CannotTell) as caught:
        compare_rates(data, alone)
    assert caught.value.reason == Reason.SCHEDULE_UNCLEAR


def test_rates_that_differ_between_ranks_fail(store):
    data = rebatcher(store)
    data.runs.ranks[1].steps[2].rates["weight"] = 0.2
    assert claims(compare_rates(data, data.runs.own)) == [Claim.RATES_APART]


@pytest.mark.parametrize(
    ("count", "factor", "fails"), [(10_000, 1, False), (10_000, 2, True), (16, 2, False)]
)
def test_a_random_start_is_judged_by_its_size_if_it_has_one(count, factor, fails):
    theirs, ours, again = torch.randn(3, count, generator=torch.Generator().manual_seed(0))
    assert (other_size(theirs * factor, ours, again, world=2) is not None) == fails


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 4), min_size=2, max_size=3), st.randoms(use_true_random=False))
def test_a_mesh_is_read_from_its_names_or_from_all_but_one_of_its_groups(shape, random):
    names, world = ["pp", "dp", "tp"][: len(shape)], math.prod(shape)
    grid = Grid.of(**dict(zip(names, shape, strict=True)))
    assert grid_of(axes_of_mesh(shape, names), world) == grid
    made = random.sample(names, len(names) - 1)
    groups = [group for name in made for group in grid.groups([name])] + [list(range(world))]
    axes = [axis for group in groups for axis in axes_of_group(group)]
    assert grid_of(axes, world).sizes == grid.sizes


@pytest.mark.parametrize("group", [[0, 1, 3], [1, 2], [0], [0, 1, 2, 3, 4, 5], [0, 1, 2, 3]])
def test_a_group_that_is_no_axis_leaves_the_world_whole(group):
    assert grid_of(axes_of_group(group), 6) == Grid.of(world=6)
