import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import parcheck
import parcheck.kernels

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "parcheck").rglob("*.py"))
LAYERS = """
    __main__ cli script containment catalogue plugin report launch adapters checks explore goldens
    verify diagnose watch oracle core judge engines layouts channel wires hashing hooks codec
    results streams errors kernels
""".split()  # noqa: SIM905
NEVER = {
    "containment": "torch",
    "report": "torch",
    "launch": "pytest",
    "codec": "torch",
    "results": "torch",
}
MAY_USE_PRIVATE = {
    "torch": ("hooks/torch_private/", "hooks/dynamo.py", "kernels/private.py"),
    "pytest": ("plugin/pytest_private.py",),
}


def name_of(path):
    return path.relative_to(ROOT / "parcheck").as_posix()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = []
    for path in SOURCES:
        layer = name_of(path).split("/")[0].removesuffix(".py")
        for name in imports(path) if layer != "__init__" else ():
            package, _, rest = name.partition(".")
            target = rest.split(".")[0]
            if package == "parcheck" and target in LAYERS:
                fine = LAYERS.index(target) >= LAYERS.index(layer)
            elif package == "parcheck":  # the public names, which only users of the whole may take
                fine = target == "__version__" or layer == "catalogue"
            else:
                fine = package != NEVER.get(layer)
            upward += [] if fine else [f"{name_of(path)} imports {name}"]
    assert not upward


@pytest.mark.parametrize(
    ("library", "private"),
    [("torch", r"\b(torch|dist|c10d)(\.\w+)*\._[a-zA-Z]"), ("pytest", r"\b_pytest\b")],
)
def test_private_names_stay_in_their_modules(library, private):
    def code(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return [*imports(path), *(ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute))]

    users = {name_of(p) for p in SOURCES if any(re.search(private, line) for line in code(p))}
    assert [name for name in users if not name.startswith(MAY_USE_PRIVATE[library])] == []
    assert users


def test_importing_parcheck_and_its_plugin_loads_no_torch():
    code = """if True:
        import sys, parcheck.plugin, parcheck.cli
        from parcheck import Mismatch, dist_test
        print({"torch", "pandas"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_loads_and_is_listed():
    listed = (ROOT / "docs/reference/api.md").read_text()
    for module in (parcheck, parcheck.kernels):
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert f"`{name}`" in listed


def test_the_goldens_stay_small():
    assert 0 < sum(path.stat().st_size for path in (ROOT / "golden").rglob("*.*")) < 2_000_000


def test_a_class_name_has_one_meaning():
    classes = Counter(
        node.name
        for path in SOURCES
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in classes.items() if count > 1] == []
