"""Kernels that combine the elements of lines: reductions, positions of maxima, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np

from litelower_lowering.backends.jit.codegen import elementary
from litelower_lowering.backends.jit.codegen.frame import ELEMENTS, Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, is_open
from litelower_lowering.backends.jit.ir.expressions import Expr, load
from litelower_lowering.backends.jit.ir.views import View, table
from litelower_lowering.backends.jit.kernels.base import JitKernel, floor_power_of_two
from litelower_lowering.backends.jit.targets import Target
from litelower_models.graph import Shape

Combine = Literal["add", "mul", "max", "min"]
# Takes what is carried, a place, its number in the line, and which of its lanes are new.
_Visit = Callable[[list[Vec], Place, Index, Vec | None], list[Vec]]

COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "add": Vec.__add__, "mul": Vec.__mul__, "max": Vec.at_least, "min": Vec.at_most,
}  # fmt: skip
_LARGEST_STACK_BYTES = 2**16
_MOST_FLOAT_TERMS = 1024  # equal terms all round the same way, so the error grows with their number


class Lanes(NamedTuple):
    width: int
    is_along: bool  # whether a vector lies along one line, or each lane has a line of its own


@dataclass(eq=False)
class AxisKernel(JitKernel):
    """Reads `operand`, whose shape is `kept` axes and then the axes of one line."""

    operand: Expr
    kept: int
    choice: Lanes = field(init=False, repr=False)
    line_fits_stack: bool = field(default=False, init=False)

    @property
    def tiles(self) -> Shape:
        return (*[1] * (self.kept - 1), 1 if self.choice.is_along else self.choice.width)

    @property
    def line(self) -> Shape:
        return self.operand.views()[0].shape[self.kept :]

    def expressions(self) -> list[Expr]:
        return [self.expr, self.operand]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.operand = self.operand.with_views(change)

    def operations(self) -> int:
        return self.operand.views()[0].size * len(self.operand.nodes())

    def parameters(self) -> Hashable:
        return self.kept, self.line_fits_stack

    def apply(self, choice: Lanes, target: Target) -> Self:
        kernel = super().apply(choice, target)
        kernel.line_fits_stack = 4 * kernel._stashed_floats() <= _LARGEST_STACK_BYTES
        return kernel

    def open_axes(self, view: View) -> tuple[Collection[int], Collection[int]]:
        return range(len(view.shape)), range(len(view.shape))

    def _stashed_floats(self) -> int:
        width, length = self.choice.width, self.line[-1]
        if is_open(length):
            return _LARGEST_STACK_BYTES // 4 + width
        return width * (-(-length // width) if self.choice.is_along else length)

    def simplify(self, target: Target) -> None:
        main = self._largest()
        order = [axis for axis in main.order() if axis < self.kept]
        self.change_views(lambda view: view.permute([*order, *range(self.kept, len(view.shape))]))
        rank = len(self.out.shape)
        self.merge(self.views(), 0, self.kept)
        self.kept += len(self.out.shape) - rank
        main = self._largest()
        self.merge([v for v in self.views() if v.shape == main.shape], self.kept, len(main.shape))

    def candidates(self, target: Target) -> list[Lanes]:
        main = self._largest()
        length, lines = main.shape[-1], main.shape[self.kept - 1]

        def lanes(extent: int, stride: int, is_along: bool) -> Lanes:
            # Several registers at once hide the latency of combining.
            vectors = extent // target.lanes if stride == 1 else 1
            if is_along:
                registers = 4 if vectors >= 64 else 2 if vectors >= 8 else 1
            else:
                registers = 4 if vectors >= 16 or vectors == 4 else 2 if vectors % 2 == 0 else 1
            return Lanes(floor_power_of_two(min(extent, registers * target.lanes)), is_along)

        along = lanes(length, main.strides[-1], True)
        across = lanes(lines, main.strides[self.kept - 1], False)
        is_contiguous = main.strides[-1] == 1 and (length > 4 or length >= lines)
        return [along, across] if is_contiguous or lines == 1 else [across, along]

    def _largest(self) -> View:
        return max(self.operand.views(), key=lambda view: view.buffer.size)

    def sweep(
        self, frame: Frame, corner: Sequence[Index], carried: list[Vec], visit: _Visit
    ) -> list[Vec]:
        code, width = frame.code, self.choice.width
        *outer, length = self.line
        step, axis = (width, -1) if self.choice.is_along else (1, self.kept - 1)
        with ExitStack() as stack:
            loops = []
            for extent in outer:
                loops.append(stack.enter_context(code.loop(0, extent, 1, carried)))
                carried = loops[-1].carried
            at = [*corner, *(loop.index for loop in loops)]
            whole = length // step
            if not is_open(whole) and whole <= 3:
                for number in range(whole):
                    place = Place([*at, Index(None, number * step)], axis, width)
                    carried = visit(carried, place, Index(None, number), None)
            else:
                with code.loop(0, whole, 1, carried) as inner:
                    place = Place([*at, inner.index * step], axis, width)
                    inner.carried = visit(inner.carried, place, inner.index, None)
                carried = inner.carried
            if rest := length % step:
                lanes = code.constants(range(width), "i32")
                is_new = lanes.compare("sge", code.i64(width - rest).resize("i32").repeat(width))
                place = Place([*at, Index(None, length - width)], axis, width)
                is_left = (
                    code.i64(rest).compare("ne", 0) if is_open(rest) else code.constant(True, "i1")
                )
                with code.when(is_left, carried) as result:
                    result[:] = visit(list(carried), place, Index(None, whole), is_new)
                carried = result
            for loop in loops:
                loop.carried = carried
        return carried

    def stash(
        self, frame: Frame, *, is_needed: bool = True
    ) -> tuple[Callable[[Index, Vec], Vec], Callable[[Index, Callable[[], Vec]], Vec]]:
        """Keep a line's vectors on the stack, and get them back. A long line is computed again."""
        code, width = frame.code, self.choice.width
        stack = (
            code.reserve(4 * self._stashed_floats()) if is_needed and self.line_fits_stack else None
        )

        def keep(number: Index, value: Vec) -> Vec:
            if stack:
                code.store(code.address(stack, number * width, "float"), value)
            return value

        def kept(number: Index, again: Callable[[], Vec]) -> Vec:
            if stack is None:
                return again()
            return code.load(
                code.address(stack, number * width, "float"), "float", width, changes=True
            )

        return keep, kept

    def collapse(self, value: Vec, combine: Combine) -> Vec:
        """One value for each line."""
        return value.fold(COMBINE[combine]) if self.choice.is_along else value

    def neutral(self, frame: Frame, combine: Combine, element: str) -> Vec:
        top = 2 ** (int(element[1:]) - 1) - 1 if element[0] == "i" else math.inf
        number = {"add": 0, "mul": 1, "min": top, "max": -top - 1}[combine]
        return frame.code.constant(number, element, self.choice.width)


@dataclass(eq=False)
class Reduction(AxisKernel):
    """Produces each line's combination or, with `finds_position`, where its extreme first is."""

    combine: Combine
    finds_position: bool = False
    most_terms: int = _MOST_FLOAT_TERMS  # that one float32 may add up; longer sums are in float64

    is_long_sum: bool = field(default=False, init=False)

    def apply(self, choice: Lanes, target: Target) -> Self:
        kernel = super().apply(choice, target)
        terms = math.prod(self.line) // (choice.width if choice.is_along else 1)
        is_float_sum = (self.combine, self.operand.type) == ("add", "float32")
        kernel.is_long_sum = is_float_sum and terms > self.most_terms
        return kernel

    def open(self) -> None:
        """What a mean divides by depends on the size too."""

        def loaded(node: Expr) -> Expr:
            if (node.op, node.type) != ("constant", "float32"):
                return node
            return load(table(np.array(node.detail, np.float32)).broadcast(self.out.shape))

        self.expr = self.expr.rewrite(loaded)
        super().open()

    def parameters(self) -> Hashable:
        return super().parameters(), self.combine, self.finds_position, self.is_long_sum

    def emit(self, frame: Frame) -> None:
        with self.each_row(frame) as row:
            corner = self.corner(row)
            result = (self._position if self.finds_position else self._combination)(frame, corner)
            frame.write(self.out, self.expr, Place(corner, -1, result.lanes), result)

    def _combination(self, frame: Frame, corner: Sequence[Index]) -> Vec:
        element = ELEMENTS[self.operand.type]
        neutral = self.neutral(frame, self.combine, "double" if self.is_long_sum else element)

        def visit(carried: list[Vec], place: Place, _: Index, is_new: Vec | None) -> list[Vec]:
            value = frame.evaluate(self.operand, place).cast("fpext", neutral.element)
            value = is_new.select(value, neutral) if is_new else value
            return [COMBINE[self.combine](carried[0], value)]

        (totals,) = self.sweep(frame, corner, [neutral], visit)
        return self.collapse(totals, self.combine).cast("fptrunc", element)

    def _position(self, frame: Frame, corner: Sequence[Index]) -> Vec:
        code, width = frame.code, self.choice.width
        lanes = code.constants(range(width) if self.choice.is_along else [0] * width, "i32")

        def visit(carried: list[Vec], place: Place, *_: object) -> list[Vec]:
            best, found = carried
            value = frame.evaluate(self.operand, place)
            here = place.coordinates[-1].value(code).resize("i32").repeat(width) + lanes
            is_better = value.compare("sgt" if self.combine == "max" else "slt", best)
            return [COMBINE[self.combine](best, value), is_better.select(here, found)]

        start = [self.neutral(frame, self.combine, ELEMENTS[self.operand.type]), lanes.like(0)]
        best, found = self.sweep(frame, corner, start, visit)
        if not self.choice.is_along:
            return found
        is_best = best.compare("eq", self.collapse(best, self.combine).repeat(width))
        return self.collapse(is_best.select(found, 2**31 - 1), "min")


