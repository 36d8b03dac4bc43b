"""Executes the script's file as Python would, and reads what its source shows."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from parcheck.engines import every_engine
from parcheck.errors import CannotTell, Reason
from parcheck.hooks import frames, patches
from parcheck.script.rank.loaders import Loaders
from parcheck.script.recording import (
    Habit,
    RunScript,
    ScriptRecording,
)

_DECORATOR = "__parcheck_batches__"
_SETS = re.compile(
    rb"(?<!sorted\()(?<!len\()(?<![\w.])((frozen)?set\(|hash\(|\{[^{}:]*\sfor\s)"
    rb"|\sin \{|\.keys\(\) [&|-]"
)


class ScriptSource:
    def __init__(
        self,
        job: RunScript,
        recording: ScriptRecording,
        loaders: Loaders,
        refuse: Callable[[CannotTell], NoReturn],
    ):
        self._job, self._recording, self._loaders, self._refuse = job, recording, loaders, refuse
        self.own_names: set[str] = set()  # by which an option may mean the script itself

    def execute(self, name: str = "__main__") -> None:
        job, module = self._job, ModuleType(name)
        folder = job.admission.working_folder
        if job.is_module:
            sys.path.insert(0, folder)
            spec = find_spec(job.target)
            if spec and spec.submodule_search_locations is not None:
                spec = find_spec(f"{job.target}.__main__")
            if spec is None or spec.origin is None:
                raise CannotTell(Reason.BAD_OPTION, f"there is no module {job.target} to run.")
            file, module.__spec__, module.__package__ = spec.origin, spec, spec.parent
        else:
            file = os.path.normpath(os.path.join(folder, job.target))
            sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
        module.__file__, sys.modules["__main__"], sys.modules[name] = file, module, module
        self.own_names = {"__main__", "__mp_main__", job.target, Path(file).stem}
        sys.argv = [file if job.is_module else job.target, *job.arguments]
        tree = ast.parse(Path(file).read_bytes(), file)
        if any(map(_names_wrapper, ast.walk(tree))):
            self._recording.habits.add(Habit.NAMES_WRAPPER)
        if job.batches:
            self._take_batches(tree, module)
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))

    def _take_batches(self, tree: ast.Module, script: ModuleType) -> None:
        module, _, function = self._job.batches.partition(":")
        path = [name for name in function.split(".") if name != "<locals>"]
        if module.removesuffix(".py") not in self.own_names:
            return patches.when_imported(module, functools.partial(self._decorate, path))
        found: list[Any] = [tree]
        for name in path:
            found = [n for node in found for n in ast.walk(node) if getattr(n, "name", "") == name]
        if not (functions := [node for node in found if isinstance(node, ast.FunctionDef)]):
            words = f"--batches: the script defines no function {function}."
            raise CannotTell(Reason.BAD_OPTION, words)
        for node in functions:
            node.decorator_list.append(ast.copy_location(ast.Name(_DECORATOR, ast.Load()), node))
        setattr(script, _DECORATOR, self._loaders.taking_batches_of)

    def _decorate(self, path: list[str], owner: Any) -> None:
        try:
            owner = functools.reduce(getattr, path[:-1], owner)
            function: Callable[..., Any] = getattr(owner, path[-1])
        except AttributeError as error:
            self._refuse(CannotTell(Reason.BAD_OPTION, f"--batches: {error}."))
        patches.replace(owner, path[-1], self._loaders.taking_batches_of(function))


def may_use_hash_order() -> bool:
    """Whether the user's code makes sets, and the hash seed is not fixed. If so, it is tried."""
    if os.environ.get("PYTHONHASHSEED", "").isdecimal():
        return False
    modules = (each for each in list(sys.modules.values()) if isinstance(each, ModuleType))
    files = {str(vars(module).get("__file__")) for module in modules}
    own = (f for f in files if f.endswith(".py") and frames.owner_of(f) is frames.Owner.USER)
    return any(os.path.isfile(file) and _SETS.search(Path(file).read_bytes()) for file in own)


def _names_wrapper(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=name) | ast.alias(name=name):
            return any(name in engine.wrappers for engine in every_engine())
    return False
