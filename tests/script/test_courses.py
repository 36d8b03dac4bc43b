"""A schedule's further course: how it is foreseen, and when two are held to be apart."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LambdaLR

from parcheck.script.rank.courses import of_scheduler
from parcheck.script.rules.courses import parts_later

TAKEN = 3
DECAYS = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "to a floor": lambda done: max(0.1, 1 - done),
    "in stages": lambda done: 0.1 ** ((done > 0.3) + (done > 0.6)),
}
schedules = given(
    decay=st.sampled_from(list(DECAYS)),
    total=st.integers(400, 1_000_000),
    warm_up=st.floats(0.05, 0.1),
    growth=st.sampled_from([2, 3, 4]),
    data=st.data(),
)
quickly = settings(max_examples=25, deadline=None, derandomize=True)


def foreseen(make, rate=1.0):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=rate)
    scheduler = make(optimizer)
    for _ in range(TAKEN):
        optimizer.step()
        scheduler.step()
    return of_scheduler(scheduler)


def course(decay, warm_up, total, rate=1.0):
    def factor(step):
        done = (step - warm_up) / (total - warm_up)
        return (step + 1) / warm_up if step < warm_up else DECAYS[decay](done)

    return foreseen(lambda optimizer: LambdaLR(optimizer, factor), rate)


def parts(theirs, own, growth):
    return parts_later(theirs, own, TAKEN, theirs.rates[0] / own.rates[0], [growth])


@quickly
@schedules
def test_with_a_larger_batch_any_part_may_count_samples(decay, total, warm_up, growth, data):
    shorter = st.sampled_from([1, growth])
    rate = data.draw(st.sampled_from([1, growth**0.5, growth]))
    theirs = course(decay, warm_up * total / data.draw(shorter), total // data.draw(shorter), rate)
    assert parts(theirs, course(decay, warm_up * total, total), growth) is None


@quickly
@schedules
def test_a_length_that_no_count_of_samples_explains(decay, total, warm_up, growth, data):
    wrong = total * data.draw(st.sampled_from([growth, growth**-2]))
    warm_up = 1 + warm_up * total / growth**2
    assert parts(course(decay, warm_up, wrong), course(decay, warm_up, total), growth)


@quickly
@schedules
def test_with_the_same_batch_a_length_may_only_be_rounded(decay, total, warm_up, growth, data):
    own = course(decay, warm_up * total, total)
    assert parts(course(decay, warm_up * total, total + 1), own, 1) is None
    wrong = total * growth ** data.draw(st.sampled_from([1, -1]))
    assert parts(course(decay, warm_up * total, wrong), own, 1)


@pytest.mark.parametrize("period", [30, 700, 1000, 1900])
def test_nothing_is_assumed_of_the_steps_that_were_not_looked_at(period):
    own = foreseen(lambda optimizer: CosineAnnealingWarmRestarts(optimizer, period))
    theirs = foreseen(lambda optimizer: CosineAnnealingWarmRestarts(optimizer, period // 2))
    assert parts_later(theirs, own, TAKEN, 1, [2]) is None
    assert parts_later(theirs, own, TAKEN, 1, [1])
