"""Records to plain JSON values and back, by way of msgspec.

The text itself is left to Python's `json`: msgspec's writer turns NaN into null, and refuses the
lone surrogates that stand for undecodable bytes in a path.
"""

import json
import math
from typing import Any, TypeVar

import msgspec

Record = TypeVar("Record")

DecodeError = msgspec.ValidationError
"""The data does not have the record's shape. The message says where."""


def to_plain(record: Any) -> Any:
    """A dataclass or a Struct as dicts, lists and scalars."""
    return msgspec.to_builtins(record, enc_hook=_plain_stand_in)


def encode(record: Any) -> dict[str, Any]:
    """As `to_plain`, for strict JSON: NaN and the infinities become "NaN" and "[-]Infinity"."""
    return _with_floats_spelt_out(to_plain(record))


def decode(cls: type[Record], data: Any) -> Record:
    """The inverse of both. Absent fields take their defaults; unknown ones are passed over."""
    return msgspec.convert(data, cls, strict=False)  # which reads "NaN" where a float is due


def _plain_stand_in(value: Any) -> Any:
    """numpy's and torch's numbers become Python's, and anything else its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _with_floats_spelt_out(data: dict[str, Any] | list[Any]) -> Any:
    """Changes `data` in place: a run holds hundreds of thousands of records."""
    places: Any = data.items() if isinstance(data, dict) else enumerate(data)
    for key, value in places:
        kind = type(value)
        if kind is float:
            if not math.isfinite(value):
                data[key] = json.dumps(value)
        elif kind is dict or kind is list:
            _with_floats_spelt_out(value)
        elif kind is tuple:
            data[key] = _with_floats_spelt_out(list(value))
    return data
