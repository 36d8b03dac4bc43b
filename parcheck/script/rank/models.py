"""The script's modules and optimizers, and names for their tensors that hold at any world."""

from __future__ import annotations

import gc
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from parcheck import engines
from parcheck.engines.base import Slot, Weight
from parcheck.engines.names import named_modules
from parcheck.hooks import patches
from parcheck.script.recording import BARE


class Models:
    """Knows every module and optimizer from its birth. `find` names what they hold now."""

    def __init__(self) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.generation = 0  # changes when training may have been set up anew
        self.are_stepped_unseen = False  # by hand, or by an optimizer that holds slices or copies
        self._forget()

    def _forget(self) -> None:
        self.weights: dict[str, Weight] = {}  # parameters and buffers, each under its first name
        self.parameters: dict[str, Weight] = {}  # under each of their names
        self.buffers: list[str] = []
        self.unheld: list[str] = []  # the weights that may get a gradient, and are in no optimizer
        self.submodules: dict[str, nn.Module] = {}  # of a wrapper and what it wraps, the inner
        self._keys: set[object] = set()
        self._module_names: dict[int, str] = {}
        self._top_names: dict[int, str] = {}
        self._tensor_names: dict[int, list[str]] = defaultdict(list)  # a flat one has several
        self._held: dict[int, list[str]] = {}  # for a module: all the weights of its top module

    def install(self) -> None:
        def module_born(
            original: patches.Original, module: nn.Module, *args: Any, **kw: Any
        ) -> None:
            original(module, *args, **kw)
            self._modules.append(weakref.ref(module))
            if engines.is_wrapper(module):
                self.generation += 1

        def optimizer_born(
            original: patches.Original, own: Optimizer, *args: Any, **kw: Any
        ) -> None:
            original(own, *args, **kw)
            self._optimizers.append(weakref.ref(own))
            self.generation += 1

        patches.wrap(nn.Module, "__init__", module_born)
        patches.wrap(nn.Module, "__setstate__", module_born)  # a copy
        patches.wrap(Optimizer, "__init__", optimizer_born)

    def name(self, module: nn.Module) -> str | None:
        return self._module_names.get(id(module))

    def top(self, module: nn.Module) -> str | None:
        return self._top_names.get(id(module))

    @property
    def has_had_optimizer(self) -> bool:
        return bool(self._optimizers)

    @property
    def has_optimizer(self) -> bool:
        return any(ref() is not None for ref in self._optimizers)

    def names(self, tensor: Tensor) -> list[str]:
        """Name the weights that a script steps or clips by way of this tensor."""
        return self._tensor_names.get(id(tensor), [])

    def held_with(self, module: nn.Module) -> list[str]:
        return self._held.get(id(module), [])

    def parallelism(self) -> list[str]:
        return engines.parallelism(m for ref in self._modules if (m := ref()) is not None)

    def sums(self) -> list[float]:
        """Add up each trained weight, which shows whether it has changed."""
        with torch.no_grad():
            trained = (each for each in self.parameters.values() if not each.is_frozen)
            return numbers([each.read().values.sum(dtype=torch.float64) for each in trained])

    def gradient_norm(self) -> float:
        """Take the norm of this rank's gradients as they are now."""
        with torch.no_grad():
            held = (weight.own_gradient() for weight in self.weights.values())
            norms = [each.norm(dtype=torch.float64) for each in held if each is not None]
            return math.hypot(*numbers(norms))

    def find(self) -> None:
        if not self.weights:
            gc.collect()  # a model that the script has dropped is none of its models
        self._forget()
        optimizers = [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]
        groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
        trained = [tensor for group in groups for tensor in group["params"]]
        tops = list(self._tops({id(tensor) for tensor in trained}))
        self._kept = tops, optimizers  # the last weights are read after the script may have let go
        for prefix, top in tops:
            engines.settle(top)
            self._add_model(prefix, top)
        if not any(weight.has_master for weight in self.weights.values()):
            bare = [tensor for tensor in trained if not self.names(tensor)]
            stepped = set(map(id, trained))
            tensors = {name: each.tensor for name, each in self.weights.items()}
            self.unheld = [
                n for n, t in tensors.items() if t.requires_grad and id(t) not in stepped
            ]
            self.are_stepped_unseen = not optimizers or self._stand_for_unheld(bare)
            for number, tensor in enumerate(bare):
                name = f"parameter {number} {BARE}"
                self.parameters[name] = engines.weight_of(tensor)
                self._add(name, self.parameters[name])

    def _stand_for_unheld(self, bare: list[Tensor]) -> bool:
        """Whether these are large enough to be a rank's share of the weights that none steps."""
        unheld = sum(math.prod(self.weights[name].shape) for name in self.unheld)
        world = dist.get_world_size() if dist.is_initialized() else 1
        return 0 < unheld <= 2 * world * sum(tensor.numel() for tensor in bare)

    def _add_model(self, prefix: str, top: nn.Module) -> None:
        slots: dict[int, list[Slot]] = defaultdict(list)
        for slot in engines.weights_under(top):
            slots[id(slot.module)].append(slot)
        held: list[str] = []
        for name, module in named_modules(top, prefix):
            if self._module_names.setdefault(id(module), name) == name and name:
                self.submodules[name] = module
            self._held.setdefault(id(module), held)
            self._top_names.setdefault(id(module), prefix)
            for _, attribute, weight in slots[id(module)]:
                full = f"{name}.{attribute}".lstrip(".")
                self.parameters[full] = weight
                if self._add(full, weight):
                    held.append(full)
            for attribute, buffer in module.named_buffers(recurse=False):
                full = f"{name}.{attribute}".lstrip(".")
                if engines.has_values(buffer) and self._add(full, engines.weight_of(buffer)):
                    held.append(full)
                    self.buffers.append(full)

    def _add(self, name: str, weight: Weight) -> bool:
        """List a weight, unless it is listed under another name."""
        if weight.key in self._keys:
            return False
        self._keys.add(weight.key)
        self.weights[name] = weight
        self._tensor_names[id(weight.tensor)].append(name)
        return True

    def _tops(self, trained: set[int]) -> Iterator[tuple[str, nn.Module]]:
        """Find the modules that no other holds: the trained ones first, then by their birth.

        The first has no name, and the others are named after their classes.
        """
        modules = [module for ref in self._modules if (module := ref()) is not None]
        born = {id(module): at for at, module in enumerate(modules)}
        children = {id(child) for module in modules for child in module.children()}
        tops = [m for m in modules if id(m) not in children and any(True for _ in m.parameters())]

        def order(top: nn.Module) -> tuple[bool, int]:
            engines.settle(top)
            first = min(born.get(id(module), len(born)) for module in top.modules())
            has_masters = any(slot.weight.has_master for slot in engines.weights_under(top))
            return not (has_masters or any(id(each) in trained for each in top.parameters())), first

        kinds: Counter[str] = Counter()
        for at, top in enumerate(sorted(tops, key=order)):
            inner = [module for name, module in named_modules(top) if not name][-1]
            kind = type(inner).__name__.removeprefix("FSDP")
            kinds[kind] += 1
            if at == 0:
                yield "", top
            else:
                yield kind if kinds[kind] == 1 else f"{kind}#{kinds[kind]}", top


def numbers(scalars: list[Tensor]) -> list[float]:
    """Fetch numbers in one transfer: on a shared GPU, each waits for the other ranks' turns."""
    return torch.stack([each.to(scalars[0].device) for each in scalars]).tolist() if scalars else []
