"""A model as its file states it. Nothing here has been validated."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from litelower_models.diagnostics import Diagnostic

Array = NDArray[Any]
Shape = tuple[int, ...]

ABSENT = -1  # the tensor index of an optional input that is left out


@dataclass(slots=True)
class Options:
    """A schema table by name, such as "Conv2DOptions", with its fields in snake case."""

    table: str
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Quantization:
    scales: Array
    zero_points: Array
    axis: int = 0
    minimum: Array | None = None
    maximum: Array | None = None
    details: Options | None = None  # blockwise and other schemes


@dataclass(slots=True, eq=False)
class SparseDimension:
    """Dense, with `size` entries, or compressed, with `segments` and `indices`."""

    size: int = 0
    segments: Array | None = None
    indices: Array | None = None


@dataclass(slots=True, eq=False)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    dimensions: tuple[SparseDimension, ...]


@dataclass(slots=True, eq=False)
class Tensor:
    name: str
    type: str  # the schema's name in lower case: "float32", "int4", "string"
    shape: Shape
    data: Array | None = None  # stored bytes as uint8, a view of the file
    quantization: Quantization | None = None
    shape_signature: Shape | None = None
    has_rank: bool = False
    is_variable: bool = False
    sparsity: Sparsity | None = None
    variants: tuple[Tensor, ...] = ()  # the type and shape of what a variant tensor holds
    problem: Diagnostic | None = None  # why it could not be read whole; the tensor is the subject


@dataclass(slots=True, eq=False)
class Node:
    op: str  # a builtin's name, or a custom operator's own
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Options | None = None
    is_custom: bool = False
    custom_options: bytes = b""
    intermediates: tuple[int, ...] = ()
    version: int = 1
    mutating_inputs: tuple[bool, ...] = ()  # a remark of the converter's, which no kernel reads
    debug_index: int = ABSENT  # into the "debug_metadata" entry
    problem: Diagnostic | None = None  # why it could not be read whole


@dataclass(slots=True, eq=False)
class Subgraph:
    tensors: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    name: str = ""
    debug_index: int = ABSENT


@dataclass(slots=True)
class Signature:
    key: str
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(slots=True, eq=False)
class Model:
    subgraphs: list[Subgraph] = field(default_factory=list)
    signatures: list[Signature] = field(default_factory=list)
    metadata: dict[str, Array] = field(default_factory=dict)
    description: str = ""
    source: memoryview | None = None  # the whole file, if that alone makes this model
    file: memoryview | None = None  # the .tflite file, with anything appended to the flatbuffer
    weight_files: tuple[Path, ...] = ()  # the other files that its constants were read from
    unnamed_metadata: tuple[Array, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()  # of what could not be read outside tensors and nodes

    def stored_bytes(self) -> int:
        """The size of its constants as they are stored."""
        buffers = (tensor.data for graph in self.subgraphs for tensor in graph.tensors)
        total = sum({id(data): data.size for data in buffers if data is not None}.values())
        return total if self.source is None else min(total, len(self.source))


def fits(shape: Shape, pattern: Shape) -> bool:
    """In a pattern, -1 stands for any size."""
    return len(shape) == len(pattern) and all(
        fixed in (-1, size) for fixed, size in zip(pattern, shape, strict=True)
    )
