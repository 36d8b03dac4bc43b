"""Machines that CI does not have: their drivers, cgroups and schedulers are faked."""

import ctypes
import json
import os
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from parcheck import UsageError, codec
from parcheck.launch import agent, devices, driver, environment, machine
from parcheck.launch.devices import Devices, Gpu
from parcheck.launch.machine import GIB
from parcheck.launch.messages import DefaultGroup, Program


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


def on_gpus(count, gib=80, mode=0):
    return Devices("cuda", (Gpu("H100", gib * GIB, compute_mode=mode),) * count)


class FakeDriver:
    """libcuda, with one GPU."""

    def __init__(self, init=0, version=13000, mode=0):
        def writes(value):
            return lambda out, *_: setattr(getattr(out, "_obj", out), "value", value)

        self.cuInit = lambda flags: init
        self.cuDriverGetVersion, self.cuDeviceGetAttribute = writes(version), writes(mode)
        self.cuDeviceGetCount, self.cuDeviceGet = writes(1), writes(0)
        self.cuDeviceGetName, self.cuDeviceTotalMem_v2 = writes(b"H100"), writes(80 * GIB)
        self.cuDeviceGetUuid = writes(b"first")


@pytest.fixture
def find(monkeypatch):
    def find(library, files=True, visible=None, built=("cuda", "13.0"), wanted="auto"):
        def load(name):
            if library is None:
                raise OSError(f"{name}: cannot open shared object file")
            return library

        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(
            devices, "_survey", lambda _: codec.decode(devices.Survey, driver.survey())
        )
        monkeypatch.setattr(devices, "has_gpu_files", lambda: files)
        monkeypatch.setattr(devices, "torch_built_for", lambda name: dict([built]).get(name, ""))
        os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        return devices.find_devices(wanted)

    return find


