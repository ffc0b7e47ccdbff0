"""Give a quantized model the types of inputs and outputs that its user wants."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litelower.tools.convert.quantize.baseline import Baseline
from litelower.tools.convert.quantize.mechanics import with_signatures_of
from litelower_lowering.rewrite.editing import copy_model
from litelower_lowering.targets.versions import needed_version
from litelower_models.format.storage import integer_range
from litelower_models.graph import ABSENT, Model, Node, Quantization, Subgraph, Tensor

IO_TYPES = ("float32", "int8", "uint8", "int16")


def with_interface(model: Model, baseline: Baseline, io_type: str | None) -> Model:
    """`model` has float inputs and outputs. Without `io_type`, each gets that of its layer."""
    result = copy_model(model)
    for number, entry in baseline.entries.items():
        graph, source = result.subgraphs[number], baseline.model.subgraphs[number]
        if io_type != "float32":
            graph.inputs = tuple(
                _input(graph, index, io_type, entry.extremes.range(index)) for index in graph.inputs
            )
            graph.outputs = tuple(
                _output(graph, index, io_type, entry.extremes.range(original))
                for index, original in zip(graph.outputs, source.outputs, strict=True)
            )
        pairs = zip((*graph.inputs, *graph.outputs), (*source.inputs, *source.outputs), strict=True)
        for index, original in pairs:
            name = source.tensors[original].name
            if index != original:
                graph.tensors[original].name = f"{name}/{graph.tensors[original].type}"
            graph.tensors[index].name = name
        for node in graph.nodes:
            node.version = max(node.version, needed_version(node, graph.tensors))
        _drop_unused_tensors(graph)
    return with_signatures_of(model, result)


def _input(graph: Subgraph, index: int, io_type: str | None, seen: tuple[float, float]) -> int:
    readers = [node for node in graph.nodes if index in node.inputs]
    rounders = [node for node in readers if node.op == "QUANTIZE"]
    needs_floats = len(rounders) < len(readers) or index in graph.outputs
    if graph.tensors[index].type != "float32" or (not io_type and (needs_floats or not readers)):
        return index
    forms = {graph.tensors[node.outputs[0]].type: node for node in rounders}
    wanted = io_type or ("int16" if "int16" in forms else "int8")
    if wanted in forms:
        stored = forms[wanted].outputs[0]
        graph.nodes.remove(forms[wanted])
    else:
        stored = _add_stored(graph, index, wanted, seen)
    for node in rounders:
        node.inputs = (stored,)
    if needs_floats:
        graph.nodes.insert(0, Node("DEQUANTIZE", (stored,), (index,)))
    return stored


def _output(graph: Subgraph, index: int, io_type: str | None, seen: tuple[float, float]) -> int:
    writer = next((node for node in graph.nodes if index in node.outputs), None)
    if graph.tensors[index].type != "float32":
        return index
    if writer and writer.op == "DEQUANTIZE" and graph.tensors[writer.inputs[0]].data is None:
        if not any(index in node.inputs for node in graph.nodes) and graph.outputs.count(index) < 2:
            graph.nodes.remove(writer)
        index = writer.inputs[0]
    if io_type in (None, graph.tensors[index].type) or seen == (0, 0):  # as after a suppression
        return index
    assert io_type
    graph.nodes.append(Node("QUANTIZE", (index,), (_add_stored(graph, index, io_type, seen),)))
    return graph.nodes[-1].outputs[0]


def _add_stored(graph: Subgraph, like: int, type: str, seen: tuple[float, float]) -> int:
    tensor, (least, most) = graph.tensors[like], integer_range(type)
    low, high = min(seen[0], 0), max(seen[1], 0)
    if type == "uint8" and tensor.type == "int8" and tensor.quantization:  # the same steps
        scale, zero = tensor.quantization.scales[0], tensor.quantization.zero_points[0] + 128
    elif type == "int16":
        scale, zero = max(-low, high) / most or 1, 0
    else:
        scale = (high - low) / (most - least) or 1
        zero = round(least - low / scale)
    grid = Quantization(np.array([scale], np.float32), np.array([zero], np.int64))
    graph.tensors.append(replace(tensor, type=type, quantization=grid, data=None))
    return len(graph.tensors) - 1


def _drop_unused_tensors(graph: Subgraph) -> None:
    """Or tools that list tensors would find floats in an integer model."""
    used = {*graph.inputs, *graph.outputs}
    used.update(i for node in graph.nodes for i in (*node.inputs, *node.outputs))
    used.update(i for node in graph.nodes for i in node.intermediates)
    used.update(
        i for index in list(used - {ABSENT}) for i in _tables(graph.tensors[index]).values()
    )
    kept = sorted(used - {ABSENT})
    moved = {ABSENT: ABSENT} | {old: new for new, old in enumerate(kept)}

    def renumbered(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(moved[index] for index in indices)

    graph.tensors = [graph.tensors[index] for index in kept]
    graph.inputs, graph.outputs = renumbered(graph.inputs), renumbered(graph.outputs)
    for node in graph.nodes:
        node.inputs, node.outputs = renumbered(node.inputs), renumbered(node.outputs)
        node.intermediates = renumbered(node.intermediates)
    for tensor in graph.tensors:
        if (grid := tensor.quantization) and grid.details:
            fields = grid.details.fields | {key: moved[i] for key, i in _tables(tensor).items()}
            tensor.quantization = replace(grid, details=replace(grid.details, fields=fields))


def _tables(tensor: Tensor) -> dict[str, int]:
    """The tensors that hold the scales and zero points of its blocks."""
    details = tensor.quantization.details if tensor.quantization else None
    return {key: details.fields[key] for key in ("scales", "zero_points")} if details else {}
