"""A tensor or a node as the dictionaries of LiteRT's Interpreter describe it."""

from __future__ import annotations

from typing import Any

import numpy as np

from litelower_models.format import storage
from litelower_models.graph import ABSENT, Shape, Sparsity, Subgraph, Tensor


def tensor_details(
    graph: Subgraph, index: int, shape: Shape, *, compress_zero_points: bool = False
) -> dict[str, Any]:
    tensor = graph.tensors[index]
    parameters = _quantization_parameters(graph, tensor)
    scales, zero_points = parameters["scales"], parameters["zero_points"]
    is_per_tensor = scales.size == zero_points.size == 1
    if compress_zero_points and (zero_points == zero_points[:1]).all():
        parameters["zero_points"] = zero_points[:1]
    return {
        "name": tensor.name,
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(tensor.shape_signature or shape, np.int32),
        "dtype": _scalar_type(tensor),
        "quantization": (scales.item(), zero_points.item()) if is_per_tensor else (0.0, 0),
        "quantization_parameters": parameters,
        "sparsity_parameters": _sparsity_parameters(tensor.sparsity) if tensor.sparsity else {},
    }


def node_details(graph: Subgraph, index: int) -> dict[str, Any]:
    node = graph.nodes[index]
    return {
        "index": index,
        "op_name": node.op,
        "inputs": np.array(node.inputs, np.int32),
        "outputs": np.array(node.outputs, np.int32),
        "operand_types": [_scalar_type(graph.tensors[i]) for i in node.inputs if i != ABSENT],
        "result_types": [_scalar_type(graph.tensors[i]) for i in node.outputs],
    }


def _scalar_type(tensor: Tensor) -> type[np.generic]:
    special = {"string": np.bytes_, "resource": np.object_}
    return special.get(tensor.type) or storage.dtype_of(tensor.type).type


def _quantization_parameters(graph: Subgraph, tensor: Tensor) -> dict[str, Any]:
    scales, zero_points = np.empty(0, np.float32), np.empty(0, np.int32)
    axis = block = 0
    declared = tensor.quantization
    if declared and declared.details and declared.details.table == "BlockwiseQuantization":
        fields = declared.details.fields
        scales = storage.decode(graph.tensors[fields["scales"]]).flatten()
        if fields["zero_points"] != ABSENT:
            zero_points = storage.decode(graph.tensors[fields["zero_points"]]).flatten()
        axis, block = declared.axis, fields["block_size"]
    elif declared and declared.scales.size:
        scales, zero_points, axis = declared.scales.copy(), declared.zero_points, declared.axis
    return {
        "scales": scales,
        "zero_points": zero_points.astype(np.int32),
        "quantized_dimension": axis,
        "block_size": block,
    }


def _sparsity_parameters(sparsity: Sparsity) -> dict[str, Any]:
    parameters: dict[str, Any] = {"traversal_order": np.array(sparsity.traversal_order, np.int32)}
    if sparsity.block_map:
        parameters["block_map"] = np.array(sparsity.block_map, np.int32)
    parameters["dim_metadata"] = [
        {"format": 0, "dense_size": level.size}
        if level.segments is None or level.indices is None
        else {
            "format": 1,
            "array_segments": level.segments.astype(np.int32),
            "array_indices": level.indices.astype(np.int32),
        }
        for level in sparsity.dimensions
    ]
    return parameters
