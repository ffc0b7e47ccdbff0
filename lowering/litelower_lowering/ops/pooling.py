"""Pooling over channels-last tensors. Padding never counts towards a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, Self

import numpy as np

from litelower_lowering.ir.definition import FLOAT, QUANTIZED, Kernel, Op, Operand, Result, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.custom_options import CUSTOM_OPTIONS, CustomOptions
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.operands import warn_if_rescaled
from litelower_lowering.ops.common.window import Window
from litelower_lowering.ops.quant.fixed_point import clamp
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array, Shape

PoolKind = Literal["max", "average", "l2"]

_KINDS: dict[str, PoolKind] = {"M": "max", "A": "average", "L": "l2"}  # by the operator's initial


@operator(
    ["AVERAGE_POOL_2D", "MAX_POOL_2D"],
    Operand("input", (*FLOAT, *QUANTIZED), rank=4),
    options="Pool2DOptions",
    options_required=True,
)
@operator(
    "L2_POOL_2D", Operand("input", FLOAT, rank=4), options="Pool2DOptions", options_required=True
)
@dataclass(frozen=True)
class Pool(Op):
    """Quantized values are pooled as they are stored, without rescaling."""

    kind: PoolKind
    window: Window
    activation: Activation

    @classmethod
    def parse(cls, step: Step) -> Self:
        size = (step.options["filter_height"], step.options["filter_width"])
        window = Window.parse(step, step.input().shape[1:-1], size)
        activation = Activation.parse(step)
        if activation is not Activation.NONE and step.output.type in QUANTIZED:
            step.output.per_tensor()
        warn_if_rescaled(step, step.input())
        return cls(_KINDS[step.name[0]], window, activation)

    def infer(self, step: Step) -> Sequence[Result]:
        batch, *extent, channels = step.input().shape
        return [Result((batch, *self.window.output(tuple(extent)), channels), step.input().type)]

    def describe(self) -> str:
        return str(self.window)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        output, window = step.output, self.window
        is_float = output.type == "float32"
        ones = np.ones((1, *step.input().shape[1:-1], 1), np.float64 if is_float else np.int64)
        counts = ones if self.kind == "max" else slide(ones, window, np.add, 0)

        def pool(x: Array) -> Array:
            if self.kind == "max":
                lowest = -np.inf if is_float else integer_range(output.type)[0]
                x = np.fmax(x, x.dtype.type(lowest)) if is_float else x  # LiteRT skips NaN
                return slide(x, window, np.maximum, lowest)
            x = x.astype(counts.dtype)
            if self.kind == "l2":
                return np.asarray(np.sqrt(slide(x * x, window, np.add, 0) / counts))
            total = slide(x, window, np.add, 0)
            rounded = total if is_float else np.sign(total) * (np.abs(total) + counts // 2)
            return np.asarray(rounded / counts)  # the cast to an integer type truncates

        if is_float or self.activation is Activation.NONE:
            return lambda x: self.activation.apply(pool(x).astype(output.dtype, copy=False))
        limits = np.array(self.activation.limits(output), output.dtype)
        return lambda x: clamp(pool(x).astype(output.dtype), *limits)


@operator(
    ["AveragePool3D", "MaxPool3D"], Operand("input", (*FLOAT, "int8", "int16"), rank=5), custom=True
)
class Pool3D(Pool):
    @classmethod
    def parse(cls, step: Step) -> Self:
        options = CustomOptions(step)

        def spatial(name: str) -> Shape:
            values = options.integers(name)
            if values[:1] + values[-1:] != (1, 1):
                message = f"the option {name} is {brackets(values)}, but must begin and end with 1"
                raise Fault(CUSTOM_OPTIONS, message)
            return values[1:-1]

        options.choice("data_format", ["NDHWC"], "NDHWC")
        padding = options.choice("padding", ["SAME", "VALID"])
        extent = step.input().shape[1:-1]
        window = Window.over(extent, spatial("ksize"), spatial("strides"), padding=padding)
        warn_if_rescaled(step, step.input())
        return cls(_KINDS[step.name[0]], window, Activation.NONE)


def slide(
    x: Array, window: Window, combine: np.ufunc, neutral: float, first_axis: int = 1
) -> Array:
    """Reduce each position of an undilated window, in time that grows as the log of its size."""
    counts = window.output(x.shape[first_axis : first_axis + len(window.size)])
    for axis, geometry in enumerate(
        zip(window.size, window.strides, window.padding, counts, strict=True), first_axis
    ):
        along = _slide_along(np.moveaxis(x, axis, 0), *geometry, combine, neutral)
        x = np.moveaxis(along, 0, axis)
    return x


def _slide_along(
    x: Array,
    size: int,
    stride: int,
    padding: tuple[int, int],
    count: int,
    combine: np.ufunc,
    neutral: float,
) -> Array:
    x, lead = x[max(-padding[0], 0) :], max(padding[0], 0)  # negative padding crops
    # Cut off the parts of the window that see padding at every position.
    travel = (count - 1) * stride
    before = min(lead, travel)
    size = min(size - (lead - before), before + len(x))
    if count == 1:
        return np.asarray(combine.reduce(x[:size], axis=0, keepdims=True, initial=neutral))
    if before or travel + size > len(x):
        padded = np.full((max(travel + size, before + len(x)), *x.shape[1:]), neutral, x.dtype)
        padded[before : before + len(x)] = x
        x = padded
    # x holds reductions over `width` elements, and each bit of the size takes one of them.
    parts, start, width = [], 0, 1
    while True:
        if size & width:
            parts.append(x[start : start + travel + 1 : stride])
            start += width
        if start == size:
            return np.asarray(reduce(combine, parts))
        x, width = combine(x[:-width], x[width:]), 2 * width
