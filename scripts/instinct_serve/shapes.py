"""Read plain values into typed ones, by their annotations. What does not fit raises a ValueError that names it."""

import functools
import math
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar

Shape = TypeVar("Shape")
_KINDS = {
    str: "text in quotes",
    int: "a whole number, without quotes or a point",
    float: "a number, without quotes",
    bool: "true or false",
}
_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def read(shape: type[Shape], value: object, name: str = "it") -> Shape:
    return typing.cast(Shape, _read(shape, value, name))


def _read(shape: Any, value: Any, name: str) -> Any:
    origin, inner = typing.get_origin(shape), typing.get_args(shape)
    if shape is Any or (value is None and type(None) in inner):
        return value
    if origin in (types.UnionType, typing.Union):
        return _read(type(value) if type(value) in inner else inner[0], value, name)
    if origin in (tuple, list, frozenset, Sequence):
        _require(isinstance(value, list | tuple | set | frozenset | range), name, "a list")
        return (tuple if origin is Sequence else origin)(_read(inner[0], item, name) for item in value)
    if shape in _KINDS:
        value = os.fspath(value) if shape is str and isinstance(value, os.PathLike) else value
        _require(type(value) is shape or (shape, type(value)) == (float, int), name, _KINDS[shape])
        _require(not isinstance(value, float) or math.isfinite(value), name, "a finite number")
        return value
    _require(isinstance(value, Mapping), name, "an object")
    if origin:
        return {key: _read(inner[1], item, key) for key, item in value.items()}
    if not is_dataclass(shape):  # a TypedDict, to which a later release may have added keys
        _require(shape.__required_keys__ <= value.keys(), name, "whole")
        return {key: _read(_hints(shape).get(key, Any), item, key) for key, item in value.items()}
    if unknown := sorted(value.keys() - _hints(shape).keys()):
        raise ValueError(f"{unknown[0][:60]!r} is not one of its keys")
    given = {key: item for key, item in value.items() if item is not None}
    for field in fields(shape):
        if field.name not in given and field.default is field.default_factory is MISSING:
            raise ValueError(f"{field.name} is missing")
    return typing.cast(Any, shape)(**{key: _read(_hints(shape)[key], item, key) for key, item in given.items()})


def _require(holds: bool, name: str, kind: str) -> None:
    if not holds:
        raise ValueError(f"{name} holds a value that is not {kind}")
