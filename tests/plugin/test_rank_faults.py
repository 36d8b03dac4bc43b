"""However a rank ends, its test fails with the rank and the cause, and the next test passes."""

import shutil
import signal

import psutil
import pytest


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().add("faults")
    run = project.run("parcheck", "run", "--strict", "--no-search")
    assert not project.leftovers()
    return run


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize(
    "ending, status, cause, words",
    [
        ("raise", "fail", "exception", "rank 1 raised ValueError first"),
        ("segfault", "fail", "crash", "rank 1 was killed by SIGSEGV"),
        ("kill", "fail", "crash", "rank 1 was killed by SIGKILL"),
        ("exit0", "fail", "crash", "rank 1 exited with code 0"),
        ("exit3", "fail", "crash", "rank 1 exited with code 3"),
        ("sys_exit", "fail", "crash", "rank 1 raised SystemExit first"),
        ("skip", "error", "usage", "rank 1 skipped (only here) but rank 0 did not"),
    ],
)
def test_ending(run, ending, moment, status, cause, words):
    cell = run.cell(f"test_ending[world2-float32-{ending}-{moment}-fault]")
    assert (cell["status"], cell["cause"]) == (status, cause)
    assert cell["message"].startswith(words)
    if moment == "before" and ending != "skip":
        assert "as a consequence" in cell["message"]


def test_every_next_test_passes(run):
    following = [c for name, c in run.cells.items() if name.endswith("next]") or "last" in name]
    assert [cell["status"] for cell in following] == ["pass"] * 17
    assert run.code == 1


def test_output_survives_every_ending(run):
    assert run.output.count("last words\n") == 14


def test_a_segfault_shows_where(run):
    cell = run.cell("test_ending[world2-float32-segfault-before-fault]")
    assert "ctypes.string_at(0)" in cell["message"]
    assert cell["ranks"][1]["ending"] == "killed by SIGSEGV"


def test_a_timeout_shows_every_ranks_stack(run):
    cell = run.cell("test_timeout")
    assert (cell["status"], cell["cause"]) == ("fail", "timeout")
    assert "in nap" in cell["ranks"][0]["stack"] and "sum(range" in cell["ranks"][1]["stack"]
    assert all(rank["stack"] in cell["message"] for rank in cell["ranks"])
    assert "pluggy" not in cell["message"] and "another thread" not in cell["message"]


def test_the_watchers_finding_is_the_cause(run):
    cell = run.cell("test_deadlock")
    assert cell["cause"] == "deadlock" and all(rank["collectives"] for rank in cell["ranks"])


@pytest.mark.parametrize("name", ["test_raise_while_a_peer_sleeps", "test_raise_and_destroy"])
def test_the_first_error_is_not_hidden_by_its_consequences(run, name):
    message = run.cell(name)["message"]
    assert message.startswith("rank 1 raised ValueError first") and "as a consequence" in message


def test_equal_tracebacks_are_merged_and_ranks_in_step_are_kept(run):
    message = run.cell("test_all_raise[world2-float32-fault]")["message"]
    assert message.count("def test_all_raise") == 1 and "At index 0 diff" in message
    assert "[0] == [7]" in message and "[1] == [7]" in message
    assert (run.folder / "pid-fault-0").read_text() == (run.folder / "pid-next-0").read_text()


@pytest.mark.parametrize("name", ["test_setup", "test_teardown"])
def test_a_fixture_that_fails_on_one_rank_is_an_error(run, name):
    assert run.cell(name)["status"] == "error" and "boom" in run.cell(name)["message"]


@pytest.mark.parametrize(
    "trouble, words",
    [("raise", "boom"), ("segfault", "SIGSEGV"), ("deadlock", "wait"), ("hang", "in 0.5 s")],
)
def test_a_mismatch_outlives_the_search_for_its_cause(run, trouble, words):
    cell = run.cell(f"test_search_that_goes_wrong[world2-float32-{trouble}]")
    assert (cell["status"], cell["cause"]) == ("fail", "scale")
    first, second = cell["message"].split("\n\n")[:2]
    assert first == "Mismatch: output is wrong" and "gave up" in second and words in second
    assert [comparison["verdict"] for comparison in cell["comparisons"]] == ["fail"]


def test_a_search_that_ended_excuses_nothing(run):
    assert run.cell("test_crash_after_a_search")["cause"] == "crash"
    assert run.cell("test_search_is_off")["status"] == "pass"


