"""Ranks that torchrun launched: on this machine, and on two hosts made of network namespaces."""

import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest

CHECKOUT = Path(__file__).parents[2]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # they exist only inside the namespaces


def test_pytest_joins_the_launched_ranks(project):
    project.add("launched")
    launch = ["torch.distributed.run", "--standalone", "--nproc-per-node=3", "-m"]
    run = project.run(*launch, "pytest", "--parcheck-out=reports", "-k", "not endless")
    outcomes = {name: (cell["status"], cell["cause"]) for name, cell in run.cells.items()}
    assert outcomes == {
        "test_ordinary": ("pass", ""),
        "test_raise[world2-float32]": ("fail", "assertion"),
        "test_mismatch[world2-float32]": ("fail", "collective-mismatch"),
        "test_joined[world2-float32]": ("pass", ""),
        "test_joined[world3-float32]": ("pass", ""),
        "test_joined[world16-float32]": ("skip", ""),
    }
    assert "more than the 3 ranks" in run.cell("test_joined[world16-float32]")["message"]
    assert "in exchange" in run.cell("test_raise")["message"] and "from rank 0\n" in run.output
    assert run.code != 0 and run.output.count("2 failed, 3 passed") == 1
    assert not project.leftovers()


def test_a_project_with_no_dist_test_keeps_its_own_way_under_torchrun(project):
    (project.folder / "test_own.py").write_text(
        "import os, pathlib\ndef test_own(): pathlib.Path('ran' + os.environ['RANK']).touch()"
    )
    launch = {"TORCHELASTIC_RUN_ID": "x", "RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    project.environment |= launch | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    assert project.run("pytest").code == 0 and (project.folder / "ran1").exists()


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two network namespaces with a cable between them, and nothing else in reach."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2")
    names = [f"parcheck-{os.getpid()}-{host}" for host in range(2)]
    made = []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this system refuses network namespaces: {error.stderr.decode()}")
        cable = ["cable", "type", "veth", "peer", "name", "cable", "netns", names[1]]
        ip("-n", names[0], "link", "add", *cable)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                ip("-n", name, "link", "set", interface, "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


@pytest.fixture
def launch(project, hosts):
    """Starts `parcheck run` with 2 ranks on each host, and ends what is left of it afterwards."""
    started = []

    def start(*arguments):
        for node, host in enumerate(hosts):
            where = [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}", "--nnodes=2"]
            command = [*where, "--nproc-per-node=2", "-m", "parcheck", "run", "--device=cpu"]
            prefix = ["ip", "netns", "exec", host]
            started.append(
                project.start("torch.distributed.run", *command, *arguments, prefix=prefix)
            )
        return started

    yield start
    for process in started:
        process.terminate()
        process.wait()


def test_two_hosts_pass_the_collectives_suite(project, launch):
    shutil.copytree(CHECKOUT / "suites/collectives", project.folder / "suites/collectives")
    arguments = [f"--golden-dir={CHECKOUT / 'golden'}", "--world=4", "--dtype=bf16"]
    first, second = map(project.finish, launch("suites/collectives", *arguments))
    statuses = Counter(cell["status"] for cell in first.results["cells"])
    assert (first.code, second.code) == (0, 0)
    assert statuses["pass"] >= 10 and statuses.keys() <= {"pass", "skip"}
    assert "Reports:" in first.output and "Reports:" not in second.output
    assert not project.leftovers()


def test_a_lost_host_ends_the_run(project, hosts, launch):
    project.add("launched")
    first, second = launch("-k", "world3 or endless", "--timeout=1000")
    project.wait_until(
        lambda: len(list(project.folder.glob("*.running"))) == 4 or first.poll() is not None
    )
    ip("-n", hosts[1], "link", "set", "cable", "down")  # so that it goes without a word
    for process in [*psutil.Process(second.pid).children(recursive=True), second]:
        process.send_signal(signal.SIGKILL)
    run = project.finish(first)
    assert run.code != 0 and "the run cannot go on" in run.output
    assert run.cell("test_joined")["status"] == "pass"
    assert run.cell("test_endless")["cause"] == "crash"
    assert "lost: its process or its machine is gone" in run.cell("test_endless")["message"]
    assert run.results["runs"][0]["state"] == "interrupted"