@pytest.mark.parametrize(
    "library, keywords, words",
    [
        (FakeDriver(version=12040), {}, "up to 12.4 and this torch was built for CUDA 13.0"),
        (FakeDriver(init=803), {}, "different versions"),
        (FakeDriver(init=999), {"files": False}, "CUDA error 999"),
        (FakeDriver(init=34), {}, "only a stub"),
        (FakeDriver(init=100), {"visible": "7"}, "CUDA_VISIBLE_DEVICES=7 names none"),
        (FakeDriver(mode=2), {}, "prohibited"),
        (None, {}, "libcuda.so.1: cannot open"),
        (None, {"built": ("hip", "6.4.1"), "files": False}, r"a ROCm build \(6.4.1\)"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error_unless_the_cpu_is_asked_for(
    find, library, keywords, words
):
    with pytest.raises(UsageError, match=f"{words}.*choose device cpu"):
        find(library, **keywords)
    assert find(library, **keywords, wanted="cpu") == Devices("cpu")


@pytest.mark.parametrize(
    "library, keywords, header",
    [
        (FakeDriver(version=13000), {"built": ("cuda", "13.2")}, "NCCL, ranks share 1 H100"),
        (FakeDriver(version=13000), {"built": ("cuda", "12.8")}, "NCCL, ranks share 1 H100"),
        (None, {"files": False}, "gloo on CPU"),
        (FakeDriver(init=34), {"files": False}, "gloo on CPU"),
        (FakeDriver(init=803), {"visible": ""}, "gloo on CPU"),
        (FakeDriver(init=100), {"visible": "-1"}, "gloo on CPU"),
        (FakeDriver(init=100), {}, "gloo on CPU (no GPU is visible)"),
        (None, {"built": ("cpu", "")}, "gloo on CPU (this torch was built without CUDA)"),
    ],
)
def test_what_auto_picks_elsewhere(find, library, keywords, header):
    assert find(library, **keywords).describe([2]) == header


def test_a_rocm_build_is_known_by_its_version_file(tmp_path, monkeypatch):
    (tmp_path / "version.py").write_text(
        "cuda: Optional[str] = None\nhip: Optional[str] = '6.4.43482-0f2d60242'\n"
    )
    spec = SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr(devices, "find_spec", lambda name: spec)
    built = [devices.torch_built_for.__wrapped__(name) for name in ("cuda", "hip")]
    assert built == ["", "6.4.43482-0f2d60242"]


@pytest.mark.parametrize(
    "worlds, words", [([8], "ranks share 4 H100"), ([2, 4], "a GPU per rank of"), ([4, 8], "above")]
)
def test_the_header_says_whether_gpus_are_shared(worlds, words):
    assert words in on_gpus(4).describe(worlds)


def test_memory_limits_the_world(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 24 * GIB)
    Devices("cpu").require_room(256)
    on_gpus(1, gib=8).require_room(5)
    with pytest.raises(UsageError, match="choose a world from 1 to 5"):
        on_gpus(1, gib=8).require_room(6)


def test_an_exclusive_gpu_gets_one_process_at_a_time(find):
    found = find(FakeDriver(mode=3))
    found.require_room(1)
    assert found.warm_ranks() == 0
    with pytest.raises(UsageError, match="exclusive-process mode"):
        found.require_room(2)


def test_only_ranks_that_share_a_gpu_leave_the_clusters_network():
    os.environ.update(NCCL_NET="IB", NCCL_NET_PLUGIN="ofi")
    first, second = environment.of_local_ranks(2, [0], 1)
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert (second["NCCL_NET"], second["NCCL_NET_PLUGIN"]) == ("Socket", "none")
    for own in environment.of_local_ranks(2, [0, 1], 2):
        assert own["NCCL_NET"] == "IB" and "NCCL_HOSTID" not in own


@pytest.mark.parametrize("given, seen", [(None, "2,3"), ("4, 5,GPU-c,GPU-d", "GPU-c,GPU-d")])
def test_a_pool_beside_others_sees_only_its_own_gpus(given, seen):
    os.environ.update({"CUDA_VISIBLE_DEVICES": given} if given else {})
    ranks = environment.of_local_ranks(2, [2, 3], 4)
    assert [(r["CUDA_VISIBLE_DEVICES"], r["LOCAL_RANK"]) for r in ranks] == [
        (seen, "0"),
        (seen, "1"),
    ]


@pytest.mark.parametrize("peers_gpu, is_shared", [("first", True), ("second", False)])
def test_launched_ranks_that_each_see_one_gpu_compare_them(monkeypatch, peers_gpu, is_shared):
    os.environ.update(RANK="1", LOCAL_RANK="0", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", NCCL_NET="IB")
    monkeypatch.setattr(
        agent, "find_devices", lambda _: Devices("cuda", (Gpu("H100", 1, "first"),))
    )
    store = dist.HashStore()
    store.set("place0", json.dumps(["0", peers_gpu]))
    order = agent.JoinPool(Program("", "", []), 2, DefaultGroup(), "cuda", 0, "", "")
    spec = agent.Agent(None, 0)._spec(order, store)
    assert ("NCCL_HOSTID" in spec.environment, bool(spec.notices)) == (is_shared, is_shared)
    assert spec.environment["NCCL_NET"] == ("Socket" if is_shared else "IB")
    assert (spec.gpu, spec.environment["LOCAL_WORLD_SIZE"]) == (0, "2")


@pytest.mark.parametrize(
    "variables, launcher",
    [
        ("SLURM_NTASKS=8 SLURM_PROCID=0", ""),  # the batch script itself
        ("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", ""),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", ""),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "srun"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_STEP_ID=0", "srun"),
        ("SLURM_PROCID=1", "srun"),
        ("OMPI_COMM_WORLD_SIZE=4", "mpirun"),
        ("PMI_SIZE=1", ""),
    ],
)
def test_copies_of_a_run_are_told_from_one_run_in_a_job(variables, launcher):
    os.environ.update(pair.split("=") for pair in variables.split())
    assert environment.launcher_of_copies() == launcher
    os.environ.update(environment.of_local_ranks(1, [], 0)[0])
    assert not environment.is_under_torchrun()


def test_ranks_do_not_inherit_another_launchers_identity():
    os.environ.update(OMPI_COMM_WORLD_RANK="0", SLURM_NTASKS="8", SLURM_TMPDIR="/scratch")
    (own,) = environment.of_local_ranks(1, [], 0)
    assert [name for name in own if name.startswith(("OMPI", "SLURM"))] == ["SLURM_TMPDIR"]


@pytest.mark.parametrize(
    "own, files",
    [
        (
            "0::/slurm/job/step/task",
            {
                "slurm/job/memory.max": GIB,
                "slurm/job/step/memory.max": "max",
                "slurm/job/step/cpu.max": "50000 100000",
                "slurm/job/step/task/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n0::/",
            {
                "memory/slurm/job/memory.limit_in_bytes": GIB,
                "cpu/slurm/cpu.cfs_quota_us": 100000,
                "cpu/slurm/cpu.cfs_period_us": 100000,
                "cpu/slurm/job/cpu.cfs_quota_us": -1,
                "cpu/slurm/job/cpu.cfs_period_us": 100000,
            },
        ),
        ("0::/as/the/host/names/it", {"memory.max": GIB, "cpu.max": "100000 100000"}),
    ],
    ids=["v2", "v1", "container"],
)
def test_the_limits_of_every_cgroup_above_count(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    assert (machine.cores.__wrapped__(), machine.memory.__wrapped__()) == (1, GIB)
