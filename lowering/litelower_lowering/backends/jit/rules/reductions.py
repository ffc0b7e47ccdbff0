"""Nodes that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load, produced
from litelower_lowering.backends.jit.ir.views import (
    LARGEST_EXACT_FLOAT,
    LOWEST,
    View,
    table,
    temporary,
)
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.lines import RunningSum, TabledSoftmax
from litelower_lowering.backends.jit.kernels.reduction import Combine, Reduction, SoftmaxKernel
from litelower_lowering.backends.jit.rules.base import AWAY, require, rule, scale
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering, rounded, zero_point
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.normalization import (
    L2Normalization,
    LocalResponseNormalization,
    LogSoftmax,
    Softmax,
)
from litelower_lowering.ops.reduction import Cumsum, Reduce
from litelower_lowering.ops.searching import ArgExtreme

COMBINATIONS: dict[str, Combine] = {
    "sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min", "any": "max",
    "all": "min",
}  # fmt: skip


def as_lines(b: Lowering, view: View, axes: Sequence[int], output: Value) -> tuple[View, View]:
    """A view with its kept axes first and `axes` last, and a new tensor for the kept ones."""
    kept = [axis for axis in range(len(view.shape)) if axis not in axes]
    lines = view.permute([*kept, *(axis for axis in view.order() if axis in axes)])
    out = b.fresh(output, lines.shape[: len(kept)], view.permute(kept).order())
    return lines.insert(len(kept)).insert(0), out.insert(0)


def reduction_of(out: View, result: Expr, operand: Expr, combine: Combine) -> Reduction:
    """A reduction of one tensor's lines, whose sums are exact if the tensor is quantized."""
    kernel, buffer = (
        Reduction(out, result, operand, len(out.shape), combine),
        operand.views()[0].buffer,
    )
    if buffer.limits:
        kernel.most_terms = LARGEST_EXACT_FLOAT // buffer.largest
    return kernel


@rule(
    "SUM",
    "MEAN",
    "REDUCE_PROD",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_ANY",
    "REDUCE_ALL",
    takes=("empty",),
)
def _reduce(step: Step, op: Reduce) -> Emit:
    source, output, kind = step.input(), step.output, op.kind
    require(op.count, "it reduces no empty axis")
    is_extreme = COMBINATIONS[kind] in ("max", "min")
    if source.type in LOWEST:
        require(is_extreme or (op.requantizes and kind != "prod"), f"it has no {kind} of this type")
    else:
        require(kind != "mean" or source.dtype.kind == "f", "it has no mean of integers")
        require(is_extreme or source.type != "bool", f"it has no {kind} of booleans")

    def emit(b: Lowering) -> None:
        lines, out = as_lines(b, b.view(source), op.axes, output)
        operand = load(lines).cast("int32") if source.type == "bool" else load(lines)
        result = produced(operand.type)
        if op.requantizes and not is_extreme:
            factor = AWAY * scale(source) / scale(output) / (op.count if kind == "mean" else 1)
            result = rounded(result * factor, output)
        else:
            result = result / op.count if kind == "mean" else result
            result = (result + (zero_point(source) - zero_point(output))).cast(out.buffer.type)
        b.add(reduction_of(out, result, operand, COMBINATIONS[kind]))

    return emit


@rule(ArgExtreme)
def _position(step: Step, op: ArgExtreme) -> Emit:
    require(step.input().type != "bool", "it takes no booleans")

    def emit(b: Lowering) -> None:
        lines, out = as_lines(b, b.view(step.input()), [op.axis], step.output)
        bits = (step.input().shape[op.axis] - 1).bit_length()
        if lines.buffer.limits and bits + 8 * step.input().dtype.itemsize < 24:
            # With its position in its low bits, each value is still an exact float.
            last = 2**bits - 1
            countdown = table(last - np.arange(lines.shape[-1], dtype=np.float32))
            keys = load(lines) * (2**bits if op.largest else -(2**bits))
            keys += load(countdown.broadcast(lines.shape))
            result = produced().apply("lrint").apply("and", last).apply("xor", last).cast(op.type)
            b.add(Reduction(out, result, keys, len(out.shape), "max"))
            return
        result, combine = produced("int32").cast(op.type), COMBINATIONS[step.name[-3:].lower()]
        b.add(Reduction(out, result, load(lines), len(out.shape), combine, finds_position=True))

    return emit


