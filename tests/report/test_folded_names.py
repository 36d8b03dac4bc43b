import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from parcheck.report.holders import fold

parts = st.sampled_from(["0", "1", "2", "3", "07", "11", "layers", "weight", "bias", "*"])
names = st.lists(st.lists(parts, min_size=1, max_size=4).map(".".join), max_size=30, unique=True)


def expanded(pattern):
    def choices(part):
        for each in part.strip("{}").split(","):
            span = re.fullmatch(r"(\d+)-(\d+)", each)
            yield from map(str, range(int(span[1]), int(span[2]) + 1)) if span else [each]

    return map(".".join, itertools.product(*map(choices, pattern.split("."))))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(names)
def test_folding_loses_and_invents_no_name(names):
    assert sorted(name for pattern in fold(names) for name in expanded(pattern)) == sorted(names)


def test_layers_and_experts_fold_into_ranges():
    layers = [*range(4), 8, 9]
    names = [f"h.{n}.experts.{e}.{w}" for n in layers for e in range(4, 8) for w in ("w1", "w2")]
    assert fold([*names, "norm"]) == ["h.{0-3,8,9}.experts.{4-7}.{w1,w2}", "norm"]
