"""Each test makes a mess of its process, and first checks that the one before left none."""

import os
from contextlib import nullcontext

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.overrides import BaseTorchFunctionMode, has_torch_function

from parcheck import dist_test

pytestmark = dist_test(world=2)
SEEN, OPEN, LIBRARY = [], [], {}


def flags():
    return (
        torch.get_default_dtype(),
        torch.get_default_device().type,
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.allow_tf32,
        torch.backends.cudnn.allow_tf32,
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        torch.backends.cuda.flash_sdp_enabled(),
        os.environ.get("RANK"),
    )


@pytest.mark.parametrize("way", ["old", "new", "flag", "none"])
def test_flags(ctx, way):
    clean = (torch.float32, "cpu", True, False, False, False, "highest", *[False] * 4, True)
    assert flags() == (*clean, str(ctx.rank))
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.use_deterministic_algorithms(True)
    torch.set_anomaly_enabled(True)
    torch.set_autocast_enabled("cpu", True)
    torch.backends.cuda.enable_flash_sdp(False)
    del os.environ["RANK"]
    if way == "old":
        torch.set_float32_matmul_precision("medium")
    if way == "new" and hasattr(torch.backends, "fp32_precision"):
        torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
    if way == "flag":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
        torch.backends.disable_global_flags()  # as importing torch's test utilities does


CONTEXTS = {
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda x: x),
    "inference": torch.inference_mode,
    "function": BaseTorchFunctionMode,
    "none": nullcontext,
}


@pytest.mark.parametrize("kind", CONTEXTS)
def test_contexts_left_open(kind):
    x = torch.ones(1, requires_grad=True)
    assert not has_torch_function((x,))
    assert torch.autograd.grad(x * x, x)[0].item() == 2
    OPEN.append(CONTEXTS[kind]())
    OPEN[-1].__enter__()


@pytest.mark.parametrize("time", range(6))
def test_groups_and_meshes(ctx, time):
    process = psutil.Process()
    SEEN.append((process.num_fds(), process.num_threads()))
    mesh = init_device_mesh(ctx.device.type, (1, 2), mesh_dim_names=("a", "b"))
    full = torch.arange(4.0, device=ctx.device)
    sharded = distribute_tensor(full, mesh, [Shard(0), Shard(0)])
    assert (sharded * 2).sum().full_tensor().item() == 12
    dist.barrier(mesh._flatten("both").get_group())
    dist.barrier(dist.new_group())
    if ctx.rank == 0:
        dist.new_group([0])  # puts the ranks' counters out of step
    if time == 5:  # and the ranks were reused, or SEEN would be shorter
        assert all(late <= early for early, late in zip(SEEN[2], SEEN[5], strict=True)), SEEN


@pytest.mark.parametrize("time", range(2))
def test_a_group_that_a_library_keeps_in_its_globals(time):
    if not LIBRARY:
        LIBRARY["group"] = dist.new_group()
    assert dist.get_process_group_ranks(LIBRARY["group"]) == [0, 1]


@pytest.mark.parametrize("time", range(2))
def test_groups_with_hashed_names(time):
    dist.barrier(dist.new_group([0, 1], use_local_synchronization=True))


@pytest.mark.parametrize("time", range(2))
def test_destroying_the_default_group(time):
    dist.barrier()
    dist.destroy_process_group()


class TestWideFixture:
    @pytest.fixture(scope="class")
    @staticmethod
    def group():
        torch.rand(3)
        torch.set_default_dtype(torch.float64)
        return dist.new_group()

    @pytest.mark.parametrize("time", range(2))
    def test_keeps_its_group_and_flags(self, group, time):
        assert torch.get_default_dtype() == torch.float64
        assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
        dist.barrier(group)


def test_after_wide_fixture():
    assert torch.get_default_dtype() == torch.float32
