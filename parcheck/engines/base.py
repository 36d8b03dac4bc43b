"""What parcheck needs to know of a training library. The defaults are those of plain torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parcheck.errors import CannotTell
from parcheck.layouts import Placement, Replicate, dtensor
from parcheck.layouts.cuts import Shape

T = TypeVar("T")

# A loss scale starts high and skips steps until nothing overflows, at another time on one rank.
LARGEST_LOSS_SCALE = 256.0


class Placed(NamedTuple):
    """This rank's shard of a weight or a gradient."""

    values: Tensor
    placement: Placement
    layout: str  # in words, for the reports

    @classmethod
    def whole(cls, values: Tensor) -> Placed:
        return cls(values, Placement(tuple(values.shape)), repr(Replicate()))


class Weight:
    """A parameter or a buffer, wherever its engine keeps it. All ranks must read it together.

    Only the run at one rank writes, so what is written is always the full tensor.
    """

    is_placed: ClassVar[bool] = False  # its engine knows which shard each rank holds
    has_master: ClassVar[bool] = False  # the optimizer steps a copy of it
    label = ""  # its engine's name for it, if the model's own depends on the world

    def __init__(self, tensor: Tensor):
        self.tensor = tensor  # as a script hands it to an optimizer, or to a clip
        self.key: Hashable = id(tensor)  # the same under each name of a tied weight
        self.shape: Shape = tuple(tensor.shape)

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.tensor, nn.Parameter) and not self.tensor.requires_grad

    def read(self) -> Placed:
        return Placed.whole(dtensor.local(self.tensor.detach()))

    def gradient(self) -> Placed | None:
        gradient = self.own_gradient()
        return None if gradient is None else Placed.whole(gradient)

    def own_gradient(self) -> Tensor | None:
        """Show what this rank has of the gradient now, without asking any other."""
        if not self.tensor.is_leaf:
            return None
        gradient = self._main_grad if self.tensor.grad is None else self.tensor.grad
        return None if gradient is None else dtensor.local(gradient.detach())

    @property
    def _main_grad(self) -> Tensor | None:
        """The buffer in which many loops add gradients up, leaving `.grad` empty."""
        return getattr(self.tensor, "main_grad", None)

    def write(self, full: Tensor) -> None:
        self.tensor.data.copy_(full)

    def write_gradient(self, full: Tensor | None) -> None:
        tensor = self.tensor
        if full is None:
            tensor.grad = None
        elif tensor.grad is None and self._main_grad is not None:
            self._main_grad.copy_(full)
        elif tensor.grad is None:
            tensor.grad = full.to(tensor, copy=True)
        elif tensor.grad.is_sparse:
            tensor.grad = full.to(tensor.device).to_sparse(1)
        else:
            tensor.grad.data.copy_(full)


class Slot(NamedTuple):
    """Where the user's model has a weight."""

    module: nn.Module
    attribute: str
    weight: Weight


class ScriptHooks(Protocol):
    """What an engine's patches can ask of, and tell to, the rank that runs a script."""

    rank: int
    world: int
    device: torch.device

    def note(self, words: str) -> None:
        """Tell the user of something that was switched off or stood in for."""

    def refuse(self, refusal: CannotTell) -> NoReturn:
        """End the run with no verdict."""

    def real_device(self, device: T) -> T | str:
        """Name the device that stands in for one that the script asks for."""

    def clip(self, tensors: Sequence[Tensor], clip: Callable[[], T]) -> T:
        """Record a clip of these tensors' gradients. `clip` makes it, and returns the norm."""

    def step(self, optimizer: Optimizer, tensors: Sequence[Tensor], step: Callable[[], T]) -> T:
        """Record a step that the engine takes in place of `optimizer.step`."""

    def backward(self, outputs: Sequence[Tensor], backward: Callable[[], T]) -> T:
        """Record a backward pass that the engine takes in its own way."""

    def unrecorded(self) -> AbstractContextManager[None]:
        """Leave out passes that are no part of training, such as those that find shapes."""

    def schedules_by_batch(self) -> None:
        """Record that the scheduler is stepped once for each rank's batch, by design."""


class Engine:
    """One library. Its file is the only one that knows the library's names, private ones too."""

    # By class name, the modules that a script may call at one world and not at another.
    wrappers: ClassVar[tuple[str, ...]] = ()
    wrapped_as: ClassVar[tuple[str, ...]] = ()  # their attributes that hold the user's module
    slow_imports: ClassVar[tuple[str, ...]] = ()  # take seconds, and are safe before a fork
    calls_cuda: ClassVar[tuple[str, ...]] = ()  # the folders of code that takes it for granted

    def settle(self, module: nn.Module) -> None:
        """Put one module's parameters back as they are between passes."""

    def weight(self, tensor: Tensor) -> Weight | None:
        """Claim a tensor that shows by itself that it is this engine's."""
        return None

    def weights(self, root: nn.Module) -> Iterable[Slot]:
        """Claim the parameters under `root` that this engine has taken over."""
        return ()

    def parallelism(self, module: nn.Module) -> str:
        """Name what this engine has made of one module, if anything, as in "DDP"."""
        return ""

    def allows_rerun(self, kind: type, in_place: bool) -> bool:
        """Whether a module of this class can take its pass again: on stand-ins, or in place."""
        return True

    def patch(self, script: ScriptHooks) -> None:
        """Prepare for a script that may import the library."""


def is_a(value: object, *names: str) -> bool:
    """Do what isinstance does, for the classes of a library that may not be imported."""
    return any(base.__name__ in names for base in type(value).__mro__)


def parameters_under(root: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    for module in root.modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield module, attribute, parameter
