"""Serialise a model as a .tflite file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np

from litelower_models.diagnostics import Diagnostic, ModelError
from litelower_models.format import schema
from litelower_models.format.tables import UNKNOWN_FIELD, UPGRADE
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

_generated: Any = schema.generated  # type: ignore[attr-defined]
_ALIGNMENT = 16
_LARGEST_INLINE = 2**31 - 2**27  # a flatbuffer ends at 2 GiB
_LAST_SHORT_OPCODE = 127
_SPARSE_VECTORS = {"int32": "Int32Vector", "uint16": "Uint16Vector", "uint8": "Uint8Vector"}


def write_model(model: Model, *, buffers_by_offset: bool = False) -> bytes:
    """The file's bytes. Buffers follow the flatbuffer when asked, or when they cannot fit in it.

    Raises ModelError if a part of the model could not be read, and so would be lost.
    """
    return b"".join(model_pieces(model, buffers_by_offset=buffers_by_offset))


def file_content(model: Model) -> bytes:
    """One .tflite file with all of the model: its own, if it has one."""
    return write_model(model) if model.source is None else model.source.tobytes()


def model_pieces(model: Model, *, buffers_by_offset: bool = False) -> list[bytes | memoryview]:
    """`write_model` in parts. A buffer that follows the flatbuffer is a view, and is not read."""
    if loss := next(_losses(model), None):
        raise ModelError([loss])
    writer = _Writer()
    root = writer.model(model)
    total = sum(data.size for data in writer.buffers)
    if not buffers_by_offset and total < _LARGEST_INLINE:
        root.buffers += [_InlineBuffer(data) for data in writer.buffers]
        return [_finish(root, total)]
    stored = [_generated.BufferT(offset=1, size=data.size) for data in writer.buffers]
    root.buffers += stored
    end = len(_finish(root, 0))  # the real offsets take the same room as the placeholders
    pieces: list[bytes | memoryview] = []
    for buffer, data in zip(stored, writer.buffers, strict=True):
        gap = -end % _ALIGNMENT
        buffer.offset = end + gap
        pieces += [bytes(gap), data.data]
        end += gap + data.size
    return [_finish(root, 0), *pieces]


def _losses(model: Model) -> Iterator[Diagnostic]:
    for warning in model.warnings:
        yield UNKNOWN_FIELD(f"{warning.message} and would be lost", fix=warning.fix)
    for number, graph in enumerate(model.subgraphs):
        for index, tensor in enumerate(graph.tensors):
            details = tensor.quantization.details if tensor.quantization else None
            if problem := tensor.problem or _lost_table(details, ""):
                message = f'tensor {index} "{tensor.name}" {problem.message}'
                yield replace(problem, message=message, subgraph=number, tensor=index)
        for index, node in enumerate(graph.nodes):
            if problem := node.problem or _lost_table(node.options, "it "):
                yield replace(problem, subgraph=number, node=index, op=node.op)


def _lost_table(options: Options | None, subject: str) -> Diagnostic | None:
    if options is None or not options.table.startswith("unknown "):
        return None
    return UNKNOWN_FIELD(f"{subject}has the {options.table}, which would be lost", fix=UPGRADE)


def _finish(root: Any, size_hint: int) -> bytes:
    builder = flatbuffers.Builder(size_hint + 2**16)
    builder.Finish(root.Pack(builder), file_identifier=schema.FILE_IDENTIFIER)
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


class _InlineBuffer:
    """Packs like the generated BufferT, which does not align its data."""

    def __init__(self, data: Array) -> None:
        self._data = data

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, self._data.size)
        vector = builder.CreateNumpyVector(self._data)
        _generated.BufferStart(builder)
        _generated.BufferAddData(builder, vector)
        return _generated.BufferEnd(builder)


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[Array] = []
        self._buffer_indices: dict[int, int] = {}
        self._opcodes: dict[tuple[str, bool, int], int] = {}

    def model(self, model: Model) -> Any:
        subgraphs = [self._subgraph(subgraph) for subgraph in model.subgraphs]
        return _generated.ModelT(
            version=schema.SCHEMA_VERSION,
            operatorCodes=[_opcode(*key) for key in self._opcodes],
            subgraphs=subgraphs,
            description=model.description,
            buffers=[_generated.BufferT()],
            metadata=[
                _generated.MetadataT(name=name, buffer=self._buffer(data))
                for name, data in model.metadata.items()
            ],
            metadataBuffer=[self._buffer(data) for data in model.unnamed_metadata] or None,
            signatureDefs=[_signature(signature) for signature in model.signatures],
        )

    def _buffer(self, data: Array | None) -> int:
        if data is None or not data.size:
            return 0
        if id(data) not in self._buffer_indices:  # tensors that shared a buffer still do
            self.buffers.append(data)
            self._buffer_indices[id(data)] = len(self.buffers)
        return self._buffer_indices[id(data)]

    def _subgraph(self, subgraph: Subgraph) -> Any:
        return _generated.SubGraphT(
            tensors=[self._tensor(tensor) for tensor in subgraph.tensors],
            inputs=subgraph.inputs,
            outputs=subgraph.outputs,
            operators=[self._node(node) for node in subgraph.nodes],
            name=subgraph.name or None,
            debugMetadataIndex=subgraph.debug_index,
        )

    def _tensor(self, tensor: Tensor) -> Any:
        return _generated.TensorT(
            shape=tensor.shape,
            type=_type(tensor),
            buffer=self._buffer(tensor.data),
            name=tensor.name,
            quantization=tensor.quantization and _quantization(tensor.quantization),
            isVariable=tensor.is_variable,
            sparsity=tensor.sparsity and _sparsity(tensor.sparsity),
            shapeSignature=tensor.shape_signature,
            hasRank=tensor.has_rank,
            variantTensors=[
                _generated.VariantSubTypeT(
                    shape=each.shape, type=_type(each), hasRank=each.has_rank
                )
                for each in tensor.variants
            ]
            or None,
        )

    def _node(self, node: Node) -> Any:
        key = (node.op, node.is_custom, node.version)
        packed = _generated.OperatorT(
            opcodeIndex=self._opcodes.setdefault(key, len(self._opcodes)),
            inputs=node.inputs,
            outputs=node.outputs,
            customOptions=np.frombuffer(node.custom_options, np.uint8)
            if node.custom_options
            else None,
            intermediates=node.intermediates or None,
            mutatingVariableInputs=node.mutating_inputs or None,
            debugMetadataIndex=node.debug_index,
        )
        packed.builtinOptionsType, packed.builtinOptions = _union("BuiltinOptions", node.options)
        packed.builtinOptions2Type, packed.builtinOptions2 = _union("BuiltinOptions2", node.options)
        return packed


def _type(tensor: Tensor) -> int:
    code = schema.TYPE_CODES.get(tensor.type)
    return int(tensor.type.removeprefix("type ")) if code is None else code


def _union(union: str, options: Options | None) -> tuple[int, Any]:
    kind = options and schema.enum_values(union).get(options.table)
    return (kind, schema.pack_options(options)) if options and kind else (0, None)


def _opcode(op: str, is_custom: bool, version: int) -> Any:
    code = schema.enum_values("BuiltinOperator").get("CUSTOM" if is_custom else op)
    code = int(op.removeprefix("BUILTIN_")) if code is None else code
    return _generated.OperatorCodeT(
        deprecatedBuiltinCode=min(code, _LAST_SHORT_OPCODE),
        customCode=op if is_custom else None,
        version=version,
        builtinCode=code,
    )


def _quantization(quantization: Quantization) -> Any:
    kind, details = _union("QuantizationDetails", quantization.details)
    scales, zero_points = quantization.scales, quantization.zero_points
    return _generated.QuantizationParametersT(
        min=quantization.minimum,
        max=quantization.maximum,
        scale=scales.astype(np.float32) if scales.size else None,
        zeroPoint=zero_points.astype(np.int64) if zero_points.size else None,
        detailsType=kind,
        details=details,
        quantizedDimension=quantization.axis,
    )


def _sparsity(sparsity: Sparsity) -> Any:
    return _generated.SparsityParametersT(
        traversalOrder=sparsity.traversal_order,
        blockMap=sparsity.block_map or None,
        dimMetadata=[_sparse_dimension(dimension) for dimension in sparsity.dimensions],
    )


def _sparse_dimension(dimension: SparseDimension) -> Any:
    packed = _generated.DimensionMetadataT(denseSize=dimension.size)
    if dimension.segments is not None and dimension.indices is not None:
        packed.format = _generated.DimensionType.SPARSE_CSR
        packed.arraySegmentsType, packed.arraySegments = _sparse_vector(dimension.segments)
        packed.arrayIndicesType, packed.arrayIndices = _sparse_vector(dimension.indices)
    return packed


def _sparse_vector(values: Array) -> tuple[int, Any]:
    table = _SPARSE_VECTORS[values.dtype.name]
    return _union("SparseIndexVector", Options(table, {"values": values}))


def _signature(signature: Signature) -> Any:
    inputs, outputs = (
        [_generated.TensorMapT(name=name, tensorIndex=index) for name, index in tensors.items()]
        for tensors in (signature.inputs, signature.outputs)
    )
    return _generated.SignatureDefT(
        inputs=inputs, outputs=outputs, signatureKey=signature.key, subgraphIndex=signature.subgraph
    )
