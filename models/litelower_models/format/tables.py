"""Follow the tables of a .tflite flatbuffer, and note every field that is not understood."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from litelower_models.diagnostics import Code, Diagnostic
from litelower_models.format import schema
from litelower_models.format.calls import check_calls, check_node_count
from litelower_models.format.external import WeightFiles
from litelower_models.format.flatbuffer import CorruptLengthError, DamagedError, Flatbuffer, Table
from litelower_models.graph import (
    ABSENT,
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

TENSOR_DECLARATION = Code(
    "tensor-declaration",
    "error",
    "A tensor needs a known type, sizes that are not negative, and a buffer that exists.",
)
NODE_DECLARATION = Code(
    "node-declaration",
    "error",
    "A node's own record is corrupt: it names an operator code that the file lacks, or its lists "
    "or custom options lie outside the file.",
)
UNKNOWN_FIELD = Code(
    "unknown-field",
    "error",
    "A tensor or a node sets a field or a value that litelower does not know, most often because "
    "a newer converter wrote the file. It may change the results, so it is not ignored.",
)
UNKNOWN_MODEL_FIELD = Code(
    "unknown-model-field",
    "warning",
    "The model, a subgraph, a signature or a metadata entry sets a field that litelower does not "
    "know. No tensor or node depends on it, so the model runs, but it cannot be rewritten.",
)
UPGRADE = "upgrade litelower and ai-edge-litert, or make the model with an older converter"

# How many fields of each table are read here. Option tables are read by the installed schema.
FIELDS_READ = {
    "Model": 10,
    "SubGraph": 6,
    "Tensor": 11,
    "VariantSubType": 3,
    "QuantizationParameters": 7,
    "SparsityParameters": 3,
    "DimensionMetadata": 6,
    "Int32Vector": 1,
    "Uint16Vector": 1,
    "Uint8Vector": 1,
    "Operator": 14,
    "OperatorCode": 4,
    "Buffer": 3,
    "ExternalBuffer": 5,
    "ExternalBufferGroup": 1,
    "Metadata": 2,
    "SignatureDef": 5,
    "TensorMap": 2,
}

_Field = TypeVar("_Field")

_LARGEST_PADDING = 2**16  # before a buffer that is stored after the flatbuffer
_SPARSE_VECTORS: dict[int, tuple[str, type[np.generic]]] = {
    1: ("Int32Vector", np.int32),
    2: ("Uint16Vector", np.uint16),
    3: ("Uint8Vector", np.uint8),
}


class TableReader:
    """Field numbers are those of the TFLite schema."""

    def __init__(self, view: memoryview, weight_files: WeightFiles) -> None:
        self._view, self._weight_files = view, weight_files
        self._file = Flatbuffer(view)
        self._plain_options: dict[tuple[str, bytes], dict[str, object]] = {}
        # What was not understood, until the tensor or node that it is part of takes it.
        self._unknown: list[str] = []
        self._root = root = self._file.root()
        check_node_count(sum(graph.length(3) for graph in root.tables(2)))
        self._buffers, self._opcodes = root.tables(4), root.tables(1)
        starts = (table.scalar(1, "<Q") for table in self._buffers)
        self._last_start = max((start for start in starts if start < len(view)), default=0)
        self._stray_buffers: dict[int, str] = {}  # those outside the file, with where they end
        self._data = [self._buffer(*entry) for entry in enumerate(self._buffers)]
        self._operators = [_opcode(table) for table in self._opcodes]
        self._groups = root.tables(8)
        self._external = {table.scalar(0, "<I"): table for table in reversed(root.tables(9))}

    def model(self) -> Model:
        root = self._root
        if (version := root.scalar(0, "<I")) != schema.SCHEMA_VERSION:
            raise DamagedError(f"its schema version is {version}, not {schema.SCHEMA_VERSION}")
        subgraphs = [self._subgraph(table) for table in root.tables(2)]
        if not subgraphs:
            raise DamagedError("it has no subgraph")
        self._check(root, "Model")
        self._tables(root, 2, "SubGraph")
        entries = self._tables(root, 6, "Metadata")
        model = Model(
            subgraphs,
            [self._signature(table) for table in self._tables(root, 7, "SignatureDef")],
            {entry.text(0): self._metadata(entry.scalar(1, "<I")) for entry in entries},
            root.text(3),
            source=None if self._weight_files.contents else self._view,
            file=self._view,
            weight_files=tuple(self._weight_files.contents),
            unnamed_metadata=tuple(map(self._metadata, root.ints(5))),
        )
        model.warnings = tuple(
            UNKNOWN_MODEL_FIELD(f"the model sets {field}, which is unknown here", fix=UPGRADE)
            for field in dict.fromkeys(self._unknown)
        )
        check_calls(model)
        return model

    def _check(self, table: Table, name: str) -> None:
        field = table.field_beyond(FIELDS_READ.get(name) or schema.field_count(name))
        if field is not None:
            self._unknown.append(f"field {field} of {name}")

    def _tables(self, owner: Table, field: int, name: str) -> list[Table]:
        for table in (tables := owner.tables(field)):
            self._check(table, name)
        return tables

    def _problem(self, subject: str = "") -> Diagnostic:
        first, self._unknown = self._unknown[0], []
        return UNKNOWN_FIELD(f"{subject}sets {first}, which is unknown here", fix=UPGRADE)

    def _stored_outside(self, offset: int, size: int) -> Array:
        if offset + size > len(self._view):
            raise DamagedError(f"a buffer ends at byte {offset + size}")
        return np.frombuffer(self._view, np.uint8, size, offset)

    def _is_misplaced(self, offset: int, size: int) -> bool:
        """Whether a span ends outside the file, and not because the file was cut short."""
        if offset + size <= len(self._view):
            return False
        if offset > len(self._view) + _LARGEST_PADDING:
            return True  # in a file that was cut short, an earlier buffer is found to be cut
        return offset < self._last_start  # it would run over a later buffer

    def _buffer(self, index: int, table: Table) -> Array | None:
        data, offset = table.weights(0), table.scalar(1, "<Q")
        if not data.size and offset > 1:  # 1 is the converter's placeholder
            if self._is_misplaced(offset, size := table.scalar(2, "<Q")):
                self._stray_buffers[index] = f"buffer {index}, {self._beyond(offset + size)}"
                return None
            data = self._stored_outside(offset, size)
        return data if data.size else None

    def _beyond(self, end: int) -> str:
        return f"which ends at byte {end} of a file of {len(self._view)}"

    def _stored(self, index: int) -> Array | None:
        self._check(self._buffers[index], "Buffer")
        return self._data[index]

    def _metadata(self, index: int) -> Array:
        if index in self._stray_buffers:
            raise DamagedError(f"its metadata is in {self._stray_buffers[index]}")
        data = self._stored(index) if 0 <= index < len(self._buffers) else None
        return np.empty(0, np.uint8) if data is None else data

    def _subgraph(self, table: Table) -> Subgraph:
        tensors = [self._tensor_or_stand_in(tensor) for tensor in table.tables(0)]
        nodes = [self._node(node) for node in table.tables(3)]
        debug_index = table.scalar(5, "<i", ABSENT)
        return Subgraph(tensors, nodes, table.ints(1), table.ints(2), table.text(4), debug_index)

    def _tensor_or_stand_in(self, table: Table) -> Tensor:
        try:
            return self._tensor(table)
        except CorruptLengthError as error:
            self._unknown = []
            return Tensor("", "float32", (), problem=TENSOR_DECLARATION(f"is corrupt: {error}"))

    def _tensor(self, table: Table) -> Tensor:
        self._check(table, "Tensor")
        tensor = Tensor(
            name=table.text(3),
            type=_type(table),
            shape=table.ints(0),
            quantization=self._quantization(table.table(4)),
            shape_signature=table.ints(7) or None,
            has_rank=bool(table.scalar(8, "<B")),
            is_variable=bool(table.scalar(5, "<B")),
            sparsity=self._sparsity(table.table(6)),
        )
        if table.target(9):
            tensor.variants = tuple(
                Tensor("", _type(each), each.ints(0), has_rank=bool(each.scalar(2, "<B")))
                for each in self._tables(table, 9, "VariantSubType")
            )
        buffer, external = table.scalar(2, "<I"), table.scalar(10, "<I")
        if buffer and buffer in self._stray_buffers:
            tensor.problem = TENSOR_DECLARATION(f"refers to {self._stray_buffers[buffer]}")
        elif 0 < buffer < len(self._buffers):
            tensor.data = self._stored(buffer)
        elif buffer:
            tensor.problem = TENSOR_DECLARATION(f"refers to buffer {buffer} of {len(self._data)}")
        if external:
            self._load_external(tensor, external)
        if self._unknown:
            tensor.problem = self._problem()
        return tensor

    def _load_external(self, tensor: Tensor, number: int) -> None:
        entry = self._external.get(number)
        if entry is None or (group := entry.scalar(1, "<I")) >= len(self._groups):
            message = f"refers to external buffer {number}, for which the model names no file"
            tensor.problem = TENSOR_DECLARATION(message)
        elif tensor.data is not None or tensor.is_variable:
            rival = "is a variable" if tensor.is_variable else "has a buffer in the model"
            tensor.problem = TENSOR_DECLARATION(f"is stored in an external file, but also {rival}")
        else:
            self._check(entry, "ExternalBuffer")
            self._check(self._groups[group], "ExternalBufferGroup")
            if (packing := entry.text(4)) not in ("", "unpacked"):
                self._unknown.append(f'the packing "{packing}"')
            place = entry.scalar(2, "<Q"), entry.scalar(3, "<Q")
            data = self._weight_files.slice(os.fsdecode(self._groups[group].blob(0)), *place)
            tensor.data = data if data.size else None

    def _quantization(self, table: Table | None) -> Quantization | None:
        if table is None:
            return None
        self._check(table, "QuantizationParameters")
        if table.field_beyond(0) is None:  # converters give every tensor an empty table
            return None
        scales, zero_points = table.array(2, np.float32), table.array(3, np.int64)
        return Quantization(
            scales=np.empty(0, np.float32) if scales is None else scales,
            zero_points=np.empty(0, np.int64) if zero_points is None else zero_points,
            axis=table.scalar(6, "<i"),
            minimum=table.array(0, np.float32),
            maximum=table.array(1, np.float32),
            details=self._union(table, 4, "QuantizationDetails"),
        )

    def _sparsity(self, table: Table | None) -> Sparsity | None:
        if table is None:
            return None
        self._check(table, "SparsityParameters")
        dimensions = tuple(map(self._dimension, self._tables(table, 2, "DimensionMetadata")))
        return Sparsity(table.ints(0), table.ints(1), dimensions)

    def _dimension(self, table: Table) -> SparseDimension:
        dimension = SparseDimension(table.scalar(1, "<i"))
        if (kind := table.scalar(0, "<b")) == 1:
            dimension.segments, dimension.indices = self._indices(table, 2), self._indices(table, 4)
        elif kind:
            self._unknown.append(f"the sparse format {kind}")
        return dimension

    def _indices(self, owner: Table, field: int) -> Array:
        kind, vector, values = owner.scalar(field, "<B"), owner.table(field + 1), None
        if kind in _SPARSE_VECTORS and vector:
            name, dtype = _SPARSE_VECTORS[kind]
            self._check(vector, name)
            values = vector.array(0, dtype)
        return np.empty(0, np.int32) if values is None else values

    def _node(self, table: Table) -> Node:
        index, damage = table.scalar(0, "<I"), list[str]()

        def listed(read: Callable[[int], _Field], field: int, role: str, empty: _Field) -> _Field:
            try:
                return read(field)
            except CorruptLengthError:
                damage.append(f"the length of its {role} is beyond that of the file")
                return empty

        op, is_custom, version = f"OPCODE_{index}", False, 1
        if index < len(self._opcodes):
            op, is_custom, version = self._operators[index]
        else:
            damage.append(f"it uses operator code {index}, but the file has {len(self._opcodes)}")
        none: tuple[int, ...] = ()
        node = Node(
            op,
            listed(table.ints, 1, "inputs", none),
            listed(table.ints, 2, "outputs", none),
            is_custom=is_custom,
            custom_options=listed(table.blob, 5, "custom options", b""),
            intermediates=listed(table.ints, 8, "intermediates", none),
            version=version,
            mutating_inputs=tuple(map(bool, listed(table.blob, 7, "mutating inputs", b""))),
            debug_index=table.scalar(13, "<i", ABSENT),
        )
        if not node.custom_options and (offset := table.scalar(9, "<Q")) > 1:
            if self._is_misplaced(offset, size := table.scalar(10, "<Q")):
                damage.append(f"its custom options are in a span {self._beyond(offset + size)}")
            else:
                node.custom_options = self._stored_outside(offset, size).tobytes()
        self._file.spend(len(node.custom_options) // 16)
        first = self._union(table, 3, "BuiltinOptions")
        second = self._union(table, 11, "BuiltinOptions2")
        node.options = first or second
        if self._unknown and node.options and op == "RESHAPE" and len(node.inputs) > 1:
            # Its options are never used, whatever they hold.
            node.options, self._unknown = Options(f"unreadable {node.options.table}"), []
        if first and second:
            self._unknown.append(f"{second.table} beside {first.table}")
        if kind := table.scalar(6, "<b"):
            self._unknown.append(f"the custom options format {kind}")
        self._check(table, "Operator")
        if index < len(self._opcodes):
            self._check(self._opcodes[index], "OperatorCode")
        if self._unknown:
            node.problem = self._problem("it ")
        if damage:
            node.problem = NODE_DECLARATION(damage[0], fix="convert the model again")
        return node

    def _union(self, owner: Table, field: int, union: str) -> Options | None:
        """The table of a union field. One that cannot be read keeps its name, with no fields."""
        kind, position = owner.scalar(field, "<B"), owner.target(field + 1)
        if not kind or not position:
            return None
        name = schema.enum_names(union).get(kind)
        if name is None:
            return Options(f"unknown table {kind}")
        try:
            self._check(table := Table(self._file, position), name)
            key = name, table.content()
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

    def _signature(self, table: Table) -> Signature:
        inputs, outputs = (
            {entry.text(0): entry.scalar(1, "<I") for entry in self._tables(table, i, "TensorMap")}
            for i in (0, 1)
        )
        return Signature(table.text(2), table.scalar(4, "<I"), inputs, outputs)


def _type(table: Table) -> str:
    code = table.scalar(1, "<b")
    return schema.TYPE_NAMES.get(code) or f"type {code}"


def _opcode(table: Table) -> tuple[str, bool, int]:
    # Old files fill only the first field, and some new ones only the second.
    code = max(table.scalar(0, "<b"), table.scalar(3, "<i"))
    name = schema.enum_names("BuiltinOperator").get(code, f"BUILTIN_{code}")
    is_custom = name == "CUSTOM"
    return table.text(1) if is_custom else name, is_custom, table.scalar(2, "<i", 1)
