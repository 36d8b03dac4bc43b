"""Whether the user's code that a test can reach has any of some names in it.

The first access of a race may come before the second stream is made, so a guard that starts with
that stream is too late. This tells beforehand, and spares the tests that have nothing to fear.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Set
from types import CodeType, FunctionType, ModuleType
from typing import Any

from parcheck.hooks.frames import Owner, owner_of

_ITEMS_SEARCHED = 64  # of a list or dict: enough for a table of cases, and not a data set


def mentions(roots: Iterable[Any], names: Set[str]) -> bool:
    """The names may be those of attributes, globals or keywords, or of the classes of objects."""
    stack, seen = list(roots), {}
    while stack:
        if id(value := stack.pop()) in seen:
            continue
        seen[id(value)] = value
        if type(value).__name__ in names:
            return True
        if isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
            words = set(_words(value.__code__))
            if not names.isdisjoint(words):
                return True
            stack += _named(value.__globals__, words, set())
        stack += _parts(value)
    return False


def _is_users(file: str | None) -> bool:
    return isinstance(file, str) and owner_of(file) is Owner.USER


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, tuple):  # a call's keywords
            yield from (word for word in constant if isinstance(word, str))
        elif isinstance(constant, str):
            yield constant


def _named(namespace: dict[str, Any], words: set[str], modules: set[int]) -> Iterator[Any]:
    """What these words stand for here, and in the user's modules that they lead to."""
    imported = [sys.modules[word] for word in words & sys.modules.keys()]  # inside the function
    for value in (*(namespace[word] for word in words & namespace.keys()), *imported):
        if not isinstance(value, ModuleType):
            yield value
        elif id(value) not in modules and _is_users(vars(value).get("__file__")):
            modules.add(id(value))
            yield from _named(vars(value), words, modules)


def _parts(value: Any) -> list[Any]:
    """What else runs when this is called or used."""
    kind = type(value)
    if kind is FunctionType:
        return [*_cells(value), *(value.__defaults__ or ()), vars(value).get("__wrapped__")]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        return list(items) if len(items) <= _ITEMS_SEARCHED else []
    if issubclass(kind, type):
        module = sys.modules.get(value.__module__)
        is_users = module is not None and _is_users(vars(module).get("__file__"))
        return [*vars(value).values(), *value.__bases__] if is_users else []
    return [kind, inspect.getattr_static(value, "__wrapped__", None)]


def _cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue
