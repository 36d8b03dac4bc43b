"""The private names of torch and of Python that keeping a rank clean needs."""

import atexit
import sys
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d


def groups() -> dict[Any, str]:
    """This rank's live process groups and their names, oldest first."""
    return dict(c10d._world.pg_names)


def group_count() -> int:
    """The number that names the next group. Ranks must agree on it, and never use one twice."""
    return int(c10d._world.group_count)


def set_group_count(count: int) -> None:
    c10d._world.group_count = count


def clear_dtensor_caches() -> None:
    """A new mesh equals a destroyed one, so these would hand back results on dead groups."""
    if api := sys.modules.get("torch.distributed.tensor._api"):
        propagator = api.DTensor._op_dispatcher.sharding_propagator
        propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()
        redistribute = sys.modules["torch.distributed.tensor._redistribute"]
        redistribute.clear_redistribute_planner_cache()
        collectives = sys.modules["torch.distributed.tensor._collective_utils"]
        for cached in (
            getattr(propagator, "_propagate_tensor_meta_cached", None),
            getattr(redistribute, "_gen_transform_infos", None),
            getattr(collectives.MeshTopoInfo, "build_from_mesh", None),
        ):
            if cached is not None and hasattr(cached, "cache_clear"):
                cached.cache_clear()


def forget_compiled_code() -> None:
    """Compiled graphs hold the names of process groups."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()


def default_device() -> torch.device | None:
    """What torch.set_default_device was last given."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


def is_bad_fork() -> bool:
    """Whether torch will refuse CUDA here, because the parent process used it."""
    return bool(torch.cuda._is_in_bad_fork())


def run_exit_functions() -> None:
    atexit._run_exitfuncs()
