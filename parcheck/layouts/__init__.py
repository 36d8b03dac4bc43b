"""Full tensor to local shard, and back. Nothing here communicates."""

from parcheck.layouts.grid import Grid
from parcheck.layouts.kinds import (
    Flat,
    Layout,
    OnRank,
    Packed,
    Partial,
    PerRank,
    Replicate,
    Select,
    Shard,
    Striped,
    Zigzag,
    as_layout,
)
from parcheck.layouts.placement import Placement

__all__ = [
    "Flat",
    "Grid",
    "Layout",
    "OnRank",
    "Packed",
    "Partial",
    "PerRank",
    "Placement",
    "Replicate",
    "Select",
    "Shard",
    "Striped",
    "Zigzag",
    "as_layout",
]
