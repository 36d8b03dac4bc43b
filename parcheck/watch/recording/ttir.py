"""Finds the memory that a Triton launch touches, by running its IR on the host for a few threads.

Only integers and addresses are computed: for the first lane of some programs, and the first turns
of each loop. That gives addresses which the kernel surely touches, so two launches that share a
tensor but no element are never taken to collide.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

_TURNS_OF_A_LOOP, _TURNS_IN_ALL = 8, 32
_NAME = re.compile(r"%[\w$.-]+(?:#\d+)?")
_RESULTS = re.compile(r"(%[\w$.-]+)(?::(\d+))?")
_ARITHMETIC: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("divsi", "divui"), lambda a, b: int(a / b)),
    **dict.fromkeys(("remsi", "remui"), lambda a, b: a - b * int(a / b)),
    **dict.fromkeys(("shrsi", "shrui"), operator.rshift),
    **dict.fromkeys(("minsi", "minui"), min),
    **dict.fromkeys(("maxsi", "maxui"), max),
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "shli": operator.lshift},
    **{"andi": operator.and_, "ori": operator.or_, "xori": operator.xor},
}
_KEEPING_THE_FIRST_LANE = set(
    "splat broadcast expand_dims reshape trans bitcast extsi extui trunci ptr_to_int".split()  # noqa: SIM905
)


class Pointer(NamedTuple):
    base: int
    offset: int | None = 0  # in bytes; None if it depends on data
    strides: tuple[int | None, ...] = ()  # of a tensor descriptor, in elements
    table: tuple[int, ...] = ()  # what it points to, if that is a known array of addresses


Value = int | Pointer | None
"""None is a value that is not known."""


class Runs(IntEnum):
    """Whether the sampled thread runs a statement."""

    NEVER = 0
    MAYBE = 1
    SURELY = 2


@dataclass(slots=True)
class Touch:
    """One load, store or atomic operation of one thread."""

    step: int  # the statement of the kernel's outermost level that it is in
    pointer: Pointer | None
    runs: Runs
    writes: bool
    is_atomic: bool  # or volatile: another kernel may be at it too
    waits: bool = False  # it spins until a flag is set


@dataclass
class Statement:
    op: str
    text: str
    results: list[str]
    operands: list[str]
    regions: list[list[Statement]] = field(default_factory=list)


def parse(ttir: str) -> Statement:
    """Read the kernel's function. Its operands are the parameters."""
    top = Statement("", "", [], [], [[]])
    open_statements = [top]
    for line in ttir.splitlines():
        text = re.sub(r" loc\(\S*$", "", line.strip()).replace(r"\0A", " ").replace(r"\09", " ")
        if text.startswith("}"):
            if text.endswith("{"):
                open_statements[-1].regions.append([])
            else:
                open_statements.pop()
        elif text and not text.startswith("#"):
            names, rest = text.split(" = ", 1) if text.startswith("%") else ("", text)
            results = [
                f"{name}#{number}" if count else name
                for name, count in _RESULTS.findall(names)
                for number in range(int(count or 1))
            ]
            op = re.split(r"[ (:]", rest)[0].strip('"').rpartition(".")[2]
            statement = Statement(op, rest, results, _NAME.findall(re.sub(r'"[^"]*"', "", rest)))
            open_statements[-1].regions[-1].append(statement)
            if text.endswith("{"):
                statement.regions.append([])
                open_statements.append(statement)
    (module,) = top.regions[0]
    return next(each for each in module.regions[0] if each.text.startswith("tt.func public"))


def touches(
    kernel: Statement, arguments: Sequence[Value], grid: Sequence[int], program: Sequence[int]
) -> list[Touch]:
    """List what the first thread of a program touches, and what the branches that it skips do."""
    thread = _Thread(dict(zip(kernel.operands, arguments, strict=True)), grid, program)
    runs, blocks = Runs.SURELY, dict[str, Runs]()
    for thread.step, statement in enumerate(kernel.regions[0]):
        if statement.op.startswith("^"):  # an early return splits the function into blocks
            runs = blocks.get(statement.op, Runs.NEVER)
        elif statement.op in ("br", "cond_br"):
            condition = thread.values.get(statement.operands[0]) if statement.op != "br" else 1
            labels = re.findall(r"\^\w+", statement.text)
            for label, taken in zip(labels, _branches(condition), strict=False):
                blocks[label] = max(blocks.get(label, Runs.NEVER), min(runs, taken))
        else:
            thread.run([statement], runs)
    return thread.touches


