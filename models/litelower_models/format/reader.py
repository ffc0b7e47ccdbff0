"""Read a .tflite file. Weights stay where they are in its bytes."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from litelower_models.diagnostics import Code, Diagnostic, ModelError
from litelower_models.format import schema
from litelower_models.format.bundle import MAGIC, Bundle, BundledWeights
from litelower_models.format.calls import check_calls, check_node_count
from litelower_models.format.external import WeightFiles, whole_file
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

_HEAD = 256
_LARGEST_PADDING = 2**16  # before a buffer that is stored after the flatbuffer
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
_SPARSE_VECTORS: dict[int, tuple[str, type[np.generic]]] = {
    1: ("Int32Vector", np.int32),
    2: ("Uint16Vector", np.uint16),
    3: ("Uint8Vector", np.uint8),
}


def read_model(source: ModelSource, *, mapped: bool = False) -> Model:
    """Read a path or bytes. Raises OSError for a missing file and ModelError for a bad one.

    Weights are views of one buffer for each file. With `mapped` that is the file itself, so they
    are read only if they are used, and the model must not outlive a change to the file.

    A .litertlm bundle gives its main model, and `chat.litertlm#embedder` another by its role.
    """
    if isinstance(source, Model):
        return source
    view, path, role = _content(source, mapped)
    if view[: len(MAGIC)] == MAGIC:
        with _damage_reported(view):
            return read_bundled_model(Bundle(view), role)
    if role is not None:
        raise ValueError(f"{path} is not a .litertlm bundle, so it has no model {role!r}")
    with _damage_reported(view):
        return _Reader(view, WeightFiles(path, mapped)).model()


def read_with_bundle(source: ModelSource) -> tuple[Model, Bundle | None]:
    """As `read_model`, with the bundle that holds the model if there is one."""
    if isinstance(source, Model) or not is_bundle(source):
        return read_model(source), None
    view, _, role = _content(source, mapped=False)
    with _damage_reported(view):
        bundle = Bundle(view)
        return read_bundled_model(bundle, role), bundle


def read_bundled_model(bundle: Bundle, role: str | None = None) -> Model:
    view, weights = bundle.model(role)
    _check_format(bytes(view[:_HEAD]))
    files = WeightFiles(None, mapped=False) if weights is None else BundledWeights(weights)
    with _damage_reported(view):
        model = _Reader(view, files).model()
    if weights is not None:
        model.source = None
    return model


def is_bundle(source: ModelSource) -> bool:
    """Whether it is a bundle, which LiteRT's own interpreter cannot open. A pipe is not read."""
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(path := split_role(source)[0]):
            return False
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    return isinstance(source, bytes | bytearray | memoryview) and source[: len(MAGIC)] == MAGIC


def split_role(path: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The file that a path names, and what follows `#` if that is no part of the file's name."""
    whole = os.fsdecode(path)
    file, _, role = whole.rpartition("#")
    return (file, role) if os.path.isfile(file) and not os.path.exists(whole) else (whole, None)


def _content(source: ModelSource, mapped: bool) -> tuple[memoryview, Path | None, str | None]:
    if isinstance(source, str | os.PathLike):
        path, role = split_role(source)
        return _open(path, mapped), Path(path), role
    if not isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(f"a model is a path or bytes, not {type(source).__name__}")
    view = memoryview(bytes(source))
    _check_format(bytes(view[:_HEAD]))
    return view, None, None


@contextmanager
def _damage_reported(view: memoryview) -> Iterator[None]:
    try:
        yield
    except (DamagedError, struct.error) as error:
        cause = error if isinstance(error, DamagedError) else "a table lies past its end"
        message = f"the file ({len(view)} bytes) is truncated or damaged: {cause}"
        raise ModelError([DAMAGED_FILE(message)]) from None


def _check_format(head: bytes) -> None:
    if head[4:8] != schema.FILE_IDENTIFIER and not head.startswith(MAGIC):
        causes = (cause for matches, cause in _FOREIGN if matches(head))
        unknown = "this is not a .tflite model: it lacks the TFL3 identifier"
        raise ModelError([NOT_TFLITE(next(causes, unknown))])


def _open(path: str | os.PathLike[str], mapped: bool) -> memoryview:
    with open(path, "rb") as file:
        _check_format(head := file.read(_HEAD))
        if not file.seekable():  # a pipe
            return memoryview(head + file.read())
        return whole_file(file, mapped)


class _Reader:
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
