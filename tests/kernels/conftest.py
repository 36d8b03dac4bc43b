"""Fixtures for the tests that break a kernel and see its real suite fail."""

import importlib
import inspect
from pathlib import Path
from types import CodeType

import pytest

from parcheck.checks import scope

SUITES = Path(__file__).parents[2] / "suites"


@pytest.fixture
def no_search():
    """For a test of which tensors are wrong: the search for why takes most of its time."""
    scope.current().search = False


@pytest.fixture
def mutate(monkeypatch):
    """`mutate(function, old, new)` edits one place in a function's source, for this test only."""

    def edit(function, old, new):
        function = inspect.unwrap(function)
        lines, first = inspect.getsourcelines(function)
        source = "".join(lines)
        assert source.count(old) == 1, f"{old!r} must occur once in {function.__qualname__}"
        path = Path(inspect.getsourcefile(function))
        module = path.read_text().splitlines(keepends=True)
        module[first - 1 : first - 1 + len(lines)] = [source.replace(old, new)]
        compiled = compile("".join(module), str(path), "exec", dont_inherit=True)
        [code] = [c for c in _nested(compiled) if c.co_qualname == function.__qualname__]
        monkeypatch.setattr(function, "__code__", code)

    return edit


def _nested(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@pytest.fixture
def suite(monkeypatch):
    """`suite("attention/test_ring_matmul")` is that module of the bundled suites."""

    def load(name):
        path = SUITES / name
        monkeypatch.syspath_prepend(path.parent)
        return importlib.import_module(path.name)

    return load