class _Thread:
    def __init__(self, values: dict[str, Value], grid: Sequence[int], program: Sequence[int]):
        self.values = values
        self.touches: list[Touch] = []
        self.step = 0
        self._by_axis = {"get_num_programs": grid, "get_program_id": program}
        self._turns_left = _TURNS_IN_ALL

    def run(self, region: list[Statement], runs: Runs) -> list[Value]:
        """Returns the operands of the last statement, which is what the region yields."""
        given: list[Value] = []
        for statement in region:
            given = [self.values.get(name) for name in statement.operands]
            if statement.op == "if":
                results = self._branch(statement, given[0], runs)
            elif statement.op == "for":
                results = self._count(statement, given, runs)
            elif statement.op == "while":
                results = self._repeat(statement, given, runs)
            else:
                results = [self._compute(statement, given, runs)]
            self._assign(statement.results, results)
        return given

    def _assign(self, names: list[str], values: list[Value]) -> None:
        self.values.update(dict.fromkeys(names) | dict(zip(names, values, strict=False)))

    def _branch(self, statement: Statement, condition: Value, runs: Runs) -> list[Value]:
        branches = zip(statement.regions, _branches(condition), strict=False)
        results = [self.run(region, min(runs, taken)) for region, taken in branches]
        if not statement.results:
            return []
        return [_choose(condition, *pair) for pair in zip(*results, strict=True)]

    def _count(self, statement: Statement, given: list[Value], runs: Runs) -> list[Value]:
        """Run a for loop. Its text has the index, its range, and each variable with its start."""
        names, (start, end, step), carried = statement.operands, given[1:4], given[5::2]

        def turn(index: int | None, variables: list[Value], runs: Runs) -> list[Value]:
            self._assign([names[0], *names[4::2]], [index, *variables])
            return self.run(statement.regions[0], runs)

        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and step:
            if not range(start, end, step):
                turn(None, _blurred(carried), Runs.NEVER)
            for turns, index in enumerate(range(start, end, step)):
                if not self._may_turn(turns):
                    break
                carried = turn(index, carried, runs)
            else:
                return carried
        return _blurred(turn(None, _blurred(carried), min(runs, Runs.MAYBE)))

    def _repeat(self, statement: Statement, given: list[Value], runs: Runs) -> list[Value]:
        """Run a while loop. One that polls memory until that changes is a wait."""
        test, body = statement.regions
        carried, earlier, turns = given[1::2], len(self.touches), 0
        parameters = body[0].operands if body[0].op.startswith("^") else []
        while True:
            self._assign(statement.operands[::2], carried)
            condition, *carried = self.run(test, runs)
            if condition == 0 and turns:
                return carried
            is_last = not condition or not self._may_turn(turns)
            self._assign(parameters, _blurred(carried) if is_last and turns else carried)
            results = self.run(body[bool(parameters) :], min(runs, _branches(condition)[0]))
            if is_last:
                if condition is None:
                    _mark_waits(self.touches[earlier:])
                return _blurred(carried)
            carried, turns = results, turns + 1

    def _may_turn(self, turns: int) -> bool:
        self._turns_left -= 1
        return turns == 0 or (turns < _TURNS_OF_A_LOOP and self._turns_left > 0)

    def _compute(self, statement: Statement, given: list[Value], runs: Runs) -> Value:
        op, text = statement.op, statement.text
        first = given[0] if given else None
        if op in _KEEPING_THE_FIRST_LANE:
            return first
        if op == "addptr":
            return _moved(first, given[1:], [1], text)
        if op in _ARITHMETIC or op == "cmpi":
            return _arithmetic(statement, *given)
        if op == "constant":
            found = re.match(r"\S+ (?:dense<)?(-?\d+|true|false)(>| |$)", text)
            return int({"true": "1", "false": "0"}.get(found[1], found[1])) if found else None
        if op == "make_range":
            return int(re.findall(r"start = (-?\d+)", text)[0])
        if op in self._by_axis:
            return self._by_axis[op]["xyz".index(text.split()[1])]
        if op == "select":
            return _choose(*given)
        if op == "int_to_ptr":
            return Pointer(first) if isinstance(first, int) else first
        if op == "make_tensor_descriptor" and isinstance(first, Pointer):
            strides = given[len(given) // 2 + 1 :]
            return first._replace(strides=tuple(s if isinstance(s, int) else None for s in strides))
        return self._touch(statement, given, runs)

    def _touch(self, statement: Statement, given: list[Value], runs: Runs) -> Value:
        op, text = statement.op, statement.text
        if op == "elementwise_inline_asm" and re.search(r"\b(ld|st|atom|red)\.", text):
            pointer = next((each for each in given if isinstance(each, Pointer)), None)
            writes = bool(re.search(r"\b(st|atom|red)\.", text))
            is_atomic = bool(re.search(r"\b(atom|red|acquire|release|relaxed|volatile)\b", text))
            waits = is_atomic and bool(re.search(r"\bbra\b", text))
            self.touches.append(Touch(self.step, pointer, runs, writes, is_atomic, waits))
        elif op in ("load", "store") or op.startswith(("atomic_", "descriptor_")):
            target = given[0]
            if op.startswith("descriptor_") and isinstance(target, Pointer):
                target = _moved(target, given[1:], target.strides, text)
            mask = given[{"load": 1, "store": 2, "atomic_rmw": 2}.get(op, len(given)) :][:1]
            if mask and not mask[0]:  # other lanes may yet pass it
                runs = min(runs, Runs.MAYBE)
            pointer = target if isinstance(target, Pointer) else None
            adds_nothing = bool(re.match(r"tt.atomic_rmw (add|x?or),", text)) and given[1] == 0
            writes = not (op.endswith(("load", "gather")) or adds_nothing)
            is_atomic = op.startswith("atomic_") or op == "descriptor_reduce" or "Volatile" in text
            if op == "load" and pointer and pointer.table:
                index = (pointer.offset or 0) // 8 % len(pointer.table)
                return Pointer(pointer.table[index], None if pointer.offset is None else 0)
            self.touches.append(Touch(self.step, pointer, runs, writes, is_atomic))
        elif op == "call":
            raise ValueError("a function that is not inlined is not followed")
        return None


def _mark_waits(of_loop: list[Touch]) -> None:
    only_polls = len({touch.pointer for touch in of_loop}) == 1
    for touch in of_loop:
        touch.waits = touch.is_atomic or (only_polls and not touch.writes)


def _branches(condition: Value) -> tuple[Runs, Runs]:
    if condition is None:
        return Runs.MAYBE, Runs.MAYBE
    return (Runs.SURELY, Runs.NEVER) if condition else (Runs.NEVER, Runs.SURELY)


def _choose(condition: Value, one: Value, other: Value) -> Value:
    if condition is None and one != other:
        return _blurred([one])[0]
    return other if condition == 0 else one


def _blurred(values: list[Value]) -> list[Value]:
    """Forget all but the tensor that each pointer points into."""
    return [v._replace(offset=None) if isinstance(v, Pointer) else None for v in values]


def _moved(pointer: Value, index: Sequence[Value], strides: Sequence[Value], text: str) -> Value:
    if not isinstance(pointer, Pointer):
        return None
    offset = pointer.offset
    bits = re.search(r"!tt\.(?:ptr<|tensordesc<\D*(?:\d+x)+)u?b?[fi](\d+)", text)
    size = max(1, int(bits[1]) // 8) if bits else 8
    for count, stride in zip(index, strides, strict=False):
        if offset is None or not isinstance(count, int) or not isinstance(stride, int):
            return pointer._replace(offset=None)
        offset += count * stride * size
    return pointer._replace(offset=offset)


def _arithmetic(statement: Statement, one: Value, other: Value) -> Value:
    if statement.op == "addi" and isinstance(one, Pointer):  # an address, as an integer
        return _moved(one, [other], [1], "!tt.ptr<i8>")
    if not isinstance(one, int) or not isinstance(other, int):
        return None
    if statement.op == "cmpi":
        comparison = statement.text.split()[1][-3:-1]  # "lt" of "slt,"
        return int(getattr(operator, comparison)(one, other))
    try:
        return _ARITHMETIC[statement.op](one, other)
    except (ZeroDivisionError, ValueError):  # in a branch that is not taken
        return None
