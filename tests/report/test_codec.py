import json
import math

import numpy as np
import pytest
from sample_results import comparison, everything

from parcheck.codec import DecodeError, decode, encode
from parcheck.results import Cell, Comparison, Results


def through_json(record):
    return decode(type(record), json.loads(json.dumps(encode(record), allow_nan=False)))


def test_every_record_comes_back_the_same():
    assert repr(through_json(everything())) == repr(everything())


def test_floats_that_json_lacks_survive():
    back = through_json(comparison(error=math.nan, noise=math.inf, limit=-math.inf, name="NaN"))
    assert math.isnan(back.error)
    assert (back.noise, back.limit, back.name) == (math.inf, -math.inf, "NaN")


def test_numpy_scalars_and_tuples_become_plain_values():
    back = through_json(comparison(error=np.float32(0.5), shape=(np.int64(3),)))
    assert (back.error, back.shape) == (0.5, [3])


def test_absent_fields_take_defaults_and_unknown_ones_are_passed_over():
    data = {"name": "a", "kind": "output", "verdict": "pass", "later": 1, "error": 2}
    assert decode(Comparison, data) == Comparison("a", "output", "pass", error=2.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"status": "ok"}, r"'ok' - at `\$.cells\[0\].status`"),
        ({"world": "two"}, r"Expected `int \| null`, got `str` - at `\$.cells\[0\].world`"),
        ({"world": True}, "got `bool`"),
        ({"seconds": "fast"}, "Expected `float`.*seconds"),
        ({"seconds": 10**400}, "out of range.*seconds"),
        ({"warnings": "text"}, "Expected `array`.*warnings"),
        ({"audit": []}, "Expected `object.*audit"),
        ({"comparisons": [{"name": "a"}]}, r"missing required field `kind`.*comparisons\[0\]"),
    ],
)
def test_data_of_the_wrong_shape_is_refused_with_its_place(change, message):
    with pytest.raises(DecodeError, match=message):
        decode(Results, {"cells": [encode(Cell("a", "a", "pass")) | change]})
