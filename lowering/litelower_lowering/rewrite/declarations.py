"""Repair the faults that have one meaning: declared shapes, and indices that count from the end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from litelower_lowering.analysis.entries import Resizes, analyse
from litelower_lowering.analysis.export import new_value
from litelower_lowering.analysis.validation import OUTPUT_SHAPE
from litelower_lowering.ir.definition import operators
from litelower_lowering.ops.common.checks import INDEX_RANGE
from litelower_lowering.rewrite.editing import Change, add_named, change_at, copy_model
from litelower_models.diagnostics import ModelError, brackets
from litelower_models.graph import Model


def wrap_indices(
    model: Model, resizes: Resizes, is_open: Callable[[int], bool], changes: list[Change]
) -> Model:
    """A copy whose constant negative indices count from the front. LiteRT refuses them."""
    result, done = copy_model(model), set[tuple[int, int]]()
    entries = analyse(model, resizes, resizes).entries.values()
    for entry, step in ((each, step) for each in entries for step in each.all_steps()):
        is_stray = any(finding.code == INDEX_RANGE.name for finding in step.diagnostics)
        if step.name not in ("GATHER", "GATHER_ND") or not is_stray:
            continue
        data, positions = step.operands
        is_single = step.name == "GATHER"
        axes = [step.options["axis"]] if is_single else list(range(positions.shape[-1]))
        sizes, found = np.take(data.shape, axes), positions.array
        signature = data.tensor.shape_signature
        may_vary = is_open(entry.index) and signature and -1 in np.take(signature, axes)
        if may_vary or (step.subgraph, step.index) in done:
            continue
        done.add((step.subgraph, step.index))
        wrapped = np.where((-sizes <= found) & (found < 0), found + sizes, found)
        wrapped = wrapped.astype(positions.dtype).reshape(positions.shape)
        graph = result.subgraphs[step.subgraph]
        stored = new_value(positions.shape, positions.type, source=wrapped)
        graph.nodes[step.index].inputs = (data.index, add_named(graph, stored, step.label))
        changes.append(change_at(step, "repair", "its negative indices now count from the front"))
    return result


def repair_declarations(
    model: Model, resizes: Resizes, refusal: ModelError, changes: list[Change]
) -> Model:
    """A copy of a model that met `refusal`. Raises ModelError if it has other faults."""
    disputes = [error for error in refusal.diagnostics if error.code == OUTPUT_SHAPE.name]
    if not disputes:
        raise refusal
    entries = analyse(_with_open_outputs(model), resizes, resizes).entries.values()
    if errors := [error for entry in entries for error in entry.errors()]:
        unrepaired = [replace(error, fix=None) for error in disputes]
        raise ModelError(dict.fromkeys([*unrepaired, *errors])) from None
    result = copy_model(model)
    for step in (step for entry in entries for step in entry.all_steps() if step.op):
        for value in (v for v in step.outputs if not v.dynamic and not v.resized):
            tensor = result.subgraphs[step.subgraph].tensors[value.index]
            is_static = -1 not in (tensor.shape_signature or ())
            if is_static and (tensor.shape or tensor.has_rank) and tensor.shape != value.shape:
                shapes = f"{brackets(tensor.shape)} became {brackets(value.shape)}"
                changes.append(change_at(step, "repair", f"the declared shape {shapes}"))
                tensor.shape, tensor.shape_signature, tensor.has_rank = value.shape, None, True
    return result


def _with_open_outputs(model: Model) -> Model:
    """An open declaration is only a hint, so inference runs through the whole model at once."""
    result = copy_model(model)
    for graph in result.subgraphs:
        defined = (node for node in graph.nodes if (node.op, node.is_custom) in operators())
        for index in (i for node in defined for i in node.outputs if 0 <= i < len(graph.tensors)):
            tensor = graph.tensors[index]
            tensor.shape_signature = (-1,) * max(len(tensor.shape), 1)
    return result
