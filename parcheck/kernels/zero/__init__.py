"""ZeRO: data parallelism in which each rank keeps and updates 1/W of the optimizer's state."""

from parcheck.kernels.zero.loss_scale import LossScale
from parcheck.kernels.zero.optimizer import ZeroOptimizer

__all__ = ["LossScale", "ZeroOptimizer"]
