"""`dist_test`: its arguments, and the variants (world, mesh, dtype) that they stand for."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from parcheck.errors import UsageError
from parcheck.plugin import options
from parcheck.plugin.options import Settings

SIGNATURE = (
    "dist_test(world=[2], dtype=['float32'], mesh=None, timeout=120, fresh=False, rng='same', "
    "backend=None, eager=None, overlap=False)"
)
_ARGUMENTS = ("world", "dtype", "mesh", "timeout", "fresh", "rng", "backend", "eager", "overlap")
_PARAMETER = "_parcheck_case"
_VARIANT = pytest.StashKey["Variant | None"]()

dist_test: pytest.MarkDecorator
"""Run a test, or those of a class or module, on several ranks. See docs/reference/running.md."""


def __getattr__(name: str) -> Any:
    # On first use: pytest warns of a marker that is looked up before it is registered.
    if name == "dist_test":
        return pytest.mark.dist_test
    raise AttributeError(name)


@dataclass(frozen=True)
class Variant:
    """One way to run a test."""

    world: int
    dtype: str
    mesh: tuple[tuple[str, int], ...]  # empty for the default mesh
    timeout: float | None  # None for the default
    fresh: bool | str
    rng: str
    backend: str  # this and `eager` are as in launch.messages.DefaultGroup
    eager: bool | None
    worlds: tuple[int, ...]  # all those of its test
    skip_reason: str = ""
    overlap: bool = False

    @property
    def axes(self) -> dict[str, int]:
        return dict(self.mesh) or {"world": self.world}

    @property
    def mesh_label(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.mesh)

    @property
    def id(self) -> str:
        mesh = "x".join(f"{axis}{size}" if size > 0 else axis for axis, size in self.mesh)
        mesh = re.sub(r"\W", "_", mesh, flags=re.ASCII)
        return "-".join(filter(None, [f"world{self.world}", mesh, self.dtype]))


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    if variants := _variants(metafunc.definition, settings):
        metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(
            _PARAMETER,
            [
                pytest.param(
                    variant,
                    id=variant.id,
                    marks=[pytest.mark.skip(reason=variant.skip_reason)]
                    if variant.skip_reason
                    else [],
                )
                for variant in variants
            ],
        )


def variant_of(item: pytest.Item, settings: Settings) -> Variant | None:
    """None for an ordinary test."""
    if _VARIANT not in item.stash:
        callspec = getattr(item, "callspec", None)
        variant = callspec.params.get(_PARAMETER) if callspec else None
        on_parameter = callspec and any(mark.name == "dist_test" for mark in callspec.marks)
        if variant is not None and on_parameter:
            raise UsageError(f"{item.nodeid}: dist_test is on both the test and a pytest.param")
        if variant is None and (variants := _variants(item, settings)):
            if len(variants) > 1 or variants[0].skip_reason:
                raise UsageError(
                    f"{item.nodeid}: pytest cannot parametrize a unittest method or a "
                    "pytest.param, so pin dist_test there, as in world=2, dtype='float32'"
                )
            (variant,) = variants
        item.stash[_VARIANT] = variant
    return item.stash[_VARIANT]


def name_without_variant(item: pytest.Item, variant: Variant) -> str:
    """The node id without our part of its parameters."""
    start, bracket, parameters = item.name.partition("[")
    if not bracket or not item.nodeid.endswith(item.name):
        return item.nodeid
    own = re.escape(variant.id)
    rest = re.sub(rf"^{own}(-|$)|-{own}(?=-|$)", "", parameters[:-1], count=1)
    return item.nodeid.removesuffix(item.name) + start + (f"[{rest}]" if rest else "")


def _variants(node: pytest.Item, settings: Settings) -> list[Variant]:
    marks = list(node.iter_markers("dist_test"))
    if not marks:
        return []
    given: dict[str, Any] = {}
    for mark in reversed(marks):  # the closest wins, argument by argument
        if mark.args:
            raise UsageError(f"{node.nodeid}: dist_test takes keywords only, as in {SIGNATURE}")
        given |= mark.kwargs
    for name in given:
        if name not in _ARGUMENTS:
            advice = options.hint(name, _ARGUMENTS)
            raise UsageError(f"{node.nodeid}: dist_test has no argument {name!r}{advice}")

    def read(name: str, parse: Callable[[Any], Any], default: Any) -> Any:
        try:
            return default if given.get(name) is None else parse(given[name])
        except ValueError as error:
            raise UsageError(
                f"{node.nodeid}: bad dist_test argument {name}={given[name]!r}: {error}"
            ) from None

    def axis(name: str, parse: Callable[[Any], Any], default: Any, option: Any) -> Any:
        own = read(name, parse, default)
        return own if pinned(name, own) else option or own

    def pinned(name: str, values: tuple[Any, ...]) -> bool:
        return given.get(name) is not None and not options.is_list(given[name]) and len(values) == 1

    worlds = axis("world", options.parse_worlds, (2,), settings.world)
    dtypes = axis("dtype", options.parse_dtypes, ("float32",), settings.dtype)
    timeout = read("timeout", options.parse_seconds, settings.timeout)
    fresh = read("fresh", _one_of(False, True, "spawn"), False)
    rng = read("rng", _one_of("same", "per_rank"), "same")
    backend = read("backend", _backend, "")
    eager = read("eager", _boolean, None)
    overlap = read("overlap", _boolean, False)
    if eager is False:  # only new ranks have a group that has yet to connect
        fresh = fresh or True
    shapes: dict[tuple[int, tuple[tuple[str, int], ...]], str] = {}
    for mesh in read("mesh", _meshes, [{}]):
        fixed = math.prod(size for size in mesh.values() if size > 0)
        sets_world = bool(mesh) and -1 not in mesh.values()
        if sets_world and pinned("world", worlds) and worlds != (fixed,):
            raise UsageError(
                f"{node.nodeid}: dist_test has world={worlds[0]}, but mesh {mesh} has {fixed} "
                "ranks: drop world=, or make an axis -1"
            )
        for world in (fixed,) if sets_world else worlds:
            rest = -1 if world % fixed else world // fixed
            sizes = tuple((name, rest if size < 0 else size) for name, size in mesh.items())
            skip_reason = f"mesh {mesh} does not fit world {world}, which is no multiple of {fixed}"
            shapes[world, sizes] = skip_reason if world % fixed else ""
    running = tuple(
        sorted({world for (world, _), skip_reason in shapes.items() if not skip_reason})
    )
    return [
        Variant(world, dtype, sizes, timeout, fresh, rng, backend, eager, running, skip, overlap)
        for (world, sizes), skip in shapes.items()
        for dtype in dtypes
    ]


def _one_of(*choices: Any) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        word = value.strip().lower().replace("-", "_") if isinstance(value, str) else value
        if word not in choices:
            raise ValueError(f"choose from {', '.join(map(repr, choices))}")
        return word

    return parse


def _boolean(value: Any) -> bool:
    return bool(_one_of(True, False)(value))


def _backend(value: Any) -> str:
    word = re.sub(r"\s", "", str(value).lower())
    pairs = word.split(",")
    known = set(pairs) <= {"cpu:gloo", "cuda:gloo", "cuda:nccl"}
    if word in ("gloo", "nccl") or (known and len({p.split(":")[0] for p in pairs}) == len(pairs)):
        return word
    raise ValueError("choose 'gloo', 'nccl', or one for each device, as in 'cuda:nccl,cpu:gloo'")


def _meshes(value: Any) -> list[dict[str, int]]:
    meshes = list(value) if options.is_list(value) else [value]
    for mesh in meshes or [None]:
        if not (
            isinstance(mesh, Mapping)
            and mesh
            and all(isinstance(name, str) and name for name in mesh)
            and all(type(size) is int and (size > 0 or size == -1) for size in mesh.values())
            and list(mesh.values()).count(-1) <= 1
        ):
            raise ValueError(
                "a mesh maps axis names to sizes from 1 up, at most one of them -1 for the rest, "
                "as in {'dp': -1, 'tp': 2}"
            )
    return [dict(mesh) for mesh in meshes]
