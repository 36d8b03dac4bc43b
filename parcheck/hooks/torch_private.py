"""Every use that the harness makes of torch's private names: look here first on a new release."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _python_dispatch, _pytree

from parcheck.hooks.patches import wrap

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])


# For the checks


def default_store() -> dist.Store:
    return c10d._get_default_store()


@functools.cache
def cpu_junk_fill() -> ctypes.c_bool:
    """The CPU allocator's switch for filling new memory: with NaN, or 1.7e308 as float64."""
    return ctypes.c_bool.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_cpu_allocator_do_junk_fill")


def is_idle(stream: Any) -> bool:
    """As `stream.query()`, but the stream guard does not take it for a wait."""
    return bool(_C._CudaStreamBase.query(stream))


# For finding the line at which values stop matching


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first operation would spend seconds importing dynamo


def is_wrapper(kind: type[torch.Tensor]) -> bool:
    """Whether tensors of this type pass operations on to others inside them, as DTensor does."""
    return hasattr(kind, "__tensor_flatten__")


def name_and_writes(op: Any, args: Any, kwargs: Any) -> tuple[str, list[Any]]:
    """The arguments that it writes to. A collective's schema does not say: it is the first."""
    name = op._opname.strip("_")
    if op.namespace == "c10d":
        return name, [] if name == "send" else [args[0]]
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    aliased = [each for each in op._schema.arguments if each.alias_info]
    return name, [given.get(each.name) for each in aliased if each.alias_info.is_write]


def function_of(node: Any) -> type:
    """The autograd.Function whose backward this node runs."""
    return node._forward_cls


def autograd_node() -> tuple[int, bool]:
    """The number of the node that is running in backward (True), or else of the newest."""
    if (node := current_node()) is not None:
        return node._sequence_nr(), True
    return _C._autograd._get_sequence_nr() - 1, False


def registered(module: torch.nn.Module) -> tuple[list[str], list[str]]:
    """The keys of a module's own buffers and parameters, those that are None included."""
    return list(module._buffers), list(module._parameters)


def has_stepped(optimizer: Any) -> bool:
    """Since a scheduler was built on it."""
    return bool(getattr(optimizer, "_opt_called", False))


