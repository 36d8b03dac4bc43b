"""The names of modules and parameters, without the levels that wrappers add."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cache

from torch import Tensor, nn

from parcheck.engines import every_engine

_Named = str | Sequence[str] | None  # several, for a weight that joins them along dimension 0
Names = Mapping[str, _Named] | Callable[[str], _Named] | None


@cache
def _wrapped_as() -> set[str]:
    return {name for engine in every_engine() for name in engine.wrapped_as}


@cache
def unwrapped(name: str) -> str:
    """Drop the levels that only a wrapper has. DDP's "module" may be the user's own, and stays."""
    return ".".join(part for part in name.split(".") if part not in _wrapped_as())


def named_modules(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Walk a model under all its names. A wrapper has the name of the module that it wraps."""
    found = {"": (prefix, root)}
    for path, module in root.named_modules(remove_duplicate=False):
        if path:
            outer, _, key = path.rpartition(".")
            name, parent = found[outer]
            if key not in _wrapped_as() and not (key == "module" and _only_wraps(parent, module)):
                name = f"{name}.{key}".lstrip(".")
            found[path] = name, module
        yield found[path]


def _only_wraps(parent: nn.Module, child: nn.Module) -> bool:
    """Whether the parent has no parameters but the child's, as a hand-written DDP has none."""
    return {*map(id, parent.parameters())} <= {*map(id, child.parameters())}


def submodules(
    root: object, rename: Callable[[str, nn.Module], str] = lambda name, _: unwrapped(name)
) -> dict[str, nn.Module]:
    """List the modules below a model. Of a wrapper and what it wraps, the outer is listed."""
    found: dict[str, nn.Module] = {}
    if isinstance(root, nn.Module):
        for name, module in root.named_modules():
            found.setdefault(rename(name, module), module)
    found.pop("", None)
    return found


def parameters(target: object) -> dict[str, Tensor]:
    """List an oracle's parameters, with a tied one under each of its names."""
    named = target.named_parameters(remove_duplicate=False) if isinstance(target, nn.Module) else ()
    return {unwrapped(name): weight for name, weight in named}


def oracle_name(name: str, known: Container[str], names: Names) -> str | None:
    """Translate a name on the ranks. A fused weight goes by the first of its parts."""
    return next(iter(oracle_names(name, known, names)), None)


def oracle_names(name: str, known: Container[str], names: Names) -> list[str]:
    """List what a tensor on the ranks stands for: one of the oracle's, several, or none."""
    theirs = _translated(name, known, names)
    return [theirs] if isinstance(theirs, str) else list(theirs or ())


def _translated(name: str, known: Container[str], names: Names) -> _Named:
    """A "module" is dropped only where the oracle has none."""
    parts = unwrapped(name).split(".")
    spellings = [name, ".".join(parts)]
    while "module" in parts[:-1]:
        parts.remove("module")
        spellings.append(".".join(parts))
    if isinstance(names, Mapping):
        if keys := [spelling for spelling in spellings if spelling in names]:
            return names[keys[0]]
    elif names is not None:
        return names(next((spelling for spelling in spellings if spelling in known), spellings[-1]))
    return next((spelling for spelling in spellings if spelling in known), spellings[-1])
