"""The recorded tensors: a safetensors file each, named by its content, so copies are kept once."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from parcheck.hashing import digest
from parcheck.judge.case import Sharded, Subject
from parcheck.layouts import Grid
from parcheck.results import Kind
from parcheck.script import CannotTell
from parcheck.script.recording import Key, StoredPiece


class Store:
    def __init__(self, folder: str | Path, most_bytes: int):
        self.folder = Path(folder)
        self.most_bytes = most_bytes

    def put(self, tensor: Tensor) -> Key:
        tensor = tensor.detach().cpu().contiguous()
        path = self.folder / digest(tensor)
        try:  # of the ranks that hold the same values, the first to get here writes them
            path.touch(exist_ok=False)
        except FileExistsError:
            return path.name
        self._count(tensor.nbytes)
        save_file({"tensor": tensor}, path)
        return path.name

    def get(self, key: Key) -> Tensor:
        return load_file(self.folder / key)["tensor"]

    def sharded(self, subject: Subject, pieces: Sequence[StoredPiece | None]) -> Sharded:
        """One tensor from each rank's piece of it. At least one rank must have a piece."""
        known = next(filter(None, pieces))
        absent = replace(known.placement, held=False)
        loaded = {piece.key: self.get(piece.key) for piece in pieces if piece}
        return Sharded(
            subject,
            known.layout,
            Grid.of(world=len(pieces)),
            [piece.placement if piece else absent for piece in pieces],
            [loaded[piece.key] if piece else None for piece in pieces],
        )

    def full(self, pieces: Sequence[StoredPiece | None]) -> Tensor:
        return self.sharded(Subject(Kind.WEIGHT, ""), pieces).full()

    def _count(self, size: int) -> None:
        """Every process adds to one file's length, a byte for each MiB."""
        with open(self.folder / "size", "ab") as tally:
            tally.write(bytes(round(size / 2**20)))
            tally.flush()
            if os.fstat(tally.fileno()).st_size << 20 > self.most_bytes:
                raise CannotTell(
                    f"the recordings pass {self.most_bytes / 2**30:.3g} GiB, the most that is kept "
                    "in the temporary folder. Use a smaller model or fewer --steps."
                )