def gradient_hooks(tensor: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those that see its gradient, and those that run once it has been accumulated."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((hooks[0] or {}).values()), list((hooks[1] or {}).values())


# For the oracle's substitutes, and for replay

tree_map = _pytree.tree_map
SDPA = _C._nn.scaled_dot_product_attention  # whatever a library has put in its place


def spellings(name: str) -> list[Any]:
    """The objects by which a function mode may be handed the aten operation of this name."""
    packet = getattr(torch.ops.aten, name)
    return [getattr(torch, name), packet, packet.default]


def flex_attention_op() -> Any:
    """None until something has imported it."""
    module = sys.modules.get("torch._higher_order_ops.flex_attention")
    return getattr(module, "flex_attention", None)


def for_each_score(function: Callable[..., Any], *args: torch.Tensor) -> torch.Tensor:
    """Apply a score_mod or mask_mod of flex_attention to all the indices given."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    with TransformGetItemToIndex():
        return _vmap_for_bhqkv(function, prefix=(0,) * (len(args) - 4))(*args)


def causal_bias_type() -> Any:
    """For isinstance. Importing its module would import dynamo."""
    return getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ())


def has_fused_attention(**arguments: Any) -> bool:
    """Whether scaled_dot_product_attention would keep the scores out of memory."""
    if isinstance(arguments.get("attn_mask"), causal_bias_type()):
        return arguments["query"].is_cuda and arguments["query"].dtype != torch.float64
    return torch._fused_sdp_choice(**arguments) != _C._SDPBackend.MATH.value


@contextmanager
def no_modes() -> Iterator[None]:
    popped = (
        _python_dispatch._disable_current_modes if _C._len_torch_dispatch_stack() else nullcontext
    )
    with _C.DisableTorchFunction(), popped():
        yield


def ends_recomputation(error: Exception) -> bool:
    """Checkpointing raises this from inside an operation once it has all that backward needs."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """As to_local, without a step in autograd's graph."""
    return dtensor._local_tensor


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its values can be read: it is not traced, batched by vmap, or being captured."""
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    traced = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
    return not traced and _C._functorch.peek_interpreter_stack() is None


# For keeping a rank clean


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


def forget_compiled_code() -> None:
    """Compiled graphs hold the names of process groups."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()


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


def is_bad_fork() -> bool:
    """Whether torch will refuse CUDA here, because the parent process used it."""
    return bool(torch.cuda._is_in_bad_fork())


def has_modes_on() -> bool:
    """Whether a context that changes what every op does has been left open on this thread."""
    function_modes = _C._len_torch_function_stack() - (default_device() is not None)
    return bool(function_modes or _C._len_torch_dispatch_stack() or has_saved_tensor_hooks())


# For watching collectives

C10D_FILE = c10d.__file__
ENGINE_FRAME = "_engine_run_backward"
no_torch_function = _C.DisableTorchFunction
GRAPHS_FILE = os.path.join("torch", "cuda", "graphs.py")
unwatched_wait = dist.Work.wait


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(boxed: Any) -> dist.Work:
    return dist.Work.unbox(boxed)


def boxed_work(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def reduce_op(boxed: Any) -> int | None:
    """None on torch 2.8, which does not say."""
    return boxed.op() if boxed._has_method("op") else None


def functional_reduce_op() -> str:
    """Read the reduce op of the functional collective that is running, as "AVG", from its frame."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_functional = frame.f_code.co_filename.endswith("_functional_collectives.py")
        if is_functional and isinstance(name := frame.f_locals.get("reduceOp"), str):
            return name.upper()
    return ""


def boxed_sum() -> Any:
    return torch.classes.c10d.ReduceOp()


def waits_may_be_in_graph() -> bool:
    return bool(_C._distributed_c10d._allow_inflight_collective_as_graph_input())


def is_classic_nccl(group: dist.ProcessGroup) -> bool:
    """Whether it is the backend whose communicators we know. torch 2.14 has two more."""
    return type(group._get_backend(torch.device("cuda"))).__name__ == "ProcessGroupNCCL"


def c10d_ops(names: Iterable[str]) -> Iterator[tuple[str, list[Any], Callable[..., Any]]]:
    """Of those that this torch has: the name, the schema's arguments and the backend's kernel."""
    for name in names:
        if hasattr(torch.ops.c10d, name):
            op = getattr(torch.ops.c10d, name).default
            yield name, op._schema.arguments, op._handle.redispatch_boxed


def intercept(kernels: dict[str, Callable[..., Any]]) -> Callable[[], None]:
    """Put a kernel `(keys, *args)` just above each op's backend. Returns what removes them."""
    # Each call needs these, so their absence must show now.
    _ = dist.ProcessGroup.unbox, dist.Work.unbox, c10d._world.pg_group_ranks, in_backward()
    library = torch.library.Library("c10d", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library._destroy


def below_interception(keys: Any) -> Any:
    return keys.remove(_C.DispatchKey.BackendSelect)


def global_ranks(group: dist.ProcessGroup) -> tuple[int, ...] | None:
    ranks = c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else tuple(sorted(ranks, key=ranks.__getitem__))


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def in_custom_forward() -> bool:
    """Whether an autograd.Function's forward is running, which turns forward gradients off."""
    return not _C._is_fwd_grad_enabled()


def current_stream(device: torch.device) -> int:
    index = torch.cuda.current_device() if device.index is None else device.index
    return int(_C._cuda_getCurrentRawStream(index))


def version(tensor: torch.Tensor) -> int | None:
    """Rises with every write through the tensor or a view of its base."""
    return None if tensor.is_inference() else tensor._version


def wrap_coalescing(start: Callable[..., Any], end: Callable[..., Any]) -> None:
    wrap(dist.ProcessGroup, "_start_coalescing", start)
    wrap(dist.ProcessGroup, "_end_coalescing", end)


def wrap_new_group(around: Callable[..., Any]) -> None:
    """`around(create, ranks, name)`; the default group's ranks are empty."""

    def spell_out(original: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = args[2] if len(args) > 2 else kwargs.get("global_ranks_in_group")
        name = args[5] if len(args) > 5 else kwargs.get("group_name")
        return around(lambda: original(*args, **kwargs), tuple(ranks or ()), str(name))

    wrap(c10d, "_new_process_group_helper", spell_out)


def wrap_device_synchronize(around: Callable[..., Any]) -> None:
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if (torch.version.cuda or torch.version.hip) and hasattr(_C, name):
            wrap(_C, name, around)


def on_group_with_backend(note: Callable[[Any, str], None]) -> None:
    """`note(group, backend)` follows each new_group that was told which backend to use."""

    def around(original: Any, *args: Any, **kwargs: Any) -> Any:
        group = original(*args, **kwargs)
        if backend := args[2] if len(args) > 2 else kwargs.get("backend"):
            note(group, str(backend).lower())
        return group

    wrap(c10d, "_new_group_with_tag", around)


def wrap_register_work(around: Callable[..., Any]) -> None:
    wrap(_C._distributed_c10d, "_register_work", around)


# For watching operations and streams

# A dispatch key above autograd for which torch has no kernels.
_OPERATION_KEY = "DeferredInit"


@functools.cache
def _operation_keys() -> tuple[Any, Any]:
    key = _C._dispatch_key_parse(_OPERATION_KEY)
    return key, _C.DispatchKeySet(key)


def claim_operation_key() -> Any:
    """Let every op pass through the key, for as long as the result is kept."""
    include_operation_key(False)
    _ = current_node(), has_saved_tensor_hooks(), custom_op_names(), _keys_below_operation_key()
    key, operators = _operation_keys()[0], importlib.import_module("torch._ops")
    operators._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in operators._higher_order_ops.values():
        operator.fallthrough(key)
    library = _C._dispatch_library("IMPL", "_", "")
    library.fallback_fallthrough(_OPERATION_KEY)
    return library


def intercept_operations(namespace: str, kernels: dict[str, Callable[..., Any]]) -> Any:
    """Put a kernel `(keys, *args)` on the key for each op, for as long as the result is kept."""
    library, key = _C._dispatch_library("IMPL", namespace, ""), _operation_keys()[0]
    for name, kernel in kernels.items():
        library.impl(name, key, kernel, True)
    return library


def op_names(namespace: str) -> list[str]:
    """As in "aten::add.Tensor"."""
    return [name for name in _C._dispatch_get_all_op_names() if name.startswith(namespace + "::")]


def custom_op_names() -> Collection[str]:
    """Of the ops made with torch.library.custom_op or triton_op."""
    return torch._library.custom_ops.OPDEFS


def op_named(name: str) -> Any:
    return torch._library.utils.lookup_op(name)


def include_operation_key(included: bool) -> None:
    _C._dispatch_tls_set_dispatch_key_included(_operation_keys()[0], included)


def has_operation_key() -> bool:
    key = _operation_keys()[0]
    is_included = _C._dispatch_tls_is_dispatch_key_included(key)
    return bool(is_included and not _C._dispatch_tls_is_dispatch_key_excluded(key))


def without_operation_key() -> Any:
    return _C._ExcludeDispatchKeyGuard(_operation_keys()[1])


@functools.cache
def _keys_below_operation_key() -> Any:
    return _C._dispatch_keyset_full_after(_operation_keys()[0])


def below_operation_key(keys: Any) -> Any:
    return keys & _keys_below_operation_key()


def describe(op: Any) -> tuple[str, str, list[Any], Callable[..., Any], Callable[..., Any]]:
    """Its namespace, name and arguments; what calls it, and what goes on with it from a key."""
    namespace, _, name = op._schema.name.partition("::")
    return namespace, name, op._schema.arguments, op._op, op._handle.redispatch_boxed


def has_saved_tensor_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))


def current_node() -> Any:
    return _C._current_autograd_node()


def wrap_backward(around: Callable[..., Any]) -> None:
    for module in (torch.autograd, torch.autograd.graph):
        wrap(module, ENGINE_FRAME, around)


def wrap_stream_use(around: Callable[..., Any]) -> None:
    """Of making a stream, and of switching to any but the default one."""

    def make(original: Any, *args: Any, **kwargs: Any) -> Any:
        is_new = "stream_id" not in kwargs
        return around(original, *args, **kwargs) if is_new else original(*args, **kwargs)

    def switch(original: Any, *args: Any, **kwargs: Any) -> Any:
        stream_id = getattr(args[0], "stream_id", args[0]) if args else kwargs["stream_id"]
        return around(original, *args, **kwargs) if stream_id else original(*args, **kwargs)

    wrap(torch.cuda.Stream, "__new__", make)
    for name in ("_cuda_setStream", "_accelerator_setStream"):
        wrap(_C, name, switch)


class Unsealed:
    """Stands for a type that is written in C, so that its methods can be patched after all."""

    def __init__(self, kind: type):
        vars(self)["kind"] = kind

    def __getattr__(self, name: str) -> object:
        return getattr(self.kind, name)

    def __setattr__(self, name: str, value: object) -> None:
        (members,) = gc.get_referents(vars(self.kind))
        members[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self.kind))


def trace_gpu(callbacks: dict[str, Callable[..., None]]) -> Callable[[bool], None]:
    """Have torch report its CUDA calls, by kind. Returns the switch."""
    trace, activate = importlib.import_module("torch.cuda._gpu_trace"), _C._activate_gpu_trace
    for kind, callback in callbacks.items():
        getattr(trace, f"register_callback_for_{kind}")(callback)
    # torch has no way to stop, and every later test would pay for each allocation.
    is_on = ctypes.c_bool.in_dll(ctypes.CDLL(_C.__file__), "_ZN3c104impl8GPUTrace9haveStateE")

    def switch(on: bool) -> None:
        activate()
        is_on.value = on

    return switch


# For watching compiled code and symmetric memory

INDUCTOR_KERNEL = "torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "run"
INDUCTOR_GRAPH = "torch._inductor.output_code", "CompiledFxGraph", "__call__"


def is_compiling() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def is_generated(frame: FrameType) -> bool:
    """Whether it runs code that inductor wrote, which lies in a cache and not in a package."""
    is_launcher = "grid_meta" in frame.f_globals
    return is_launcher or "torch._inductor.runtime" in str(frame.f_globals.get("__name__"))


def symmetric_handle_type() -> Any:
    return _C._distributed_c10d._SymmetricMemory


def symmetric_group(tensor: torch.Tensor, name: str | None) -> dist.ProcessGroup:
    """Find the group of a rendezvous. That of torch's own workspace does not name it."""
    workspaces = symmetric_workspaces()
    name = name or next((group for group, each in workspaces.items() if each is tensor), None)
    return c10d._resolve_process_group(name) if name else c10d._get_default_group()  # type: ignore[arg-type]


def symmetric_workspaces() -> dict[str, torch.Tensor]:
    """Find the buffers that torch keeps for its fused operations, by the names of their groups."""
    module = sys.modules.get("torch.distributed._symmetric_memory")
    return getattr(module, "_group_name_to_workspace_tensor", {})


# For following a script

DEVICE = _C.device


def wrap_module_calls(around: Callable[..., Any]) -> None:
    """Unlike a global hook, `around(call, module, *args, **kwargs)` can change the keywords."""
    wrap(torch.nn.Module, "_call_impl", around)


_MODULE_CALL = torch.nn.Module._call_impl


@contextmanager
def as_dynamo_expects(kept_mode: type) -> Iterator[None]:
    """Lift the patch of module calls, and all function modes but one: dynamo would trace them."""
    patched, modes = torch.nn.Module._call_impl, torch.overrides._get_current_function_mode_stack()
    kept = [mode for mode in modes if isinstance(mode, kept_mode)]
    torch.nn.Module._call_impl = _MODULE_CALL  # type: ignore[method-assign]
    _exchange_modes(modes, kept)
    try:
        yield
    finally:
        torch.nn.Module._call_impl = patched  # type: ignore[method-assign]
        _exchange_modes(kept, modes)


def _exchange_modes(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        torch.overrides._pop_mode()
    for mode in new:
        torch.overrides._push_mode(mode)


def unpatched_call(function: Any) -> Any:
    """`Module.compile` compiles the very method that `wrap_module_calls` replaces."""
    is_call = getattr(function, "__func__", None) is torch.nn.Module._call_impl
    return _MODULE_CALL.__get__(function.__self__) if is_call else function


def wrap_loader_iterators(*arounds: Callable[..., Any]) -> None:
    """Wrap an iterator's making, its reuse for an epoch, its next batch, and its next indices."""
    for name, around in zip(
        ("__init__", "_reset", "__next__", "_next_index"), arounds, strict=True
    ):
        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, name, around)


def set_collator(iterator: Any, collate: Callable[[Any], Any]) -> None:
    """Call this before the iterator starts its workers."""
    iterator._collate_fn = collate


def next_indices(iterator: Any) -> Any:
    return iterator._next_index()


def wrap_builtin_comm_hooks(around: Callable[..., Any]) -> None:
    wrap(torch.nn.parallel.DistributedDataParallel, "_register_builtin_comm_hook", around)


def enter_in_backward(mode: Any) -> None:
    """A function mode is off while it handles `backward`, and so for recomputed and custom code."""

    def around(run: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return run(*args, **kwargs)

    wrap(torch.autograd, ENGINE_FRAME, around)


def wrap_gpu_index(change: Callable[[int], int]) -> None:
    """Change the index that torch.cuda's and torch.accelerator's functions take a device for."""

    def around(index_of: Any, *args: Any, **kwargs: Any) -> int:
        index = index_of(*args, **kwargs)
        return index if index < 0 else change(index)

    for name in ("cuda", "cuda.memory", "accelerator", "accelerator.memory"):
        if hasattr(module := sys.modules.get(f"torch.{name}"), "_get_device_index"):
            wrap(module, "_get_device_index", around)


def allow_sync_batch_norm_on_cpu() -> None:
    wrap(
        torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None
    )
