"""The environment variables by which launchers tell a process who it is, and NCCL how to talk."""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Mapping, Sequence

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
OWN_RUN_ID = "parcheck"

# What makes a process one of several. A job's other variables, such as SLURM_JOB_ID, are harmless.
_IDENTITY = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|NODE_RANK|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_\w+|OMPI_COMM_WORLD_\w+|MV2_COMM_WORLD_\w+|PMIX?_(?!MCA_)\w+"
    r"|SLURM_(PROCID|LOCALID|NODEID|GTIDS|NTASKS\w*|NPROCS|TASKS_PER_NODE|STEP_?\w+)"
)
# Above this, connecting every pair of gloo ranks at the start takes most of the time and memory.
_LARGEST_FULL_MESH = 16


def without_identity(variables: Mapping[str, str]) -> dict[str, str]:
    """Libraries believe the first launcher whose variables they find, so only one may speak."""
    return {name: value for name, value in variables.items() if not _IDENTITY.fullmatch(name)}


def is_under_torchrun() -> bool:
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", OWN_RUN_ID)
    return run_id != OWN_RUN_ID and all(name in os.environ for name in needed)


def launcher_of_copies() -> str:
    """The launcher, other than torchrun, that started this process as one of several copies."""

    def number(name: str) -> int:
        value = os.environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    # A batch script has the job's SLURM_NTASKS too, but no step. `srun --pty` runs one shell.
    in_step = {"SLURM_STEP_ID", "SLURM_STEPID"} & os.environ.keys()
    tasks = number("SLURM_STEP_NUM_TASKS") or (number("SLURM_NTASKS") if in_step else 0)
    if "SLURM_PTY_PORT" in os.environ:
        return ""
    if tasks > 1 or number("SLURM_PROCID") > 0:
        return "srun"
    return "mpirun" if max(number("OMPI_COMM_WORLD_SIZE"), number("PMI_SIZE")) > 1 else ""


def of_local_ranks(world: int, gpus: Sequence[int], gpu_count: int) -> list[dict[str, str]]:
    """Each rank's variables, as torchrun would set them on one machine that had only `gpus`."""
    with socket.socket() as probe:  # a free port, for libraries that open a store of their own
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = without_identity(os.environ) | {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": OWN_RUN_ID,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "ROLE_NAME": "default",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }
    if world > _LARGEST_FULL_MESH:
        common.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    if gpus:
        common["NCCL_SOCKET_IFNAME"] = LOOPBACK
    if len(gpus) < gpu_count:
        names = re.findall(r"[^\s,]+", common.get("CUDA_VISIBLE_DEVICES", "")) or range(gpu_count)
        common["CUDA_VISIBLE_DEVICES"] = ",".join(str(names[gpu]) for gpu in gpus)
    ranks = []
    for rank in range(world):
        # LOCAL_RANK is how libraries pick their GPU, so it names the rank's, shared or not.
        local_rank = rank % len(gpus) if gpus else rank
        own = {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}
        ranks.append(common | own | (on_shared_gpu(rank) if 0 < len(gpus) < world else {}))
    return ranks


def on_shared_gpu(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.

    Those hosts have nothing but sockets between them, whatever network the cluster has set up.
    torch refuses symmetric memory there unless told otherwise, and multicast needs real peers.
    """
    return {
        "NCCL_HOSTID": f"parcheck-rank-{rank}",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
    }
