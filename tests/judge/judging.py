"""The judge's entry point, for a tensor that one rank holds whole."""

from parcheck.judge.case import Sharded, Subject, judge
from parcheck.layouts import Grid, Placement


def verdict(baseline, actual):
    whole = [Placement(tuple(actual.shape))]
    sharded = Sharded(Subject("output", "output"), "", Grid.of(world=1), whole, [actual])
    return judge(sharded, baseline)
