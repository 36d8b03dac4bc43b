"""Parallel building blocks that need only torch. `group=None` is the world everywhere."""

from parcheck.kernels.attention.blockwise import ring_attention
from parcheck.kernels.attention.matmul import ring_av, ring_qk
from parcheck.kernels.attention.ulysses import ulysses_attention
from parcheck.kernels.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    copy,
    gather,
    reduce_scatter,
    split,
)
from parcheck.kernels.layers.block import ParallelRMSNorm, TransformerBlock
from parcheck.kernels.layers.dropout import ParallelDropout
from parcheck.kernels.layers.heads import LMHead, RewardHead
from parcheck.kernels.layers.linear import ColumnParallelLinear, RowParallelLinear
from parcheck.kernels.layers.mha import ParallelMHA
from parcheck.kernels.layers.vocabulary import VocabParallelEmbedding, vocab_parallel_cross_entropy
from parcheck.kernels.sharded_init import build_sharded, reshard
from parcheck.kernels.zero import LossScale, ZeroOptimizer

__all__ = [
    "ColumnParallelLinear",
    "LMHead",
    "LossScale",
    "ParallelDropout",
    "ParallelMHA",
    "ParallelRMSNorm",
    "RewardHead",
    "RowParallelLinear",
    "TransformerBlock",
    "VocabParallelEmbedding",
    "ZeroOptimizer",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "build_sharded",
    "copy",
    "gather",
    "reduce_scatter",
    "reshard",
    "ring_attention",
    "ring_av",
    "ring_qk",
    "split",
    "ulysses_attention",
    "vocab_parallel_cross_entropy",
]
