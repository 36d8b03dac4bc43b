"""Build a model of which a rank allocates only its shard, and move parameters between layouts."""

from parcheck.kernels.sharded_init.sharding import build_sharded, reshard

__all__ = ["build_sharded", "reshard"]
