"""Faults that the steps compared cannot show: in a collator, or later in a schedule."""

import pytest
from mismatches import says

from parcheck.core.claims import Claim
from parcheck.results import Cause


@pytest.mark.parametrize(
    "words",
    [
        "collating.py",
        "collating.py objects own-generator",
        "own_schedule.py rounded broadcast",
        "own_schedule.py rounded lambda",
    ],
)
def test_correct_scripts_pass(script, words):
    answer = script(words)
    assert (answer.code, answer.cell["status"]) == (0, "pass"), answer.text
    assert "the DataLoader's samples" not in answer.text


@pytest.mark.parametrize(
    ("words", "cause", "claim"),
    [
        ("collating.py own-labels", Cause.DIFFERENT_SAMPLES, Claim.COLLATED_APART),
        ("collating.py objects own-labels", Cause.DIFFERENT_SAMPLES, Claim.COLLATED_APART),
        ("collating.py centred", Cause.LOCAL_STATISTIC, Claim.COLLATED_TOGETHER),
        ("own_schedule.py short", Cause.SCHEDULE, Claim.LATER_RATES),
        ("own_schedule.py short halved", Cause.SCHEDULE, Claim.LATER_RATES),
        ("own_schedule.py short lambda", Cause.SCHEDULE, Claim.LATER_RATES),
    ],
)
def test_faults_are_named(script, words, cause, claim):
    answer = script(words)
    assert (answer.code, answer.cell["cause"]) == (1, cause), answer.text
    assert says(answer.text, claim), answer.text


@pytest.mark.parametrize(
    ("habit", "why"), [("louder", "makes the field 1 otherwise"), ("stream", "could not be tried")]
)
def test_a_collator_that_cannot_be_verified_is_weak(script, habit, why):
    answer = script(f"collating.py {habit}")
    assert (answer.code, answer.cell["status"]) == (0, "weak"), answer.text
    assert why in answer.text
