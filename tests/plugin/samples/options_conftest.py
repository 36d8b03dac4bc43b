import secrets

import pytest


class RerunFailures:
    """Stands in for that plugin."""

    def pytest_addoption(self, parser):
        parser.addoption("--reruns")
        parser.addini("reruns", "")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--flavour")
    parser.addoption("--shuffle-seed")
    pluginmanager.register(RerunFailures(), "rerunfailures")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    report.anything = {"call": call, "item": item, (1, 2): b"\xff"}
    return report


def pytest_configure(config):
    config.addinivalue_line("markers", "flaky")
    config.option.shuffle_seed = config.option.shuffle_seed or secrets.randbits(32)
