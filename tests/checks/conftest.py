import pytest

from parcheck.checks import scope


@pytest.fixture
def records():
    """For a test that means to be weak: its comparisons are dropped when it ends."""
    yield
    scope.current().comparisons.clear()
