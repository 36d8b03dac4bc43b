"""How each training library holds its weights: a file for each, which defines one `Engine`.

Every file in `libraries/` is found by itself, so nothing else has to name a new one.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module

from torch import Tensor, nn

from parcheck.engines import libraries
from parcheck.engines.base import Engine, Slot, Weight, is_a, parameters_under


@cache
def every_engine() -> list[Engine]:
    for file in pkgutil.iter_modules(libraries.__path__):
        import_module(f"{libraries.__name__}.{file.name}")
    return [kind() for kind in Engine.__subclasses__()]


def is_wrapper(module: nn.Module) -> bool:
    return is_a(module, *_wrappers())


@cache
def _wrappers() -> list[str]:
    return [name for engine in every_engine() for name in engine.wrappers]


def settle(root: nn.Module) -> None:
    """Put a model's parameters back as they are between passes."""
    for module in root.modules():
        for engine in every_engine():
            engine.settle(module)


def parallelism(modules: Iterable[nn.Module]) -> list[str]:
    named = (engine.parallelism(module) for module in modules for engine in every_engine())
    return list(dict.fromkeys(filter(None, named)))


def settled_parameters(parallel: object) -> dict[str, Tensor]:
    """List a module's parameters, a tied one under each of its names. A function has none."""
    if not isinstance(parallel, nn.Module):
        return {}
    settle(parallel)
    return dict(parallel.named_parameters(remove_duplicate=False))


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or nn.parameter.is_lazy(tensor))


def weight_of(tensor: Tensor) -> Weight:
    claims = (engine.weight(tensor) for engine in every_engine())
    return next(filter(None, claims), None) or Weight(tensor)


def weights_under(root: nn.Module) -> list[Slot]:
    """Find every parameter of a model, through the engine that holds it."""
    slots = [slot for engine in every_engine() for slot in engine.weights(root)]
    claimed = {id(slot.weight.tensor) for slot in slots}
    for module, attribute, tensor in parameters_under(root):
        if id(tensor) not in claimed and has_values(tensor):
            slots.append(Slot(module, attribute, weight_of(tensor)))
    return slots
