"""The golden file format: safetensors, with a version, its provenance and a checksum."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from parcheck.errors import UsageError
from parcheck.hashing import bytes_of

FORMAT, VERSION = "parcheck-golden", 1
SUFFIX = ".safetensors"
LARGEST = 4 << 30  # bytes
_LONGEST_NAME = 200
_BAD_PART = re.compile(r'^\.*$|[\x00-\x1f\\:*?"<>|]')


@dataclass
class Provenance:
    test: str
    dtype: str
    seed: int
    torch: str
    device: str
    oracle: bool  # whether an oracle made the values, or the code under test


@dataclass
class Golden:
    provenance: Provenance
    tensors: dict[str, Tensor]
    noise: dict[str, float] = field(default_factory=dict)  # RMS, by tensor
    given: dict[str, Any] = field(default_factory=dict)  # a sketch of each input and weight


def path_for(folder: Path, name: str, dtypes: list[str]) -> Path:
    if not isinstance(name, str) or len(name.encode()) > _LONGEST_NAME:
        raise UsageError(f"a golden's name is text of at most {_LONGEST_NAME} bytes, not {name!r}")
    path = folder / ".".join([name, *dict.fromkeys(filter(None, dtypes)), SUFFIX[1:]])
    if any(map(_BAD_PART.search, name.split("/"))) or not path.resolve().is_relative_to(
        folder.resolve()
    ):
        raise UsageError(
            f"the golden name {name!r} must be a plain path inside {folder}, as in 'layers/block'"
        )
    return path


def storable(tensor: Tensor) -> Tensor:
    """Copy a tensor for safetensors, which takes neither views nor complex128."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def read(path: Path) -> Golden:
    def refuse(cause: str) -> UsageError:
        return UsageError(f"the golden file {path} {cause}")

    restore = "Restore it, or delete it and make it again with --update-golden"
    try:
        if path.stat().st_size > LARGEST:
            raise refuse(f"is larger than the limit of {LARGEST >> 30} GiB")
        with path.open("rb") as file:
            start = file.read(64)
        if b"git-lfs" in start:
            raise refuse("is a Git LFS pointer, not the data: run `git lfs pull`")
        if len(start) > 8 and start[8:9] != b"{":
            raise refuse(f"is not a safetensors file. {restore}")
        with safe_open(path, "pt") as stored:
            notes = stored.metadata() or {}
            if notes.get("format") != FORMAT:
                raise refuse("is a safetensors file, but not a golden that parcheck wrote")
            if int(notes["version"]) > VERSION:
                raise refuse(
                    f"has format version {notes['version']}, newer than this parcheck's "
                    f"({VERSION}): upgrade parcheck"
                )
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        if notes["checksum"] != _checksum(tensors):
            raise refuse(f"is damaged: its values do not match its checksum. {restore}")
        provenance = Provenance(**json.loads(notes["provenance"]))
        return Golden(provenance, tensors, json.loads(notes["noise"]), json.loads(notes["given"]))
    except OSError as error:
        raise refuse(f"cannot be read: {error.strerror or error}") from None
    except (SafetensorError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise refuse(f"is truncated or damaged ({error}). {restore}") from None


def write(path: Path, golden: Golden) -> None:
    """Write a golden, so that a reader or an interruption finds the old file or the new."""
    notes = {
        "format": FORMAT,
        "version": str(VERSION),
        "provenance": json.dumps(asdict(golden.provenance)),
        "noise": json.dumps(golden.noise),
        "given": json.dumps(golden.given),
        "checksum": _checksum(golden.tensors),
    }
    data = save(golden.tensors, notes)
    if len(data) > LARGEST:
        raise UsageError(f"{path} would be larger than the limit of {LARGEST >> 30} GiB")
    draft = path.with_name(f".{path.name}.draft")  # so that the next write reuses a killed one's
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"the golden file {path} cannot be written: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def _checksum(tensors: dict[str, Tensor]) -> str:
    checksum = xxhash.xxh3_64()
    for name in sorted(tensors):
        checksum.update(bytes_of(tensors[name]).numpy().tobytes())
    return checksum.hexdigest()
