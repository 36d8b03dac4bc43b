import secrets


class RerunFailures:
    """Stands in for that plugin."""

    def pytest_addoption(self, parser):
        parser.addoption("--reruns")
        parser.addini("reruns", "")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--flavour")
    parser.addoption("--shuffle-seed")
    pluginmanager.register(RerunFailures(), "rerunfailures")


def pytest_configure(config):
    config.addinivalue_line("markers", "flaky")
    config.option.shuffle_seed = config.option.shuffle_seed or secrets.randbits(32)
