"""Read a custom operator's options, a flexbuffer map or a C struct, with a fault for bad ones."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from flatbuffers import flexbuffers

from litelower_lowering.ir.steps import Step
from litelower_models.diagnostics import Code, Fault

CUSTOM_OPTIONS = Code(
    "custom-options",
    "error",
    "A custom operator's options cannot be decoded, lack a field that it needs, or hold a value "
    "of the wrong kind.",
)

_LONGEST = 4096  # entries in the map or in one of its vectors
# What the flexbuffers library raises when an offset or a type byte is corrupt.
_CORRUPT = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error)
_T = TypeVar("_T")


class CustomOptions:
    """A node's flexbuffer map. A field without a default is required."""

    def __init__(self, step: Step) -> None:
        self._fields: dict[str, Any] = {}
        if not step.node.custom_options:
            return
        try:
            root = flexbuffers.GetRoot(step.node.custom_options).AsMap
            keys, values = _entries(root.Keys), _entries(root.Values)
            self._fields = {key.AsKey: value for key, value in zip(keys, values, strict=True)}
        except _CORRUPT:
            message = f"its {len(step.node.custom_options)} bytes of options are no flexbuffer map"
            raise Fault(CUSTOM_OPTIONS, message, fix="convert the model again") from None

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def integer(self, name: str, default: int | None = None) -> int:
        return self._read(name, default, "a 32-bit integer", _integer)

    def integers(self, name: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        return self._read(name, default, "a list of 32-bit integers", _integers)

    def number(self, name: str, default: float | None = None) -> float:
        return self._read(name, default, "a finite number", _number)

    def flag(self, name: str, default: bool | None = None) -> bool:
        return self._read(name, default, "true or false", lambda field: bool(_integer(field)))

    def text(self, name: str, default: str | None = None) -> str:
        return self._read(name, default, "a string", _text)

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if (text := self.text(name, default)) not in choices:
            message = (
                f'the option {name} is "{text[:40]}", but must be one of: {", ".join(choices)}'
            )
            raise Fault(CUSTOM_OPTIONS, message)
        return text

    def _read(self, name: str, default: _T | None, kind: str, decode: Callable[[Any], _T]) -> _T:
        if name not in self._fields:
            if default is None:
                raise Fault(CUSTOM_OPTIONS, f"the option {name} is missing")
            return default
        try:
            return decode(self._fields[name])
        except _CORRUPT:
            raise Fault(CUSTOM_OPTIONS, f"the option {name} must be {kind}") from None


def unpack_struct(step: Step, layout: str) -> tuple[Any, ...]:
    """The leading fields of options that are a C struct, by a `struct` format."""
    raw, size = step.node.custom_options, struct.calcsize(layout)
    if len(raw) < size:
        message = f"its options hold {len(raw)} bytes, but must hold at least {size}"
        raise Fault(CUSTOM_OPTIONS, message, fix="convert the model again")
    return struct.unpack_from(layout, raw)


def _entries(vector: Any) -> list[Any]:
    if len(vector) > _LONGEST:
        raise ValueError
    return [vector[index] for index in range(len(vector))]


def _number(field: Any) -> float:
    if not (field.IsNumeric or field.IsBool) or not math.isfinite(field.Value):
        raise ValueError
    return float(field.Value)


def _integer(field: Any) -> int:
    number = _number(field)
    if not number.is_integer() or not -(2**31) <= number < 2**31:
        raise ValueError
    return int(number)


def _integers(field: Any) -> tuple[int, ...]:
    if field.IsTypedVector:
        vector = field.AsTypedVector
    else:
        vector = field.AsFixedTypedVector if field.IsFixedTypedVector else field.AsVector
    return tuple(map(_integer, _entries(vector)))


def _text(field: Any) -> str:
    if not field.IsString:
        raise ValueError
    return str(field.AsString)
