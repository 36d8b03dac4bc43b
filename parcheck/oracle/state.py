"""What a pass may change besides its results: a module's buffers, and caches among the inputs.

Both sides are read with these functions.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from parcheck import torch_private
from parcheck.channel import bytes_of
from parcheck.layouts import trees
from parcheck.layouts.trees import Path
from parcheck.oracle.names import unwrapped

_DEEPEST = 8  # levels of an object's attributes; a Hugging Face cache has three
_MODULES_OWN = frozenset(vars(nn.Module()))


def attributes(root: object) -> dict[str, tuple[nn.Module, str]]:
    """The owner and key of each buffer, parameter and plain attribute, by its full name."""
    found = {}
    for prefix, module in root.named_modules() if isinstance(root, nn.Module) else ():
        plain = [key for key in vars(module) if key not in _MODULES_OWN]
        for key in chain(*torch_private.registered(module), plain):
            found[unwrapped(f"{prefix}.{key}".lstrip("."))] = module, key
    return found


def buffers(root: object, also: Collection[str] = ()) -> dict[str, Tensor | None]:
    """Buffers, tensors kept as plain attributes, and whatever is named in `also`."""
    found = {}
    for name, (module, key) in attributes(root).items():
        value = getattr(module, key)
        is_plain = type(value) is Tensor and not value.requires_grad
        if is_plain or name in also or is_registered(module, key):
            found[name] = value if is_dense(value) else None
    return found


def is_registered(module: nn.Module, key: str) -> bool:
    return key in torch_private.registered(module)[0]


def is_dense(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def same_bits(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bytes_of(a).equal(bytes_of(b).to(a.device))


class Snapshot:
    """A module and its inputs before a pass, to tell afterwards what the pass has changed."""

    def __init__(self, module: object, names: Collection[str], inputs: Any):
        """`names` are the module's buffers."""
        self._inputs, self._slots = inputs, attributes(module)
        self._held = {name: getattr(*slot) for name, slot in self._slots.items()}
        self._buffers = {name: _kept(self._held[name]) for name in names if name in self._held}
        given = contents(inputs)
        self._trained = {at for at, v in given.items() if getattr(v, "requires_grad", False)}
        self._given = {at: _kept(v) for at, v in given.items() if at not in self._trained}

    def buffers(self, also: Collection[str] = ()) -> dict[str, Tensor]:
        """Those that changed. A plain attribute that was bound anew is often only a log entry."""
        found = {}
        for name, old in self._buffers.items():
            new, held = getattr(*self._slots[name]), self._held[name]
            counts = (
                new is held or is_registered(*self._slots[name]) or isinstance(new, nn.Parameter)
            )
            if is_dense(new) and (name in also or (counts and not _is_same(old, new))):
                found[name] = new.detach()
        return found

    def inputs(self) -> dict[Path, Tensor]:
        """The tensors that changed or are new, and the numbers that changed."""
        return {
            path: torch.as_tensor(np.asarray(new)) if not isinstance(new, Tensor) else new.detach()
            for path, new in contents(self._inputs).items()
            if path not in self._trained
            and (isinstance(new, Tensor) or path in self._given)
            and not _is_same(self._given.get(path), new)
        }

    def attributes(self, module: object) -> dict[str, Any]:
        """The numbers and tensors that the module's next pass should start from."""
        now = {name: getattr(*slot) for name, slot in attributes(module).items()}
        return self.buffers() | {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in now.items()
            if isinstance(value, Tensor | int | float | None) and value is not self._held.get(name)
        }


def _kept(value: Any) -> Any:
    return value.detach().clone() if is_dense(value) else value


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return same_bits(old, new)
    return type(old) is type(new) and bool(old == new)


def contents(inputs: Any) -> dict[Path, Tensor | int | float]:
    """Every tensor among the inputs, and the tensors and numbers inside objects."""
    found: dict[Path, Tensor | int | float] = {}
    for path, leaf in trees.leaves(inputs).items():
        if isinstance(leaf, Tensor):
            found[path] = leaf
        elif _is_object(leaf):
            found.update(_inside(leaf, path, set()))
    return found


def _is_object(value: object) -> bool:
    """A bare object() is a sentinel, and a copy of it would be another."""
    plain = isinstance(value, Tensor | int | float | str | None) or type(value) is object
    return not (plain or callable(value))


def _inside(owner: object, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    seen.add(id(owner))
    names = [*getattr(owner, "__dict__", ()), *getattr(owner, "__slots__", ())]
    for at, leaf in trees.leaves(
        {name: getattr(owner, name, None) for name in names}, path
    ).items():
        if is_dense(leaf) or type(leaf) in (int, float):
            yield at, leaf
        elif _is_object(leaf) and id(leaf) not in seen and len(at) < _DEEPEST:
            yield from _inside(leaf, at, seen)


def copy_objects(inputs: Any, prepare: Callable[[Tensor], Tensor]) -> Any:
    """The inputs with a deep copy of each object, whose tensors go through `prepare`."""
    copies: dict[int, Any] = {}

    def own(path: Path, value: Any) -> Any:
        if not _is_object(value):
            return value
        for _, tensor in _inside(value, path, set()):
            if isinstance(tensor, Tensor) and id(tensor) not in copies:
                trains = tensor.requires_grad and tensor.is_leaf
                copies[id(tensor)] = prepare(tensor).requires_grad_(trains)
        try:
            return copy.deepcopy(value, copies)
        except Exception:  # a process group, say; if it has state, the oracle's runs will differ
            return value

    return trees.rebuild(inputs, own)
