"""Restate a validated node, exactly, as nodes in the forms that XNNPACK takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from litelower_lowering.analysis.export import Spec, canonical, indices, new_value, reshape
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Quant, Value
from litelower_lowering.ops.common.checks import with_size
from litelower_lowering.ops.joining import Concatenation, Split
from litelower_lowering.ops.slicing import Slice
from litelower_lowering.targets.xnnpack.rules import MOST_CONCATENATED
from litelower_models.format.schema import make_options
from litelower_models.graph import Array, Options, Shape

Rewrite = Callable[[Step], list[Spec]]

REWRITES: dict[str, Rewrite] = {}


def rewrite(step: Step) -> list[Spec]:
    """Nodes with the step's result. The rules decide whether XNNPACK then takes them."""
    if step.node.is_custom or step.name not in REWRITES:
        return [canonical(step)]
    return REWRITES[step.name](step)


def _rewrites(*ops: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(ops, function))
        return function

    return register


def _like(value: Value, shape: Shape) -> Value:
    return new_value(shape, value.type, value.quant)


def _into(output: Value, shape: Shape, make: Callable[[Value], list[Spec]]) -> list[Spec]:
    """The nodes of `make`, whose result has `shape`, and a RESHAPE if `output` has another."""
    if shape == output.shape:
        return make(output)
    result = _like(output, shape)
    return [*make(result), reshape(result, output)]


@_rewrites("SQUEEZE", "EXPAND_DIMS")
def _as_reshape(step: Step) -> list[Spec]:
    return [reshape(step.input(), step.output)]


@_rewrites("PAD", "TRANSPOSE")
def _with_int32_operand(step: Step) -> list[Spec]:
    return [Spec(step.name, (step.input(), indices(step.input(1).array)), step.outputs)]


@_rewrites("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def _sorted_axes(step: Step) -> list[Spec]:
    data = step.input()
    axes = sorted({axis % data.rank for axis in step.input(1).ints() if data.rank})
    return [replace(canonical(step), inputs=(data, indices(axes)))]


@_rewrites("ADD", "SUB", "MUL", "DIV")
def _at_full_rank(step: Step) -> list[Spec]:
    """XNNPACK drops x + 0 and x * 1, and with them the axes that the constant adds."""
    spec, rank = canonical(step), step.output.rank
    for position, value in enumerate(step.operands):
        if value.rank < rank and not value.is_constant and step.input(1 - position).is_constant:
            raised = _like(value, (1,) * (rank - value.rank) + value.shape)
            inputs = tuple(raised if each is value else each for each in spec.inputs)
            return [reshape(value, raised), replace(spec, inputs=inputs)]
    return [spec]


def _slice(data: Value, starts: Sequence[int], counts: Shape, output: Value) -> list[Spec]:
    if counts == data.shape:
        return [reshape(data, output)]
    inputs = (data, indices(starts), indices(counts))
    return _into(output, counts, lambda result: [Spec("SLICE", inputs, (result,))])


@_rewrites("SLICE", "STRIDED_SLICE")
def _as_slice(step: Step) -> list[Spec]:
    op = step.op
    if not isinstance(op, Slice) or any(
        stride != 1 and count > 1 for stride, count in zip(op.steps, op.counts, strict=True)
    ):
        return [canonical(step)]
    return _slice(step.input(), op.starts, op.counts, step.output)


@_rewrites("SPLIT", "SPLIT_V", "UNPACK")
def _as_slices(step: Step) -> list[Spec]:
    op = step.op
    assert isinstance(op, Split)
    data, specs = step.input(op.source), []
    for start, size, output in zip(
        accumulate(op.sizes, initial=0), op.sizes, step.outputs, strict=False
    ):
        starts = with_size((0,) * data.rank, op.axis, start)
        specs += _slice(data, starts, with_size(data.shape, op.axis, size), output)
    return specs


@_rewrites("CONCATENATION", "PACK")
def _as_short_concatenations(step: Step) -> list[Spec]:
    op = step.op
    assert isinstance(op, Concatenation)
    options = make_options("ConcatenationOptions", axis=op.axis)
    specs, parts = [], []
    for value, size in zip(step.operands, op.sizes, strict=True):
        shape = with_size(op.shape, op.axis, size)
        if size:
            parts.append(value if shape == value.shape else _like(value, shape))
            specs += [reshape(value, parts[-1])] if parts[-1] is not value else []

    def join(group: list[Value]) -> Value:
        if len(group) == 1:
            return group[0]
        size = sum(part.shape[op.axis] for part in group)
        joined = _like(step.output, with_size(op.shape, op.axis, size))
        specs.append(Spec("CONCATENATION", tuple(group), (joined,), options))
        return joined

    while len(parts) > MOST_CONCATENATED:
        starts = range(0, len(parts), MOST_CONCATENATED)
        parts = [join(parts[start : start + MOST_CONCATENATED]) for start in starts]
    if len(parts) == 1:
        return [*specs, reshape(parts[0], step.output)]
    return [*specs, Spec("CONCATENATION", tuple(parts), step.outputs, options)]


@_rewrites("CONV_2D", "DEPTHWISE_CONV_2D")
def _complete_convolution(step: Step) -> list[Spec]:
    spec, data, weights = canonical(step), step.input(), step.input(1)
    channels, bias, options = step.output.shape[-1], step.inputs[2], spec.options
    assert options is not None
    if step.name == "DEPTHWISE_CONV_2D":  # LiteRT's kernels take the multiplier from the shapes
        multiplier = channels // max(data.shape[-1], 1)
        options = Options(options.table, options.fields | {"depth_multiplier": multiplier})
        if data.type == "float32" and weights.quant and weights.is_constant:
            weights = _dequantized(weights, weights.quant)
    if bias is None:
        zeros = np.zeros(channels, "float32" if data.type == "float32" else "int32")
        bias = new_value(zeros.shape, zeros.dtype.name, source=zeros)
    return [replace(spec, inputs=(data, weights, _scaled(bias, data, weights)), options=options)]


@_rewrites("FULLY_CONNECTED")
def _complete_dense_layer(step: Step) -> list[Spec]:
    data, weights, bias = step.input(), step.input(1), step.inputs[2]
    return [replace(canonical(step), inputs=(data, weights, bias and _scaled(bias, data, weights)))]


def _dequantized(weights: Value, quant: Quant) -> Value:
    def source() -> Array:
        scales, zero_points = quant.broadcast(weights.rank)
        real: Array = (weights.array - zero_points).astype(np.float32) * scales
        return real

    return new_value(weights.shape, "float32", source=source)


def _scaled(bias: Value, data: Value, weights: Value) -> Value:
    """An int32 bias with the scales that kernels assume, as XNNPACK wants them declared."""
    if bias.type != "int32" or not (bias.is_constant and data.quant and weights.quant):
        return bias
    scales = np.maximum(weights.quant.scales * data.quant.scale, np.finfo(np.float32).tiny)
    quant = Quant(scales, np.zeros(scales.size, np.int64), 0 if scales.size > 1 else None)
    return new_value((bias.size,), "int32", quant, lambda: bias.array)
