"""A dataset's samples before they are collated: as bytes for the store, and as fingerprints."""

from __future__ import annotations

import io
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from msgspec import Raw, msgpack
from safetensors.torch import load, save
from torch import Tensor

from parcheck.layouts import trees
from parcheck.script.recording import Field

_TENSOR, _ARRAY, _NUMBER, _RECORD = range(4)
_PROBES = 16
_HASHING_SECONDS = 0.5
_REORDERED = 1e-5  # of the largest value
_MOST_CLASSES = 1001  # of labels that are made up as the index modulo their number


class Collated(NamedTuple):
    batch: Any
    samples: bytes  # empty if they are not plain data


@dataclass
class SampleKeeper:
    """Stands in for a loader's collator, also in its workers."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Collated:
        # Before the collator can change them.
        encoded = encode(_with_records(samples)) if isinstance(samples, list) else b""
        return Collated(self.collate(samples), encoded)


def encode(value: Any) -> bytes:
    """Pack numbers, text, arrays and their containers. Anything else gives no bytes."""
    try:
        return msgpack.encode(value, enc_hook=_extension)
    except (TypeError, ValueError, RuntimeError, OverflowError, KeyError):
        return b""


def split(data: bytes) -> list[Raw]:
    """Take a batch's samples apart, still packed. `encode` joins any of them again."""
    return msgpack.decode(data, type=list[Raw])


def decode(data: bytes) -> Any:
    return msgpack.decode(data, ext_hook=_from_extension)


def _with_records(samples: list[Any]) -> list[Any]:
    """Keep the class of a dataclass or a named tuple, which would come back as a dict or a list."""

    def packed(sample: Any) -> Any:
        kind = type(sample)
        if not (is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))):
            return sample
        data = encode([kind.__module__, kind.__qualname__, sample])
        return msgpack.Ext(_RECORD, data) if data else sample

    return [*map(packed, samples)]


def _extension(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if type(value) is Tensor and value.is_cpu and not value.requires_grad:
        return msgpack.Ext(_TENSOR, save({"": value.contiguous()}))
    if isinstance(value, np.ndarray | np.generic):
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return msgpack.Ext(_ARRAY if isinstance(value, np.ndarray) else _NUMBER, file.getvalue())
    raise TypeError(type(value))


def _from_extension(code: int, data: memoryview) -> Any:
    if code == _TENSOR:
        return load(bytes(data))[""]
    if code == _RECORD:
        return _record(*decode(bytes(data)))
    array = np.load(io.BytesIO(data), allow_pickle=False)
    return array if code == _ARRAY else array[()]


def _record(module: str, name: str, fields: Any) -> Any:
    """Fill an instance of a class that the script has defined. None of its code is run."""
    try:
        kind = attrgetter(name)(sys.modules[module])
    except (KeyError, AttributeError):  # it is defined within a function
        return fields
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields)
    record = object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    return record


@contextmanager
def generators_restored() -> Iterator[None]:
    """Put the CPU's random generators back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def seed_generators(seed: int) -> None:
    for seeding in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seeding(seed)


def is_remade(collate: Callable[[Any], Any], collated: Collated) -> bool:
    """Whether the collator makes this batch of its stored samples, and draws nothing."""

    def generators() -> bytes:
        return encode([random.getstate(), np.random.get_state(), torch.get_rng_state()])

    with generators_restored():
        before = generators()
        try:
            again = tensors_of(collate(decode(collated.samples)))
        except Exception:  # the script's collator, on what may not be the samples that it takes
            return False
        own = tensors_of(collated.batch)
        is_equal = again.keys() == own.keys() and all(again[at].equal(own[at]) for at in own)
        return is_equal and generators() == before


def tensors_of(batch: Any) -> dict[str, Tensor]:
    return {".".join(at): v for at, v in trees.leaves(batch).items() if isinstance(v, Tensor)}


def row_hashes(batch: Any) -> list[int]:
    """Tell the samples of a collated batch apart."""
    tensors = [each for each in tensors_of(batch).values() if each.dim() and each.numel()]
    rows = zip(*(each for each in tensors if len(each) == len(tensors[0])), strict=True)
    return [fingerprint([each.cpu() for each in row]) for row in rows]


def fingerprint(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(encode(value)) >> 1  # which fits an int64


def are_close(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of data are equal, but for the order in which a sum was taken."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if not (one.is_floating_point() and one.numel()):
        return one.equal(other)
    share = max(_REORDERED, 2 * torch.finfo(one.dtype).eps)
    largest = float(one.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, rtol=0, atol=share * largest, equal_nan=True)


def probed_indices(size: int) -> list[int]:
    return sorted(random.Random(0).sample(range(size), min(size, _PROBES)))


def probe(dataset: Any, size: int) -> dict[str, Field | None]:
    """Describe the fields of a few samples, which are the same few on every rank."""
    indices = probed_indices(size)
    with generators_restored():
        try:
            first, second = ([_fields(dataset[index]) for index in indices] for _ in range(2))
        except Exception:  # it is indexed in another way
            return {}
    found: dict[str, Field | None] = {}
    for name in first[0] if first else ():
        values, again = ([sample.get(name) for sample in each] for each in (first, second))
        is_steady = encode(values) and fingerprint(values) == fingerprint(again)
        found[name] = Field(fingerprint(values), identifies(values, indices)) if is_steady else None
    return found


def content_hashes(dataset: Any, indices: list[int]) -> list[int]:
    """Hash as many of these samples as time allows, each with the same draws for its transforms."""
    hashes, deadline = [], time.monotonic() + _HASHING_SECONDS
    with generators_restored(), suppress(Exception):  # it is indexed in another way
        for index in takewhile(lambda _: time.monotonic() < deadline, indices):
            seed_generators(0)
            hashes.append(fingerprint([*map(encode, _fields(dataset[index]).values())]))
    return hashes


def _fields(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}
    is_record = isinstance(sample, tuple | list) and not all(type(v) is int for v in sample)
    return {str(at): value for at, value in enumerate(sample if is_record else [sample])}


def identifies(values: list[Any], indices: list[int]) -> bool:
    """Whether only the same data would have these values, which an index or a count has not."""
    if len(set(map(fingerprint, values))) < 3:
        return False
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError, RuntimeError):  # more than one number
        return not isinstance(values[0], str)  # which may be a file's name on each rank's own disk
    periods = range(2, _MOST_CLASSES)
    is_periodic = any(numbers == [index % period for index in indices] for period in periods)
    return not is_periodic and numbers != sorted(numbers)
