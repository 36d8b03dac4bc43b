"""What lies beyond a step's numbers: an epoch's data, its end, averages, rates and dropout."""

import pytest
from mismatches import says

from parcheck.core.claims import Claim
from parcheck.results import Cause


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--strict epochs.py workers fork epoch-by-steps", "and the end of an epoch, using"),
        ("epochs.py own-data own-seed tally export own-clip", "counts for itself in 3.positive"),
        ("epochs.py replacement mirrored own-average", "the DataLoader's samples"),
        ("epochs.py stream same-noise", "masks from the same seed"),
        ("--strict epochs.py counts", "and the end of an epoch, using"),
        ("--strict epochs.py next", "losses (4)"),
        ("epochs.py next by-size", "more --steps than an epoch has"),
        ("epochs.py no-set-epoch", "HiddenBugWarning: The next epoch has the same batches"),
        ("epochs.py exit", "for 3 optimizer steps, using"),
        ("--ignore 'Sequential*' epochs.py stale-average", "left out update: --ignore"),
    ],
)
def test_correct_habits_pass(script, words, shown):
    answer = script(words)
    assert (answer.code, answer.cell["status"]) == (0, "pass"), answer.text
    assert shown in answer.text and "a whole epoch" not in answer.text


@pytest.mark.parametrize(
    ("habit", "cause", "claim"),
    [
        ("own-seed", Cause.SAME_SAMPLES, Claim.OVERLAPPING_EPOCH),
        ("own-split", Cause.SAME_SAMPLES, Claim.SHUFFLED_APART),
        ("own-order", Cause.SAME_SAMPLES, Claim.SHUFFLED_APART),
        ("stream split-twice", Cause.MISSING_SAMPLES, Claim.SHORT_EPOCH),
        ("own-labels", Cause.DIFFERENT_SAMPLES, Claim.PREPARED_APART),
        ("dropout", Cause.WRONG_DRAW, Claim.OTHER_DROPOUT),
        ("rate", Cause.SCHEDULE, Claim.UNRELATED_RATE),
        ("warm-up", Cause.SCHEDULE, Claim.LATER_RATES),
        ("stale-average", Cause.WRONG_UPDATE, Claim.UNMOVED_COPY),
        ("eval", Cause.REPLICAS_DIFFER, Claim.EVAL_MODE),
        ("reload", Cause.REPLICAS_DIFFER, Claim.DRIFTED_AFTER_EPOCH),
        ("plateau", Cause.REPLICAS_DIFFER, Claim.METRICS_APART),
        ("decay", Cause.SCHEDULE, Claim.RATE_AFTER_EPOCH),
        ("no-train", Cause.STALE_STATE, Claim.LEFT_IN_EVAL_MODE),
        ("later", Cause.SCALED, Claim.TIMES),
        ("summed own-clip", Cause.SCALED, Claim.HIDDEN_BY_CLIP),
        ("barrier", Cause.COLLECTIVE_MISMATCH, None),
        ("next barrier", Cause.COLLECTIVE_MISMATCH, None),
        ("next no-train", Cause.STALE_STATE, Claim.LEFT_IN_EVAL_MODE),
        ("set-epoch-alone", Cause.SAME_SAMPLES, Claim.SAME_SHUFFLE),
    ],
)
def test_faults_are_named(script, habit, cause, claim):
    answer = script(f"epochs.py {habit}")
    assert (answer.code, answer.cell["cause"]) == (1, cause), answer.text
    assert claim is None or says(answer.text, claim), answer.text


def test_ranks_that_number_labels_by_the_order_of_a_set_fail(script, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    answer = script("--steps 1 epochs.py set-order")
    assert (answer.code, answer.cell["cause"]) == (1, Cause.DIFFERENT_SAMPLES), answer.text


def test_orders_that_differ_are_weak_where_too_few_samples_can_be_read(script):
    answer = script("--steps 1 epochs.py own-order slow")
    assert "WEAK" in answer.text and "too few could be read" in answer.text, answer.text


def test_strict_fails_ranks_that_draw_the_same_masks(script):
    answer = script("--strict --steps 1 epochs.py same-noise")
    assert (answer.code, answer.cell["cause"]) == (1, Cause.WEAK), answer.text


def test_replicas_that_drift_fail_where_nothing_else_can_be_told(script):
    answer = script("odd.py sequence unreduced")
    assert (answer.code, answer.cell["cause"]) == (1, Cause.REPLICAS_DIFFER), answer.text
    assert says(answer.text, Claim.DRIFTED)
