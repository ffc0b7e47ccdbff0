"""Quantize floats as they arrive, each line over its own range, as dynamic-range layers do."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec
from litelower_lowering.backends.jit.ir.expressions import Expr, load, produced
from litelower_lowering.backends.jit.ir.views import ITEM_BYTES, LOWEST, Buffer, View, dense
from litelower_lowering.backends.jit.kernels.base import floor_power_of_two
from litelower_lowering.backends.jit.kernels.reduction import AxisKernel, Lanes
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.alignment import ALIGNMENT
from litelower_models.graph import Shape

_TRAILER_BYTES = 8
_LEAST_STEP = float(np.finfo(np.float32).tiny)


def integers(size: int, storage: str) -> Buffer:
    """A buffer whose values are what it stores."""
    lowest = LOWEST[storage]
    return Buffer(size, storage, limits=(lowest, lowest + 256 ** ITEM_BYTES[storage] - 1))


def new_records(lines: Shape, length: int, storage: str) -> View:
    """For each line: `length` integers, then its step and its zero point as two floats."""
    nbytes = length * ITEM_BYTES[storage] + _TRAILER_BYTES
    nbytes += -nbytes % (ALIGNMENT if nbytes > 4 * ALIGNMENT else 4)
    shape = (*lines, nbytes // ITEM_BYTES[storage])
    return dense(integers(math.prod(shape), storage), shape)


def step_and_zero(records: View, shape: Shape) -> tuple[Expr, Expr]:
    """Those of each element's line, in a tensor whose leading axes are the lines."""

    def field(back: int) -> Expr:
        view = records.at(-1, records.shape[-1] - back // records.buffer.item_bytes)
        for size in shape[len(view.shape) :]:
            view = view.insert(len(view.shape), size)
        return Expr("float_at", "float32", (load(view),))

    return field(_TRAILER_BYTES), field(_TRAILER_BYTES // 2)


@dataclass(eq=False)
class Quantizer(AxisKernel):
    """Writes a record for each line. Without `keeps_values` a record has no integers."""

    limits: tuple[int, int]
    keeps_values: bool

    def parameters(self) -> Hashable:
        return super().parameters(), self.limits, self.keeps_values

    def operations(self) -> int:
        return super().operations() + 8 * self.operand.views()[0].size

    def may_read(self, views: Sequence[View]) -> bool:
        return all(view.strides[-1] in (0, 1) for view in views)

    def candidates(self, target: Target) -> list[Lanes]:
        return [Lanes(floor_power_of_two(min(self.line[-1], 4 * target.lanes)), True)]

    def emit(self, frame: Frame) -> None:
        code, (least, most) = frame.code, self.limits
        keep, kept = self.stash(frame, is_needed=self.keeps_values and self.operand.op != "load")

        def measure(carried: list[Vec], place: Place, number: Index, _: object) -> list[Vec]:
            value = keep(number, frame.evaluate(self.operand, place))
            return [carried[0].at_most(value), carried[1].at_least(value)]

        def quantize(_: list[Vec], place: Place, number: Index, __: object) -> list[Vec]:
            value = kept(number, lambda: frame.evaluate(self.operand, place))
            steps = value.fma(inverse.repeat(place.width), zero.repeat(place.width))
            frame.write(self.out, produced().round(least, most), place, steps)
            return []

        with self.each_row(frame) as row:
            corner, zeros = self.corner(row), code.constant(0, "float", self.choice.width)
            lows, highs = self.sweep(frame, corner, [zeros, zeros], measure)
            low, high = self.collapse(lows, "min"), self.collapse(highs, "max")
            # Each end by itself, as their distance may be beyond the largest float.
            step = (high * (1 / (most - least)) - low * (1 / (most - least))).at_least(_LEAST_STEP)
            inverse = step.like(1) / step
            zero = (-low).fma(inverse, least).intrinsic("rint")
            start = self.out.shape[-1] - _TRAILER_BYTES // self.out.buffer.item_bytes
            trailer = frame.address(self.out, corner, start)
            code.store(trailer, step)
            code.store(code.address(trailer, Index(None, 4)), zero)
            if self.keeps_values:
                self.sweep(frame, corner, [], quantize)
