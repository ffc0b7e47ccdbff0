"""Restate what litelower understands, but stock LiteRT refuses or gets wrong."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litelower_lowering.analysis.export import Spec, canonical, indices, new_value, reshape
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.rewrite.editing import Change, Editor
from litelower_lowering.rewrite.sizing import ShapeInvariants
from litelower_lowering.targets.xnnpack.hazards import hazard
from litelower_lowering.targets.xnnpack.rules import HIGHEST_RANK, declined
from litelower_models.diagnostics import brackets
from litelower_models.format.schema import make_options
from litelower_models.graph import Model, Options, Shape, Tensor

_MOST_OPTION_DIMENSIONS = 8


def reshape_to(data: Value, target: Shape, output: Value) -> Spec:
    """With options that say what the tensor says, where they can."""
    fits = len(target) <= _MOST_OPTION_DIMENSIONS
    options = make_options("ReshapeOptions", new_shape=target) if fits else None
    return Spec("RESHAPE", (data, indices(target)), (output,), options)


def repair_reshape(editor: Editor, step: Step, known: ShapeInvariants | None) -> None:
    if step.name != "RESHAPE" or step.definition is None or len(step.operands) < 2:
        return
    (data, shape), options = step.operands, step.node.options
    stated = options and options.fields.get("new_shape", options.table)
    target = shape.ints() if editor.is_stored(shape) else None
    if target is not None:
        is_agreed = not stated or (stated == target and len(target) <= _MOST_OPTION_DIMENSIONS)
        if not is_agreed or shape.type != "int32":
            message = f"the target is {brackets(target)}, in an int32 tensor and in the options"
            editor.replace(step, [reshape_to(data, target, step.output)], "repair", message)
    elif known and (target := _with_wildcard(known.elements(shape))) is not None:
        message = f"the computed target became the constant {brackets(target)}"
        editor.replace(step, [reshape_to(data, target, step.output)], "fold", message)
    elif shape.type != "int32":
        narrow = new_value(shape.shape, "int32")
        specs = [Spec("CAST", (shape,), (narrow,)), Spec("RESHAPE", (data, narrow), step.outputs)]
        editor.replace(step, specs, "repair", "the target is cast to int32, which LiteRT needs")
    elif stated:
        message = "dropped the options, as the target is computed"
        editor.replace(step, [Spec("RESHAPE", step.inputs, step.outputs)], "repair", message)


def _with_wildcard(sizes: list[int | None] | None) -> Shape | None:
    """One size that is not known can be left for Reshape to solve."""
    target = tuple(-1 if size is None else size for size in sizes or ())
    is_solvable = target.count(-1) == 0 or (target.count(-1) == 1 and 0 not in target)
    return target if sizes is not None and is_solvable else None


def repair_product(editor: Editor, step: Step, known: ShapeInvariants) -> None:
    """LiteRT's integer BATCH_MATMUL reads a scale for each column as 0. A dense layer does not."""
    if step.name != "BATCH_MATMUL" or step.verdict != "ready" or step.input().type == "float32":
        return
    data, weights = step.operands
    quant = weights.quant
    if quant is None or quant.axis is None or weights.rank != 2 or not known.is_fixed(weights):
        return
    if step.options["adj_x"] or step.output.type != data.type or weights.type == "int16":
        return
    rows = weights.array if step.options["adj_y"] else weights.array.T
    matrix = new_value(rows.shape, weights.type, replace(quant, axis=0), rows)
    options = make_options("FullyConnectedOptions", keep_num_dims=True)
    layer = Spec("FULLY_CONNECTED", (data, matrix, None), step.outputs, options)
    message = "became FULLY_CONNECTED, as LiteRT gives zeros with a scale for each column"
    editor.replace(step, [layer], "repair", message)


def avoid_hazard(editor: Editor, step: Step, known: ShapeInvariants) -> None:
    """For nodes that XNNPACK claims, and then fails on or gets wrong."""
    if step.verdict != "ready" or step.name not in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        return
    spec = canonical(step)
    reason = None if declined(spec) else hazard(spec, editor.producers)
    if reason is None or not known.is_settled(step) or spec.options is None:
        return
    data, weights, output = step.input(), step.input(1), step.output
    if step.name == "FULLY_CONNECTED" and max(data.rank, output.rank) > HIGHEST_RANK:
        rows = data.size // max(weights.shape[1], 1)
        flat = new_value((rows, weights.shape[1]), data.type, data.quant)
        result = new_value((rows, weights.shape[0]), output.type, output.quant)
        options = Options(spec.options.table, spec.options.fields | {"keep_num_dims": False})
        layer = Spec(step.name, (flat, *spec.inputs[1:]), (result,), options)
        specs = [reshape(data, flat), layer, reshape(result, output)]
    else:
        specs = _shielded(spec)
    editor.replace(step, specs, "repair", f"restated, because {reason}")


def _shielded(spec: Spec) -> list[Spec]:
    """The second operand goes through a node that changes nothing and that XNNPACK leaves."""
    weights = spec.input(1)
    copy = new_value(weights.shape, weights.type, weights.quant)
    guard = Spec("BROADCAST_TO", (weights, indices(weights.shape)), (copy,))
    return [guard, replace(spec, inputs=(spec.inputs[0], copy, *spec.inputs[2:]))]


def repair_tensors(model: Model, changes: list[Change]) -> None:
    for number, subgraph in enumerate(model.subgraphs):
        for index, tensor in enumerate(subgraph.tensors):
            done = _repair_quantization(tensor)
            if tensor.data is not None and (tensor.is_variable or index in subgraph.inputs):
                tensor.data, done = None, "dropped stored values that nothing reads"
            if done:
                changes.append(Change("repair", f'tensor {index} "{tensor.name}": {done}', number))


def _repair_quantization(tensor: Tensor) -> str | None:
    quant = tensor.quantization
    if quant is None or not quant.scales.size:
        return None
    has_one_meaning = len(tensor.shape) == 1 or quant.scales.size == 1
    is_outside = not 0 <= quant.axis < max(len(tensor.shape), 1)
    axis = 0 if is_outside and has_one_meaning else quant.axis
    points = quant.zero_points
    if points.size <= 1:
        points = np.full(quant.scales.size, points.sum(), np.int64)
    if (axis, points.size) == (quant.axis, quant.zero_points.size):
        return None
    tensor.quantization = replace(quant, axis=axis, zero_points=points)
    if axis != quant.axis:
        return f"the quantized dimension {quant.axis} became {axis}"
    return "gave each scale a zero point"
