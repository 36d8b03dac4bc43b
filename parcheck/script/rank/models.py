"""The script's modules and optimizers, and names for their tensors that hold at any world."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from parcheck.script.rank.patching import wrap

# The attributes under which wrappers keep the module that they wrap.
_WRAPPED = (
    "module", "_orig_mod", "_forward_module", "_original_module", "_checkpoint_wrapped_module",
)  # fmt: skip
_WRAPPERS = {"DistributedDataParallel", "OptimizedModule", "DeepSpeedEngine", "_FabricModule"}


def is_a(value: Any, *names: str) -> bool:
    """isinstance, for classes of libraries that may not be imported."""
    return any(base.__name__ in names for base in type(value).__mro__)


def is_wrapper(module: nn.Module) -> bool:
    """Whether the script may call it at one world and not at another."""
    return is_a(module, *_WRAPPERS, "LightningModule")


class Models:
    """Knows every module and optimizer from its birth. `find` names what they hold now."""

    def __init__(self) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.generation = 0  # changes when training may have been set up anew
        self.tensors: dict[str, Tensor] = {}
        self.buffers: list[str] = []
        self.ties: list[list[str]] = []
        self._names: dict[int, str] = {}  # of modules and tensors, by id
        self._held: dict[int, list[str]] = {}  # for a module: all the tensors of its top module

    def install(self) -> None:
        def module_born(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._modules.append(weakref.ref(module))
            self.generation += is_wrapper(module)

        def optimizer_born(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._optimizers.append(weakref.ref(optimizer))
            self.generation += 1

        wrap(nn.Module, "__init__", module_born)
        wrap(nn.Module, "__setstate__", module_born)  # a copy
        wrap(Optimizer, "__init__", optimizer_born)

    def modules(self) -> list[nn.Module]:
        return [module for ref in self._modules if (module := ref()) is not None]

    def name(self, value: nn.Module | Tensor) -> str | None:
        return self._names.get(id(value))

    def held_with(self, module: nn.Module) -> list[str]:
        return self._held.get(id(module), [])

    def find(self, has_engine: bool) -> None:
        if not self.tensors:
            gc.collect()  # a model that the script has dropped is none of its models
        for module in self.modules():
            if is_a(module, "FSDPModule"):  # a forward pass with no backward leaves it gathered
                module.reshard()  # type: ignore[operator]
        self.tensors, self.buffers, self._names, self._held = {}, [], {}, {}
        trained = [] if has_engine else list(self._trained())
        aliases: dict[int, list[str]] = {}
        # Kept, since the last weights are read after the script may have let go of them.
        self._kept = list(self._tops({id(parameter) for parameter in trained})), self._live()
        for prefix, top in self._kept[0]:
            held: list[str] = []
            for path, module in top.named_modules(remove_duplicate=False):
                name = ".".join(p for p in [prefix, *path.split(".")] if p and p not in _WRAPPED)
                self._names.setdefault(id(module), name)
                self._held.setdefault(id(module), held)
                parameters = dict(module.named_parameters(recurse=False))
                for own, tensor in (parameters | dict(module.named_buffers(recurse=False))).items():
                    full = f"{name}.{own}".lstrip(".")
                    if own in parameters and full not in aliases.setdefault(id(tensor), []):
                        aliases[id(tensor)].append(full)
                    if self._add(full, tensor):
                        held.append(full)
                        self.buffers += [] if own in parameters else [full]
        self.ties = [names for names in aliases.values() if len(names) > 1]
        bare = [parameter for parameter in trained if id(parameter) not in self._names]
        for number, parameter in enumerate(bare):
            self._add(f"parameter {number} outside any module", parameter)

    def _add(self, name: str, tensor: Tensor) -> bool:
        if id(tensor) in self._names or tensor.is_meta or nn.parameter.is_lazy(tensor):
            return False
        self.tensors[name], self._names[id(tensor)] = tensor, name
        return True

    def _live(self) -> list[Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    def _trained(self) -> Iterator[Tensor]:
        for optimizer in self._live():
            for group in getattr(optimizer, "param_groups", ()):
                yield from group["params"]

    def _tops(self, trained: set[int]) -> Iterator[tuple[str, nn.Module]]:
        """The modules that no other holds: the trained ones first, then in the order of birth."""
        modules = self.modules()
        born = {id(module): at for at, module in enumerate(modules)}
        children = {id(child) for module in modules for child in module.children()}
        tops = [m for m in modules if id(m) not in children and any(True for _ in m.parameters())]

        def order(top: nn.Module) -> tuple[bool, int]:
            first = min(born.get(id(module), len(born)) for module in top.modules())
            return not any(id(parameter) in trained for parameter in top.parameters()), first

        kinds: Counter[str] = Counter()
        for at, top in enumerate(sorted(tops, key=order)):
            inner = top
            while is_a(inner, *_WRAPPERS):
                inner = next(inner.children())
            kind = type(inner).__name__.removeprefix("FSDP")
            kinds[kind] += 1
            yield (kind + f"#{kinds[kind]}" * (kinds[kind] > 1) if at else ""), top
