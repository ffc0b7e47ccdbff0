"""Kernels that make every element of a line from the others: running sums, and int16 softmax."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from litelower_lowering.backends.jit.codegen.frame import ELEMENTS, Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, is_open
from litelower_lowering.backends.jit.codegen.lanes import gather
from litelower_lowering.backends.jit.ir.views import View
from litelower_lowering.backends.jit.kernels.base import floor_power_of_two
from litelower_lowering.backends.jit.kernels.reduction import AxisKernel, Lanes
from litelower_lowering.backends.jit.targets import Target

KNOTS = 513  # of LiteRT's table of reciprocals


@dataclass(eq=False)
class RunningSum(AxisKernel):
    """Each lane has a line of its own, so that floats are added in LiteRT's order."""

    is_exclusive: bool

    def parameters(self) -> Hashable:
        return super().parameters(), self.is_exclusive

    def candidates(self, target: Target) -> list[Lanes]:
        most = 4 * target.lanes if self.out.strides[self.kept - 1] == 1 else 4
        return [Lanes(floor_power_of_two(min(self.out.shape[self.kept - 1], most)), False)]

    def emit(self, frame: Frame) -> None:
        def visit(carried: list[Vec], place: Place, *_: object) -> list[Vec]:
            total = carried[0] + frame.evaluate(self.operand, place)
            frame.write(self.out, self.expr, place, carried[0] if self.is_exclusive else total)
            return [total]

        with self.each_row(frame) as row:
            zero = self.neutral(frame, "add", ELEMENTS[self.operand.type])
            self.sweep(frame, self.corner(row), [zero], visit)


@dataclass(eq=False)
class TabledSoftmax(AxisKernel):
    """LiteRT's int16 softmax to the bit, as its tables are many steps from the true function.

    `table` is broadcast to the operand's shape. Its buffer has the `KNOTS` reciprocals, the
    distance below the peak from which all powers are the same, and the powers up to there.
    """

    table: View

    def inputs(self) -> list[View]:
        return [self.table]

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.table = change(self.table)

    def operations(self) -> int:
        return super().operations() + 32 * self.out.size

    def emit(self, frame: Frame) -> None:
        code, width, (keep, kept) = frame.code, self.choice.width, self.stash(frame)
        knots = frame.address(self.table, [])
        # The length is data, so that layers with other scales share this code.
        last = code.load(frame.address(self.table, [], KNOTS), "i32").repeat(width)
        powers = frame.address(self.table, [], KNOTS + 1)

        def power_of(value: Vec) -> Vec:
            distance = (peak - value).to_nearest_integer().at_most(last)
            return gather(frame.target, powers, distance, "i32").bits_as("float")

        def find_peak(carried: list[Vec], place: Place, number: Index, _: object) -> list[Vec]:
            return [carried[0].at_least(keep(number, frame.evaluate(self.operand, place)))]

        def add_up(sums: list[Vec], place: Place, number: Index, is_new: Vec | None) -> list[Vec]:
            value = kept(number, lambda: frame.evaluate(self.operand, place))
            power = keep(number, power_of(value)).bits_as("i32")
            return [
                sums[0] + (is_new.select(power, 0) if is_new else power).resize(sums[0].element)
            ]

        def finish(_: list[Vec], place: Place, number: Index, __: object) -> list[Vec]:
            power = kept(number, lambda: power_of(frame.evaluate(self.operand, place)))
            halves = (power.bits_as("i32") * inverse).binary("lshr", places)
            frame.write(
                self.out, self.expr, place, (halves + 1).binary("lshr", 1).cast("sitofp", "float")
            )
            return []

        with self.each_row(frame) as row:
            corner = self.corner(row)
            (peaks,) = self.sweep(frame, corner, [self.neutral(frame, "max", "float")], find_peak)
            peak = self.collapse(peaks, "max").repeat(width)
            is_short = not is_open(self.line[-1]) and self.line[-1] <= 2**16
            zero = self.neutral(frame, "add", "i32" if is_short else "i64")
            (sums,) = self.sweep(frame, corner, [zero], add_up)
            total = self.collapse(sums, "add").at_most(2**31 - 1).resize("i32")
            zeros = total.intrinsic("ctlz", code.constant(0, "i1"))
            fraction = (
                (total.binary("shl", zeros - 1) + 2**13).binary("lshr", 14) - 2**16
            ).at_most(2**16 - 1)
            low, high = (
                gather(frame.target, knots, fraction.binary("lshr", 7) + i, "i32") for i in (0, 1)
            )
            between = ((high - low) * fraction.binary("and", 127) + 64).binary("ashr", 7)
            inverse, places = (low + between).repeat(width), (zeros.like(30) - zeros).repeat(width)
            self.sweep(frame, corner, [], finish)
