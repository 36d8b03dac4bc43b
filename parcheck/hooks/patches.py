"""The registry of everything that parcheck replaces in other packages."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from wrapt import register_post_import_hook

from parcheck.hooks.dynamo import uncompiled

Original = Callable[..., Any]
Around = Callable[..., Any]
"""Called as `around(original, *args, **kwargs)` in place of the original."""

_INHERITED = object()


@dataclass(eq=False)
class Patch:
    owner: object
    name: str
    original: object

    def undo(self) -> None:
        if self.original is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)
        _applied.remove(self)


_applied: list[Patch] = []


def applied() -> list[Patch]:
    """List the patches that are in force, the oldest first."""
    return list(_applied)


def replace(owner: object, name: str, value: object) -> Patch:
    """Put `value` in the place of `owner.name`, which must exist."""
    original = getattr(owner, name)
    if isinstance(owner, type):  # as it is stored, so that a static method stays one
        original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    _applied.append(Patch(owner, name, original))
    return _applied[-1]


def wrap(owner: object, name: str, around: Around, *exporters: object) -> None:
    """Send calls of `owner.name` through `around`. `exporters` are modules with the same name."""
    original = getattr(owner, name)

    @uncompiled
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(original, *args, **kwargs)

    for each in (owner, *exporters):
        replace(each, name, wrapper)


def when_imported(module: str, patch: Callable[[Any], object]) -> None:
    """Call `patch` with a module as soon as it has been imported, which may be never."""
    register_post_import_hook(patch, module)


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """Undo the patches that are applied in this block, if it raises."""
    earlier = len(_applied)
    try:
        yield
    except Exception:
        for patch in reversed(applied()[earlier:]):
            patch.undo()
        raise


def named_arguments(function: Original, args: Any, kwargs: Any) -> dict[str, Any]:
    """Name all the arguments of a call, so that a patch can change one and pass them on."""
    return inspect.signature(function).bind(*args, **kwargs).arguments