@dataclass(eq=False)
class SoftmaxKernel(AxisKernel):
    """Produces every element of each line. `out` has the operand's shape."""

    factor: float
    is_logarithmic: bool

    def parameters(self) -> Hashable:
        return super().parameters(), self.factor, self.is_logarithmic

    def operations(self) -> int:
        return super().operations() + 16 * self.out.size

    def emit(self, frame: Frame) -> None:
        width, (keep, kept) = self.choice.width, self.stash(frame)

        def below_peak(value: Vec) -> Vec:
            return value - peak if self.factor == 1 else (value - peak) * self.factor

        def find_peak(carried: list[Vec], place: Place, number: Index, _: object) -> list[Vec]:
            return [carried[0].at_least(keep(number, frame.evaluate(self.operand, place)))]

        def add_up(
            carried: list[Vec], place: Place, number: Index, is_new: Vec | None
        ) -> list[Vec]:
            value = kept(number, lambda: frame.evaluate(self.operand, place))
            power = elementary.exp_of_negative(below_peak(value))
            if not self.is_logarithmic:
                keep(number, power)
            return [carried[0] + (is_new.select(power, 0) if is_new else power)]

        def finish(_: list[Vec], place: Place, number: Index, __: object) -> list[Vec]:
            if self.is_logarithmic:
                result = (
                    below_peak(kept(number, lambda: frame.evaluate(self.operand, place))) - divisor
                )
            else:
                result = divisor * kept(
                    number,
                    lambda: elementary.exp_of_negative(
                        below_peak(frame.evaluate(self.operand, place))
                    ),
                )
            frame.write(self.out, self.expr, place, result)
            return []

        with self.each_row(frame) as row:
            corner = self.corner(row)
            (peaks,) = self.sweep(frame, corner, [self.neutral(frame, "max", "float")], find_peak)
            peak = self.collapse(peaks, "max").repeat(width)
            (sums,) = self.sweep(frame, corner, [peak.like(0)], add_up)
            total = self.collapse(sums, "add")
            divisor = (
                elementary.log(total) if self.is_logarithmic else total.like(1) / total
            ).repeat(width)
            self.sweep(frame, corner, [], finish)
