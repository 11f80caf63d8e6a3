"""Frozen dataclasses to JSON and back, checked against their annotations."""

from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import PurePath
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from rushlight.errors import Origin

Record = TypeVar("Record")


def encode(value: Any) -> Any:
    """Leaves out defaults, fields that take no part in comparison, and the folders of paths."""
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if not is_dataclass(value):
        return value
    pairs = ((field, getattr(value, field.name)) for field in fields(value) if field.compare)
    encoded = {
        field.name: encode(item)
        for field, item in pairs
        if field.default is MISSING or item != field.default
    }
    if isinstance(value, Origin) and value.file:
        encoded["file"] = PurePath(value.file).name
    return encoded


def decode(kind: type[Record], data: Any) -> Record:
    """Raises TypeError if the data has another shape."""
    decoded: Record = _decode(kind, data)
    return decoded


@cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind) if field.compare}


def _decode(kind: Any, data: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        exact = [option for option in arguments if type(data) is option]
        return _decode((exact or arguments)[0], data)
    if origin is Literal and data in arguments:
        return data
    if origin is tuple and isinstance(data, list):
        kinds = [arguments[0]] * len(data) if arguments[-1] is ... else arguments
        if len(kinds) == len(data):
            return tuple(map(_decode, kinds, data))
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        if data.keys() <= hints.keys():
            return kind(**{name: _decode(hints[name], item) for name, item in data.items()})
    elif type(data) is kind or (kind is float and type(data) is int):
        return data
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {str(data)[:40]}")
