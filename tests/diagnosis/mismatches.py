"""Helpers for asserting on a failure's cause and claims, whatever their sentences are."""

import re
from string import Formatter

import pytest

from parcheck import Mismatch
from parcheck.core.claims import Claim


def failure(function, *args, **options):
    with pytest.raises(Mismatch) as caught:
        function(*args, **options)
    return caught.value


def says(message, claim):
    """Whether the message makes a `Claim`. Call the claim to pin values, as they are printed."""
    claim, values = (claim, {}) if isinstance(claim, Claim) else claim
    parts = list(Formatter().parse(" ".join(claim.value.split())))
    assert values.keys() <= {field for _, field, *_ in parts}
    pattern = ""
    for literal, field, *_ in parts:
        pattern += re.escape(literal)
        if field:
            pattern += rf"{re.escape(str(values[field]))}(?!\d)" if field in values else ".*?"
    return bool(re.search(pattern, " ".join(str(message).split()), re.IGNORECASE))


def assert_cause(cause, claim, function, *args, never=None, **options):
    """The call fails with this cause, makes `claim` if there is one, and does not make `never`."""
    mismatch = failure(function, *args, **options)
    assert mismatch.cause == cause, str(mismatch)
    assert claim is None or says(mismatch, claim), str(mismatch)
    assert never is None or not says(mismatch, never), str(mismatch)
    return mismatch
