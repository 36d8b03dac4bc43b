"""The watcher knows this torch's collectives and hooks, and says so where it does not."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from parcheck import channel
from parcheck.hooks import torch_private
from parcheck.hooks.frames import Owner, owner_of
from parcheck.watch import ops

ONE_RANK = """
import json, os, pathlib, sys, torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from parcheck.watch import recorder
from parcheck.watch.monitor import Monitor

for case, change in enumerate(json.loads(sys.argv[2])):
    if os.fork():
        os.wait()
        continue
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    later, folder = lambda: None, pathlib.Path(sys.argv[1], str(case))
    exec(change)
    folder.mkdir()
    recorder.install(folder)
    recorder.begin()
    dist.all_reduce(x := torch.ones(2), async_op=True).wait()
    later()
    recorder.end()
    print(json.dumps([x.tolist(), Monitor(folder, 1).warnings()]), flush=True)
    os._exit(0)
"""
NEW_OP = """
library = torch.library.Library("c10d", "FRAGMENT")
library.define("gossip_(Tensor tensor) -> Tensor")
library.impl("gossip_", torch.clone, "CPU")
later = lambda: torch.ops.c10d.gossip_(x)
"""
CHANGES = {
    "": None,
    "del torch._C._distributed_c10d._register_work": "missing waits",
    "del c10d._new_process_group_helper": "a hang in new_group",
    "del torch._C._current_autograd_node": "stream races",
    "del torch._C._current_graph_task_id": "any collective",
    NEW_OP: "c10d::gossip_",
}


def test_every_collective_of_this_torch_is_watched():
    assert ops.unknown_ops() == []


def test_a_missing_hook_is_named_and_the_rest_go_on(tmp_path):
    command = [sys.executable, "-c", ONE_RANK, str(tmp_path), json.dumps(list(CHANGES))]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    lines = [line for line in lines if not line.startswith("[Gloo]")]
    for line, unseen in zip(lines, CHANGES.values(), strict=True):
        result, warnings = json.loads(line)
        assert result == [1, 1]
        assert [unseen in each and "cannot see" in each for each in warnings] == [True] * bool(
            unseen
        )


@pytest.mark.parametrize(
    ("source", "installer", "owner"),
    [
        (None, "pip", Owner.LIBRARY),
        ("https://example.com/kernels.git", "pip", Owner.LIBRARY),
        ("file:///feedstock/work", "conda", Owner.LIBRARY),
        ("file:///home/me/kernels", "pip", Owner.USER),
        (None, None, Owner.USER),
    ],
)
def test_code_is_the_users_wherever_they_install_it(tmp_path, source, installer, owner):
    packages = tmp_path / "site-packages"
    (info := packages / "my_kernels-1.0.dist-info").mkdir(parents=True)
    if installer:
        (info / "RECORD").write_text("other.py,,\nkernels/ring.py,,\n")
        (info / "INSTALLER").write_text(installer)
    if source:
        (info / "direct_url.json").write_text(json.dumps({"url": source}))
    assert owner_of(str(packages / "kernels" / "ring.py")) is owner
    assert owner_of(str(tmp_path / "kernels" / "ring.py")) is Owner.USER


def test_parchecks_own_files_are_told_apart():
    kernel = str(Path(channel.__file__).with_name("kernels") / "collectives.py")
    owners = list(map(owner_of, (ops.__file__, torch_private.__file__, channel.__file__, kernel)))
    assert owners == [Owner.PLUMBING, Owner.PLUMBING, Owner.HARNESS, Owner.USER]
