import pytest
from real_run import RealRun

from parcheck.cli import main
from parcheck.report import writer


@pytest.fixture(autouse=True)
def _no_job_summary(monkeypatch):
    """Made-up failures do not belong on the page of the CI job that runs these tests."""
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def stored(tmp_path):
    """Writes results and their reports to a folder, and returns it."""

    def store(results, name="reports"):
        writer.write_results(tmp_path / name, results)
        writer.write_reports(tmp_path / name, results)
        return tmp_path / name

    return store


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in tmp_path, and returns its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*words):
        code = main([str(word) for word in words])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def real_run(tmp_path_factory):
    return RealRun(tmp_path_factory.mktemp("real_run"))
