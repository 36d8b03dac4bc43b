"""From the lines of suspect operations to ranges of source that a reader can go through.

An offset, a scale or a flag is worked out in plain Python, which no trace of tensors shows. So the
ranges also take in the lines that set what the suspect lines read.
"""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from parcheck.diagnose.from_reruns.operations import Line
from parcheck.hooks import frames

_MOST_RANGES = 4  # in a message; the first are the likeliest
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)


class Span(NamedTuple):
    file: str
    first: int
    last: int

    @property
    def text(self) -> str:
        start = f"{frames.short(self.file)}:{self.first}"
        return f"{start}-{self.last}" if self.last > self.first else start


def listed(spans: Iterable[Span]) -> list[str]:
    """Spell out the spans. Those a line apart or less are joined, in the place of the earlier."""
    joined: list[Span] = []
    for file, first, last in spans:
        near = [s for s in joined if s.file == file and first - 2 <= s.last and s.first <= last + 2]
        at = joined.index(near[0]) if near else len(joined)
        joined = [each for each in joined if each not in near]
        ends = [first, last, *(end for each in near for end in each[1:])]
        joined.insert(at, Span(file, min(ends), max(ends)))
    words = [span.text for span in joined[:_MOST_RANGES]]
    if len(joined) > _MOST_RANGES:
        words.append("and on from there")
    return words


def around(
    suspects: Sequence[Line], right: Collection[Line], traced: Collection[Line], goes_on: bool
) -> tuple[list[Span], list[Span]]:
    """Find each function's span from its last `right` value to its last suspect, and its settings.

    That first line counts, since a value may be the oracle's and yet not the one that is needed. A
    range `goes_on` to the next right value where later lines matter, as they do to a gradient.
    """
    numbers = defaultdict(list)
    for line in suspects:
        numbers[line.file, line.function].append(line.number)
    sources = {file: _Source(file, traced) for file, _ in numbers}
    spans, settings = [], []
    for (file, function), own in numbers.items():
        source, first, last = sources[file], min(own), max(own)
        known = [each.number for each in right if (each.file, each.function) == (file, function)]
        first = max((n for n in known if n < first), default=min(function + 1, first))
        if goes_on:
            last = min((n for n in known if n > last), default=source.end_of(function, last))
        spans.append(span := source.widened(function, first, last))
        settings += source.settings(span, goes_on)
    return spans, settings


class _Source:
    def __init__(self, file: str, traced: Collection[Line]):
        self._file, self._traced = file, {line.number for line in traced if line.file == file}
        tree = ast.parse("".join(linecache.getlines(file)))
        self._nodes: list[Any] = [node for node in ast.walk(tree) if hasattr(node, "lineno")]

    def _holding(self, number: int, kinds: Any) -> list[Any]:
        """The nodes of these kinds that hold a line, the outermost first."""
        nodes = (node for node in self._nodes if isinstance(node, kinds))
        return [node for node in nodes if node.lineno <= number <= node.end_lineno]

    def end_of(self, function: int, number: int) -> int:
        inside = [each for each in self._holding(number, _FUNCTIONS) if each.lineno >= function]
        return int(inside[0].end_lineno) if inside else number

    def widened(self, function: int, first: int, last: int) -> Span:
        """Widen a span to whole statements, and to a loop's end, which prepares its next turn."""
        simple = (*_ASSIGNMENTS, ast.Expr, ast.Return)
        begun, going = (
            self._holding(first, simple),
            self._holding(last, (*simple, ast.For, ast.While)),
        )
        first = min([first, *(node.lineno for node in begun if node.lineno > function)])
        last = max([last, *(node.end_lineno for node in going if node.lineno > function)])
        return Span(self._file, first, last)

    def settings(self, span: Span, with_backward: bool) -> list[Span]:
        """The code outside the trace on which these lines depend, the nearest first."""
        found = [span]
        for _, first, last in found:  # it grows
            nodes = [node for node in self._nodes if first <= node.lineno <= last]
            called = [node.func for node in nodes if isinstance(node, ast.Call)]
            read = _names(set(nodes) - set(called), ast.Load)
            setters = [n for n in self._assignments(first) if read & _names(ast.walk(n), ast.Store)]
            defined = self._definitions(_names(called, ast.Load), first, with_backward)
            for node in [*setters, *defined]:
                setting = Span(self._file, node.lineno, node.end_lineno)
                is_new = setting not in found and not span.first <= node.lineno <= span.last
                if is_new and self._traced.isdisjoint(range(setting.first, setting.last + 1)):
                    found.append(setting)
        return found[1:]

    def _definitions(self, called: set[str], number: int, with_backward: bool) -> Iterator[Any]:
        """Find the definitions of the functions that this line knows by these names."""
        in_sight = set(self._holding(number, _SCOPES))
        for node in (node for node in self._nodes if isinstance(node, ast.FunctionDef)):
            outer = [each for each in self._holding(node.lineno, _SCOPES) if each is not node]
            is_method = bool(outer) and isinstance(outer[-1], ast.ClassDef)
            name = f"self.{node.name}" if is_method else node.name
            # A backward that hands its gradient on leaves no trace either.
            if with_backward and is_method and node.name == "backward":
                name = f"{outer.pop().name}.apply"
            if name in called and in_sight.issuperset(outer):
                yield node

    def _assignments(self, number: int) -> Iterator[Any]:
        """Find the assignments in the functions around this line, and to its class's fields."""
        for scope in reversed(self._holding(number, _SCOPES)):
            for node in (node for node in ast.walk(scope) if isinstance(node, _ASSIGNMENTS)):
                if isinstance(scope, ast.ClassDef):
                    if any("." in name for name in _names(ast.walk(node), ast.Store)):
                        yield node
                elif self._holding(node.lineno, (ast.FunctionDef, ast.ClassDef))[-1:] == [scope]:
                    yield node


def _names(nodes: Iterable[ast.AST], use: type) -> set[str]:
    named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return {ast.unparse(node) for node in named if isinstance(node.ctx, use)}
