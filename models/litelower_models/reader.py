"""Read a .tflite file. Weights stay where they are in its bytes."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Callable

import numpy as np

from litelower_models import schema
from litelower_models.calls import LIMIT_EXCEEDED, check_calls, check_node_count
from litelower_models.diagnostics import Code, ModelError
from litelower_models.flatbuffer import DamagedError, Flatbuffer, Table
from litelower_models.graph import (
    Array,
    Model,
    Node,
    Options,
    Quantization,
    Signature,
    SparseDimension,
    Sparsity,
    Subgraph,
    Tensor,
)

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Model

NOT_TFLITE = Code(
    "not-tflite",
    "error",
    "The file is empty or is of another format. A .tflite file has the letters TFL3 at byte 4.",
)
DAMAGED_FILE = Code(
    "damaged-file",
    "error",
    "The file starts like a .tflite model, but its tables cannot be followed. Most often a "
    "download or a copy was cut short.",
)

_HEAD = 256
_FOREIGN: tuple[tuple[Callable[[bytes], bool], str], ...] = (
    (lambda head: not head, "the file is empty"),
    (
        lambda head: head.startswith(b"version https://git-lfs"),
        "this is a Git LFS pointer, not a model; run `git lfs pull`",
    ),
    (
        lambda head: head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"),
        "this is an HTML page, not a model; download the raw file",
    ),
    (
        lambda head: head.startswith(b"PK"),
        "this is a ZIP archive, such as a .keras model; unpack it, or use `litelower convert`",
    ),
    (
        lambda head: head.startswith(b"\x89HDF"),
        "this is an HDF5 file, such as a Keras .h5 model; use `litelower convert`",
    ),
    (lambda head: head.startswith(b"\x1f\x8b"), "this is a gzip archive; unpack it first"),
    (
        lambda head: head.startswith(b"\x08"),
        "this looks like an ONNX model or another protocol buffer; export it as .tflite first",
    ),
)
_SPARSE_INDEX_TYPES: dict[int, type[np.generic]] = {1: np.int32, 2: np.uint16, 3: np.uint8}


def read_model(source: ModelSource, *, mapped: bool = False) -> Model:
    """Read a path or bytes. Raises OSError for a missing file and ModelError for a bad one.

    Weights are views of one buffer. With `mapped` that is the file itself, so they are read only
    if they are used, and the model must not outlive a change to the file.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        view = _open(source, mapped)
    elif isinstance(source, bytes | bytearray | memoryview):
        view = memoryview(bytes(source))
        _check_format(bytes(view[:_HEAD]))
    else:
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    try:
        return _Reader(view).model()
    except (DamagedError, struct.error) as error:
        cause = error if isinstance(error, DamagedError) else "a table lies past its end"
        message = f"the file ({len(view)} bytes) is truncated or damaged: {cause}"
        raise ModelError([DAMAGED_FILE(message)]) from None


def _check_format(head: bytes) -> None:
    if head[4:8] != schema.FILE_IDENTIFIER:
        causes = (cause for matches, cause in _FOREIGN if matches(head))
        unknown = "this is not a .tflite model: it lacks the TFL3 identifier"
        raise ModelError([NOT_TFLITE(next(causes, unknown))])


def _open(path: str | os.PathLike[str], mapped: bool) -> memoryview:
    with open(path, "rb") as file:
        _check_format(head := file.read(_HEAD))
        if not file.seekable():  # a pipe
            return memoryview(head + file.read())
        if mapped:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        file.seek(0)
        try:
            return memoryview(file.read(size := os.fstat(file.fileno()).st_size))
        except MemoryError:
            message = f"the file's {size} bytes are more memory than this process can have"
            raise ModelError([LIMIT_EXCEEDED(message)]) from None


