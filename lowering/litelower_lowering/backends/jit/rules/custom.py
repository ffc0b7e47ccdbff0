"""The custom operators that ship with litelower and are no special case of a builtin one."""

from __future__ import annotations

import math

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load
from litelower_lowering.backends.jit.ir.views import View, table
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.rules.base import activated, require, rule
from litelower_lowering.backends.jit.rules.elementwise import gelu
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import stray_index
from litelower_lowering.ops.common.window import Window
from litelower_lowering.ops.vendor.mediapipe import MaxPoolWithArgmax, MaxUnpool
from litelower_lowering.ops.vendor.onnx_contrib import BiasGelu
from litelower_models.graph import Shape

_MOST_TAPS = 16


@rule(BiasGelu)
def _bias_gelu(step: Step, op: BiasGelu) -> Emit:
    def emit(b: Lowering) -> None:
        data, *bias = (b.read(value, step.output.shape) for value in step.operands)
        b.compute(step.output, gelu(sum(bias, data), op.approximate))

    return emit


def _require_tiling(window: Window, large: Shape, small: Shape) -> None:
    covered = tuple(count * size for count, size in zip(small[1:], window.size, strict=False))
    require(window.size == window.strides and covered == large[1:3], "its windows must tile")
    require(math.prod(window.size) <= _MOST_TAPS, f"it takes windows of up to {_MOST_TAPS} taps")


def _taps(image: View, window: Window) -> list[View]:
    """What each tap of the windows sees, column by column."""
    height, width = window.size
    tiled = image.split(2, width).split(1, height)
    return [tiled.at(4, column).at(2, row) for column in range(width) for row in range(height)]


@rule(MaxPoolWithArgmax)
def _max_pool_with_positions(step: Step, op: MaxPoolWithArgmax) -> Emit:
    _require_tiling(op.window, step.input().shape, step.output.shape)

    def emit(b: Lowering) -> None:
        best, *others = map(load, _taps(b.view(step.input()), op.window))
        found = constant(0, "int32")
        for position, value in enumerate(others, 1):
            found = value.apply("sgt", best).select(found.like(position), found)
            best = best.apply("max", value)
        b.compute(step.output, activated(best, op.activation, step.output))
        b.compute(step.outputs[1], Expr("bits", "float32", (found,)))
        b.position_counts[step.outputs[1]] = math.prod(op.window.size)

    return emit


@rule(MaxUnpool)
def _max_unpool(step: Step, op: MaxUnpool) -> Emit:
    (values, positions), (height, width) = step.operands, op.window.size
    require(positions.type == "float32", "it takes positions within windows")
    _require_tiling(op.window, step.output.shape, values.shape)

    def emit(b: Lowering) -> None:
        count, found = height * width, Expr("bits", "int32", (load(b.view(positions)),))
        if b.position_counts.get(positions, count + 1) > count:
            is_bad = found.apply("slt", 0).apply("or", found.apply("sge", count))
            b.check(step, found, is_bad, lambda stray: stray_index(stray, count, positions))
        out = b.fresh(step.output).split(2, width).split(1, height)
        numbers = table(np.arange(count, dtype=np.int32).reshape(width, height).T.copy())
        numbers = numbers.insert(1).insert(3).broadcast(out.shape)
        chosen = found.with_views(lambda view: view.insert(3, width).insert(2, height))
        seen = load(b.view(values).insert(3, width).insert(2, height))
        b.add(Elementwise(out, chosen.apply("eq", load(numbers)).select(seen, 0)))

    return emit
