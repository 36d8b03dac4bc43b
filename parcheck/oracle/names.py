"""From the names that wrappers give parameters to the oracle's."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import cache

from torch import Tensor, nn

Names = Mapping[str, str | None] | Callable[[str], str | None] | None

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_WRAPPERS |= {"_forward_module", "_original_module"}  # Lightning Fabric's


@cache
def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def parameters(target: object) -> dict[str, Tensor]:
    """Without the prefixes of wrappers, and with a tied parameter under each of its names."""
    named = target.named_parameters(remove_duplicate=False) if isinstance(target, nn.Module) else ()
    return {unwrapped(name): weight for name, weight in named}


def oracle_name(name: str, known: Container[str], names: Names) -> str | None:
    """DDP's "module" is dropped only where the oracle has no submodule of that name."""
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
