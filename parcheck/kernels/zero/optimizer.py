"""ZeRO stages 1 and 2 around any element-wise torch optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from parcheck.kernels.zero import flat
from parcheck.kernels.zero.loss_scale import LossScale
from parcheck.kernels.zero.reducer import Reducer, on_any_rank

_NOT_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("Adafactor", "LBFGS", "Muon")  # Muon came with torch 2.9
    if hasattr(torch.optim, name)
)
_PER_TENSOR_STATE = {"step", "mu_product", "eta", "mu"}  # for a scalar, shapes cannot tell


class ZeroOptimizer(Optimizer):
    """Averages gradients over `group`, updates this rank's flat shards, and gathers the weights.

    Use it with a plain model, without DDP, and call `backward(loss)` in place of `loss.backward()`.
    The model starts from the weights of the group's first rank.

    Args:
        params: parameters or parameter groups, as for any optimizer.
        optimizer: builds the wrapped optimizer from parameter groups: `partial(Adam, lr=1e-3)`.
        stage: 1 shards the optimizer's state, 2 the gradients as well.
        group: the data-parallel ranks.
        model_group: ranks that hold other parts of the model. They share overflows and the norm.
        master_weights: keep and update 16-bit weights in float32.
        loss_scale: scale the loss, and skip the steps whose gradients overflow.
        bucket_bytes: how much one collective carries.
        overlap: send each bucket as soon as backward has filled it.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer: Callable[[list[dict[str, Any]]], Optimizer],
        *,
        stage: int = 1,
        group: dist.ProcessGroup | None = None,
        model_group: dist.ProcessGroup | None = None,
        master_weights: bool = True,
        loss_scale: LossScale | None = None,
        bucket_bytes: int = 25 * 2**20,
        overlap: bool = True,
    ):
        if stage not in (1, 2):
            raise ValueError(f"stage must be 1 or 2, not {stage!r}")
        if not callable(optimizer):
            raise TypeError(
                "optimizer must build one from parameters, as partial(Adam, lr=1e-3) does"
            )
        super().__init__(params, {})
        self.stage = stage
        self.group = group
        self.model_group = model_group
        self.overlap = overlap
        self.loss_scale = loss_scale and replace(loss_scale)
        self.skipped = False
        """Whether the last step was skipped for an overflow."""
        self._rank, self._world = dist.get_rank(group), dist.get_world_size(group)
        self._parameters = [p for settings in self.param_groups for p in settings["params"]]
        trained = [p for p in self._parameters if p.requires_grad and p.numel()]
        if not trained:
            raise ValueError("none of the parameters requires a gradient")

        # Backward reaches the last parameters first.
        self._buckets = flat.fill_buckets(reversed(trained), bucket_bytes, group)
        self._reducer = Reducer(self._buckets, group, scatter=stage == 2)
        self._broadcast_weights()

        self.shards: dict[Tensor, Tensor] = {}
        """This rank's flat shard of each trained parameter. Its `.grad` is the unscaled mean."""
        for p in trained:
            dtype = torch.promote_types(p.dtype, torch.float32) if master_weights else p.dtype
            self.shards[p] = self._shard_of(p).to(dtype)
        # A frozen parameter keeps its place, so that state is numbered as a plain optimizer's is.
        self._wrapped = optimizer(
            [
                {
                    **settings,
                    "params": [self.shards.get(p, p.new_empty(0)) for p in settings["params"]],
                }
                for settings in self.param_groups
            ]
        )
        if isinstance(self._wrapped, _NOT_ELEMENTWISE):
            raise ValueError(
                f"{type(self._wrapped).__name__} is not element-wise: its update of a flat shard "
                "is not a shard of its update"
            )
        self._expose_wrapped()

    def backward(self, loss: Tensor, *, sync: bool = True) -> None:
        """Add the gradients of `loss`, averaged over the ranks, to those of this step.

        `sync=False` lets stage 1 put off the exchange until the last micro-batch. Stage 2 always
        exchanges, since it keeps no full gradient.
        """
        scale = self.loss_scale.value if self.loss_scale else 1.0
        if self.loss_scale:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
        if self.stage == 1 and not sync:
            loss.backward()
            return
        means = self._reducer.reduce(loss, self.overlap)
        while means:
            parameter, mean = means.popitem()  # frees each bucket once it has been copied
            shard = self.shards[parameter]
            if self.stage == 1:
                parameter.grad = mean  # the next backward adds to it, and a mean's mean is itself
                shard.grad = self._shard_of(mean).to(shard.dtype).div_(scale)
            else:
                own = mean.to(shard.dtype, copy=True).div_(scale)
                shard.grad = own if shard.grad is None else shard.grad.add_(own)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, replicated: Iterable[Tensor] = ()) -> Tensor:
        """Scale the gradients to a global 2-norm of at most `max_norm`; return the norm they had.

        `replicated` are the parameters that every rank of `model_group` holds, to be counted once.
        """
        gradients = self._gradients()
        first = self.model_group is None or dist.get_rank(self.model_group) == 0
        copies = set() if first else set(replicated)
        squares = torch.zeros((), dtype=torch.float64, device=self._parameters[0].device)
        for parameter, gradient in gradients.items():
            if parameter not in copies:
                squares += torch.linalg.vector_norm(gradient, dtype=torch.float64).square()
        for group in self._groups():
            dist.all_reduce(squares, group=group)
        norm = squares.sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients.values():
            gradient.mul_(factor)
        return norm.float()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("ZeRO takes no closure: call backward(loss), then step()")
        gradients = self._gradients()
        if self.loss_scale:
            overflow = torch.zeros(1, dtype=torch.bool, device=self._parameters[0].device)
            for gradient in gradients.values():
                overflow |= ~gradient.isfinite().all()
            for group in self._groups():
                overflow = on_any_rank(overflow, group)
            self.skipped = bool(overflow)
            self.loss_scale.update(self.skipped)
        if not self.skipped:
            self._follow_model()
            self._wrapped.step()
            self._gather_weights()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients. They always become None, which is how unused parameters are known."""
        for parameter, shard in self.shards.items():
            parameter.grad = shard.grad = None
        self._reducer.unreduced = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "shards"):
            raise ValueError(
                "the buckets are already laid out: pass every group to ZeroOptimizer()"
            )
        super().add_param_group(param_group)

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """The whole state, on the CPU of every rank, all of which must call this.

        It loads at any world and stage, and into the plain optimizer.
        """
        self._follow_model()
        saved = self._wrapped.state_dict()
        saved["state"] = {
            index: {
                key: self._whole(value, self._parameters[index])
                if _is_sharded(key, value)
                else deepcopy(value)
                for key, value in state.items()
            }
            for index, state in sorted(saved["state"].items())
            if self._parameters[index] in self.shards
        }
        saved["master_weights"] = {
            index: self._whole(self.shards[p], p)
            for index, p in enumerate(self._parameters)
            if p in self.shards and self.shards[p].dtype != p.dtype
        }
        saved["loss_scale"] = self.loss_scale and asdict(self.loss_scale)
        return saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's shards of a whole state. Load the model's weights too, in any order."""

        def own(value: Tensor, index: int) -> Tensor:
            if index >= len(self._parameters) or value.shape != self._parameters[index].shape:
                shapes = [tuple(p.shape) for p in self._parameters[index : index + 1]]
                raise ValueError(
                    f"the state is of another model: it has shape {tuple(value.shape)} for "
                    f"parameter {index}, which {f'has {shapes[0]}' if shapes else 'is missing'}"
                )
            return self._shard_of(value)

        state = {
            index: {
                k: own(v, index) if _is_sharded(k, v) else deepcopy(v) for k, v in entry.items()
            }
            for index, entry in state_dict["state"].items()
        }
        masters = {i: own(v, i) for i, v in state_dict.get("master_weights", {}).items()}
        self._wrapped.load_state_dict({"state": state, "param_groups": state_dict["param_groups"]})
        self._expose_wrapped()
        for index, master in masters.items():
            if self._parameters[index] in self.shards:
                self.shards[self._parameters[index]].copy_(master)
        if self.loss_scale and state_dict.get("loss_scale"):
            self.loss_scale = LossScale(**state_dict["loss_scale"])

    def _expose_wrapped(self) -> None:
        # The same objects, so that a learning-rate schedule reaches the wrapped optimizer.
        self.param_groups = self._wrapped.param_groups
        self.defaults = self._wrapped.defaults
        self.state = self._wrapped.state

    def _groups(self) -> list[dist.ProcessGroup | None]:
        return [self.group] if self.model_group is None else [self.group, self.model_group]

    def _gradients(self) -> dict[Tensor, Tensor]:
        if self._reducer.unreduced:
            raise RuntimeError(
                "some gradients were never averaged: call optimizer.backward(loss) in place of "
                "loss.backward(), with sync=True for the last micro-batch"
            )
        return {p: shard.grad for p, shard in self.shards.items() if shard.grad is not None}

    def _shard_of(self, tensor: Tensor) -> Tensor:
        return flat.shard_of(tensor, self._rank, self._world)

    def _whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        return flat.Bucket([parameter], self.group).gather([shard])[0].cpu()

    def _follow_model(self) -> None:
        """Adopt the weights that were changed from outside, as by loading a checkpoint."""
        for parameter, shard in self.shards.items():
            current = self._shard_of(parameter)
            shard.copy_(torch.where(shard.to(current.dtype) == current, shard, current))

    @torch.no_grad()
    def _broadcast_weights(self) -> None:
        for bucket in self._buckets:
            matrix = bucket.pack(bucket.tensors)
            dist.broadcast(matrix, group=self.group, group_src=0)
            for parameter, value in zip(bucket.tensors, bucket.unpack(matrix), strict=True):
                parameter.copy_(value)

    def _gather_weights(self) -> None:
        for bucket in self._buckets:
            values = bucket.gather([self.shards[p].to(p.dtype) for p in bucket.tensors])
            for parameter, value in zip(bucket.tensors, values, strict=True):
                parameter.copy_(value)


def _is_sharded(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and key not in _PER_TENSOR_STATE
