"""fairscale's data parallelism."""

from parcheck.engines.base import Engine


class Fairscale(Engine):
    def allows_rerun(self, kind: type, in_place: bool) -> bool:
        # Its wrappers keep the real weights elsewhere, and gather them in hooks of their own.
        return not kind.__module__.startswith("fairscale.nn.data_parallel")
