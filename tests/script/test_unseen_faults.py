"""Faults that the steps compared cannot show: in a collator, or later in a schedule."""

import pytest
from mismatches import says

from parcheck.core.claims import Claim
from parcheck.errors import Reason
from parcheck.results import Cause


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("collating.py mixup", "the DataLoader's batches"),
        ("collating.py objects own-generator", "the DataLoader's batches"),
        ("collating.py records", "the DataLoader's samples"),
        ("own_schedule.py rounded broadcast", "and the end of an epoch, using"),
        ("own_schedule.py rounded lambda", "and the end of an epoch, using"),
        ("own_schedule.py larger-batch by-loader", "and the end of an epoch, using"),
        ("own_schedule.py timed", "and the end of an epoch, using"),
        ("own_schedule.py restarts", "and the end of an epoch, using"),
    ],
)
def test_correct_scripts_pass(script, words, shown):
    answer = script(words)
    assert (answer.code, answer.cell["status"]) == (0, "pass"), answer.text
    assert shown in answer.text


@pytest.mark.parametrize(
    ("words", "cause", "claim"),
    [
        ("collating.py own-labels", Cause.DIFFERENT_SAMPLES, Claim.COLLATED_APART),
        ("collating.py objects own-labels", Cause.DIFFERENT_SAMPLES, Claim.COLLATED_APART),
        ("collating.py centred", Cause.LOCAL_STATISTIC, Claim.COLLATED_TOGETHER),
        ("collating.py records centred", Cause.LOCAL_STATISTIC, Claim.COLLATED_TOGETHER),
        ("own_schedule.py short restarts", Cause.SCHEDULE, Claim.LATER_RATES),
        ("own_schedule.py short", Cause.SCHEDULE, Claim.LATER_RATES),
        ("own_schedule.py larger-batch by-loader short", Cause.SCHEDULE, Claim.LATER_RATES),
        ("own_schedule.py short halved", Cause.SCHEDULE, Claim.LATER_RATES),
        ("own_schedule.py short lambda", Cause.SCHEDULE, Claim.LATER_RATES),
    ],
)
def test_faults_are_named(script, words, cause, claim):
    answer = script(words)
    assert (answer.code, answer.cell["cause"]) == (1, cause), answer.text
    assert says(answer.text, claim), answer.text


@pytest.mark.parametrize(
    ("habit", "why"),
    [
        ("louder", "makes the field 1 differently"),
        ("centred flipped", "take a statistic"),
        ("stream", "could not be tried"),
        ("objects counted", "could not be tried"),
    ],
)
def test_a_collator_that_cannot_be_verified_is_weak(script, habit, why):
    answer = script(f"collating.py {habit}")
    assert (answer.code, answer.cell["status"]) == (0, "weak"), answer.text
    assert why in answer.text


def test_positions_within_joined_batches_are_no_fault_of_the_scripts(script):
    answer = script("collating.py indexed")
    assert answer.cell["message"].startswith(f"Cannot tell ({Reason.UNJOINABLE_BATCHES})")
    assert "field 3 holds positions" in answer.text


@pytest.mark.parametrize(
    ("over", "verdict"), [("rank", "WEAK"), ("world", "PASS"), ("sample", "PASS")]
)
def test_data_that_is_centred_over_a_ranks_batch_is_weak(script, over, verdict):
    answer = script(f"--steps 1 advantages.py {over}")
    assert f"{verdict}:" in answer.text, answer.text
    assert ("statistic of each rank's own batch" in answer.text) == (verdict == "WEAK")
