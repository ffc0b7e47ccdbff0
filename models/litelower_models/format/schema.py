"""Names, enums and option tables, all taken from LiteRT's generated schema."""

from __future__ import annotations

import re
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as generated

from litelower_models.graph import Options

FILE_IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3
OLDEST_VERSIONS = {"BROADCAST_TO": 2}  # that LiteRT registers a kernel for


@cache
def enum_names(enum: str) -> dict[int, str]:
    members = vars(getattr(generated, enum))
    return {value: name for name, value in members.items() if not name.startswith("_")}


@cache
def enum_values(enum: str) -> dict[str, int]:
    return {name: value for value, name in enum_names(enum).items()}


TYPE_NAMES = {code: name.lower() for code, name in enum_names("TensorType").items()}
TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}

# The generated Python types these fields as plain integers.
_ENUM_FIELDS = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "quantized_bias_type": "TensorType",
    "output_type": "TensorType",
    "out_type": "TensorType",
    "idx_out_type": "TensorType",
    "in_data_type": "TensorType",
    "out_data_type": "TensorType",
}


def field_enum(table: str, field: str) -> str | None:
    """The enum that an option takes its values from, if it has one."""
    return None if table.startswith("Stablehlo") else _ENUM_FIELDS.get(field)


@cache
def _attributes(table: str) -> dict[str, str]:
    """The generated attribute behind each of a table's fields."""
    names = vars(getattr(generated, table + "T")())
    return {re.sub("([A-Z])", r"_\1", name).lower(): name for name in names}


@cache
def field_count(table: str) -> int:
    """How many fields the installed schema gives a table, deprecated ones included."""
    counts: list[int] = []
    getattr(generated, table + "Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def make_options(table: str, **fields: Any) -> Options:
    """A table with the schema's defaults. Enum fields may be given by name."""
    options = unpack_options(table, getattr(generated, table + "T")())
    for field, value in fields.items():
        if field not in options.fields:
            raise ValueError(f"{table} has no field {field}; it has {', '.join(options.fields)}")
        enum = field_enum(table, field)
        named = enum is not None and isinstance(value, str)
        options.fields[field] = enum_values(enum)[value.upper()] if named else _plain(value)
    return options


def read_options(table: str, buffer: memoryview, position: int) -> Options:
    return unpack_options(table, getattr(generated, table + "T").InitFromBuf(buffer, position))


def unpack_options(table: str, packed: Any) -> Options:
    fields = {field: _plain(getattr(packed, name)) for field, name in _attributes(table).items()}
    return Options(table, fields)


def pack_options(options: Options) -> Any:
    """The generated object that serialises `options`."""
    packed = getattr(generated, options.table + "T")()
    for field, value in options.fields.items():
        setattr(packed, _attributes(options.table)[field], value)
    return packed


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return tuple(value.tolist())
    if isinstance(value, list):
        return tuple(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
