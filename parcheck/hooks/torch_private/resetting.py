"""torch's global state, which a rank puts back between tests."""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any

import torch
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

from parcheck.hooks.torch_private.autograd import has_saved_tensor_hooks
from parcheck.hooks.torch_private.process_groups import groups

_C: Any = torch._C


def clear_dtensor_caches() -> None:
    """A new mesh equals a destroyed one, so these would hand back results on dead groups."""
    if api := sys.modules.get("torch.distributed.tensor._api"):
        propagator = api.DTensor._op_dispatcher.sharding_propagator
        redistribute = sys.modules["torch.distributed.tensor._redistribute"]
        collectives = sys.modules["torch.distributed.tensor._collective_utils"]
        # Each release has some of these.
        for cached in (
            propagator.propagate_op_sharding.cache,
            propagator._propagate_tensor_meta,
            getattr(propagator, "_propagate_tensor_meta_cached", None),
            getattr(redistribute, "_gen_transform_infos", None),
            getattr(collectives.MeshTopoInfo, "build_from_mesh", None),
        ):
            if cached is not None and hasattr(cached, "cache_clear"):
                cached.cache_clear()
        for clear in (
            getattr(_C, "_clear_DTensor_sharding_propagator_cache", None),
            getattr(redistribute, "clear_redistribute_planner_cache", None),
        ):
            if clear is not None:
                clear()


def release_destroyed_groups() -> None:
    """torch 2.11 never frees a mesh that a DTensor op has used, nor the groups that it holds."""
    live = groups()
    for mesh in gc.get_objects():
        if type(mesh) is DeviceMesh:
            held = getattr(mesh, "_pg_registry", {})
            for name in [name for name, group in held.items() if group not in live]:
                del held[name]
    # Up to torch 2.9 a new mesh finds the flattened meshes of an earlier one that equals it.
    for flattened in getattr(device_mesh._mesh_resources, "root_to_flatten_mapping", {}).values():
        for name, mesh in list(flattened.items()):
            if not set(mesh._dim_group_names) <= set(live.values()):
                del flattened[name]


def unfreeze_backend_flags() -> None:
    """Importing torch's own test utilities forbids every later change to torch.backends."""
    scope = torch.backends.flags_frozen.__globals__
    scope["__allow_nonbracketed_mutation_flag"] = True


def default_device() -> torch.device | None:
    """What torch.set_default_device was last given."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


def set_default_device(device: torch.device | None) -> None:
    torch.set_default_device(device)
    if device is None:  # torch 2.8 leaves a None there, on which get_default_device fails
        del torch._GLOBAL_DEVICE_CONTEXT.device_context


def keep_libraries_at_exit() -> None:
    """Or torch unregisters its thousands of Python kernels, one by one, as the process ends."""
    registry = weakref.finalize._registry  # type: ignore[attr-defined]
    for finalizer, entry in list(registry.items()):
        if getattr(entry.func, "__module__", "") == torch.library.__name__:
            finalizer.atexit = False


def has_modes_on() -> bool:
    """Whether a context that changes what every op does has been left open on this thread."""
    function_modes = _C._len_torch_function_stack() - (default_device() is not None)
    return bool(function_modes or _C._len_torch_dispatch_stack() or has_saved_tensor_hooks())
