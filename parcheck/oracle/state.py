"""What a pass may change besides its results: a module's buffers, and caches among the inputs.

Both sides are read with these functions.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from parcheck.engines.names import unwrapped
from parcheck.hashing import bytes_of
from parcheck.hooks import torch_private
from parcheck.layouts import trees
from parcheck.layouts.trees import Path

_DEEPEST = 8  # levels of an object's attributes; a Hugging Face cache has three
_MODULES_OWN = frozenset(vars(nn.Module()))


def attributes(root: object) -> dict[str, Any]:
    """Each buffer, parameter and plain attribute by its full name; of a list or dict, its items."""
    found: dict[str, Any] = {}
    for prefix, module in _modules(root).items():
        plain = [key for key in vars(module) if key not in _MODULES_OWN]
        for key in chain(*torch_private.registered(module), plain):
            name, value = f"{prefix}.{key}".lstrip("."), getattr(module, key)
            if type(value) in (list, dict):
                found |= {".".join(at): leaf for at, leaf in trees.leaves(value, (name,)).items()}
            else:
                found[name] = value
    return found


def containers(root: object) -> dict[str, Any]:
    """The plain attributes that may grow or shrink, as a cache of past tensors does."""
    return {
        f"{prefix}.{key}".lstrip("."): value
        for prefix, module in _modules(root).items()
        for key, value in vars(module).items()
        if key not in _MODULES_OWN and type(value) in (list, dict, tuple, deque)
    }


def rebuild(value: Any, change: Callable[[Path, Any], Any]) -> Any:
    """Do what `trees.rebuild` does, for a deque too."""
    if type(value) is deque:
        return deque(trees.rebuild(list(value), change), value.maxlen)
    return trees.rebuild(value, change)


def _members(container: Any) -> dict[Path, Any]:
    return trees.leaves(list(container) if type(container) is deque else container)


def assign(root: nn.Module, values: Mapping[str, Any]) -> None:
    """Set attributes by the names that `attributes` gives them, a container before its items."""
    modules = _modules(root) if values else {}
    for name, value in sorted(values.items(), key=lambda item: len(item[0])):
        prefix = max((p for p in modules if name.startswith(f"{p}.") or not p), key=len)
        key, *path = name.removeprefix(prefix).lstrip(".").split(".")
        owner, held = modules[prefix], getattr(modules[prefix], key, None)
        if not path:
            setattr(owner, key, value)
        elif type(held) in (list, dict):
            _put(held, path, value)


def _put(container: Any, path: list[str], value: Any) -> None:
    """Replace an item, if the container has it."""
    keys = container if isinstance(container, dict) else range(len(container))
    for key in (key for key in keys if str(key) == path[0]):
        container[key] = trees.rebuild(
            container[key], lambda at, old: value if list(at) == path[1:] else old
        )


def _modules(root: object) -> dict[str, nn.Module]:
    named = root.named_modules() if isinstance(root, nn.Module) else ()
    return {unwrapped(name): module for name, module in named}  # of a wrapper, what it wraps


def buffers(root: object, also: Collection[str] = ()) -> dict[str, Tensor | None]:
    """Buffers, tensors kept as plain attributes, and whatever is named in `also`."""
    names = {*registered(root), *also}
    for prefix, module in _modules(root).items():  # a cache often starts as None
        unset = (
            key for key, value in vars(module).items() if value is None and key not in _MODULES_OWN
        )
        names.update(f"{prefix}.{key}".lstrip(".") for key in unset)
    return {
        name: value if is_dense(value) else None
        for name, value in attributes(root).items()
        if name in names or (type(value) is Tensor and not value.requires_grad)
    }


def registered(root: object) -> set[str]:
    return {
        f"{prefix}.{key}".lstrip(".")
        for prefix, module in _modules(root).items()
        for key in torch_private.registered(module)[0]
    }


def is_dense(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def same_bits(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bytes_of(a).equal(bytes_of(b).to(a.device))


class Snapshot:
    """A module and its inputs before a pass, to tell afterwards what the pass has changed."""

    def __init__(self, module: object, names: Collection[str], inputs: Any):
        """`names` are the module's buffers."""
        self._module, self._inputs, self._held = module, inputs, attributes(module)
        self._buffers = {name: _kept(self._held[name]) for name in names if name in self._held}
        self._members = {name: _members(each) for name, each in containers(module).items()}
        given = contents(inputs)
        self._trained = {at for at, v in given.items() if getattr(v, "requires_grad", False)}
        self._given = {at: _kept(v) for at, v in given.items() if at not in self._trained}

    @cached_property
    def _now(self) -> dict[str, Any]:
        return attributes(self._module)

    def buffers(self, also: Collection[str] = ()) -> dict[str, Tensor]:
        """The buffers that changed, and those in `also`."""
        return {
            name: written(old, new.detach())
            for name, old in self._buffers.items()
            if is_dense(new := self._now.get(name)) and (name in also or not _is_same(old, new))
        }

    def rebound(self) -> set[str]:
        """The buffers that are now other tensors, rather than changed in place."""
        return {name for name in self._buffers if self._now.get(name) is not self._held[name]}

    def inputs(self) -> dict[Path, Tensor]:
        """The tensors that changed or are new, and the numbers that changed."""
        return {
            path: torch.as_tensor(np.asarray(new))
            if not isinstance(new, Tensor)
            else written(self._given.get(path), new.detach())
            for path, new in contents(self._inputs).items()
            if path not in self._trained
            and (isinstance(new, Tensor) or path in self._given)
            and not _is_same(self._given.get(path), new)
        }

    def attributes(self, also: Collection[str] = ()) -> dict[str, Any]:
        """What the module's next pass should start from. Earlier passes have changed `also`."""
        changed = {
            name: value
            for name, value in self._now.items()
            if isinstance(value, Tensor | int | float | None)
            and (name in also or value is not self._held.get(name))
        }
        for name, container in containers(self._module).items():
            if name in also or self._is_rearranged(name, container):
                changed[name] = container
        return self.buffers() | {name: rebuild(each, _detached) for name, each in changed.items()}

    def _is_rearranged(self, name: str, container: Any) -> bool:
        """Whether it has changed in a way that the names of its items do not tell."""
        before, now = self._members.get(name), _members(container)
        if not all(isinstance(each, Tensor | int | float | str | None) for each in now.values()):
            return False
        if before is None or before.keys() != now.keys():
            return True
        return type(container) in (tuple, deque) and any(now[at] is not before[at] for at in now)


