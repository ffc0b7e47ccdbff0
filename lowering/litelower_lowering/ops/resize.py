"""Operators that resample the height and width of a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from litelower_lowering.ir.definition import (
    ANY,
    FLOAT,
    INDEX,
    QUANTIZED,
    Kernel,
    Op,
    Operand,
    Result,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import (
    OPERAND_SHAPE,
    OPTION_VALUE,
    expect_shape,
    ints_from,
)
from litelower_lowering.ops.common.moving import moved
from litelower_lowering.ops.quant.fixed_point import (
    round_away,
)
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array, Shape

_ONE = 1024  # int8 and int16 pictures are sampled on a grid of ten fractional bits
_OPERANDS = (
    Operand("input", (*FLOAT, *QUANTIZED), rank=4),
    Operand("size", INDEX, rank=1, static=True),
)


class Sources(NamedTuple):
    """For each output position along an axis: input[lower] * (1 - weight) + input[upper] * weight.

    The weight is float32. It may lie outside [0, 1] where `lower` and `upper` are the same.
    """

    lower: Array
    upper: Array
    weight: Array


@dataclass(frozen=True)
class Resize(Op):
    input_size: Shape  # height and width
    size: Shape
    align_corners: bool
    half_pixel_centers: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, size = step.operands
        expect_shape(size, "size", (2,), "for a height and a width")
        if 0 in data.shape[1:3] and data.shape[0] and data.shape[3]:
            message = f"the input, {data}, has no pixel to sample"
            raise Fault(OPERAND_SHAPE, message, tensor=data.index)
        corners, centres = step.options["align_corners"], step.options["half_pixel_centers"]
        if corners and centres and step.name == "RESIZE_BILINEAR":
            raise Fault(OPTION_VALUE, "align_corners and half_pixel_centers are both set")
        return cls(data.shape[1:3], ints_from(size, "size", 1), corners, centres)

    def infer(self, step: Step) -> Sequence[Result]:
        data = step.input()
        return moved(step, (data.shape[0], *self.size, data.shape[3]))

    def describe(self) -> str:
        return f"a resize to {self.size[0]}x{self.size[1]}"

    def _ratio(self, axis: int) -> tuple[int, int]:
        """How many input steps correspond to how many output steps."""
        given, wanted = self.input_size[axis], self.size[axis]
        return (given - 1, wanted - 1) if self.align_corners and wanted > 1 else (given, wanted)

    def _scaled(self, axis: int) -> Array:
        given, wanted = self._ratio(axis)
        offset = np.float32(0.5 * self.half_pixel_centers)
        positions = np.arange(self.size[axis], dtype=np.float32) + offset
        return positions * (np.float32(given) / np.float32(wanted))


@operator(
    "RESIZE_NEAREST_NEIGHBOR",
    replace(_OPERANDS[0], types=ANY),
    _OPERANDS[1],
    options="ResizeNearestNeighborOptions",
)
@dataclass(frozen=True)
class ResizeNearest(Resize):
    def sources(self, axis: int) -> Array:
        """The input row (axis 0) or column (axis 1) behind each one of the output."""
        scaled = self._scaled(axis)
        nearest = round_away(scaled) if self.align_corners else np.floor(scaled)
        return np.minimum(nearest.astype(np.int64), self.input_size[axis] - 1)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        rows, columns = self.sources(0), self.sources(1)
        return lambda data, _: data.take(rows, 1).take(columns, 2)


@operator("RESIZE_BILINEAR", *_OPERANDS, options="ResizeBilinearOptions")
@dataclass(frozen=True)
class ResizeBilinear(Resize):
    def sources(self, axis: int, tensor_type: str) -> Sources:
        """How the output's rows (axis 0) or columns (axis 1) blend those of the input."""
        scaled: Array = self._scaled(axis) - np.float32(0.5 * self.half_pixel_centers)
        if tensor_type in ("int8", "int16"):
            given, wanted = self._ratio(axis)
            stride = (_ONE * given + wanted // 2) // wanted
            offset = (stride // 2 - _ONE // 2) * self.half_pixel_centers
            scaled = (np.arange(self.size[axis]) * stride + offset) / _ONE
        last = self.input_size[axis] - 1
        lower, upper = np.floor(scaled).clip(0, last), np.ceil(scaled).clip(0, last)
        weight = (scaled - lower).astype(np.float32)
        return Sources(lower.astype(np.int64), upper.astype(np.int64), weight)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        kind = step.input().type
        rows, columns = self.sources(0, kind), self.sources(1, kind)
        down, right = rows.weight[:, None, None], columns.weight[:, None]

        def blend(data: Array, _: Array) -> Array:
            # Four products in LiteRT's order, which decides how uint8 values round.
            top, bottom = data.take(rows.lower, 1) * (1 - down), data.take(rows.upper, 1) * down
            total: Array = top.take(columns.lower, 2) * (1 - right)
            total += bottom.take(columns.lower, 2) * (1 - right)
            total += top.take(columns.upper, 2) * right
            total += bottom.take(columns.upper, 2) * right
            return total if kind == "float32" else (total + np.float32(0.5)).astype(np.uint8)

        def blend_on_grid(data: Array, _: Array) -> Array:
            # Weights are multiples of 1/1024, so float64 holds every sum exactly.
            wide = data.astype(np.float64)
            wide = wide.take(rows.lower, 1) * (1 - down) + wide.take(rows.upper, 1) * down
            wide = wide.take(columns.lower, 2) * (1 - right) + wide.take(columns.upper, 2) * right
            return round_away(wide).astype(data.dtype)

        return blend_on_grid if kind in ("int8", "int16") else blend
