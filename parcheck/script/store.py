"""The recorded tensors: a safetensors file each, named by its content, so copies are kept once."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from parcheck.engines.base import Placed
from parcheck.errors import CannotTell, Reason
from parcheck.hashing import digest
from parcheck.hooks import torch_private
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid
from parcheck.results import Kind
from parcheck.script.recording import Key, StoredShard


class Store:
    def __init__(self, folder: str | Path, most_bytes: int):
        self.folder = Path(folder)
        self.most_bytes = most_bytes
        self._known: set[Key] = set()

    def put(self, tensor: Tensor) -> Key:
        with torch_private.no_torch_function():  # the script's modes would double the cost
            tensor = tensor.detach().cpu().contiguous()
            if (key := digest(tensor)) not in self._known:
                self._write(self.folder / key, tensor)
                self._known.add(key)
        return key

    def _write(self, path: Path, tensor: Tensor) -> None:
        try:  # of the ranks that hold the same values, the first to get here writes them
            path.touch(exist_ok=False)
        except FileExistsError:
            return
        if mebibytes := round(tensor.nbytes / 2**20):
            self._count(mebibytes)
        save_file({"tensor": tensor}, path)

    def get(self, key: Key) -> Tensor:
        return load_file(self.folder / key)["tensor"]

    def put_bytes(self, data: bytes) -> Key:
        return self.put(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def get_bytes(self, key: Key) -> bytes:
        return self.get(key).numpy().tobytes()

    def sharded(
        self, subject: Subject, shards: Sequence[StoredShard | None], grid: Grid | None = None
    ) -> Sharded:
        """Load each rank's shard of one tensor. At least one rank must have one."""
        known = next(filter(None, shards))
        absent = replace(known.placement, held=False)
        loaded = {key: self.get(key) for key in {shard.key for shard in shards if shard}}
        return Sharded(
            subject,
            known.layout,
            grid or Grid.of(world=len(shards)),
            [shard.placement if shard else absent for shard in shards],
            [loaded[shard.key] if shard else None for shard in shards],
        )

    def full(self, shards: Sequence[StoredShard | None]) -> Tensor:
        return self.sharded(Subject(Kind.WEIGHT, ""), shards).full()

    def shard(self, placed: Placed, keep: bool = True) -> StoredShard:
        return StoredShard(self.put(placed.values) if keep else "", placed.placement, placed.layout)

    def _count(self, mebibytes: int) -> None:
        """Bound the total size. Every process adds to one file's length, a byte for each MiB."""
        with open(self.folder / "size", "ab") as tally:
            tally.write(bytes(mebibytes))
            tally.flush()
            if os.fstat(tally.fileno()).st_size << 20 > self.most_bytes:
                raise CannotTell(
                    Reason.TOO_LARGE,
                    f"the recordings pass {self.most_bytes / 2**30:.3g} GiB, the most that is kept "
                    "in the temporary folder. Use a smaller model or fewer --steps.",
                )
