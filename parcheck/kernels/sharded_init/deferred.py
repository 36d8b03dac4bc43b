"""Tensors with no memory, which note how a model's constructor initialises them."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parcheck.kernels import private
from parcheck.kernels.private import TorchDispatchMode, tree_leaves, tree_map_only
from parcheck.kernels.sharded_init.recipe import InitStep, Recipe

SMALLEST = 256  # elements; anything smaller costs less than its recipe

aten = torch.ops.aten
_DRAWS = {aten.normal_, aten.uniform_}
_FILLS = {aten.fill_, aten.zero_}
_POINTWISE = {aten.add_, aten.sub_, aten.mul_, aten.div_, aten.clamp_, aten.erfinv_}
_IN_PLACE_TWIN = {aten.mul.Tensor: aten.mul_.Tensor, aten.div.Tensor: aten.div_.Tensor}
_FACTORIES = {
    aten.empty.memory_format: (),
    aten.zeros.default: (aten.fill_.Scalar, 0),
    aten.ones.default: (aten.fill_.Scalar, 1),
    aten.rand.default: (aten.uniform_.default,),
    aten.randn.default: (aten.normal_.default,),
}


class Deferred(Tensor):
    """A view of a recipe. An operation that no step can stand for makes the whole tensor."""

    recipe: Recipe
    __torch_function__ = private.no_torch_function

    @staticmethod
    def __new__(cls: Any, recipe: Recipe, like: Tensor) -> Any:
        self = private.make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=torch.device("cpu"),
        )
        self.recipe = recipe
        return self

    @classmethod
    def holding(cls, tensor: Tensor) -> Deferred:
        tensor = tensor.detach().contiguous()
        recipe = Recipe(tensor.numel(), tensor.dtype, made=tensor.view(-1))
        return cls(recipe, torch.empty_like(tensor, device="meta"))

    @property
    def is_pending(self) -> bool:
        """Whether it is all of a recipe that has not been made."""
        whole = self.is_contiguous() and self.numel() == self.recipe.numel
        return whole and self.recipe.made is None

    def real_tensor(self) -> Tensor:
        return self._view_of(self.recipe.whole())

    def _view_of(self, flat: Tensor) -> Tensor:
        offset = flat.storage_offset() + self.storage_offset()
        return flat.as_strided(self.shape, self.stride(), offset)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        deferred = value if isinstance(value, Deferred) else Deferred.holding(value)
        Tensor.data.__set__(self, deferred)  # type: ignore[attr-defined]
        self.recipe = deferred.recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> Deferred:
        twin = Deferred(self.recipe, self).requires_grad_(self.requires_grad)
        twin.__dict__.update(deepcopy(self.__dict__, memo))
        return twin

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def record(self, op: Any, *args: Any, generator: Any = None, **kwargs: Any) -> Deferred:
        start = int(self.storage_offset())
        step = InitStep(
            start, start + self.numel(), lambda x, **more: op(x, *args, **kwargs, **more)
        )
        if op.overloadpacket in _DRAWS:
            generator = generator or torch.default_generator
            step = replace(step, random_state=generator.get_state())
            for _ in step.draw(self.dtype, generator):
                pass  # leaves the generator where the real call would
        self.recipe.add(step, overwrites=op.overloadpacket not in _POINTWISE)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        self, *rest = args
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(f"sharded init cannot follow {op}: use its out-of-place form")
        if isinstance(self, Deferred) and op.is_view and op is not aten.view.dtype:
            blank = torch.empty(self.recipe.numel, dtype=self.dtype, device="meta")
            views = op(self._view_of(blank), *rest, **kwargs)
            return tree_map_only(Tensor, lambda view: Deferred(self.recipe, view), views)

        alone = not any(isinstance(leaf, Tensor) for leaf in tree_leaves((rest, kwargs)))
        if isinstance(self, Deferred) and alone and self.recipe.made is None:
            if op.overloadpacket in _DRAWS | _FILLS | _POINTWISE and self.is_contiguous():
                return self.record(op, *rest, **kwargs)
            if op in _IN_PLACE_TWIN and self.is_pending:
                twin = Deferred(replace(self.recipe, steps=[*self.recipe.steps]), self)
                return twin.record(_IN_PLACE_TWIN[op], *rest, **kwargs)

        args, kwargs = tree_map_only(Deferred, Deferred.real_tensor, (args, kwargs))
        result = op(*args, **kwargs)
        if op is private.TO_COPY and result.is_cpu:
            return Deferred.holding(result)  # or Module.to would replace, and untie, the parameter
        return self if result is args[0] else result


class Deferring(TorchDispatchMode):
    """Inside it, new floating-point tensors on the CPU are deferred."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing dynamo takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _FACTORIES and math.prod(args[0]) >= SMALLEST and _is_ordinary(**kwargs):
            like = torch.empty(args[0], dtype=kwargs.get("dtype"), device="meta")
            if like.is_floating_point():
                tensor = Deferred(Recipe(like.numel(), like.dtype), like)
                return tensor.record(*_FACTORIES[op]) if _FACTORIES[op] else tensor
        return op(*args, **kwargs)


def _is_ordinary(
    device: Any = None, layout: Any = None, memory_format: Any = None, **_: Any
) -> bool:
    return (
        torch.device(device or "cpu").type == "cpu"
        and layout in (None, torch.strided)
        and memory_format in (None, torch.contiguous_format)
    )
