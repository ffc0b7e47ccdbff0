"""A model whose quantized nodes compute in float32: the yardstick for what rounding costs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from litelower.tools.media.encoding import to_real
from litelower_lowering.ir.definition import QUANTIZED
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ops.common.contraction import real_weights
from litelower_lowering.rewrite.editing import copy_model
from litelower_models.format import storage
from litelower_models.graph import Model, Tensor


def is_dynamic_range(step: Step) -> bool:
    """Whether it has quantized weights between float tensors."""
    return (
        any(value.quant and value.is_constant for value in step.operands)
        and any(value.dtype.kind == "f" for value in step.operands)
        and all(value.dtype.kind == "f" for value in step.outputs)
    )


def float_twin(model: Model, steps: Iterable[Step]) -> Model:
    """`model` with each quantized tensor of `steps` as float32. It shares all else with `model`.

    Integers of a quantized type that have no scale stand for themselves.
    The twin is ill-formed if another node needs such a tensor as it was, or if one of `steps` has
    no float form, as QUANTIZE has none.
    """
    subgraphs = [replace(graph, tensors=list(graph.tensors)) for graph in model.subgraphs]
    for step in steps:
        for value in (v for v in (*step.operands, *step.outputs) if v.quant or v.type in QUANTIZED):
            twin = replace(value.tensor, type="float32", quantization=None, sparsity=None)
            if value.is_constant and value.tensor.data is not None:
                stored, is_weight = value.array, is_dynamic_range(step)
                real = real_weights(value, stored) if is_weight else to_real(stored, value)
                twin.data = storage.encode(real, "float32")
            subgraphs[value.subgraph].tensors[value.index] = twin
    return replace(model, subgraphs=subgraphs, source=None)


def with_plain_weights(model: Model, graphs: Iterable[Graph]) -> Model:
    """`model` with float32 constants in place of those that DEQUANTIZE or DENSIFY expand.

    Its nodes must lie where those of `graphs` do. Tensors keep their indices.
    """
    result = copy_model(model)
    for graph in {graph.index: graph for graph in graphs}.values():
        subgraph = result.subgraphs[graph.index]
        expanders = [
            step
            for step in graph.steps
            if step.name in ("DEQUANTIZE", "DENSIFY")
            and step.verdict == "folded"
            and step.output not in graph.outputs
        ]
        for step in expanders:
            data = storage.encode(step.output.array, step.output.type)
            subgraph.tensors[step.output.index].data = data
        baked = {step.output.index for step in expanders}
        dropped = {step.index for step in expanders}
        subgraph.nodes = [node for i, node in enumerate(subgraph.nodes) if i not in dropped]
        read = {*subgraph.outputs, *(index for node in subgraph.nodes for index in node.inputs)}
        for value in (step.input() for step in expanders if step.input().index not in read):
            if value.tensor.data is not None or value.index in baked:
                subgraph.tensors[value.index] = Tensor(value.tensor.name, "int8", (0,))
    return result
