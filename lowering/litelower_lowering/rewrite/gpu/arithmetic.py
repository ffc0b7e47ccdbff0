"""Restate the nodes that compute, with the same arithmetic on the same elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from litelower_lowering.analysis.export import Spec, canonical, has_block_shape, indices, new_value
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import with_size
from litelower_lowering.ops.reduction import Reduce
from litelower_lowering.rewrite.gpu.draft import Draft, Inexact, around, merged, runs
from litelower_lowering.rewrite.gpu.moves import cut, form, pad, permute, result_like, spread
from litelower_lowering.targets.gpu import hazards
from litelower_lowering.targets.gpu import operators as known
from litelower_lowering.targets.gpu.rules import HIGHEST_RANK
from litelower_models.format.schema import make_options
from litelower_models.graph import Options, Shape

# By the number of a fused activation: its own operator, and the limits that it clamps to.
_CLAMPS = {1: ("RELU", 0, None), 2: ("RELU_N1_TO_1", -1, 1), 3: ("RELU6", 0, 6)}
_SAME, _VALID = 0, 1
_LARGEST_EXACT_HALF = 2048  # of the integers; a phone's GPU computes in float16 by default


def _options(step: Step, **changed: object) -> Options | None:
    options = canonical(step).options
    return options and Options(options.table, options.fields | changed)


def _activated(draft: Draft, step: Step, data: Value) -> Value:
    """Apply the step's fused activation in nodes of its own."""
    if not (activation := step.options["fused_activation_function"]):
        return data
    if activation not in _CLAMPS:
        raise Inexact
    op, *limits = _CLAMPS[activation]
    if data.quant or data.dtype.kind == "f":
        return draft.node(op, [data], data.shape, data)
    for op, limit in zip(("MAXIMUM", "MINIMUM"), limits, strict=True):
        if limit is not None:
            data = draft.node(op, (data, draft.constant(limit, data)), data.shape, data)
    return data


def _in_step(draft: Draft, values: Sequence[Value], whole: Shape) -> tuple[list[Value], Shape]:
    """Values that broadcast to `whole`, all at one rank that the GPU has, and `whole` at it."""
    shapes = [(1,) * (len(whole) - value.rank) + value.shape for value in values]
    if len(whole) > HIGHEST_RANK:
        groups = runs(
            whole, [tuple(size == 1 for size in sizes) for sizes in zip(*shapes, strict=True)]
        )
        if len(groups) > HIGHEST_RANK:  # they alternate too often, so one is spelled out
            values = [v if v.size == 1 else spread(draft, v, whole) for v in values]
            return _in_step(draft, values, whole)
        shapes, whole = [merged(shape, groups) for shape in shapes], merged(whole, groups)
    return [
        draft.view(value, () if value.size == 1 and draft.is_stored(value) else shape)
        for value, shape in zip(values, shapes, strict=True)
    ], whole