def test_strict_fails_what_is_weak_or_warned_of(run):
    for name, words in [("weak", "cache: no pair"), ("warning[world2-float32-no]", "all ones")]:
        cell = run.cell(f"test_strict_about_{name}")
        assert (cell["status"], cell["cause"]) == ("fail", "weak") and words in cell["message"]
    assert run.cell("test_strict_about_warning[world2-float32-yes]")["status"] == "pass"


def test_losing_the_fork_server_fails_one_test(run):
    assert run.cell("test_fork_server_dies")["cause"] == "crash"


@pytest.mark.parametrize(
    "number, workers", [(signal.SIGINT, 0), (signal.SIGKILL, 0), (signal.SIGKILL, 1)]
)
def test_no_rank_outlives_the_run(project, number, workers):
    project.add("endless")
    # A shell starts background jobs with SIGINT ignored.
    process = project.start(
        "parcheck",
        "run",
        f"-n{workers}",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    files = [project.folder / f"{rank}.pids" for rank in range(2)]
    project.wait_until(lambda: all(file.exists() for file in files) or process.poll() is not None)
    offspring = [psutil.Process(int(pid)) for file in files for pid in file.read_text().split()]
    if workers:  # a worker starts its next test while its last result is still on the way
        results = project.folder / "reports/results.json"
        project.wait_until(lambda: "test_quick" in results.read_text())
    process.send_signal(number)
    run = project.finish(process)
    project.wait_until(lambda: not any(map(project.is_running, offspring)))
    assert run.cell("test_quick")["status"] == "pass" and not project.leftovers()
    if number == signal.SIGINT:
        assert (run.code, run.results["runs"][0]["state"]) == (2, "interrupted")
        assert (project.folder / "reports" / "index.html").exists()


def test_a_gpu_that_the_ranks_cannot_open_is_named(project):
    project.add("small").environment["CUDA_VISIBLE_DEVICES"] = ""
    (project.folder / "conftest.py").write_text(
        "from parcheck.launch.devices import Devices, Gpu\n"
        "from parcheck.plugin import launcher\n"
        "launcher.find_devices = lambda _: Devices('cuda', (Gpu('H100', 2**36),))\n"
    )
    cell = project.run("parcheck", "run", "-k", "breakpoint").cell("test_breakpoint")
    assert (cell["status"], cell["cause"]) == ("error", "usage")
    assert "the GPU cannot be used" in cell["message"] and "device cpu" in cell["message"]


def test_a_full_temporary_folder_is_named(project):
    (project.folder / "test_full.py").write_text(
        "import os, pytest, tempfile\n"
        "pytestmark = pytest.mark.dist_test\n"
        "def test_fills():\n"
        "    with open(tempfile.mkstemp()[0], 'wb', buffering=0) as file:\n"
        "        file.write(bytes(2**22))\n"
        "    os._exit(1)\n"
        "def test_next(): ...\n"
    )
    mount = 'mount -t tmpfs -o size=1m small "$TMPDIR" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or project.run("platform", prefix=on_small_disk).code:
        pytest.skip("a small disk needs a mount namespace")
    run = project.run("parcheck", "run", prefix=on_small_disk)
    for name in ("test_fills", "test_next"):
        assert run.cell(name)["cause"] == "usage"
        assert "is full: free some space, or set TMPDIR" in run.cell(name)["message"]


REPEATS = """
import threading, time
from parcheck import dist_test

def prefetch():
    time.sleep(60)

def broken(ctx):
    raise ValueError(f"no way in {ctx.dtype}")

@dist_test(world=2, dtype=["float32", "bfloat16", "float16"])
def test_raises(ctx):
    broken(ctx)

@dist_test(world=2, timeout=1)
def test_hangs(ctx):
    for _ in range(3):
        threading.Thread(target=prefetch, daemon=True).start()
    if ctx.rank:
        time.sleep(60)
    time.sleep(60)
"""


def test_an_exception_and_a_thread_are_printed_once(project):
    (project.folder / "test_it.py").write_text(REPEATS)
    run = project.run("parcheck", "run")
    assert run.output.count("raise ValueError(") == 1 and run.output.count("in prefetch") == 1
    assert run.output.count("at the same place as in test_raises[world2-float32]") == 2
    assert "no way in torch.float16" in run.output
    assert "raise ValueError(" in run.cell("test_raises[world2-float16]")["message"]
