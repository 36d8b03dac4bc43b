import pytest

from parcheck import check
from parcheck.checks import scope


@pytest.fixture
def verdicts():
    """Those of the test so far, which only rank 0 has. A weak one is expected, once it is read."""

    def read():
        made = scope.current().comparisons
        found = {comparison.verdict for comparison in made}
        made[:] = [comparison for comparison in made if comparison.verdict != "weak"]
        return found

    return read


@pytest.fixture
def passes(verdicts):
    """A check that must pass, not as weak, and by this `truth`."""

    def strictly(*args, truth="float64", **options):
        check(*args, **options)
        assert verdicts() <= ({"pass"} if truth == "float64" else {"pass", "unjudged"})
        assert {each.truth for each in scope.current().comparisons} <= {truth, ""}

    return strictly
