"""torch's c10d ops in one form: what goes in, what comes out, and what the ranks must agree on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from parcheck.hooks import torch_private
from parcheck.watch.guards import strides
from parcheck.watch.log import SPARSE, Call, Waiting
from parcheck.watch.recording import groups
from parcheck.watch.recording.groups import WatchedGroup
from parcheck.watch.recording.sites import Origin

# The op: the name that users know, its family, and the side whose shapes all ranks share.
_OPS = {
    "allreduce_": ("all_reduce", "all_reduce", "inputs"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "all_reduce", "inputs"),
    "reduce_": ("reduce", "reduce", "inputs"),
    "broadcast_": ("broadcast", "broadcast", "inputs"),
    "allgather_": ("all_gather", "all_gather", "outputs"),
    "allgather_coalesced_": ("all_gather_coalesced", "all_gather", "inputs"),
    "_allgather_base_": ("all_gather_into_tensor", "all_gather", "inputs"),
    "allgather_into_tensor_coalesced_": ("all_gather_tensors", "all_gather", "inputs"),
    "gather_": ("gather", "gather", "inputs"),
    "gather_into_tensor_": ("gather_into_tensor", "gather", "inputs"),
    "scatter_": ("scatter", "scatter", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "reduce_scatter", "inputs"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "reduce_scatter", "outputs"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensors", "reduce_scatter", "outputs"),
    "alltoall_": ("all_to_all", "all_to_all", ""),
    "alltoall_base_": ("all_to_all_single", "all_to_all", "inputs"),
    "send": ("send", "send", "inputs"),
    "recv_": ("recv", "recv", "outputs"),
    "recv_any_source_": ("recv", "recv", "outputs"),
    "barrier": ("barrier", "barrier", ""),
    "monitored_barrier_": ("monitored_barrier", "barrier", ""),
}
_LOCAL_OPS = {"check_for_nan"}
_ONE_SIDED = ("send", "recv", "barrier", "broadcast", "reduce", "gather")
_REMEMBERED = 4096  # calls a group
_REDUCTIONS = {kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}


class Op:
    """One op of this torch. Positions come from its schema, which changes between releases."""

    def __init__(self, name: str, arguments: list[Any], backend: Callable[..., Any]):
        self.name, self.family, self.agreed = _OPS[name]
        self.backend = backend
        self.defaults = tuple(argument.default_value for argument in arguments)
        self.at = {argument.name: i for i, argument in enumerate(arguments)}
        held = [i for i, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
        self.outputs = held[0]
        self.inputs = next((i for i in held if arguments[i].name.startswith("input")), held[0])
        self.peer = next((self.at[n] for n in ("root_rank", "dst", "src") if n in self.at), None)
        self.group = self.at["process_group"]
        self.reduce = self.at.get("reduce_op")
        options = (self.peer, self.at.get("tag"), self.at.get("async_op"))
        self.options = [place for place in options if place is not None]
        # Whether each member's piece is a tensor of its own, not a part of one.
        nested = any(str(arguments[i].type).count("List") == 2 for i in held)
        self.listed = nested or self.name == "all_to_all"


def every_op() -> Iterator[tuple[str, Op]]:
    for name, arguments, backend in torch_private.c10d_ops(_OPS):
        yield name, Op(name, arguments, backend)


def unknown_ops() -> list[str]:
    """The collectives of this torch that we do not know."""
    names = {name.removeprefix("c10d::") for name in torch_private.op_names("c10d")}
    return sorted(name for name in names - _OPS.keys() - _LOCAL_OPS if "." not in name)


def unknown_backend(op: Op, args: tuple[Any, ...]) -> str | None:
    """For a call that `read` has declined: its backend, if that is why."""
    group, tensors = groups.of(args[op.group]), flatten(args[op.inputs])
    backend = group.backends.get(tensors[0].device.type) if group and tensors else None
    return None if backend in ("gloo", "nccl", "fake") else backend


def flatten(tensors: Any) -> list[torch.Tensor]:
    if not isinstance(tensors, list):
        return [tensors]
    if tensors and isinstance(tensors[0], list):
        return [tensor for inner in tensors for tensor in inner]
    return tensors


def replaced(tensors: Any, others: Iterator[torch.Tensor]) -> Any:
    return [replaced(t, others) for t in tensors] if isinstance(tensors, list) else next(others)


@dataclass(slots=True)
class Collective:
    """A call on its way to the backend. A tensor that is reduced in place is on both sides."""

    op: Op
    keys: Any
    args: tuple[Any, ...]
    group: WatchedGroup
    origin: Origin
    call: Call
    device: torch.device
    contiguous: bool  # all its tensors
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    backend: Callable[..., Any]

    @property
    def is_async(self) -> bool:
        """Whether the backend leaves it running. To the backend, every send and receive is."""
        return "async_op" not in self.op.at or bool(self.args[self.op.at["async_op"]])

    @property
    def in_place(self) -> bool:
        return self.op.inputs == self.op.outputs

    def run(self) -> Any:
        return self.backend(self.keys, *self.args)

    def run_on(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Any:
        """The same call on other tensors. In place, the outputs stand for both sides."""
        args = list(self.args)
        for place, tensors in ((self.op.inputs, inputs), (self.op.outputs, outputs)):
            if tensors:
                args[place] = replaced(self.args[place], iter(tensors))
        return self.backend(self.keys, *args)


def work_of(result: Any) -> dist.Work | None:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else torch_private.unbox_work(boxed)


def read(op: Op, keys: Any, args: tuple[Any, ...], origin: Origin) -> Collective | None:
    """None for a call that is not ours to watch, or that the backend is about to refuse."""
    args += op.defaults[len(args) :]
    inputs, outputs = flatten(args[op.inputs]), flatten(args[op.outputs])
    tensors = inputs if op.inputs == op.outputs else inputs + outputs
    group = groups.of(args[op.group])
    if group is None or not tensors:
        return None
    device = tensors[0].device
    backend = group.backends.get(device.type)
    if backend not in ("gloo", "nccl"):
        return None
    stream = torch_private.current_stream(device) if backend == "nccl" else None
    reduce = None
    if op.reduce is not None:
        reduce = (
            torch_private.reduce_op(args[op.reduce]) if origin.reduce is None else origin.reduce
        )

    # Loops repeat their calls, and a description costs more than all the rest.
    key = None
    plain = strides.all_contiguous(tensors)
    if plain and op.family != "all_to_all" and sys.exception() is None:
        shapes = [tensor.shape for tensor in tensors]
        options = [args[place] for place in op.options]
        backward = torch_private.in_backward()
        key = (op, origin, stream, reduce, backward, tensors[0].dtype, *options, *shapes)
    call = group.described.get(key)
    if call is None:
        call = _describe(op, args, group, origin, stream, reduce, group.communicators[device.type])
        if call is None:
            return None
        if key and len(group.described) < _REMEMBERED:
            group.described[key] = call

    if op.family in _ONE_SIDED:
        is_root = call.peer == group.ranks[group.me]
        if op.family in ("send", "barrier", *(["broadcast"] if is_root else ["reduce", "gather"])):
            outputs = []
        if op.family in ("recv", "barrier") or (op.family == "broadcast" and not is_root):
            inputs = []
    return Collective(
        op, keys, args, group, origin, call, device, plain, inputs, outputs, op.backend
    )


def _describe(
    op: Op,
    args: Any,
    group: WatchedGroup,
    origin: Origin,
    stream: int | None,
    reduce: int | None,
    communicator: str,
) -> Call | None:
    inputs, outputs = flatten(args[op.inputs]), flatten(args[op.outputs])
    if op.peer is not None and not 0 <= args[op.peer] < len(group.ranks):
        return None
    agreed = inputs if op.agreed == "inputs" else outputs if op.agreed else []
    gives, takes = (), ()
    if op.family == "all_to_all":
        gives = _counts(op, args, inputs, "input_split_sizes", len(group.ranks))
        takes = _counts(op, args, outputs, "output_split_sizes", len(group.ranks))
        if op.listed or args[op.at["input_split_sizes"]] or args[op.at["output_split_sizes"]]:
            agreed = []

    if not origin.function:
        waiting: Waiting = "unseen"
    elif "async_op" in op.at:
        waiting = "async" if args[op.at["async_op"]] else "blocking"
    else:
        waiting = "async" if origin.function.startswith(("i", "batch")) else "blocking"

    handling = sys.exception()
    dtype = "" if op.family == "barrier" else str((inputs or outputs)[0].dtype)
    if (inputs or outputs)[0].layout is not torch.strided:
        dtype = dtype.replace("torch.", SPARSE)
    return Call(
        op=op.name,
        group=group.name,
        ranks=group.ranks,
        label=group.label,
        stream=stream,
        waiting=waiting,
        site=origin.site,
        backward=torch_private.in_backward(),
        handling="" if handling is None else f"{handling!r:.200}",
        dtype=dtype.removeprefix("torch."),
        shapes=tuple(tuple(tensor.shape) for tensor in agreed),
        reduce="" if reduce is None else _REDUCTIONS[reduce],
        peer=None if op.peer is None else group.ranks[args[op.peer]],
        tag=args[op.at["tag"]] if "tag" in op.at and stream is None else 0,  # NCCL ignores tags
        gives=gives,
        takes=takes,
        order=strides.memory_order(op.name, inputs, outputs, queued=stream is not None),
        communicator=communicator if op.family in ("send", "recv") else communicator and "group",
    )


def _counts(op: Op, args: Any, tensors: list[torch.Tensor], splits: str, size: int) -> Any:
    if op.listed:
        return tuple(tensor.numel() for tensor in tensors)
    rows = args[op.at[splits]]
    if not rows:
        return (tensors[0].numel() // size,) * size
    return tuple(count * tensors[0].shape[1:].numel() for count in rows)
