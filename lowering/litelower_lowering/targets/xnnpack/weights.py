"""Hand XNNPACK float16 and sparse weights as the file stores them.

It packs float16 filters without a float32 copy, and tries its sparse kernels only on weights that
come from DENSIFY.
"""

from __future__ import annotations

from dataclasses import replace

from litelower_lowering.analysis.export import Spec, new_value
from litelower_lowering.analysis.producers import Producers
from litelower_lowering.ir.values import Value, declare

_FILTERED = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})


def keep_compressed(spec: Spec, producers: Producers) -> list[Spec]:
    """`spec`, after the folded nodes that expand its filter where XNNPACK gains from them."""
    if spec.op not in _FILTERED or spec.input(1).type != "float32":
        return [spec]
    weights = spec.input(1)
    expansion = _expansion(weights.index, producers) if weights.is_constant else []
    if not expansion:
        return [spec]
    inputs = (spec.inputs[0], expansion[-1].outputs[0], *spec.inputs[2:])
    return [*expansion, replace(spec, inputs=inputs)]


def _expansion(tensor: int, producers: Producers) -> list[Spec]:
    node, graph = producers.of(tensor), producers.graph
    if node is None or node.is_custom or node.op not in ("DEQUANTIZE", "DENSIFY"):
        return []
    index = node.inputs[0]
    stored = graph.tensors[index]
    if stored.type not in ("float16", "float32") or index in graph.inputs:
        return []
    source: Value
    if stored.data is not None and (stored.sparsity is None) == (node.op == "DEQUANTIZE"):
        earlier, source = [], declare(producers.subgraph, index, graph.tensors)
    elif node.op == "DEQUANTIZE" and (earlier := _expansion(index, producers)):
        source = earlier[-1].outputs[0]
    else:
        return []
    expanded = new_value(source.shape, graph.tensors[tensor].type)
    return [*earlier, Spec(node.op, (source,), (expanded,))]