@rule(Softmax, LogSoftmax)
def _softmax(step: Step, op: Softmax | LogSoftmax) -> Emit:
    source, output = step.input(), step.output
    is_logarithmic = isinstance(op, LogSoftmax)
    factor = scale(source) * (op.beta if isinstance(op, Softmax) else 1)

    def emit(b: Lowering) -> None:
        view, widths = b.lazy(source)
        if widths or view.shape[-1] != source.shape[-1]:  # a pending reshape of the others is fine
            view = b.view(source)
        out = b.fresh(output, view.shape, view.order())
        result: Expr = produced()
        if isinstance(op, Softmax) and source.type == "int16":
            tables = b.once((op, scale(source)), lambda: _int16_tables(step, op))
            view, result = view.insert(0), rounded(result, output)
            tables = tables.at(0, 0).broadcast(view.shape)
            b.add(TabledSoftmax(out.insert(0), result, load(view), len(out.shape), tables))
            return
        if output.type in LOWEST:
            result = rounded(result * (1 / scale(output)), output)
        # Scaling after the peak is taken away keeps large inputs exact.
        operand = load(view.insert(0)) * math.copysign(1, factor)
        kept = len(view.shape)
        b.add(SoftmaxKernel(out.insert(0), result, operand, kept, abs(factor), is_logarithmic))

    return emit


def _int16_tables(step: Step, op: Softmax) -> View:
    powers, knots = op.int16_tables(step)
    last = np.flatnonzero(powers != powers[-1]).max(initial=-1) + 1
    return table(np.concatenate([knots, [last], powers[: last + 1]]).astype(np.int32))


@rule(Cumsum)
def _running_sum(step: Step, op: Cumsum) -> Emit:
    require(op.axis is not None, "it takes an axis that is constant")

    def emit(b: Lowering) -> None:
        view = b.view(step.input())
        order = sorted(range(len(view.shape)), key=lambda axis: axis == op.axis)
        lines, out = (
            v.permute(order).insert(0) for v in (view, b.fresh(step.output, None, view.order()))
        )
        if op.reverse:
            lines, out = (v.slice(-1, v.shape[-1] - 1, v.shape[-1], -1) for v in (lines, out))
        b.add(RunningSum(out, produced(lines.buffer.type), load(lines), len(order), op.exclusive))

    return emit


@rule(L2Normalization)
def _l2_normalization(step: Step, op: L2Normalization) -> Emit:
    output = step.output

    def emit(b: Lowering) -> None:
        view = b.view(step.input()).insert(0)
        norms, kept = temporary(view.shape[:-1]), len(view.shape) - 1
        norm = produced().apply("sqrt").apply("max", 1e-6)
        b.add(Reduction(norms, norm, load(view) * load(view), kept, "add"))
        result = load(view) / load(norms.insert(kept, view.shape[-1]))
        if output.type in LOWEST:
            result = rounded(result * (AWAY / scale(output)), output)
        b.compute(output, result, view.shape)

    return emit


@rule(LocalResponseNormalization)
def _local_response(step: Step, op: LocalResponseNormalization) -> Emit:
    shape = step.output.shape
    radius = min(op.radius, shape[-1] - 1)

    def emit(b: Lowering) -> None:
        x, squares, sums = load(b.view(step.input())), temporary(shape), temporary(shape)
        b.add(Elementwise(squares, x * x))
        padded = b.pad(squares, (*[(0, 0)] * 3, (radius, radius)))
        windows = padded.slice(3, 0, shape[-1]).insert(4, 2 * radius + 1, padded.strides[3])
        b.add(Reduction(sums, produced() * op.alpha + op.bias, load(windows), 4, "add"))
        energy = load(sums)
        if op.beta in (0.5, 1):
            factor = constant(1) / (energy if op.beta == 1 else energy.apply("sqrt"))
        elif op.bias > 0 and op.alpha >= 0 and op.beta:
            factor = (energy.apply("log") * -op.beta).apply("exp")
        else:
            factor = energy.apply("pow", -op.beta)
        b.compute(step.output, x * factor)

    return emit
