"""Which tensors an operation reads and writes, from its schema and its results."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcheck.hooks import torch_private
from parcheck.watch.guards.regions import AddressRange

# They read elements and return no new tensor. tolist() and numpy() are seen only by a step that
# they take first.
_READERS = {
    "item": "item",
    "_local_scalar_dense": "item",
    "is_nonzero": "bool",
    "equal": "equal",
    "allclose": "allclose",
    "resolve_conj": "tolist() or numpy",
}
# Their schemas say that they write, but they leave the elements alone.
_NO_ELEMENTS = ("requires_grad_", "retain_grad", "set_data", "set_", "resize_")
# Their other tensors lend only a shape or a dtype.
_FIRST_ONLY = ("to", "type_as", "reshape_as")
# They may touch only some elements of their first tensor.
_SELECTIVE = re.compile("index|gather|scatter|take|put|mask|embedding|narrow|diag|32_$")
# Batch and instance norms update these, though their schemas do not say so, unless a flag is off.
_STATISTICS, _UPDATING = {"running_mean", "running_var"}, {"training", "use_input_stats"}
# Of torch's operations on symmetric memory: the collectives, and the writes of flags.
SYMMETRIC_KERNEL = re.compile("(?P<collective>_shot_|multimem|reduce_scatter_out)|32_$")
_NUMBERS = {bool, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool}


class Manner(Enum):
    PLAIN = auto()
    ATOMIC = auto()
    COLLECTIVE = auto()  # with a barrier before it and another after it
    WAIT = auto()  # it spins until a flag is set
    UNSEEN = auto()  # it may never happen, so it can be a signal but not part of a race


class Use(NamedTuple):
    tensor: Tensor | None  # None if a kernel was given a bare address
    storage: int  # the address at which it begins, or the bare one
    writes: bool
    partly: bool = False
    element: int | None = None  # the address of the only element that it is known to touch
    manner: Manner = Manner.PLAIN
    step: int = 0  # a kernel that waits or signals has several

    @property
    def region(self) -> AddressRange:
        if self.element is not None:
            return AddressRange(self.element, self.element + 1)
        return AddressRange(0, 0) if self.tensor is None else AddressRange.of(self.tensor)


def with_storage(values: Iterable[Any]) -> list[tuple[Tensor, int]]:
    """The tensors among these that have elements in memory. A DTensor gives its local one."""
    found: list[tuple[Tensor, Any]] = []
    for value in values:
        if type(value) is Tensor or (isinstance(value, Tensor) and not _is_wrapper(type(value))):
            try:
                if (address := value.data_ptr()) and not value.is_nested:
                    found.append((value, address - value.storage_offset() * value.itemsize))
            except RuntimeError:  # sparse, or one of torch.func's wrappers
                continue
        elif isinstance(value, (list, tuple)):
            found += with_storage(value)
        elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
            found += with_storage([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    return found


def _is_wrapper(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


class Signature:
    """What is the same in every call of one op."""

    def __init__(self, op: Any):
        namespace, name, arguments, self._call, self._go_on = torch_private.describe(op)
        self.is_builtin = namespace == "aten"
        self.name = "to" if name == "_to_copy" else _READERS.get(name, name)
        symmetric = SYMMETRIC_KERNEL.search(name) if namespace == "symm_mem" else None
        self._manner = Manner.COLLECTIVE if symmetric and symmetric["collective"] else Manner.PLAIN
        self._always_reads = name in _READERS
        self._names = [argument.name for argument in arguments]
        self._written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self._read = {a.name for a in arguments if "Tensor" in str(a.type)} - self._written
        self._tensors = [at for at, a in enumerate(arguments) if str(a.type) == "Tensor"]
        self._partly = self._names[:1] if _SELECTIVE.search(name) else []
        is_read_only = "backward" in name or "_no_" in name  # no_training, no_update
        self._statistics = set() if is_read_only else _STATISTICS & self._read
        self.leaves_unwritten = self.is_builtin and name.startswith(("empty", "new_empty"))
        self._fills_results = "empty" not in name
        if name in _NO_ELEMENTS or torch.Tag.inplace_view in op.tags:
            self._read = self._written = set()
            self._fills_results = False
        elif name.endswith("_like") or name.startswith(("new_", "_new_")):
            self._read = set()
        elif name in _FIRST_ONLY:
            self._read = {self._names[0]}

    def run(self, keys: Any, args: tuple[Any, ...], kwargs: Any, *, observed: bool) -> Any:
        """Go on with a call that has reached the key. The key is off before, and after."""
        __tracebackhide__ = True
        for at in self._tensors:
            # Only a call from the top can pass on a number that stands for a tensor, as in x * 2.
            if at < len(args) and type(args[at]) in _NUMBERS:
                with torch_private.no_torch_function():
                    return self._call(*args, **kwargs)
        keys = torch_private.below_operation_key(keys)
        if not observed:
            return self._go_on(keys, *args, **kwargs)
        torch_private.include_operation_key(True)
        try:
            return self._go_on(keys, *args, **kwargs)
        finally:
            torch_private.include_operation_key(False)

    def uses(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Use]:
        reads: list[Use] = []
        writes: list[Use] = []
        given = dict(zip(self._names, args, strict=False)) | kwargs
        written = self._written
        if self._statistics and all(given.get(flag, True) for flag in _UPDATING):
            written = written | self._statistics
        for name, value in given.items():
            if name in self._read or name in written:
                uses = writes if name in written else reads
                for tensor, storage in with_storage((value,)):
                    partly = name in self._partly
                    uses.append(Use(tensor, storage, uses is writes, partly, None, self._manner))
        if self._fills_results:
            used = {use.storage for use in (*reads, *writes)}
            writes += [Use(t, at, True) for t, at in with_storage([result]) if at not in used]
        # With nothing written, it only made a view or looked at sizes.
        return reads + writes if writes or self._always_reads else []


_of_op = cache(Signature)
_builtin: dict[str, Signature] = {}


def signature(name: str) -> Signature:
    """A custom op is looked up each time, since the next test may define it anew."""
    found = _builtin.get(name) or _of_op(torch_private.op_named(name))
    if found.is_builtin:
        _builtin[name] = found
    return found
