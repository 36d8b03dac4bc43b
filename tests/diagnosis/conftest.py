import logging

import pytest


@pytest.fixture
def no_search_gives_up(caplog):
    """A search for the cause swallows its own errors, which would hide them from these tests."""
    caplog.set_level(logging.DEBUG, "parcheck")
    yield
    for record in caplog.get_records("call"):
        if record.name == "parcheck":
            raise record.exc_info[1]