class _Reader:
    """Field numbers are those of the TFLite schema."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._file = Flatbuffer(view)
        self._plain_options: dict[tuple[str, bytes], dict[str, object]] = {}
        self._root = self._file.root()
        check_node_count(sum(graph.length(3) for graph in self._root.tables(2)))
        self._buffers = [self._buffer(table) for table in self._root.tables(4)]
        self._opcodes = [_opcode(table) for table in self._root.tables(1)]

    def model(self) -> Model:
        root = self._root
        if (version := root.scalar(0, "<I")) != schema.SCHEMA_VERSION:
            raise DamagedError(f"its schema version is {version}, not {schema.SCHEMA_VERSION}")
        subgraphs = [self._subgraph(table) for table in root.tables(2)]
        if not subgraphs:
            raise DamagedError("it has no subgraph")
        metadata = {
            entry.text(0): data
            for entry in root.tables(6)
            if (index := entry.scalar(1, "<I")) < len(self._buffers)
            and (data := self._buffers[index]) is not None
        }
        signatures = [_signature(table) for table in root.tables(7)]
        check_calls(model := Model(subgraphs, signatures, metadata, root.text(3), self._view))
        return model

    def _stored_outside(self, offset: int, size: int) -> Array:
        if offset + size > len(self._view):
            raise DamagedError(f"a buffer ends at byte {offset + size}")
        return np.frombuffer(self._view, np.uint8, size, offset)

    def _buffer(self, table: Table) -> Array | None:
        offset = table.scalar(1, "<Q")
        if offset > 1:  # 1 is the converter's placeholder
            data: Array | None = self._stored_outside(offset, table.scalar(2, "<Q"))
        else:
            data = table.weights(0)
        return data if data is not None and data.size else None

    def _subgraph(self, table: Table) -> Subgraph:
        tensors = [self._tensor(tensor) for tensor in table.tables(0)]
        nodes = [self._node(node) for node in table.tables(3)]
        return Subgraph(tensors, nodes, table.ints(1), table.ints(2), table.text(4))

    def _tensor(self, table: Table) -> Tensor:
        code, buffer = table.scalar(1, "<b"), table.scalar(2, "<I")
        tensor = Tensor(
            name=table.text(3),
            type=schema.TYPE_NAMES.get(code) or f"type {code}",
            shape=table.ints(0),
            quantization=self._quantization(table.table(4)),
            shape_signature=table.ints(7) or None,
            has_rank=bool(table.scalar(8, "<B")),
            is_variable=bool(table.scalar(5, "<B")),
            sparsity=_sparsity(table.table(6)),
        )
        if table.scalar(10, "<I"):
            tensor.storage_problem = "is stored in an external file"
        elif 0 < buffer < len(self._buffers):
            tensor.data = self._buffers[buffer]
        elif buffer:
            tensor.storage_problem = f"refers to buffer {buffer} of {len(self._buffers)}"
        return tensor

    def _quantization(self, table: Table | None) -> Quantization | None:
        if table is None:
            return None
        scales, minimum = table.array(2, np.float32), table.array(0, np.float32)
        details = self._union(table, 4, "QuantizationDetails")
        if scales is None and minimum is None and details is None:
            return None
        zero_points = table.array(3, np.int64)
        return Quantization(
            scales=np.empty(0, np.float32) if scales is None else scales,
            zero_points=np.empty(0, np.int64) if zero_points is None else zero_points,
            axis=table.scalar(6, "<i"),
            minimum=minimum,
            maximum=table.array(1, np.float32),
            details=details,
        )

    def _node(self, table: Table) -> Node:
        index = table.scalar(0, "<I")
        if index >= len(self._opcodes):
            raise DamagedError(f"a node uses operator code {index} of {len(self._opcodes)}")
        op, is_custom, version = self._opcodes[index]
        custom_options = table.blob(5)
        if (offset := table.scalar(9, "<Q")) > 1:
            custom_options = self._stored_outside(offset, table.scalar(10, "<Q")).tobytes()
        self._file.spend(len(custom_options) // 16)
        options = self._union(table, 3, "BuiltinOptions")
        options = options or self._union(table, 11, "BuiltinOptions2")
        return Node(
            op, table.ints(1), table.ints(2), options, is_custom, custom_options, table.ints(8),
            version,
        )  # fmt: skip

    def _union(self, owner: Table, field: int, union: str) -> Options | None:
        """The table of a union field. One that cannot be read keeps its name, with no fields."""
        kind, position = owner.scalar(field, "<B"), owner.target(field + 1)
        if not kind or not position:
            return None
        name = schema.enum_names(union).get(kind)
        if name is None:
            return Options(f"unknown table {kind}")
        try:
            key = name, Table(self._file, position).content()
            if (known := self._plain_options.get(key)) is not None:
                return Options(name, dict(known))
            options = schema.read_options(name, self._view, position)
        except (DamagedError, struct.error, ValueError, TypeError, IndexError, OverflowError):
            # Left to validation, as a node may never need its options.
            return Options(f"unreadable {name}")
        lengths = [len(v) for v in options.fields.values() if isinstance(v, tuple | str)]
        self._file.spend(sum(lengths))
        if not lengths:  # most nodes repeat a few tables, and the generated reader is slow
            self._plain_options[key] = dict(options.fields)
        return options


def _opcode(table: Table) -> tuple[str, bool, int]:
    # Old files fill only the first field, and some new ones only the second.
    code = max(table.scalar(0, "<b"), table.scalar(3, "<i"))
    name = schema.enum_names("BuiltinOperator").get(code, f"BUILTIN_{code}")
    is_custom = name == "CUSTOM"
    return table.text(1) if is_custom else name, is_custom, table.scalar(2, "<i", 1)


def _signature(table: Table) -> Signature:
    inputs, outputs = (
        {entry.text(0): entry.scalar(1, "<I") for entry in table.tables(field)} for field in (0, 1)
    )
    return Signature(table.text(2), table.scalar(4, "<I"), inputs, outputs)


def _sparsity(table: Table | None) -> Sparsity | None:
    if table is None:
        return None
    dimensions = tuple(
        SparseDimension(entry.scalar(1, "<i"), _sparse_indices(entry, 2), _sparse_indices(entry, 4))
        if entry.scalar(0, "<b")
        else SparseDimension(entry.scalar(1, "<i"))
        for entry in table.tables(2)
    )
    return Sparsity(table.ints(0), table.ints(1), dimensions)


def _sparse_indices(entry: Table, field: int) -> Array:
    dtype, vector = _SPARSE_INDEX_TYPES.get(entry.scalar(field, "<B")), entry.table(field + 1)
    values = vector.array(0, dtype) if dtype and vector else None
    return np.empty(0, np.int32) if values is None else values