@form(*known.UNARY, *known.RELUS, *known.BINARY, "CAST", "DEQUANTIZE", "HARD_SWISH", "QUANTIZE")
def _elementwise(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    like = result_like(step)
    if step.name == "CAST" and operands[0].type == like.type:
        return operands
    values, shape = _in_step(draft, operands, step.output.shape)
    if len(values) == 2 and values[0] is values[1] and step.name not in ("ADD", "MUL"):
        raise Inexact
    if step.options.get("fused_activation_function") and like.type == "int32":
        bare = _options(step, fused_activation_function=0)
        return [_activated(draft, step, draft.node(step.name, values, shape, like, bare))]
    if step.name == "LEAKY_RELU" and not 0 <= step.options["alpha"] <= 1:
        if like.type != "float32":
            raise Inexact
        rows = _rows(draft, values[0], shape[-1] if shape else 1)
        slopes = draft.constant(np.full(rows.shape[-1], step.options["alpha"]), rows)
        return [draft.node("PRELU", (rows, slopes), rows.shape, like)]
    options = None if step.name == "CAST" else _options(step)
    return [draft.node(step.name, values, shape, like, options)]


@form("ADD_N")
def _sum_of_several(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    values, shape = _in_step(draft, operands, step.output.shape)
    if step.output.quant:
        raise Inexact
    options = make_options("AddOptions")
    return [reduce(lambda a, b: draft.node("ADD", (a, b), shape, a, options), values)]


@form("SELECT", "SELECT_V2")
def _select(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    (condition, *choices), whole = operands, step.output.shape
    if step.name == "SELECT" and condition.rank == 1:  # it chooses whole rows
        condition = draft.declared(condition, condition.shape + (1,) * (len(whole) - 1))
    choices = [
        v if v.size == 1 and draft.is_stored(v) else spread(draft, v, whole) for v in choices
    ]
    values, shape = _in_step(draft, [condition, *choices], whole)
    return [draft.node("SELECT_V2", values, shape, result_like(step))]


@form("PRELU")
def _prelu(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    data, slope = operands
    if not draft.is_stored(slope) or data.shape != step.output.shape:
        raise Inexact
    slopes = slope.array.reshape((1,) * (data.rank - slope.rank) + slope.shape)
    first = next((axis for axis, size in enumerate(slopes.shape) if size > 1), data.rank - 1)
    row = np.broadcast_to(slopes.reshape(slopes.shape[first:]), data.shape[first:]).ravel()
    rows = draft.view(data, (1, 1, data.size // row.size, row.size))
    return [draft.node("PRELU", (rows, draft.constant(row, slope)), rows.shape, step.output)]


@form(*known.REDUCTIONS)
def _reduction(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    op, data = step.op, operands[0]
    if not isinstance(op, Reduce) or op.requantizes:  # LiteRT's rounding depends on the axes
        raise Inexact
    groups = runs(data.shape, [axis in op.axes for axis in range(data.rank)])
    if len(groups) > HIGHEST_RANK:
        order = [*(axis for axis in range(data.rank) if axis not in op.axes), *op.axes]
        data, axes = (
            draft.view(permute(draft, data, order), (1, 1, step.output.size, op.count)),
            [3],
        )
    else:
        data, first = draft.view(data, merged(data.shape, groups)), HIGHEST_RANK - len(groups)
        axes = [at for at, group in enumerate(groups, first) if group[0] in op.axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(data.shape)]
    options, inputs = make_options("ReducerOptions", keep_dims=True), (data, indices(axes))
    return [draft.node(step.name, inputs, shape, result_like(step), options) if axes else data]


@form("ARG_MAX", "ARG_MIN")
def _extreme(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    data = operands[0]
    axis = step.input(1).ints()[0] % data.rank
    if data.rank > HIGHEST_RANK:
        data, axis = draft.view(data, around(data.shape, axis)), 2
    if step.name == "ARG_MIN":
        if data.type != "float32":
            raise Inexact
        data = draft.node("NEG", [data], data.shape, data)
    options = make_options("ArgMaxOptions", output_type="INT32")
    shape, like = with_size(data.shape, axis), result_like(step)
    return [draft.node("ARG_MAX", (data, indices([axis])), shape, like, options)]


@form("CUMSUM")
def _cumulative_sum(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    if not draft.is_stored(step.input(1)):
        raise Inexact
    data = draft.view(
        operands[0], around(operands[0].shape, step.input(1).ints()[0] % operands[0].rank)
    )
    if data.dtype.kind == "f":
        return [draft.node("CUMSUM", (data, indices(2)), data.shape, data, _options(step))]
    # Counts, as of the tokens before each position, are summed as floats.
    if max(map(abs, draft.bounds(step.output))) > _LARGEST_EXACT_HALF:
        raise Inexact
    floats = draft.node("CAST", [data], data.shape, new_value((), "float32"))
    sums = draft.node("CUMSUM", (floats, indices(2)), data.shape, floats, _options(step))
    return [draft.node("CAST", [sums], data.shape, data)]


def _rows(draft: Draft, data: Value, length: int) -> Value:
    return draft.view(data, (1, 1, data.size // length, length))


@form("TOPK_V2")
def _top(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """Of equal elements the first is chosen, so the padding never is."""
    data = _rows(draft, operands[0], operands[0].shape[-1])
    if data.type != "float32" or not draft.is_stored(step.input(1)):
        raise Inexact
    widths = [(0, 0)] * 3 + [(0, -data.shape[-1] % 4)]
    count = step.outputs[0].shape[-1]
    inputs = (pad(draft, data, widths, draft.constant(-np.inf, data)), indices(count))
    results = tuple(new_value((*data.shape[:3], count), each.type) for each in step.outputs)
    draft.specs.append(Spec(step.name, inputs, results))
    return results


@form("SOFTMAX")
def _softmax(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    data, beta = _rows(draft, operands[0], operands[0].shape[-1]), step.options["beta"]
    if beta != 1:
        if data.type != "float32" or beta <= 0:
            raise Inexact
        inputs = (data, draft.constant(beta, data))
        data = draft.node("MUL", inputs, data.shape, data, make_options("MulOptions"))
    return [draft.node("SOFTMAX", [data], data.shape, step.output, _options(step, beta=1.0))]


@form("LOG_SOFTMAX")
def _log_softmax(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """The steps of LiteRT's own kernel."""
    data = _rows(draft, operands[0], operands[0].shape[-1])
    if data.type != "float32":
        raise Inexact
    column, last = (*data.shape[:3], 1), indices([3])
    kept, plain = make_options("ReducerOptions", keep_dims=True), make_options("SubOptions")
    highest = draft.node("REDUCE_MAX", (data, last), column, data, kept)
    lowered = draft.node("SUB", (data, highest), data.shape, data, plain)
    powers = draft.node("EXP", [lowered], data.shape, data)
    total = draft.node("LOG", [draft.node("SUM", (powers, last), column, data, kept)], column, data)
    return [draft.node("SUB", (lowered, total), data.shape, data, plain)]


@form("FULLY_CONNECTED")
def _dense(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    weights, bias = step.input(1), step.inputs[2]
    if weights.tensor.sparsity or (has_block_shape(weights) and draft.is_stored(weights)):
        weights = new_value(weights.shape, weights.type, weights.quant, weights.source)
    data = _rows(draft, operands[0], weights.shape[1])
    shape, options = (*data.shape[:3], weights.shape[0]), _options(step, keep_num_dims=True)
    if hazards.is_too_wide(data, weights) and weights.shape[0] > hazards.MOST_CHANNELS:
        parts = []
        for start in range(0, weights.shape[0], hazards.MOST_CHANNELS):
            some, biases = (v and _stored_rows(draft, v, start) for v in (weights, bias))
            assert some is not None
            part = (*shape[:3], some.shape[0])
            parts.append(draft.node(step.name, (data, some, biases), part, step.output, options))
        joining = make_options("ConcatenationOptions", axis=3)
        return [draft.node("CONCATENATION", parts, shape, step.output, joining)]
    if bias is None or draft.is_stored(weights) or data.type != "float32":
        return [draft.node(step.name, (data, weights, bias), shape, step.output, options)]
    bare = _options(step, keep_num_dims=True, fused_activation_function=0)
    product = draft.node(step.name, (data, weights, None), shape, step.output, bare)
    total = draft.node("ADD", (product, bias), shape, step.output, make_options("AddOptions"))
    return [_activated(draft, step, total)]


def _stored_rows(draft: Draft, value: Value, start: int) -> Value:
    """Those of as many channels as the GPU takes, with their scales."""
    if not draft.is_stored(value):
        raise Inexact
    rows, quant = slice(start, start + hazards.MOST_CHANNELS), value.quant
    if quant and (quant.block or quant.axis is not None):
        quant = replace(quant, scales=quant.scales[rows], zero_points=quant.zero_points[rows])
    array = value.array[rows]
    return new_value(array.shape, value.type, quant, array)


@form("CONV_2D")
def _pointwise(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """A 1x1 filter's stride becomes a slice. Dynamic-range arithmetic would then take a range for
    each pixel, and not for the picture, so there the filter gains a tap of zeros instead."""
    data, weights, bias = operands[0], step.input(1), step.inputs[2]
    strides, shape = (1, step.options["stride_h"], step.options["stride_w"], 1), step.output.shape
    if weights.shape[1:3] != (1, 1) or max(strides) == 1:
        raise Inexact
    if data.quant is None:
        if not draft.is_stored(weights) or not weights.quant or weights.quant.zero_points.any():
            raise Inexact
        taps = np.pad(weights.array, [(0, 0), (0, 0), (0, 1), (0, 0)])
        weights = new_value(taps.shape, weights.type, weights.quant, taps)
        options = _options(step, padding=_SAME, dilation_w_factor=1)
    else:
        inputs = (data, indices([0] * 4), indices([0] * 4), indices(strides))
        whole = make_options("StridedSliceOptions", begin_mask=0b1111, end_mask=0b1111)
        data = draft.node("STRIDED_SLICE", inputs, (*shape[:3], data.shape[3]), data, whole)
        options = _options(step, stride_h=1, stride_w=1)
    return [draft.node(step.name, (data, weights, bias), shape, step.output, options)]


@form("TRANSPOSE_CONV")
def _transposed_convolution(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """Where the GPU would crop it wrongly, the whole picture is made and then cut."""
    _, weights, data = operands[:3]
    shape, spans = list(step.output.shape), [range(size) for size in step.output.shape]
    options = _options(step, fused_activation_function=0)
    if any(hazards.miscropped_axes(canonical(step))):
        options = _options(step, fused_activation_function=0, padding=_VALID)
        for axis, stride in ((1, step.options["stride_h"]), (2, step.options["stride_w"])):
            start = hazards.same_crop(shape[axis], weights.shape[axis], stride)
            spans[axis] = range(start, start + shape[axis])
            whole = (data.shape[axis] - 1) * stride + weights.shape[axis]
            shape[axis] = max(whole, spans[axis].stop)
    result = draft.node(step.name, (indices(shape), *operands[1:]), shape, step.output, options)
    return [_activated(draft, step, cut(draft, result, spans))]


@form("DEPTHWISE_CONV_2D")
def _depthwise(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """LiteRT's own kernels take the multiplier from the shapes."""
    options = _options(step, depth_multiplier=step.output.shape[3] // operands[0].shape[3])
    return [draft.node(step.name, canonical(step).inputs, step.output.shape, step.output, options)]


@form("BATCH_MATMUL")
def _matrix_product(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """A constant left operand goes to the right: the product is that of the transposes, swapped."""
    batch, swaps = step.output.shape[:-2], draft.is_stored(operands[0])
    is_hybrid = operands[0].type != operands[1].type  # it quantizes each stored row of its input
    if (swaps and any(v.type != "float32" for v in operands)) or (
        is_hybrid and step.options["adj_x"]
    ):
        raise Inexact
    flips = [bool(step.options[field]) != swaps for field in ("adj_x", "adj_y")]
    count, sides = math.prod(batch), []
    for position, (value, is_flipped) in enumerate(zip(operands, flips, strict=True)):
        is_shared = (
            position != swaps
            and draft.is_stored(value)
            and value.size == math.prod(value.shape[-2:])
        )
        if is_shared:
            value = draft.view(value, value.shape[-2:])
        else:
            value = draft.view(
                spread(draft, value, batch + value.shape[-2:]), (1, count, *value.shape[-2:])
            )
        if is_flipped and draft.is_stored(value):
            value = draft.constant(value.array.swapaxes(-1, -2), value)
        elif is_flipped:
            value = permute(draft, value, (0, 1, 3, 2))
        sides.append(value)
    left, right = sides[::-1] if swaps else sides
    shape, options = (
        (1, count, left.shape[-2], right.shape[-1]),
        _options(step, adj_x=False, adj_y=False),
    )
    product = draft.node(step.name, (left, right), shape, step.output, options)
    return [permute(draft, product, (0, 1, 3, 2)) if swaps else product]