def _detached(_: Path, value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def written(old: Any, new: Tensor) -> Tensor:
    """Zero the NaN that a cache from torch.empty may hold where nothing is written yet."""
    has_gaps = isinstance(old, Tensor) and old.is_floating_point() and bool(old.isnan().any())
    return torch.where(new.isnan(), 0, new) if has_gaps and new.is_floating_point() else new


def _kept(value: Any) -> Any:
    return value.detach().clone() if is_dense(value) else value


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return same_bits(old, new)
    return type(old) is type(new) and bool(old == new)


def contents(inputs: Any) -> dict[Path, Tensor | int | float]:
    """Every tensor among the inputs, and the numbers inside their containers and objects."""
    found: dict[Path, Tensor | int | float] = {}
    for path, leaf in trees.leaves(inputs).items():
        if isinstance(leaf, Tensor) or (type(leaf) in (int, float) and len(path) > 1):
            found[path] = leaf
        elif _is_object(leaf):
            found.update(_inside(leaf, path, set()))
    return found


def _is_object(value: object) -> bool:
    """Whether this may hold state. A bare object() is a sentinel, and must not be copied."""
    plain = isinstance(value, Tensor | int | float | str | None) or type(value) is object
    if isinstance(value, nn.Module):  # as a cache may be
        return not any(weight.requires_grad for weight in value.parameters())
    return not (plain or callable(value))


def _inside(owner: object, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    seen.add(id(owner))
    names = [*getattr(owner, "__dict__", ()), *getattr(owner, "__slots__", ())]
    held: Any = {name: getattr(owner, name, None) for name in names}
    if isinstance(owner, nn.Module | deque):
        held = list(owner) if isinstance(owner, deque) else attributes(owner)
    for at, leaf in trees.leaves(held, path).items():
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
