"""Records to plain JSON values and back, led by their type hints.

JSON has no NaN or infinity, so those floats travel as the strings "NaN", "Infinity" and
"-Infinity". A run holds hundreds of thousands of records: each type's hints are read only once.
"""

import dataclasses
import math
import reprlib
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

Record = TypeVar("Record")
Convert = Callable[[Any], Any]

_SCALARS = {str: "text", int: "a whole number", bool: "true or false"}


class DecodeError(ValueError):
    """The data does not have the record's shape. The message says where."""

    def __init__(self, problem: str, path: str = ""):
        super().__init__(f"{path.lstrip('.')}: {problem}" if path else problem)
        self.problem = problem
        self.path = path

    def within(self, step: str) -> "DecodeError":
        return DecodeError(self.problem, step + self.path)


def encode(record: Any) -> dict[str, Any]:
    """A dataclass instance as values that `json.dumps(..., allow_nan=False)` takes."""
    cls: Any = type(record)
    return _encoder(cls)(record)


def decode(cls: type[Record], data: Any) -> Record:
    """The inverse of `encode`. Absent fields take their defaults; unknown ones are passed over."""
    hint: Any = cls
    return _decoder(hint)(data)


@cache
def _encoder(hint: Any) -> Convert:
    origin, arguments = get_origin(hint), get_args(hint)
    if dataclasses.is_dataclass(hint):
        return _record_encoder(hint)
    if origin in (Union, UnionType):
        present = _encoder(_without_none(arguments))
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _encoder(arguments[0])
        return lambda values: list(map(item, values))
    if origin is dict:
        item = _encoder(arguments[1])
        return lambda values: {key: item(value) for key, value in values.items()}
    if origin is Literal:
        return str
    return _encode_float if hint is float else hint


def _record_encoder(cls: Any) -> Convert:
    encoders = {name: _encoder(hint) for name, hint in get_type_hints(cls).items()}
    beyond_text = [(name, encoder) for name, encoder in encoders.items() if encoder is not str]

    def convert(record: Any) -> dict[str, Any]:
        data = vars(record).copy()
        for name, encoder in beyond_text:
            data[name] = encoder(data[name])
        return data

    return convert


def _encode_float(value: float) -> float | str:
    if math.isfinite(value):
        return float(value)
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


@cache
def _decoder(hint: Any) -> Convert:
    origin, arguments = get_origin(hint), get_args(hint)
    if dataclasses.is_dataclass(hint):
        return _record_decoder(hint)
    if origin in (Union, UnionType):
        present = _decoder(_without_none(arguments))
        return lambda data: None if data is None else present(data)
    if origin is list:
        return _list_decoder(_decoder(arguments[0]))
    if origin is dict:
        return _dict_decoder(_decoder(arguments[1]))
    if origin is Literal:
        choices = "one of " + ", ".join(arguments)
        return lambda data: data if data in arguments else _refuse(choices, data)
    if hint is float:
        return _decode_float
    wanted = _SCALARS[hint]
    return lambda data: data if type(data) is hint else _refuse(wanted, data)


def _record_decoder(cls: Any) -> Convert:
    fields = [(name, hint, _decoder(hint)) for name, hint in get_type_hints(cls).items()]
    required = [
        field.name
        for field in dataclasses.fields(cls)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]

    def convert(data: Any) -> Any:
        if type(data) is not dict:
            _refuse("an object", data)
        for name in required:
            if name not in data:
                raise DecodeError(f"the field {name!r} is missing")
        values = {}
        try:
            for name, hint, convert_field in fields:
                if name in data:
                    value = data[name]
                    values[name] = value if type(value) is hint else convert_field(value)
        except DecodeError as error:
            raise error.within(f".{name}") from None
        return cls(**values)

    return convert


def _list_decoder(item: Convert) -> Convert:
    def convert(data: Any) -> list[Any]:
        if type(data) is not list:
            _refuse("a list", data)
        values: list[Any] = []
        try:
            for value in data:
                values.append(item(value))
        except DecodeError as error:
            raise error.within(f"[{len(values)}]") from None
        return values

    return convert


def _dict_decoder(item: Convert) -> Convert:
    def convert(data: Any) -> dict[str, Any]:
        if type(data) is not dict:
            _refuse("an object", data)
        return {key: item(value) for key, value in data.items()}

    return convert


def _decode_float(data: Any) -> float:
    if type(data) is float or data in ("NaN", "Infinity", "-Infinity"):
        return float(data)
    if type(data) is int and abs(data) < 1e308:
        return float(data)
    return _refuse("a number", data)


def _without_none(arguments: tuple[Any, ...]) -> Any:
    (hint,) = (argument for argument in arguments if argument is not NoneType)
    return hint


def _refuse(wanted: str, data: Any) -> Any:
    raise DecodeError(f"expected {wanted}, found {reprlib.repr(data)}")
