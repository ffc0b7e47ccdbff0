"""A model without its final choices, whose indices are no measure of how close two results are."""

from __future__ import annotations

from dataclasses import replace

from litelower_models.graph import Model, Subgraph, Tensor

_CHOICES = ("ARG_MAX", "ARG_MIN", "TOPK_V2")
_THRESHOLDS = ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
_CARRIERS = ("CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "RESIZE_NEAREST_NEIGHBOR")


def before_choices(model: Model) -> Model:
    """Each output of indices or flags gives way to the scores that they were chosen by.

    Outputs keep their places and signatures. A model that has none is returned as it is.
    """
    entries = {0, *(signature.subgraph for signature in model.signatures)}
    scores = {
        (number, index): found
        for number in entries
        for index in model.subgraphs[number].outputs
        if (found := _scores_behind(model.subgraphs[number], index)) is not None
    }
    if not scores:
        return model
    subgraphs = [
        replace(graph, outputs=tuple(scores.get((number, i), i) for i in graph.outputs))
        for number, graph in enumerate(model.subgraphs)
    ]
    signatures = [
        replace(s, outputs={name: scores.get((s.subgraph, i), i) for name, i in s.outputs.items()})
        for s in model.signatures
    ]
    return replace(model, subgraphs=subgraphs, signatures=signatures, source=None)


def _scores_behind(graph: Subgraph, index: int) -> int | None:
    for node in reversed(graph.nodes):
        if index not in node.outputs:
            continue
        if _is_real(graph.tensors[index]) or not node.inputs:
            return None
        index = node.inputs[0]
        is_threshold = node.op in _THRESHOLDS and _is_one_number(graph.tensors[node.inputs[1]])
        if node.op in _CHOICES or is_threshold:
            return index if _is_real(graph.tensors[index]) else None
        if node.op not in _CARRIERS:
            return None
    return None


def _is_one_number(tensor: Tensor) -> bool:
    return all(size == 1 for size in tensor.shape)


def _is_real(tensor: Tensor) -> bool:
    grid = tensor.quantization
    return tensor.type.startswith("float") or bool(grid and grid.scales.any())
