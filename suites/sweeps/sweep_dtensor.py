"""Run it by name: parcheck run suites/sweeps/sweep_dtensor.py"""

import pytest
from operations import OPERATIONS, SHAPES, check_operation, placements_of

from parcheck import Mismatch, dist_test


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", OPERATIONS)
@dist_test(world=2, dtype="float32", timeout=30)
def test_operation(ctx, name, shape):
    """A wrong value under any placement comes first, and otherwise the first that torch refuses."""
    refusals = []
    for placements in placements_of(name):
        try:
            check_operation(ctx, name, SHAPES[shape], placements)
        except Exception as error:
            error.add_note(f"with the placements {placements}")
            if isinstance(error, Mismatch):
                raise
            refusals.append(error)
    if refusals:
        raise refusals[0]
