"""Notices a use of memory that a collective is still filling.

While a result is in flight, its tensor, its base and new views of them change class, to one whose
`__torch_function__` looks at each use. All other tensors run at full speed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from parcheck import torch_private
from parcheck.watch.guards.strides import is_dense


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions that read elements and return no tensor.
_READERS = _names(
    "item tolist numpy equal allclose is_nonzero __array__ __bool__ __complex__ __contains__ "
    "__float__ __format__ __index__ __int__ __repr__"
)
_SHAPE_ONLY = _names(
    "__get__ __set__ new requires_grad_ detach_ squeeze_ unsqueeze_ t_ transpose_ set_ grad"
)
# Their other tensors lend a shape or a dtype.
_FIRST_ONLY = _names("to type_as view_as expand_as reshape_as resize_as_")
# They may touch only a part of their tensor.
_SELECTIVE = ("item__", "index", "gather", "scatter", "take", "put", "mask", "embedding", "narrow")
_AUGMENTED = {f"__i{name}__" for name in _names("add sub mul truediv floordiv mod pow and or xor")}


class Span(NamedTuple):
    """The addresses from a tensor's first byte to its last."""

    start: int
    end: int
    dense: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> Span:
        if tensor.layout is not torch.strided or not tensor.numel():
            return Span(0, 0, False)
        start = tensor.data_ptr()
        if is_dense(tensor):
            return Span(start, start + tensor.nbytes, True)
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return Span(start, start + (last + 1) * tensor.itemsize, False)

    def within(self, other: Span) -> bool:
        return other.dense and other.start <= self.start < self.end <= other.end

    def touches(self, other: Span) -> bool:
        """Whether they surely share an element: a view with gaps may only straddle the other."""
        crossing = self.start < other.end and other.start < self.end
        return crossing and ((self.dense and other.dense) or self.within(other))


class Owner(Protocol):
    def holds(self, span: Span, *, wholly: bool = False) -> bool: ...
    def used(self, how: str) -> None: ...


_set: dict[int, tuple[torch.Tensor, list[Owner]]] = {}
_by_owner: dict[Owner, list[torch.Tensor]] = {}


def among(values: list[Any]) -> list[torch.Tensor]:
    """The values that could take a trap, and their gradients."""
    tensors = [value for value in values if type(value) in _TRAPPED]
    grads = [tensor.grad for tensor in tensors if tensor.is_leaf]
    return tensors + [grad for grad in grads if type(grad) in _TRAPPED and grad is not None]


def set_around(tensors: list[torch.Tensor], owner: Owner) -> None:
    """Compiled code is specialised on its inputs' classes, so there are no traps beside it."""
    if tensors and torch_private.nothing_compiled(on_compile=_lift_all):
        for tensor in tensors:
            _set_on(tensor, owner)
            if (base := torch_private.base(tensor)) is not None:
                _set_on(base, owner)


def _lift_all(*_: Any) -> None:
    for owner in list(_by_owner):
        lift(owner)


def _set_on(tensor: torch.Tensor, owner: Owner) -> None:
    if type(tensor) in _TRAPPED:
        tensor.__class__ = _TRAPPED[type(tensor)]
        _set[id(tensor)] = (tensor, [])
    if id(tensor) in _set and owner not in _set[id(tensor)][1]:
        _set[id(tensor)][1].append(owner)
        _by_owner.setdefault(owner, []).append(tensor)


def lift(owner: Owner) -> None:
    for tensor in _by_owner.pop(owner, ()):
        owners = _set[id(tensor)][1]
        owners.remove(owner)
        if not owners:
            tensor.__class__ = type(tensor).__bases__[0]
            del _set[id(tensor)]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _storage(tensor: torch.Tensor) -> int | None:
    plain = type(tensor) in _TRAPPED or id(tensor) in _set
    return tensor.untyped_storage().data_ptr() if plain and tensor.layout is torch.strided else None


@torch_private.uncompiled
def _look(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    __tracebackhide__ = True
    kwargs = kwargs or {}
    with torch_private.no_subclass_function():
        result = func(*args, **kwargs)
    with torch_private.no_torch_function():
        _judge(getattr(func, "__name__", ""), args, kwargs, list(_tensors(result)))
    return result


def _judge(name: str, args: Any, kwargs: Any, results: list[torch.Tensor]) -> None:
    __tracebackhide__ = True
    in_place = name.endswith("_") and not name.startswith("__")
    writes = in_place or name in _AUGMENTED or name == "__setitem__" or "out" in kwargs
    reads = name in _READERS
    if not (results or writes or reads):
        return
    shape_only = name in _SHAPE_ONLY or name.endswith("_like") or name.startswith("new_")
    selective = any(part in name for part in _SELECTIVE)
    for tensor in _tensors(args[:1] if name in _FIRST_ONLY else [*args, *kwargs.values()]):
        owners = list(_set.get(id(tensor), (None, ()))[1])
        if not owners:
            continue
        views = [result for result in results if _storage(result) == _storage(tensor)]
        if views and not writes:
            for view in views:
                for owner in owners:
                    if owner.holds(Span.of(view)) or not is_dense(view):
                        _set_on(view, owner)
        elif not shape_only:
            for owner in owners:
                if owner.holds(Span.of(tensor), wholly=selective):
                    owner.used(name.strip("_") if name.startswith("__") else name)


_TRAPPED: dict[type, type] = {
    plain: type(plain.__name__, (plain,), {"__torch_function__": classmethod(_look)})
    for plain in (torch.Tensor, torch.nn.Parameter)
}
